"""The records preset on labelled citations. Its limits are chosen on half of the clusters, and reported on the rest."""

import argparse
import csv
import hashlib
import json
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import combinations, product
from pathlib import Path
from typing import Any
from unittest.mock import patch

from data_utils.dedup import DedupConfig, deduplicate
from data_utils.dedup.kernels import records
from data_utils.dedup.kernels.citations import Limits

Row = dict[str, str]
Pair = tuple[str, str]  # the ids of an earlier and a later record

FOUR = ["title", "author", "year", "journal"]
COLUMNS = {"four columns": FOUR, "seven columns": [*FOUR, "volume", "number", "pages"], "no --text_column": None}
GRID = [0.3, 0.4, 0.5, 0.6, 0.7], [0.7, 0.8, 0.85, 0.9, 0.95], [0.3, 0.4, 0.5, 0.6, 0.7]  # by the fields of Limits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("citations", type=Path, help="folder of bib-dedupe's records.csv and duplicates.csv")
    folder = parser.parse_args().citations
    rows = read_csv(folder / "records.csv")
    clusters = {row["ID"]: row["ID"] for row in rows}
    for group in (row["merged_ids"].split(";") for row in read_csv(folder / "duplicates.csv")):
        clusters |= dict.fromkeys(group, min(group))
    held_out = {name for name, cluster in clusters.items() if hashlib.sha256(cluster.encode()).digest()[0] % 2}

    limits = choose([row for row in rows if row["ID"] not in held_out], clusters)
    print(f"Chosen on {len(rows) - len(held_out):,} records: {limits}. The product has {records.LIMITS}.")
    true = pairs_of(rows, clusters)
    joined = [{"ID": row["ID"], "text": "\n".join(row[name] for name in FOUR)} for row in rows]
    runs = {name: found_pairs(rows, columns, limits) for name, columns in COLUMNS.items()}
    for name, found in (runs | {"one joined text": found_pairs(joined, None, limits)}).items():
        # All records are in the run, so that a held-out one can be taken for any other.
        later = ({pair for pair in pairs if pair[1] in held_out} for pairs in (found, true))
        print(f"{name}. Held out: {described(*later)}. All: {described(found, true)}.", flush=True)


def read_csv(path: Path) -> list[Row]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def choose(rows: Sequence[Row], clusters: dict[str, str]) -> Limits:
    """By the sum of F1 with and without volume and pages. Of equals, the strictest wins."""
    true = pairs_of(rows, clusters)

    def merit(limits: Limits) -> tuple[float, Limits]:
        return sum(rates(found_pairs(rows, columns, limits), true)[2] for columns in (FOUR, None)), limits

    return max((Limits(*shares) for shares in product(*GRID)), key=merit)


def found_pairs(rows: Sequence[Row], columns: list[str] | None, limits: Limits) -> set[Pair]:
    with tempfile.TemporaryDirectory() as folder, patch.object(records, "LIMITS", limits):
        source = Path(folder, "records.csv")
        with source.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([list(rows[0]), *(row.values() for row in rows)])
        log = Path(folder, "log.jsonl")
        settings: dict[str, Any] = {"preset": "records", "text_column": columns, "threads": 1}
        deduplicate(DedupConfig(inputs=[str(source)], output=f"{folder}/out.jsonl", removed=str(log), **settings))
        keepers = {line["row"]: line["kept_row"] for line in map(json.loads, log.read_text().splitlines())}
    return pairs_of(rows, {row["ID"]: str(keepers.get(number, number)) for number, row in enumerate(rows)})


def pairs_of(rows: Iterable[Row], clusters: dict[str, str]) -> set[Pair]:
    members = defaultdict(list)
    for row in rows:
        members[clusters[row["ID"]]].append(row["ID"])
    return {pair for names in members.values() for pair in combinations(names, 2)}


def rates(found: set[Pair], true: set[Pair]) -> tuple[float, float, float]:
    """Precision, recall and F1."""
    right = len(found & true)
    return right / max(len(found), 1), right / len(true), 2 * right / (len(found) + len(true))


def described(found: set[Pair], true: set[Pair]) -> str:
    precision, recall, f1 = rates(found, true)
    return f"precision {precision:.3f}, recall {recall:.3f}, F1 {f1:.3f} of {len(true)} pairs"


if __name__ == "__main__":
    main()
