"""SimHash with pretrained word vectors, beside TF-IDF SimHash and MinHash: candidates, removals and cost."""

import argparse
import csv
import json
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np
from dedup_accuracy import job_of, paws_rows, removals
from dedup_corpus import read_texts

from data_utils.dedup import config
from data_utils.dedup.match import lexical
from data_utils.dedup.match.buckets import KeyTable
from data_utils.dedup.match.encoder import load_encoder
from data_utils.dedup.match.word_vectors import word_vector_table
from data_utils.dedup.signature import Job

Pairs = set[tuple[int, ...]]


class Labelled(NamedTuple):
    name: str
    texts: list[str]
    duplicates: Pairs
    different: Pairs | None = None  # where the other pairs have no label


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--english", required=True, help="JSON Lines of text, such as a sample of C4")
    parser.add_argument("--paws", type=Path, required=True, help="folder of en.tsv")
    parser.add_argument("--citations", type=Path, required=True, help="folder of records.csv and duplicates.csv")
    arguments = parser.parse_args()
    started = time.process_time()
    load_encoder(config.ENGLISH_ENCODER)
    print(f"Importing and loading the encoder: {started:.1f} and {time.process_time() - started:.1f} s of CPU")
    english = read_texts(arguments.english)
    for labelled in (paws(arguments.paws), citations(arguments.citations), *planted(english)):
        print(f"{labelled.name}: {len(labelled.texts):,} rows, {len(labelled.duplicates):,} pairs of duplicates")
        compare(labelled)
    cost(english)


def paws(folder: Path) -> Labelled:
    rows = [row for row in paws_rows(folder, "en") if row[1] != row[2]]
    texts = list(dict.fromkeys(text for row in rows for text in row[1:3]))
    numbers = {text: number for number, text in enumerate(texts)}
    same, different = (
        {tuple(sorted(map(numbers.__getitem__, row[1:3]))) for row in rows if row[3] == label} for label in "10"
    )
    return Labelled("PAWS", texts, same, different)


def citations(folder: Path) -> Labelled:
    """As plain text, since the records preset has no SimHash."""
    with (folder / "records.csv").open() as file:
        rows = list(csv.DictReader(file))
    numbers = {row["ID"]: number for number, row in enumerate(rows)}
    with (folder / "duplicates.csv").open() as file:
        groups = [sorted(numbers[name] for name in row["merged_ids"].split(";")) for row in csv.DictReader(file)]
    texts = [" ".join(row[name] for name in ("title", "author", "year", "journal")) for row in rows]
    return Labelled("Citations", texts, {pair for group in groups for pair in combinations(group, 2)})


def planted(texts: list[str]) -> Iterator[Labelled]:
    """A word's synonym is its nearest among the very vectors that are hashed, which is the method's best case."""
    words, vectors = load_encoder(config.ENGLISH_ENCODER).word_vectors()
    vectors = vectors - vectors.mean(axis=0)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    used = {word for text in texts for word in text.split(" ") if word.isalpha()}
    known = np.flatnonzero([word in used for word in words])
    synonyms = {}
    for some in np.array_split(known, 20):
        scores = vectors[some] @ vectors.T
        scores[np.arange(len(some)), some] = -1
        synonyms |= {words[own]: words[other] for own, other in zip(some, scores.argmax(axis=1), strict=True)}
    pool = [word for text in texts for word in text.split(" ") if word in synonyms]
    for kind in ("synonyms", "random words"):
        for share in (0.01, 0.03, 0.1):
            rng = random.Random(0)
            copies = []
            for text in texts:
                copy = text.split(" ")
                places = [at for at, word in enumerate(copy) if word in synonyms]
                for at in rng.sample(places, min(max(round(share * len(copy)), 1), len(places))):
                    copy[at] = synonyms[copy[at]] if kind == "synonyms" else rng.choice(pool)
                copies.append(" ".join(copy))
            yield Labelled(
                f"{share:.0%} {kind}", texts + copies, {(row, row + len(texts)) for row in range(len(texts))}
            )


def tables_of(job: Job) -> dict[str, KeyTable]:
    return {
        "MinHash": lexical.MINHASH,
        "TF-IDF SimHash": lexical.simhash_table(job.rules.preset.hamming),
        "word vectors": word_vector_table(replace(job, rules=job.rules._replace(encoder=config.ENGLISH_ENCODER))),
    }


def proposed(job: Job, table: KeyTable) -> Pairs:
    buckets = defaultdict(list)
    for shard, rows in job.shards:
        found = table.keys(shard.open(), np.arange(shard.rows), job.rules, job.statistics)
        for key, row, distance in zip(*(array.tolist() for array in found), strict=True):
            buckets[key >> table.shift].append((row + rows.start, key, distance))
    return {
        (one[0], other[0])
        for members in buckets.values()
        for one, other in combinations(members, 2)
        if one[0] != other[0] and (one[1] ^ other[1]).bit_count() <= max(one[2], other[2])
    }


def rates(found: Pairs, labelled: Labelled) -> str:
    right = len(found & labelled.duplicates)
    wrong = len(found) - right if labelled.different is None else len(found & labelled.different)
    precision = right / max(right + wrong, 1)
    return f"{len(found):,} pairs, recall {right / len(labelled.duplicates):.3f}, precision {precision:.3f}"


def compare(labelled: Labelled) -> None:
    with tempfile.TemporaryDirectory() as folder:
        job = job_of(labelled.texts, folder)
        found = {name: proposed(job, table) for name, table in tables_of(job).items()}
        found["only word vectors"] = found["word vectors"] - found["MinHash"] - found["TF-IDF SimHash"]
        for name, pairs in found.items():
            print(f"  candidates by {name}: {rates(pairs, labelled)}")
        path = Path(folder, "rows.jsonl")
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in labelled.texts))
        for methods in ("none", "word_vectors"):
            pairs = {(line["kept_row"], line["row"]) for line in removals([path], layers="document", methods=methods)}
            print(f"  removals with --methods {methods}: {rates(pairs, labelled)}", flush=True)


def cost(texts: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        job = job_of(texts * 10, folder)
        for name, table in tables_of(job).items():
            started = time.process_time()
            for shard, _ in job.shards:
                table.keys(shard.open(), np.arange(shard.rows), job.rules, job.statistics)
            speed = 10 * sum(len(text.encode()) for text in texts) / (time.process_time() - started)
            print(f"Keys by {name}: {speed / 1e6:,.0f} MB a second of CPU")


if __name__ == "__main__":
    main()
