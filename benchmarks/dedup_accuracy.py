"""Deduplication's accuracy: against brute force, and on problems with one number changed."""

import argparse
import json
import random
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from dedup_corpus import paws_rows, read_texts

from data_utils.dedup import DedupConfig, config, deduplicate, pipeline, runners, signature
from data_utils.dedup.kernels.token_sets import jaccard
from data_utils.dedup.match import lexical
from data_utils.dedup.match.buckets import Buckets
from data_utils.dedup.match.shuffle import collect, decode, distinct
from data_utils.dedup.rows.fields import Fields
from data_utils.dedup.rows.inputs import Entry, spooled
from data_utils.dedup.signature import Job

ALL_LAYERS = ",".join(config.LAYERS)
PARTS = ["brute_force", "gsm8k"]
_TOKEN = re.compile(r"[\u3400-\u9fff]|[^\W_\u3400-\u9fff]+")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--english", help="JSON Lines of text, such as a sample of C4")
    parser.add_argument("--paws", type=Path, help="folder of zh.tsv")
    parser.add_argument("--gsm8k", nargs="+", help="its files")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    for part in arguments.parts:
        globals()[part](arguments)


def removals(inputs: list[Any], **settings: Any) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        deduplicate(DedupConfig(inputs=inputs, output=f"{folder}/out.jsonl", removed=f"{folder}/log.jsonl", **settings))
        return [json.loads(line) for line in Path(folder, "log.jsonl").read_text().splitlines()]


def job_of(texts: Iterable[str], folder: str) -> Job:
    rules, runner = signature.Rules(config.PRESETS["general"], ("document",)), runners.Runner()
    blocks = list(spooled((Entry(Fields(prompt=text, kind=0)) for text in texts), "texts", folder))
    return pipeline.make_job(rules, runner, folder, signature.make_shards(blocks, rules, runner, folder))


def rates(found: set[Any], true: set[Any]) -> str:
    precision, recall = len(found & true) / len(found), len(found & true) / len(true)
    return f"precision {precision:.4f}, recall {recall:.4f}, F1 {2 / (1 / precision + 1 / recall):.4f}"


def brute_force(arguments: argparse.Namespace) -> None:
    """Real texts and edited copies. Both sides get the texts as bare tokens, so that they count the same shingles."""
    rng, chinese = random.Random(0), list(dict.fromkeys(row[1] for row in paws_rows(arguments.paws, "zh")))
    sources = {
        "English": read_texts(arguments.english),
        "Chinese": ["".join(rng.sample(chinese, rng.randint(2, 15))) for _ in range(1000)],
    }
    for language, originals in sources.items():
        rows = [_TOKEN.findall(text.casefold()) for text in originals]
        pool = [token for row in rows for token in row]
        for row in rows * 3:
            copy = list(row)
            for _ in range(round(rng.uniform(0, 0.05) * len(row))):  # a substitution, an insertion or a deletion
                at, (removed, added) = rng.randrange(len(copy)), rng.choice([(1, 1), (0, 1), (1, 0)])
                copy[at : at + removed] = rng.choices(pool, k=added)
            rows.append(copy)
        sets, holders = [{tuple(row[at : at + 5]) for at in range(len(row) - 4)} for row in rows], defaultdict(list)
        for number, own in enumerate(sets):
            for shingle in own:
                holders[shingle].append(number)
        shared = Counter(pair for numbers in holders.values() for pair in combinations(numbers, 2))
        true = {(b, a) for (a, b), count in shared.items() if count / (len(sets[a]) + len(sets[b]) - count) >= 0.8}
        with tempfile.TemporaryDirectory() as folder:
            job, everyone = job_of(map(" ".join, rows), folder), np.ones(len(rows), bool)
            [check] = lexical.near_copy_checks(job, everyone)
            spills = [each.url for table in check.tables for each in Buckets(job, table, everyone).pairs(everyone)]
            pairs = decode(distinct(collect(spills, range(len(job.shards.shards)))))
            tokens = job.shards.gather(np.arange(len(rows)))
            bodies = np.split(tokens.tokens, np.cumsum(tokens.lengths()))
            verified = {(a, b) for a, b in pairs.tolist() if jaccard(bodies[a], bodies[b])[0] >= 0.8}
            accepted = set(map(tuple, pairs[check.verify(pairs) > 0].tolist()))
        print(f"{language}, {len(true):,} pairs. Verified by Jaccard: {rates(verified, true)}.")
        print(f"  Judged on their differences too: {rates(accepted, true)}.", flush=True)


def gsm8k(arguments: argparse.Namespace) -> None:
    """Its questions, and a thousand of them again with one number changed."""
    questions = [text for path in arguments.gsm8k for text in read_texts(path, "question")]
    questions += [
        re.sub(r"\d+", lambda number: str(int(number[0]) + 1), text, count=1)
        for text in questions[:1000]
        if re.search(r"\d", text)
    ]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "all.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in questions))
        log = removals([f"{folder}/all.jsonl"], layers=ALL_LAYERS)
    numbers = [sorted(re.findall(r"\d+", text)) for text in questions]
    for action in ("removed", "cut"):
        lines = [line for line in log if line["action"] == action]
        wrong = sum(numbers[line["row"]] != numbers[line["kept_row"]] for line in lines)
        print(
            f"GSM8K, {len(questions):,} questions: {len(lines)} {action}, {wrong} for one with other numbers",
            flush=True,
        )


if __name__ == "__main__":
    main()
