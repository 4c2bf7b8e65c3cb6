"""Judging a result: `eval`, `score` and `chat`, and the audit of a reward."""
