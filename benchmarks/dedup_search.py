"""The sentence layer's search: how its time grows with the rows, and its recall against brute force.

The vectors are those of real sentences, and beyond their count, blends of them with noise of their own covariance.
A tenth of the blends have a partner just above the threshold, where a pair is the hardest to find.
"""

import argparse
import gzip
import json
import random
import re
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from data_utils.dedup import config
from data_utils.dedup.kernels.buckets import keep_first
from data_utils.dedup.kernels.hashing import Array, joined
from data_utils.dedup.match import meanings
from data_utils.dedup.match.inverted_lists import NEIGHBOURS
from data_utils.dedup.match.neighbours import Neighbours
from data_utils.dedup.match.shuffle import decode, distinct, encode
from data_utils.dedup.runners import Runner, open_runner

COSINE = config.PRESETS["general"].cosine
_PIECE = 20_000
_QUERIES = 1500


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="*", help="JSON Lines or TSV files, whose sentences are embedded")
    parser.add_argument("--sentences", type=int, default=10_000, help="how many of them")
    parser.add_argument("--vectors", type=Path, help=".npy file that keeps their vectors for the next run")
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--workers", type=int, help="of a Dask cluster; their CPU time is not counted")
    arguments = parser.parse_args()
    if arguments.vectors and arguments.vectors.exists():
        real = np.load(arguments.vectors)
    elif arguments.texts:
        real = embedded(arguments.texts, arguments.sentences)
        if arguments.vectors:
            np.save(arguments.vectors, real)
    else:
        parser.error("give files of text, or --vectors from an earlier run")
    rng = np.random.default_rng(0)
    with open_runner(arguments.threads, arguments.workers, None) as runner:
        search(runner, real[:5000])  # compiles the kernels
        pairs, _ = search(runner, real)
        print(f"{len(real):,} real rows: {recall(real, pairs, np.arange(len(real)), rng)}", flush=True)
        before = None
        for size in arguments.sizes:
            vectors, kinds = corpus(real, size, rng)
            pairs, seconds = search(runner, vectors)
            print(f"{size:,} rows: {seconds[0]:.1f} s, {seconds[1]:.1f} s of CPU")
            if before:
                wall, cpu = seconds / before[1]
                print(f"  for {size / before[0]:g} times the rows: {wall:.1f} times the time, {cpu:.1f} times the CPU")
            before = size, seconds
            for name, rows in kinds.items():
                print(f"  {name} rows: {recall(vectors, pairs, np.flatnonzero(rows), rng)}", flush=True)
        for cosine in (0.9, 0.99):
            print(clusters(runner, real, cosine, rng), flush=True)


def embedded(paths: list[str], count: int) -> Array:
    """Of whole rows, so that a row's paraphrases stay together."""
    from data_utils.dedup.match.encoder import load_encoder  # slow to import

    rows = []
    for path in paths:
        with (gzip.open if path.endswith(".gz") else open)(path, "rt") as file:
            rows += [line.split("\t") if ".tsv" in path else list(json.loads(line).values()) for line in file]
    random.Random(0).shuffle(rows)
    texts = (text for row in rows for text in row if isinstance(text, str))
    sentences = (each for text in texts for each in re.split(r"(?<=[.!?])\s+|\n", text) if 20 <= len(each) <= 200)
    return load_encoder(config.ENGLISH_ENCODER).embed(list(dict.fromkeys(sentences))[:count], None)


def unit(vectors: Array) -> Array:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def noise(real: Array, count: int, rng: np.random.Generator) -> Array:
    return unit(sum(sign * real[rng.integers(len(real), size=count)].astype(np.float32) for sign in (1, -1, 1, -1)))


def turned(vectors: Array, towards: Array, cosines: Array | float) -> Array:
    towards = unit(towards - vectors * (towards * vectors).sum(axis=1, keepdims=True))
    return cosines * vectors + np.sqrt(1 - np.square(cosines)) * towards


