"""A row's texts, its choices and its reference answers, and their words whatever the markup."""

import html
import json
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from data_utils.dedup.kernels.hashing import Array, read_only
from data_utils.dedup.kernels.plain_words import LAYOUT_COMMANDS, lexicon, outline, read_words
from data_utils.dedup.kernels.row_tokens import FIELDS, TEXT
from data_utils.dedup.kernels.tokens import tokenise, utf8_of
from data_utils.dedup.rows.blocks import LineBlock, ReadBlock, read_table
from data_utils.dedup.rows.fields import Fields
from data_utils.dedup.signature import Rules, Shard
from data_utils.examples.cells import is_list, plain, written_value
from data_utils.readers.columnar import python_rows
from data_utils.readers.json_blocks import JsonBlock

# A row's texts are its four fields, its choices, and then any further answers.
CHOICES = FIELDS
_CHOICE_COLUMN = re.compile(
    r"(answer_|multiple_)?(choices|options)|endings|candidates|mc\d_targets|[a-e]|op[a-e]|sol\d"
    r"|(choice|option|ending|answer|distractor)_?[a-e\d]"
)
_ANSWER_COLUMN = re.compile(
    r"((canonical|reference|gold|correct|best|final|long)_)?(answer|solution|code)s?"
    r"|references?|targets?|ground_truth|rationale|explanation|tests?|test_list"
)
_NO_TEXT = {"label", "labels", "answer_start"}  # beside the texts of choices or answers
_MOST_ANSWERS = 8

_MARKUP = re.compile(
    r"""&\#?\w{1,8};                                    # an entity
    |\\(?:u[0-9a-f]{4}|n(?![a-z])|[a-zA-Z]+|[][(),;!])  # an escape of JSON, or a command of LaTeX
    |\{,\}|\}\{                                         # a thousands comma, and the middle of a fraction
    |\]\(https?://[^\s)]{1,500}\)                       # a link's address
    |[\u2009\u202f](?<=\d.)(?=\d{3})                    # a thousands space
    |\.(?<=\d\.)0{1,8}(?![.]?\d)                        # zeros after the point
    |x(?<=\d[ ]x)(?=[ ]\$?\d)                           # 3 x 4
    |[0-9](?:x(?=\d)|(?=[a-zA-Z]))                      # 3x4, and a unit that touches its number
    """,
    re.VERBOSE,
)
_MEANINGS = {
    **{f"\\{name}": " " for name in (*LAYOUT_COMMANDS.split(), "textdollar", *"[]();!")},
    **{
        "\\times": "*",
        "\\cdot": "*",
        "x": "*",
        "\\div": "/",
        "}{": "/",
        "{,}": ",",
        "\\,": "",
        "\u2009": "",
        "\u202f": "",
    },
    **{"\\n": "\n", "\\le": "\u2264", "\\leq": "\u2264", "\\ge": "\u2265", "\\geq": "\u2265"},
}


class Row(NamedTuple):
    kind: int
    texts: list[str]
    names: list[str]  # of the texts, for the log


class Words(NamedTuple):
    """The words of some texts, end to end."""

    words: Array
    marks: Array
    bounds: Array
    byte_ranges: Array  # within each text, once `unmarked`: [words, 2]
    token_counts: Array  # of each text, with its signs


class Outline(NamedTuple):
    """The words of some texts as far as their stored tokens tell them, which is enough to propose an item."""

    words: Array
    bounds: Array

    @classmethod
    def of_tokens(cls, tokens: Array, bounds: Array) -> "Outline":
        no_data = read_only(np.empty(0, np.uint8))
        return cls(*outline(*read_words(lexicon(), tokens, bounds, no_data, bounds, np.empty((0, 2), np.int32))[:3]))

    @classmethod
    def of_texts(cls, data: Array, bounds: Array) -> "Outline":
        found = tokenise(data, bounds)
        return cls.of_tokens(found.tokens, found.bounds)

    @classmethod
    def of_shard(cls, shard: Shard, rules: Rules) -> "Outline":
        """Of its rows' fields."""
        if not rules.preset.by_character:
            file = shard.open()
            return cls.of_tokens(file["tokens"], file["bounds"])
        assert shard.block is not None
        parsed = shard.block.parse(shard.content(rules))
        return cls.of_texts(parsed.data, parsed.bounds)


