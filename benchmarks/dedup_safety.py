"""What the default layers wrongly remove or break, and how many true near-copies they find, on public data.

With --release, a checkout of an earlier release runs on the same rows.
"""

import argparse
import ast
import json
import os
import random
import re
import subprocess
import sys
import sysconfig
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from dedup_corpus import read_rows

Row = dict[str, Any]
Log = list[dict[str, Any]]
Case = tuple[str, list[Row], Callable[[Log, list[Row]], str]]  # its name, its rows, and a figure of the result
Edit = Callable[[str], str]

CODE_EDITS = {
    "`*` to `/`": (r"(?<!\*)\*(?!\*)", "/"),
    "`+` to `-`": (r"\+", "-"),
    "`and` to `or`": (r"\band\b", "or"),
    "`True` to `False`": (r"\bTrue\b", "False"),
    "`min` to `max`": (r"\bmin\b", "max"),
    "a string": (r"(?<=[(=, ])(['\"])(?=\1)", r"\1 "),
    "a name's case": (r"(?<=return )[a-z]", lambda letter: letter[0].upper()),
    "indentation": (r"\n(?=[^\n]*\S\s*$)", "\n    "),
}
AS_ONE_TEXT = {
    "question first": "{instruction}\n\n{context}\n\n{response}",
    "context first": "{context}\n{instruction}\n{response}",
    "labelled": "Context: {context}\nQuestion: {instruction}\nAnswer: {response}",
    "without the answer": "{context} {instruction}",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--english", required=True, help="JSON Lines of text, such as a sample of C4")
    parser.add_argument("--dolly", required=True)
    parser.add_argument("--mbpp", required=True)
    parser.add_argument("--release", type=Path)
    parser.add_argument("--only", default="", help="a pattern for the cases' names")
    arguments = parser.parse_args()
    pages = [row["text"] for row in read_rows(arguments.english)]
    dolly = read_rows(arguments.dolly)
    mbpp = read_rows(arguments.mbpp)
    trees = [Path(__file__).parents[1], *filter(None, [arguments.release])]
    for name, rows, figure in (*broken(dolly, pages), *twins(mbpp), *questions(dolly), *copies(pages, dolly, mbpp)):
        if re.search(arguments.only, name):
            print("|", " | ".join([name, *(figure(*run(tree, rows)) for tree in trees)]), "|", flush=True)


def run(tree: Path, rows: list[Row]) -> tuple[Log, list[Row]]:
    with tempfile.TemporaryDirectory() as folder:
        source, output, log = (f"{folder}/{name}.jsonl" for name in ("rows", "kept", "log"))
        Path(source).write_text("".join(json.dumps(row) + "\n" for row in rows))
        command = [sys.executable, "-m", "training", "dedup", source, "--output", output, "--removed", log]
        subprocess.run(command, cwd=tree, env=os.environ | {"PYTHONPATH": str(tree)}, check=True, capture_output=True)
        return read_rows(log), read_rows(output)


def texts(each: Any) -> list[Row]:
    return [{"text": text} for text in each]


def share_of(wanted: set[int], actions: tuple[str, ...]) -> Callable[[Log, list[Row]], str]:
    def figure(log: Log, _: list[Row]) -> str:
        count = len(wanted & {line["row"] for line in log if line["action"] in actions})
        return f"{count:,} of {len(wanted):,} ({count / len(wanted):.1%})"

    return figure


def parses(parse: Callable[[str], Any], text: str) -> bool:
    try:
        parse(text)
    except (SyntaxError, ValueError):
        return False
    return True


def broken(dolly: list[Row], pages: list[str]) -> Iterator[Case]:
    def damage(parse: Callable[[str], Any], originals: list[str]) -> Callable[[Log, list[Row]], str]:
        def figure(log: Log, kept: list[Row]) -> str:
            distinct = sum(
                line["action"] == "removed" and originals[line["row"]] != originals[line["kept_row"]] for line in log
            )
            return f"{sum(not parses(parse, row['text']) for row in kept)} broken, {distinct} distinct ones removed"

        return figure

    root = Path(sysconfig.get_path("stdlib"))
    paths = [
        path for path in sorted(root.rglob("*.py")) if not re.search("test|site-packages", str(path.relative_to(root)))
    ]
    files = [text for path in paths if parses(ast.parse, text := path.read_text(errors="replace"))]
    yield f"Python's standard library, {len(files)} files", texts(files), damage(ast.parse, files)
    strings = list(map(json.dumps, dolly))
    yield "Dolly's rows as JSON strings", texts(strings), damage(json.loads, strings)
    notice = " ".join(re.split(r"(?<=[a-z]\.) ", max(pages, key=len).replace("\n", " "))[:5])
    rows = texts(f"{page}\n{notice}" for page in pages)
    yield "Pages that end with the same notice: cut", rows, share_of(set(range(1, len(rows))), ("cut",))


def with_edits(name: str, rows: list[Row], columns: list[str], edit: Edit, actions: tuple[str, ...]) -> Case:
    edited = [new for row in rows if (new := row | {column: edit(row[column]) for column in columns}) != row]
    return name, rows + edited, share_of(set(range(len(rows), len(rows) + len(edited))), actions)


def twins(mbpp: list[Row]) -> Iterator[Case]:
    shapes = {
        "an answer": ([{"prompt": row["text"], "response": row["code"]} for row in mbpp], "response"),
        "a text": (texts(row["code"] for row in mbpp), "text"),
    }
    for shape, (rows, column) in shapes.items():
        rows = list({"".join(row[column].split()): row for row in rows}.values())
        edited = [
            row | {column: new}
            for pattern, replacement in CODE_EDITS.values()
            for row in rows
            if (new := re.sub(pattern, replacement, row[column], count=1)) != row[column]  # type: ignore[call-overload]
        ]
        wanted = set(range(len(rows), len(rows) + len(edited)))
        yield f"MBPP's one-edit twins, as {shape}: removed", rows + edited, share_of(wanted, ("removed", "cut"))


def questions(dolly: list[Row]) -> Iterator[Case]:
    rows = [row for row in dolly if row["context"].strip()]
    asked = defaultdict(set)
    wanted = set()
    for number, row in enumerate(rows):
        earlier = asked[" ".join(row["context"].split())]
        question = " ".join(re.findall(r"\w+", row["instruction"].casefold()))
        if earlier and question not in earlier:
            wanted.add(number)
        earlier.add(question)
    figure = share_of(wanted, ("removed", "cut"))
    yield "Dolly, same context and another question: removed", rows, figure
    for shape, template in AS_ONE_TEXT.items():
        yield f"The same as one text, {shape}: removed or cut", texts(template.format(**row) for row in rows), figure


def copies(pages: list[str], dolly: list[Row], mbpp: list[Row]) -> Iterator[Case]:
    rng = random.Random(0)
    pool = [word for page in pages for word in page.split()]

    def at_random(change: Edit, rate: float = 0.005) -> Edit:
        def edit(text: str) -> str:
            parts = re.split(r"(\s+)", text)
            for _ in range(1 + int(rate * len(parts) / 2)):
                at = rng.randrange(0, len(parts), 2)
                parts[at] = change(parts[at])
            return "".join(parts)

        return edit

    def slip(word: str) -> str:
        at = rng.randrange(1, max(len(word) - 1, 2))
        return (
            rng.choice(
                [word[:at] + word[at + 1 :], word[:at] + word[at + 1 : at + 2] + word[at : at + 1] + word[at + 2 :]]
            )
            if word.isalpha() and len(word) > 4
            else word
        )

    edits: dict[str, Edit] = {
        "lower case": str.lower,
        "other spacing": lambda text: " ".join(text.split()) + " ",
        "typing slips": at_random(slip, 0.01),
        "random words": at_random(lambda word: rng.choice([rng.choice(pool), "", f"{word} {rng.choice(pool)}"]), 0.01),
        "a footer": lambda text: f"{text}\nRead more on our site. All rights reserved.",
        "the end lost": lambda text: text[: text.rfind(" ", 0, len(text) * 19 // 20)],
    }
    chats = [{name: row[name] for name in ("instruction", "context", "response")} for row in dolly[:3000]]
    for name, edit in edits.items():
        yield with_edits(f"Pages with {name}: found", texts(pages), ["text"], edit, ("removed",))
    for name, edit in list(edits.items())[:3]:
        yield with_edits(f"Dolly with {name}: found", chats, ["instruction", "context", "response"], edit, ("removed",))
    yield with_edits(
        "Dolly with random words in the answer: found", chats, ["response"], edits["random words"], ("removed",)
    )
    programs = [{"prompt": row["text"], "response": row["code"]} for row in mbpp]
    for name, edit in {
        "other line ends and spacing": lambda code: "\n\n".join(line.rstrip() for line in code.splitlines()),
        "a comment": lambda code: f"# solution\n{code}",
    }.items():
        yield with_edits(f"MBPP with {name}: found", programs, ["response"], edit, ("removed",))


if __name__ == "__main__":
    main()
