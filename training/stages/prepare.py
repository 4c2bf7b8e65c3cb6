"""Builds the caches of all phases, with no launcher and no model weights."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from data_utils.splits import Phase, parse_split
from training.config.commands import PrepareConfig, TrainConfig
from training.models.loading import ModelSource
from training.stages.phase_data import PhaseData, check_data_settings, load_phase


def load_phases(config: PrepareConfig | TrainConfig, tokenizer: Any, phases: Sequence[Phase]) -> dict[Phase, PhaseData]:
    loaded = {}
    for phase in phases:
        limit = config.max_prompt_seq_len if phase is Phase.PPO else config.max_seq_len
        loaded[phase] = load_phase(config, phase, tokenizer, limit)
        loaded[phase].describe()
    return loaded


def run_prepare(config: PrepareConfig) -> dict[str, Any]:
    """Returns what `prepare --json` prints. A phase with a share of 0 has nothing to build."""
    check_data_settings(config)
    tokenizer = ModelSource(config.model_name_or_path, "--model_name_or_path").tokenizer
    shares = parse_split(config.data_split)
    loaded = load_phases(config, tokenizer, [phase for phase in Phase if shares[phase - 1]])
    reports = [data.train.report for data in loaded.values()]
    cache = "hit" if all(report.was_cached for report in reports) else "built"
    unused = {"train": 0, "eval": 0, "tokens": 0, "cache": cache, "dropped": {}, "cut": {}}
    return {
        "rows_read": reports[0].rows_read,
        "dropped": dict(sum((Counter(report.dropped) for report in reports), Counter[str]())),
        "phases": {phase.label: loaded[phase].counts() if phase in loaded else unused for phase in Phase},
    }
