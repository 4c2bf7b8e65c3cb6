"""What `--against` finds of planted evaluation items, what it removes wrongly, and what share of a run it takes.

The thresholds were chosen on the even items (`--half 0`). To compare with another release, run this file with that
release on the PYTHONPATH: it uses only the public API.
"""

import argparse
import html
import json
import random
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dedup_corpus import read_rows, read_texts, write_corpus

from data_utils.dedup import DedupConfig, deduplicate

Row = dict[str, Any]
PARTS = ["gsm8k", "short", "code", "chinese", "splits", "speed"]
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
_SENTENCE_END = re.compile(r"(?<=[.?!])\s+")
_SMALL_NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
_OTHER_WORDS = ["roughly", "simply", "usual", "entire", "nearby", "various", "certain", "whole"]
_SHOTS = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", nargs=2, metavar=("TRAIN", "TEST"), required=True)
    parser.add_argument("--english", required=True, help="JSON Lines of text, such as a sample of C4")
    parser.add_argument("--dolly", required=True)
    parser.add_argument("--mbpp", required=True)
    parser.add_argument("--hh", required=True, help="pairs of hh-rlhf")
    parser.add_argument("--chinese", required=True, help="zh.tsv of PAWS-X")
    parser.add_argument("--half", type=int, choices=(0, 1), default=1, help="the items that are planted")
    parser.add_argument("--megabytes", type=int, default=1000, help="of the corpus that is timed")
    parser.add_argument("--show", type=int, default=0, help="print this many misses and removals of each kind")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    for part in arguments.parts:
        globals()[part](arguments)


