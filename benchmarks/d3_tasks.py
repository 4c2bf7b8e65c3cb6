"""The tasks that D3 is judged on. A seed draws a task's rows, its faults, its target and its test set."""

import argparse
import gzip
import json
import random
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

Row = dict[str, str]

STEPS = 200
_SPARE = 1.25  # rows beyond those steps', so that a longer run gets new ones
_TARGET_ROWS = 16
_TEST_PAIRS = 1000
_TEST_ANSWERS = 200


class Data(NamedTuple):
    train: list[Row]
    is_bad: list[bool]  # what an oracle would train last
    test: list[Row]
    target: list[Row] | None = None

    def write(self, folder: Path) -> None:
        for name in ("train", "test", "target"):
            (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in getattr(self, name) or ()))


class Task(NamedTuple):
    stage: str
    batch_size: int
    draw: Callable[[argparse.Namespace, random.Random, int], Data]

    def data(self, files: argparse.Namespace, seed: int) -> Data:
        return self.draw(files, random.Random(seed), round(_SPARE * STEPS * self.batch_size))

    def settings(self, folder: Path) -> dict[str, Any]:
        """For data that was written there."""
        return {
            "data_path": [str(folder / "train.jsonl"), str(folder / "test.jsonl")],
            "data_split": "0,1,0" if self.stage == "reward" else "1,0,0",
            "data_output_path": str(folder / "cache"),
            "per_device_train_batch_size": self.batch_size,
        }


def _spoilt(flipped: float, files: argparse.Namespace, draw: random.Random, count: int) -> Data:
    """Dolly's answer beats a copy in which a sixth of the words are another answer's."""
    rows = draw.sample(_dolly(files.dolly, 300), count + _TEST_PAIRS)
    others = [word for row in rows for word in row["chosen"].split()]

    def spoilt(text: str) -> str:
        words = text.split()
        for at in draw.sample(range(1, len(words) - 1), len(words) // 6):
            words[at] = draw.choice(others)
        return " ".join(words)

    return _with_flips([row | {"rejected": spoilt(row["chosen"])} for row in rows], draw, count, flipped)


def _flipped_style(files: argparse.Namespace, draw: random.Random, count: int) -> Data:
    """A person's words beat as many of a chatbot's."""
    replies = [row["rejected"].split() for row in _read(files.pairs)]
    replies = draw.sample([words for words in replies if len(words) >= 20], count + _TEST_PAIRS)
    pairs = []
    for row, reply in zip(draw.sample(_dolly(files.dolly, 300), len(replies)), replies, strict=True):
        words = row["chosen"].split()[:20]
        pairs.append(row | {"chosen": " ".join(words), "rejected": " ".join(reply[: len(words)])})
    return _with_flips(pairs, draw, count, 0.25)


def _with_flips(pairs: list[Row], draw: random.Random, count: int, share: float) -> Data:
    is_bad = _some(draw, count, share)
    train = [
        row | {"chosen": row["rejected"], "rejected": row["chosen"]} if bad else row
        for row, bad in zip(pairs, is_bad, strict=False)
    ]
    return Data(train, is_bad, pairs[count:])


def _people(files: argparse.Namespace, draw: random.Random, count: int) -> Data:
    """The labels of hh-rlhf's crowdworkers, as they are."""
    rows = {
        row["group"]: pair
        for row in _read(files.pairs)
        if sum(map(len, (pair := {name: row[name] for name in ("prompt", "chosen", "rejected")}).values())) <= 1200
    }
    pairs = draw.sample(list(rows.values()), count + _TEST_PAIRS)
    return Data(pairs[:count], [False] * count, pairs[count:])


def _blend(files: argparse.Namespace, draw: random.Random, count: int) -> Data:
    """Four sources in equal parts, judged on GSM8K."""
    share = count // 4
    maths = draw.sample(_answers(files.gsm8k, "question", "answer", 400), share + _TEST_ANSWERS + _TARGET_ROWS)
    sources = (
        _dolly(files.dolly, 400),
        _answers(files.mbpp, "text", "code", 400),
        _answers(files.pairs, "prompt", "chosen", 400),
    )
    train = maths[:share] + [row for source in sources for row in draw.sample(source, share)]
    return Data(train, [False] * share + [True] * 3 * share, maths[share:-_TARGET_ROWS], maths[-_TARGET_ROWS:])


def _junk(files: argparse.Namespace, draw: random.Random, count: int) -> Data:
    """A fifth of Dolly's answers are shuffled, stuck in a loop, or scraped debris."""

    def junk(text: str) -> str:
        words = text.split()
        shuffled = draw.sample(words, len(words))
        loop = (words[:3] * len(words))[: len(words)]
        debris = [draw.choice(("&nbsp;", "</div>", "|", f"{draw.getrandbits(16):x}", word.upper())) for word in words]
        return " ".join(draw.choice((shuffled, loop, debris[: len(words) // 2])))

    clean = _clean(files, draw, count)
    is_bad = _some(draw, count, 0.2)
    train = [
        row | {"chosen": junk(row["chosen"])} if bad else row for row, bad in zip(clean.train, is_bad, strict=False)
    ]
    return Data(train, is_bad, clean.test, clean.target)


def _clean(files: argparse.Namespace, draw: random.Random, count: int) -> Data:
    """Dolly as it is, with a target that is like all the rest."""
    end = count + _TARGET_ROWS
    rows = draw.sample(_dolly(files.dolly, 400), end + 2 * _TEST_ANSWERS)
    return Data(rows[:count], [False] * count, rows[end:], rows[count:end])


def _some(draw: random.Random, count: int, share: float) -> list[bool]:
    return [place < share * count for place in draw.sample(range(count), count)]


def _dolly(path: str, characters: int) -> list[Row]:
    """Those that come with no context. No answer is too short to spoil, or differs from its copy by spacing."""
    plain = {row["instruction"] for row in _read(path) if not row["context"]}
    rows = _answers(path, "instruction", "response", characters)
    split = ((row["prompt"], row["chosen"].split()) for row in rows if row["prompt"] in plain)
    return [{"prompt": prompt, "chosen": " ".join(words)} for prompt, words in split if len(words) >= 8]


def _answers(path: str, prompt: str, answer: str, characters: int) -> list[Row]:
    """The short rows, one for each prompt."""
    short = {row[prompt]: row[answer] for row in _read(path) if len(row[prompt]) + len(row[answer]) <= characters}
    return [{"prompt": key, "chosen": value} for key, value in short.items()]


@cache
def _read(path: str) -> list[dict[str, Any]]:
    with (gzip.open if Path(path).suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        return list(map(json.loads, file))


TASKS = {
    "flipped": Task("reward", 8, partial(_spoilt, 0.25)),
    "flipped_style": Task("reward", 8, _flipped_style),
    "unflipped": Task("reward", 8, partial(_spoilt, 0)),
    "people": Task("reward", 8, _people),
    "blend": Task("sft", 4, _blend),
    "junk": Task("sft", 4, _junk),
    "clean": Task("sft", 4, _clean),
}