def corpus(real: Array, size: int, rng: np.random.Generator) -> tuple[Array, dict[str, Array]]:
    """Shuffled vectors, and which of them are real (up to a third) or planted."""
    pieces = [real[: size // 3]]
    is_planted = np.zeros(size, bool)
    for start in range(len(pieces[0]), size, _PIECE):
        count = min(_PIECE, size - start)
        topics, asides = real[rng.integers(len(real), size=(2, count))].astype(np.float32)
        blends = unit(0.7 * topics + 0.4 * asides + 0.6 * noise(real, count, rng))
        planted = count // 20
        cosines = rng.uniform(COSINE, COSINE + 0.05, (planted, 1))
        blends[:planted] = turned(blends[planted : 2 * planted], noise(real, planted, rng), cosines)
        is_planted[start : start + planted] = True
        pieces.append(blends.astype(np.float16))
    order = rng.permutation(size)
    return np.concatenate(pieces)[order], {"real": order < len(pieces[0]), "planted": is_planted[order]}


def read(path: str, rows: Array) -> Array:
    return np.load(path, mmap_mode="r")[rows]


def searcher(runner: Runner, vectors: Array, folder: str) -> Callable[[Array], Array]:
    """Gives a round's sorted pairs among the kept rows."""
    np.save(path := f"{folder}/vectors.npy", vectors)
    neighbours = Neighbours(runner, folder, len(vectors), 0, lambda rows: partial(read, path, rows))
    return lambda kept: distinct(joined(neighbours.pairs(kept, COSINE - meanings.ACROSS_SCRIPTS), np.uint64))


def search(runner: Runner, vectors: Array) -> tuple[Array, Array]:
    """The pairs, and the wall and CPU seconds."""
    with tempfile.TemporaryDirectory() as folder:
        pairs_among = searcher(runner, vectors, folder)
        started = np.array([time.perf_counter(), time.process_time()])
        pairs = pairs_among(np.ones(len(vectors), bool))
        return pairs, np.array([time.perf_counter(), time.process_time()]) - started


def close_pairs(vectors: Array, queries: Array) -> Array:
    """By brute force: each query with every other row at the threshold or above."""
    asked = vectors[queries].astype(np.float32)
    found = [
        np.argwhere(asked @ vectors[start : start + _PIECE].astype(np.float32).T >= COSINE) + np.array([0, start])
        for start in range(0, len(vectors), _PIECE)
    ]
    at, others = np.concatenate(found).T
    return np.stack([queries[at], others], axis=1)[queries[at] != others]


def recall(vectors: Array, pairs: Array, rows: Array, rng: np.random.Generator) -> str:
    """Of a sample of rows. A row with more partners than a round gives is left to `clusters`."""
    true = close_pairs(vectors, rng.permutation(rows)[:_QUERIES])
    true = true[np.bincount(true[:, 0])[true[:, 0]] <= NEIGHBOURS]
    codes = distinct(encode(true.max(axis=1), true.min(axis=1)))
    return f"recall {np.isin(codes, pairs).mean():.4f} of {len(codes):,} pairs"


def clusters(runner: Runner, real: Array, cosine: float, rng: np.random.Generator) -> str:
    """Two tight clusters among the real rows: duplicates that should all go, and a template's rows with a few twins."""
    size = 10_000
    twins = size // 10
    centres = real[rng.integers(len(real), size=2)].astype(np.float32).repeat(size, axis=0)
    members = turned(centres, noise(real, 2 * size, rng), cosine**0.5)
    members[-twins:] = turned(members[size : size + twins], noise(real, twins, rng), 1 - (1 - cosine) / 4)
    labels = np.concatenate([np.zeros(size, int), np.arange(1, size - twins + 1), np.arange(1, twins + 1)])
    labels = np.concatenate([labels, size + np.arange(len(real))])
    order = rng.permutation(len(labels))
    labels = labels[order]
    kept = np.ones(len(labels), bool)
    rounds = []
    with tempfile.TemporaryDirectory() as folder:
        pairs_among = searcher(runner, np.concatenate([members.astype(np.float16), real])[order], folder)
        while True:
            started = time.process_time()
            if not len(pairs := decode(pairs_among(kept))):
                break
            rounds.append(f"{time.process_time() - started:.2f}")
            keep_first(pairs[labels[pairs[:, 0]] == labels[pairs[:, 1]]], kept)
    found = (~kept[labels != 0]).sum() / twins
    return (
        f"Clusters of {size:,} at a cosine of {cosine}: {kept[labels == 0].sum()} of the duplicates left, "
        f"recall {found:.4f} of the twins; rounds of {', '.join(rounds)} s of CPU"
    )


if __name__ == "__main__":
    main()