def write_rows(path: Path, rows: list[Row]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def removals(rows: list[Row], items: list[Row]) -> dict[int, Row]:
    """The log's line for each row that goes for an item. No layer but `url` runs, so none is credited."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        files: Row = {"output": folder / "out.jsonl", "removed": folder / "log.jsonl"}
        files |= {"inputs": write_rows(folder / "in.jsonl", rows), "against": write_rows(folder / "eval.jsonl", items)}
        deduplicate(DedupConfig(**files, layers="url", threads=1))
        return {line["row"]: line for line in read_rows(str(files["removed"])) if line["layer"] == "against"}


def plant(arguments: argparse.Namespace, kind: str, items: list[Row], make: Callable[[Row], str | Row | None]) -> None:
    """Every item is in the evaluation set, and half are planted. One counts as found only if the log names it."""
    made = {number: make(items[number]) for number in range(arguments.half, len(items), 2)}
    numbers = [number for number, row in made.items() if row]
    rows = [row if isinstance(row, dict) else {"text": row} for row in made.values() if row]
    log = removals(rows, items)
    missed = [
        row for row, number in enumerate(numbers) if row not in log or items[log[row]["against_row"]] != items[number]
    ]
    found = len(rows) - len(missed)
    print(f"{kind}: {found:,} of {len(rows):,} found ({found / len(rows):.1%}); {len(log):,} removed", flush=True)
    for row in missed[: arguments.show]:
        print(f"  item: {items[numbers[row]]}\n  row: {rows[row]}\n  log: {log.get(row)}")


def count_removed(arguments: argparse.Namespace, kind: str, rows: list[Row], items: list[Row]) -> None:
    log = removals(rows, items)
    print(f"{kind}: {len(log):,} of {len(rows):,} removed ({len(log) / len(rows):.2%})", flush=True)
    for line in random.Random(0).sample(list(log.values()), min(arguments.show, len(log))):
        print(f"  item: {items[line['against_row']]}\n  row: {rows[line['row']]}\n  log: {line}")


def page_maker(arguments: argparse.Namespace) -> Callable[[str], str]:
    """Puts a text between the starts of two web pages."""
    rng = random.Random(0)
    pages = [text[:1000] for text in read_texts(arguments.english)]
    return lambda text: f"{rng.choice(pages)}\n{text}\n{rng.choice(pages)}"


def without_annotations(solution: str) -> str:
    return re.sub(r"<<.*?>>|\n#### .*", "", solution)


def with_words_changed(text: str, count: int) -> str:
    words = text.split()
    rng = random.Random(text)
    plain = [at for at, word in enumerate(words) if word.isalpha() and word.islower() and len(word) > 3]
    for at in rng.sample(plain, min(count, len(plain))):
        words[at] = rng.choice(_OTHER_WORDS)
    return " ".join(words)


def with_last_sentence(question: str, reword: Callable[[str], str]) -> str | None:
    *others, last = _SENTENCE_END.split(question.strip())
    return " ".join([*others, reword(last)]) if others else None


def reordered(sentence: str) -> str:
    """Its halves swapped, under another opening, and with every fourth word that is no number left out."""
    words = [word for at, word in enumerate(sentence.rstrip("?.").split()) if at % 4 != 1 or _NUMBER.search(word)]
    return f"Please work out, {' '.join(words[len(words) // 2 :])}, {' '.join(words[: len(words) // 2])}."


def with_other_numbers(text: str, count: int = 0) -> str | None:
    changed = re.sub(r"\d+", lambda number: str(int(number[0]) * 7 + 106), text, count=count)
    return changed if changed != text else None


def gsm8k(arguments: argparse.Namespace) -> None:
    train, test = map(read_rows, arguments.gsm8k)
    page = page_maker(arguments)

    def numbers_as(form: str) -> Callable[[Row], str]:
        return lambda item: _NUMBER.sub(lambda number: form.format(number[0]), item["question"])

    def spelled(number: re.Match[str]) -> str:
        value = int(number[0])
        return _SMALL_NUMBERS[value] if value <= 10 else f"{value:,}"

    def replaced(item: Row) -> str | None:
        return with_last_sentence(item["question"], lambda _: "Work out the result, and explain each step.")

    kinds: dict[str, Callable[[Row], str | Row | None]] = {
        "Each number as $16$": numbers_as("${}$"),
        "The last sentence replaced, with the same solution": lambda item: (
            (question := replaced(item)) and item | {"question": question}
        ),
        "The solution alone": lambda item: item["answer"],
        "The solution without annotations, in a page": lambda item: page(without_annotations(item["answer"])),
        "The solution as the answer to another prompt": lambda item: item | {"question": "Show me a worked example."},
        "The question in a page": lambda item: page(item["question"]),
        "The question in a system prompt": lambda item: {
            "system": item["question"],
            "prompt": "Go",
            "completion": "No",
        },
        "LaTeX, in a page": lambda item: page(numbers_as(r"\(\mathbf{{{}}}\)")(item)),
        "Bold numbers, in a page": lambda item: page(numbers_as("**{}**")(item)),
        "HTML, in a page": lambda item: page(
            re.sub(r"(?<![\w#])\d+(?:[.,]\d+)*", r'<span class="n">\g<0></span>', html.escape(item["question"]))
        ),
        "Number words and separators, in a page": lambda item: page(
            re.sub(r"(?<![\w.,])\d+\b(?![.,]\d)", spelled, item["question"])
        ),
        "Three words changed, no solution, in a page": lambda item: page(with_words_changed(item["question"], 3)),
        "The last sentence reordered, no solution": lambda item: with_last_sentence(item["question"], reordered),
        "The last sentence replaced, no solution": replaced,
    }
    for kind, make in kinds.items():
        plant(arguments, kind, test, make)

    shots = "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in train[:_SHOTS])

    def prompted(rows: list[Row]) -> list[Row]:
        return [row | {"question": f"{shots}Question: {row['question']}\nAnswer:"} for row in rows]

    bare = slice(len(shots) + len("Question: "), -len("\nAnswer:"))
    plant(arguments, "Items under a few-shot preamble", prompted(test), lambda item: page(item["question"][bare]))
    count_removed(arguments, "Training rows", train, test)
    count_removed(arguments, "Training rows under the items' preamble", prompted(train), prompted(test))
    half = test[arguments.half :: 2]
    for kind, count in (("every number", 0), ("one number", 1)):
        others = [{"text": text} for item in half if (text := with_other_numbers(item["question"], count))]
        count_removed(arguments, f"Questions with {kind} changed", others, test)


def short(arguments: argparse.Namespace) -> None:
    """GSM8K has no question this short, so these are its last sentences, and Dolly's questions."""
    page = page_maker(arguments)
    endings = [
        {"question": _SENTENCE_END.split(row["question"].strip())[-1], "answer": row["answer"]}
        for row in read_rows(arguments.gsm8k[1])
    ]
    sources = {
        "GSM8K": endings,
        "GSM8K, the result only": [row | {"answer": row["answer"].split("#### ")[1]} for row in endings],
        "Dolly": [
            {"question": row["instruction"], "answer": row["response"]}
            for row in read_rows(arguments.dolly)
            if not row["context"]
        ],
    }
    for name, rows in sources.items():
        items = [row for row in rows if 6 <= len(row["question"].split()) <= 11]
        kind = f"A question of 6 to 11 words with its answer, in a page ({name})"
        plant(arguments, kind, items, lambda item: page(f"{item['question']} {item['answer']}"))
        count_removed(arguments, "  Without its answer", [{"text": page(row["question"])} for row in items], items)


def code(arguments: argparse.Namespace) -> None:
    items = read_rows(arguments.mbpp)
    page = page_maker(arguments)
    plant(arguments, "MBPP's task and code, in a page", items, lambda item: page(f"{item['text']}\n{item['code']}"))
    plant(arguments, "MBPP's code alone, in a page", items, lambda item: page(f"```python\n{item['code']}\n```"))
    plant(arguments, "MBPP's tests alone, in a page", items, lambda item: page("\n".join(item["test_list"])))


def chinese(arguments: argparse.Namespace) -> None:
    lines = [line.split("\t") for line in Path(arguments.chinese).read_text().splitlines()[1:]]
    sentences = list({line[1][:8]: line[1] for line in lines if len(line[1]) > 20}.values())
    items = [{"question": text} for text in sentences[:1000]]
    rng = random.Random(0)
    others = [f"\u3002{text[::-1]}\u3002" for text in sentences[1000:]]  # backwards, as some paraphrase an item
    plant(arguments, "Chinese, in a page", items, lambda item: item["question"].join(rng.sample(others, 2)))


def splits(arguments: argparse.Namespace) -> None:
    """A fifth of a set is held out. Some of its rows do recur in the rest, so read them with --show."""
    for name in ("dolly", "hh", "mbpp", "english"):
        rows = read_rows(getattr(arguments, name))
        rest = [row for number, row in enumerate(rows) if number % 5 != arguments.half]
        count_removed(arguments, f"{name} against a fifth of itself", rest, rows[arguments.half :: 5])


def speed(arguments: argparse.Namespace) -> None:
    """On one thread. The large set is generated like the corpus, from other draws of the same words."""
    sample = read_texts(arguments.english)
    words = " ".join(sample).split()
    rng = random.Random(0)
    large = [
        {"question": " ".join(rng.choices(words, k=50)), "answer": " ".join(rng.choices(words, k=50))}
        for _ in range(100_000)
    ]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        corpus = write_corpus(folder / "in.jsonl", sample, arguments.megabytes)
        removals(large[:10], large[:10])  # compiles
        for kind, items in (("GSM8K's test set", read_rows(arguments.gsm8k[1])), ("100,000 items", large)):
            files: Row = {"inputs": corpus, "against": write_rows(folder / "eval.jsonl", items)}
            started = time.process_time()
            summary = deduplicate(DedupConfig(**files, output=f"{folder}/out.jsonl", overwrite=True, threads=1))
            share = summary["layers"]["against"]["seconds"] / summary["seconds"]
            print(f"{kind}: {share:.1%} of a run of {time.process_time() - started:.1f} CPU seconds", flush=True)


if __name__ == "__main__":
    main()