def unmarked(text: str) -> str:
    """Without the markup that tokens would not show for what it is, and with units apart from their numbers."""
    return _MARKUP.sub(lambda match: _meaning(match[0]), text)


def place_in(text: str, byte: int) -> int:
    """The character of a text that this byte of the `unmarked` text is from."""
    place = len(unmarked(text).encode()[:byte].decode())
    for match in _MARKUP.finditer(text):
        if match.start() >= place:
            break
        length = len(_meaning(match[0]))
        place = place + len(match[0]) - length if place >= match.start() + length else min(place, match.end())
    return place


def _meaning(markup: str) -> str:
    if markup[0] == "&":
        return html.unescape(markup)
    if re.fullmatch(r"\\u[0-9a-f]{4}", markup):
        return chr(int(markup[2:], 16)).encode(errors="replace").decode()
    if markup[0].isdigit():
        return markup[0] + ("*" if markup[1:] else " ")
    return " " if markup[0] in "]." else _MEANINGS.get(markup, markup)


def words_in(texts: Sequence[str]) -> Words:
    data, bounds = utf8_of(list(map(unmarked, texts)))
    found = tokenise(data, bounds, with_bytes=True)
    words = read_words(lexicon(), found.tokens, found.bounds, read_only(data), bounds, found.byte_ranges)
    return Words(*words, np.diff(found.bounds))


def read_rows(shard: Shard, rules: Rules, rows: Array) -> list[Row]:
    """Goes back to the text of these sorted rows, none of which is bad, and parses no others."""
    if not len(rows):
        return []
    block = shard.block
    assert block is not None
    content = shard.content(rules)
    cells: list[Any]
    if isinstance(block, ReadBlock):
        entries = read_table(content).take(rows).to_pylist()
        cells = [json.loads(entry["line"] or "{}") for entry in entries]
        fields = [
            Fields(entry["system"], entry["prompt"], entry["chosen"], entry["rejected"], entry["kind"])
            for entry in entries
        ]
    else:
        is_wanted = np.zeros(shard.rows, bool)
        is_wanted[rows] = True
        content = bytes(block.rewrite(content, shard.open()["spans"], is_wanted, [], []))
        if isinstance(block, LineBlock):
            cells = [row for _, row in JsonBlock(content).rows()]
        else:
            cells = list(python_rows(read_table(content).to_batches()))
        fields = list(map(block.layout.read, cells))
    return list(map(_row, fields, cells))


def _row(fields: Fields, cells: Any) -> Row:
    texts = [fields.system, fields.prompt, fields.chosen, fields.rejected, ""]
    names = ["system", "text" if fields.kind == TEXT else "prompt", "chosen", "rejected", "choices"]
    choices = []
    for name, value in cells.items():
        is_choice, is_answer = _role(name)
        if is_choice:
            is_written_list = isinstance(value, str) and value.startswith(("[", "{"))
            choices += _strings((is_written_list and written_value(value)) or value)
        elif is_answer:
            answers = _strings(value)
            answers = ["\n".join(answers)] if plain(name).startswith("test") else answers[:_MOST_ANSWERS]
            for answer in answers:
                if answer not in texts:
                    texts.append(answer)
                    names.append(name)
    if len(choices) > 1:
        texts[CHOICES] = "\n".join(choices)
    return Row(fields.kind, texts, names)


@lru_cache(maxsize=4096)
def _role(name: str) -> tuple[bool, bool]:
    return bool(_CHOICE_COLUMN.fullmatch(plain(name))), bool(_ANSWER_COLUMN.fullmatch(plain(name)))


def _strings(value: Any) -> list[str]:
    """The texts and numbers in a cell, at any depth."""
    found = []
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, Mapping):
            waiting += [inner for key, inner in value.items() if key not in _NO_TEXT][::-1]
        elif is_list(value):
            waiting += list(value)[::-1]
        elif isinstance(value, str | int | float):
            found.append(str(value).encode(errors="replace").decode())  # no reader has checked this column
    return found
