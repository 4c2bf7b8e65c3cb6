"""Deduplication's accuracy: against brute force, and on public labelled sets."""

import argparse
import csv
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
from dedup_corpus import read_texts

from data_utils.dedup import DedupConfig, config, deduplicate, pipeline, runners, signature
from data_utils.dedup.kernels import similarity
from data_utils.dedup.match import lexical
from data_utils.dedup.match.shuffle import decode, distinct
from data_utils.dedup.rows.fields import Fields
from data_utils.dedup.rows.inputs import Entry, spooled
from data_utils.dedup.signature import Job

ALL_LAYERS = ",".join(config.LAYERS)
PARTS = ["brute_force", "citations", "gsm8k", "mbpp", "translations", "paws"]
_TOKEN = re.compile(r"[\u3400-\u9fff]|[^\W_\u3400-\u9fff]+")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--english", help="JSON Lines of text, such as a sample of C4")
    parser.add_argument("--paws", type=Path, help="folder of en.tsv and zh.tsv")
    parser.add_argument("--citations", type=Path, help="folder of records.csv and duplicates.csv")
    parser.add_argument("--gsm8k", nargs="+", help="its files")
    parser.add_argument("--mbpp", help="its JSON Lines file")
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


def paws_rows(folder: Path, language: str) -> list[list[str]]:
    rows = [line.split("\t") for line in (folder / f"{language}.tsv").read_text().splitlines()[1:]]
    return [row for row in rows if "NS" not in row[1:3]]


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
            pairs = decode(distinct(np.concatenate(list(check.candidates(everyone, False)))))
            tokens = job.shards.gather(np.arange(len(rows)))
            bodies = np.split(tokens.tokens, np.cumsum(tokens.lengths()))
            verified = {(a, b) for a, b in pairs.tolist() if similarity.jaccard(bodies[a], bodies[b])[0] >= 0.8}
            accepted = set(map(tuple, pairs[check.verify(pairs) > 0].tolist()))
        print(f"{language}, {len(true):,} pairs. Verified by Jaccard: {rates(verified, true)}.")
        print(f"  With the guards and partial copies: {rates(accepted, true)}.", flush=True)


def citations(arguments: argparse.Namespace) -> None:
    with (arguments.citations / "records.csv").open() as file:
        numbers = {row["ID"]: number for number, row in enumerate(csv.DictReader(file))}
    with (arguments.citations / "duplicates.csv").open() as file:
        groups = [sorted(map(numbers.__getitem__, row["merged_ids"].split(";"))) for row in csv.DictReader(file)]
    clusters = defaultdict(list)
    columns = ["title", "author", "year", "journal"]
    for line in removals([arguments.citations / "records.csv"], preset="records", text_column=columns):
        clusters[line["kept_row"]].append(line["row"])
    found = {pair for kept, others in clusters.items() for pair in combinations([kept, *others], 2)}
    print("Citations:", rates(found, {pair for group in groups for pair in combinations(group, 2)}), flush=True)


def paws(arguments: argparse.Namespace) -> None:
    """Each pair is a run of its own, through all five layers. A cut counts as a removal."""
    for language in ("en", "zh"):
        rows = paws_rows(arguments.paws, language)
        with tempfile.TemporaryDirectory() as folder:
            path, merged = Path(folder, "pair.jsonl"), []
            for row in rows:
                path.write_text("".join(json.dumps({"text": text}) + "\n" for text in row[1:3]))
                merged.append(bool(removals([path], layers=ALL_LAYERS, multilingual=language == "zh", threads=1)))
        found, labels = np.array(merged), np.array([row[3] == "1" for row in rows])
        for start in (0, 2000)[: 1 + (len(rows) > 2000)]:
            wrong, right = (found[start:][labels[start:] == label].mean() for label in (False, True))
            print(
                f"PAWS {language}, from row {start}: {wrong:.1%} of other meanings go, {right:.1%} of paraphrases",
                flush=True,
            )


def translations(arguments: argparse.Namespace) -> None:
    """PAWS-X's sentences, beside the English that they were translated from."""
    english = {row[0]: row[1] for row in paws_rows(arguments.paws, "en")}
    pairs = {english[row[0]]: row[1] for row in paws_rows(arguments.paws, "zh")[:500]}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "both.jsonl").write_text(
            "".join(json.dumps({"text": text}) + "\n" for text in [*pairs, *pairs.values()])
        )
        log = removals([f"{folder}/both.jsonl"], layers=ALL_LAYERS, multilingual=True)
    across = [line for line in log if line["kept_row"] < len(pairs) <= line["row"]]
    own = sum(line["row"] - line["kept_row"] == len(pairs) for line in across)
    print(
        f"Translations: of {len(pairs)}, {own} went for their original and {len(across) - own} for another", flush=True
    )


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


def mbpp(arguments: argparse.Namespace) -> None:
    """Programming tasks that differ in a word or two. It has no labels, so these are counts only."""
    tasks = read_texts(arguments.mbpp)
    for preset in ("general", "technical"):
        counts = Counter(line["layer"] for line in removals([arguments.mbpp], layers=ALL_LAYERS, preset=preset))
        print(f"MBPP, {len(tasks)} tasks, {preset}: {dict(counts)}", flush=True)


if __name__ == "__main__":
    main()
