"""The sentence layer on labelled pairs, through all five layers, with each of its methods on and off.

PAWS has human labels. `dedup_sentence_labels.json` is model-labelled, and holds row numbers only: a random sample of
MBPP's tasks and Dolly's instructions whose MiniLM cosine is at least 0.85 and 0.82, and Dolly's rows with like
instructions and a short answer. Two are the same if one answer serves both and neither adds a condition.
The templates and the restated answers are labelled by the way they are made.
"""

import argparse
import json
import re
import tempfile
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

from dedup_corpus import paws_rows, read_rows

from data_utils.dedup import DedupConfig, config, deduplicate

ALL_LAYERS = ",".join(config.LAYERS)
METHODS = ["none", *(method for method, layer in config.METHODS.items() if layer == "sentence")]
LABELS = Path(__file__).with_name("dedup_sentence_labels.json")
PAWS_DEVELOPMENT = {"en": 4000, "zh": 1000}  # the first rows, on which the guards were tuned
TEMPLATES = [
    "Write a short poem about {}.",
    "What should a beginner know about {}?",
    "Write a friendly and well structured article of about five paragraphs for curious readers who know nothing at all "
    "about {} and who would like to hear of its history and of what people think of it today",
    "You write for a family magazine. Keep the tone warm and the sentences short. The subject is {}. End with a tip.",
]
SUBJECTS = [
    "Paris Rome Oslo Lisbon Vienna Prague Madrid Berlin Dublin Athens",
    "paris rome oslo lisbon vienna prague madrid berlin dublin athens",
    "gravity inflation photosynthesis democracy chess jazz magnetism electricity taxation evolution",
    "cats dogs rabbits horses sheep goats frogs toads crocodiles alligators",
]
Row = dict[str, str]


class Pair(NamedTuple):
    first: Row
    second: Row
    is_same: bool


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--paws", type=Path, help="folder of en.tsv and zh.tsv")
    parser.add_argument("--mbpp", type=Path, help="its JSON Lines file")
    parser.add_argument("--dolly", type=Path, help="its JSON Lines file")
    parser.add_argument("--methods", nargs="+", default=METHODS, help="a column for each")
    parser.add_argument("--layers", default=ALL_LAYERS)
    parser.add_argument("--development", action="store_true", help="the parts that were tuned on, not the others")
    parser.add_argument("--sets", default="", help="only those whose name has this pattern")
    arguments = parser.parse_args()
    print("Each cell: the share of different pairs that lose a row, then the share of equal pairs that do.\n")
    print("| Set (different, equal) |", " | ".join(arguments.methods), "|")
    print("|---" * (1 + len(arguments.methods)) + "|")
    for name, pairs in labelled_sets(arguments):
        if re.search(arguments.sets, name):
            settings = {
                "layers": arguments.layers,
                "multilingual": "Chinese" in name and "sentence" in arguments.layers,
            }
            cells = [shares(pairs, merged(pairs, methods=methods, **settings)) for methods in arguments.methods]
            same = sum(pair.is_same for pair in pairs)
            print(f"| {name} ({len(pairs) - same:,}, {same:,}) |", " | ".join(cells), "|", flush=True)


def labelled_sets(arguments: argparse.Namespace) -> Iterator[tuple[str, list[Pair]]]:
    labels = json.loads(LABELS.read_text())
    part = "development" if arguments.development else "held-out"
    yield "One template, another subject", list(templates())
    if arguments.mbpp:
        tasks = [{"text": row["text"]} for row in read_rows(arguments.mbpp)]
        yield "MBPP tasks", labelled(tasks, labels[f"mbpp/{part}"])
    if arguments.dolly:
        rows = read_rows(arguments.dolly)
        instructions = [{"text": row["instruction"], "topic": row["category"]} for row in rows]
        yield "Dolly instructions", labelled(instructions, labels[f"dolly/{part}"])
        dialogues = [{"prompt": row["instruction"], "completion": row["response"]} for row in rows]
        yield "Dolly short answers", labelled(dialogues, labels["answers"])
        yield "Dolly answers restated", list(restated(dialogues))
    if arguments.paws:
        for language, name in (("en", "PAWS"), ("zh", "PAWS-X, Chinese")):
            lines = paws_rows(arguments.paws, language)
            edge = PAWS_DEVELOPMENT[language]
            lines = lines[:edge] if arguments.development else lines[edge:]
            yield name, [Pair({"text": line[1]}, {"text": line[2]}, line[3] == "1") for line in lines]
        yield "PAWS-X, English to Chinese", list(translations(arguments.paws))


def labelled(rows: list[Row], labels: dict[str, list[list[int]]]) -> list[Pair]:
    return [Pair(rows[one], rows[other], label == "same") for label, pairs in labels.items() for one, other in pairs]


def templates() -> Iterator[Pair]:
    for template in TEMPLATES:
        for subjects in SUBJECTS:
            for one, other in combinations(subjects.split(), 2):
                yield Pair({"text": template.format(one)}, {"text": template.format(other)}, False)


def restated(dialogues: list[Row]) -> Iterator[Pair]:
    """ "What is X?" with its short answer, beside "X is" that answer, its denial, or the row before's answer."""
    previous = None
    for row in dialogues:
        asked = re.fullmatch(r"(?:What|Who) (is|was) ([^?]+)\?", row["prompt"].strip())
        answer = row["completion"].strip(" .\n")
        if asked and len(answer.split()) <= 4 and answer != previous:
            for text in filter(None, (answer, f"not {answer}", previous)):
                yield Pair(row, row | {"completion": f"{asked[2]} {asked[1]} {text}."}, text == answer)
            previous = answer


def translations(folder: Path) -> Iterator[Pair]:
    """An English sentence beside its translation, or beside that of the sentence that PAWS says means otherwise."""
    english = {row[0]: row for row in paws_rows(folder, "en")}
    for row in paws_rows(folder, "zh")[:500]:
        original = {"text": english[row[0]][1]}
        yield Pair(original, {"text": row[1]}, True)
        if row[3] == "0":
            yield Pair(original, {"text": row[2]}, False)


def merged(pairs: list[Pair], **settings: Any) -> list[bool]:
    """Whether each pair's second row is removed or cut for its first.

    All go through one run, as a corpus. A pair that loses a row to another pair is run again, among those that did too.
    """
    verdicts = {}
    waiting = list(range(len(pairs)))
    while waiting:
        log = removals([row for at in waiting for row in pairs[at][:2]], **settings)
        disturbed = {line["row"] // 2 for line in log if line["kept_row"] // 2 != line["row"] // 2}
        hit = {line["row"] // 2 for line in log}
        verdicts |= {at: place in hit for place, at in enumerate(waiting) if place not in disturbed}
        waiting = [at for at in waiting if at not in verdicts]
    return [verdicts[at] for at in range(len(pairs))]


def removals(rows: list[Row], **settings: Any) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        path, output, log = (Path(folder, f"{name}.jsonl") for name in ("in", "out", "log"))
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        deduplicate(DedupConfig(inputs=[str(path)], output=str(output), removed=str(log), threads=1, **settings))
        return list(map(json.loads, log.read_text().splitlines()))


def shares(pairs: list[Pair], verdicts: list[bool]) -> str:
    groups = (
        [verdict for pair, verdict in zip(pairs, verdicts, strict=True) if pair.is_same == label]
        for label in (False, True)
    )
    return ", ".join(f"{sum(group) / len(group):.1%}" for group in groups if group)


if __name__ == "__main__":
    main()
