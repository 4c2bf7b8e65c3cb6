"""Cuts people's preferences into a test set and two folds, which share no dialogue.

A seed trains on one fold, and the reward model of a seed on the other fold judges it.
"""

import gzip
import json
import random
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

Row = dict[str, str]

TEST_PAIRS = 1000
_SFT_SHARE = 0.2
_OPENING = re.compile(r"(.*?)(?:\n\nAssistant:|$)", re.DOTALL)


def write_folds(pairs: Path, folder: Path, prompt_characters: int, ppo_prompts: int) -> None:
    """`test.jsonl`, and for each fold `sft.jsonl`, `train.jsonl` with its pairs, and `prompts.jsonl`."""
    with (gzip.open if pairs.suffix == ".gz" else open)(pairs, "rt", encoding="utf-8") as file:
        rows = [{name: row[name] for name in ("prompt", "chosen", "rejected")} for row in map(json.loads, file)]
    dialogues = _dialogues(row for row in rows if len(row["prompt"]) <= prompt_characters and _is_pair(row))
    total = sum(map(len, dialogues))
    if total < 2 * TEST_PAIRS:
        raise SystemExit(f"{pairs} has {total} pairs with short prompts, and {2 * TEST_PAIRS} are needed.")
    left = iter(dialogues)
    test = _take(left, TEST_PAIRS)
    half = (total - len(test)) // 2
    folds = [(_take(left, round(half * _SFT_SHARE)), _take(left, round(half * (1 - _SFT_SHARE)))) for _ in range(2)]
    _write(folder / "test.jsonl", test, "prompt", "chosen", "rejected")
    for fold, (answers, own) in enumerate(folds):
        _write(folder / f"fold{fold}" / "sft.jsonl", answers, "prompt", "chosen")
        _write(folder / f"fold{fold}" / "train.jsonl", own, "prompt", "chosen", "rejected")
        # The other fold's, without their answers: PPO holds out only prompts that its reward model has not seen.
        _write(folder / f"fold{fold}" / "prompts.jsonl", folds[1 - fold][1][:ppo_prompts], "prompt")


def _is_pair(row: Row) -> bool:
    return len({row["chosen"].strip(), row["rejected"].strip(), ""}) == 3


def _dialogues(rows: Iterable[Row]) -> list[list[Row]]:
    """The rows by their opening question, shuffled."""
    found: dict[str, list[Row]] = {}
    for row in rows:
        opening = _OPENING.findall(row["prompt"])[0]
        found.setdefault(" ".join(opening.casefold().split()), []).append(row)
    dialogues = [found[opening] for opening in sorted(found)]
    random.Random(0).shuffle(dialogues)
    return dialogues


def _take(dialogues: Iterator[list[Row]], at_least: int) -> list[Row]:
    rows: list[Row] = []
    while len(rows) < at_least and (dialogue := next(dialogues, None)):
        rows += dialogue
    return rows


def _write(path: Path, rows: list[Row], *columns: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({name: row[name] for name in columns}) + "\n" for row in rows))
