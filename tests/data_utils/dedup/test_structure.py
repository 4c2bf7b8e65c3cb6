"""Code and data are kept or removed whole, whatever prose they hold."""

import ast
import csv
import io
import json
import random
import sysconfig
import textwrap
from pathlib import Path

import pytest
import yaml
from texts import prose, run

PASSAGES = [prose(f"shared/{number}", 8) for number in range(3)]


def sentences(rng):
    return " ".join(rng.sample([rng.choice(PASSAGES), prose(rng.random(), rng.randrange(3, 9))], 2))


def statement(rng):
    said = sentences(rng)
    wrapped = textwrap.fill(said, rng.choice([70, 2000]))
    name = rng.choice(["note", "LICENCE", "first_line"])
    return rng.choice(
        [
            f'"""{wrapped}"""',
            f"'''\n{wrapped}\n\n{sentences(rng)}\n'''",
            textwrap.indent(wrapped, rng.choice(["# ", "#"])),
            f"'{said}'",
            f'"{said}"',
            f"{name} = f'{said}'",
            f'print("{said}")',
            f'assert {name}, "{said}"',
            f'{name} = "' + wrapped.replace("\n", "\\\n") + '"',
            f"{name} = (\n" + "".join(f'    "{line} "\n' for line in wrapped.split("\n")) + ")",
            f'def {name}():\n    """{said}"""\n    return 1',
            f"import {name}  # {said}",
            "import os",
        ]
    )


def program(rng):
    return rng.choice(["\n", "\n\n"]).join(statement(rng) for _ in range(rng.randint(1, 3))) + "\n"


def json_text(rng):
    said = rng.choice([" ", "\n\n", ' "so" ']).join([sentences(rng), sentences(rng)])
    value = rng.choice([said, [said, sentences(rng)], {"text": said}, [{"role": "user", "content": said}], [1, said]])
    return json.dumps(value, indent=rng.choice([None, 0, 2]))


def table(rng):
    file = io.StringIO()
    writer = csv.writer(file, delimiter=rng.choice(",\t|"))
    writer.writerows([["id", "note", "kind"], *([row, sentences(rng), "memo"] for row in range(3))])
    return file.getvalue()


def settings(rng):
    return yaml.safe_dump(
        {"title": "memo", "body": sentences(rng), "parts": [sentences(rng)]}, width=rng.choice([80, 9999])
    )


def markup(rng):
    page = rng.choice(["<div>\n<p>{}</p>\n<p>{}</p>\n</div>", "<p>{} {}</p>", "\\begin{{a}}\n{}\n\n{}\n\\end{{a}}"])
    return page.format(sentences(rng), sentences(rng))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("make", "parse"), [(program, ast.parse), (json_text, json.loads)])
def test_whatever_parsed_still_does(make, parse, seed):
    rng = random.Random(seed)
    rows = [*(f"{prose(row, 9)} {each}" for row, each in enumerate(PASSAGES)), *(make(rng) for _ in range(300))]
    rows.append(f"{prose('last', 9)} {PASSAGES[0]}")
    result = run(rows)
    assert result.texts[-1] == prose("last", 9)  # beside them, prose is cut
    assert set(result.texts[:-1]) == set(rows[:-1])
    for kept in result.texts[len(PASSAGES) : -1]:
        parse(kept)


@pytest.mark.parametrize("make", [table, settings, markup])
def test_tables_settings_and_markup_are_not_cut(make):
    rng = random.Random(0)
    rows = [make(rng) for _ in range(100)]
    assert run(rows).texts == rows


def test_the_standard_librarys_codecs_all_stay_whole():
    files = [path.read_text("utf-8") for path in sorted(Path(sysconfig.get_path("stdlib"), "encodings").glob("*.py"))]
    assert len(files) > 100
    assert run(files * 2).texts == files


def test_json_with_another_layout_is_a_copy():
    value = {"name": "mill", "parts": [{"size": 3, "note": prose(0, 3)}, {"size": 4, "note": "a b"}]}
    rows = [json.dumps(value), json.dumps(value, indent=2), json.dumps(value, separators=(",", ":"))]
    assert run([*rows, rows[0].replace("a b", "a  b")]).gone == {1: 0, 2: 0}
