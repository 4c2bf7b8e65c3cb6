"""Generates documents of any total size from the words of a real sample, with duplicates planted in them."""

import gzip
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

_REMEMBERED = 20_000


def read_rows(path: str | Path) -> list[dict[str, Any]]:
    with (gzip.open if str(path).endswith(".gz") else open)(path, "rt") as file:
        return list(map(json.loads, file))


def read_texts(path: str, column: str = "text") -> list[str]:
    return [row[column] for row in read_rows(path)]


def paws_rows(folder: Path, language: str) -> list[list[str]]:
    rows = [line.split("\t") for line in (folder / f"{language}.tsv").read_text().splitlines()[1:]]
    return [row for row in rows if "NS" not in row[1:3]]


def documents(sample: list[str], seed: int) -> Iterator[str]:
    """Words and lengths are drawn as the sample has them. 5% are copies, 10% near-copies, and 5% quote another."""
    rng = np.random.default_rng(seed)
    words = np.array([word for text in sample for word in text.replace("\n", "\n ").split(" ") if word], object)
    lengths, earlier = [len(text.split()) for text in sample], []
    while True:
        own, draw = words[rng.integers(len(words), size=lengths[rng.integers(len(lengths))])], rng.random()
        other = earlier[rng.integers(len(earlier))] if earlier else own
        if draw < 0.05:
            own = other
        elif draw < 0.15:
            own = other.copy()
            own[rng.integers(len(own), size=len(own) // 100 + 1)] = words[rng.integers(len(words))]
        elif draw < 0.20:
            own = np.concatenate([own[: len(own) // 2], other[:120], own[len(own) // 2 :]])
        if len(earlier) < _REMEMBERED:
            earlier.append(own)
        else:
            earlier[rng.integers(_REMEMBERED)] = own
        yield " ".join(own)


def write_corpus(path: Path, sample: list[str], megabytes: int) -> Path:
    with path.open("wb") as file:
        for number, text in enumerate(documents(sample, seed=0)):
            file.write(json.dumps({"id": number, "text": text}, ensure_ascii=False).encode() + b"\n")
            if file.tell() >= megabytes * 10**6:
                break
    return path
