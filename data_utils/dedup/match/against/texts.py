"""A row's texts, its choices and its reference answers, and their words whatever the markup."""

import html
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute

from data_utils.dedup.config import Rules
from data_utils.dedup.kernels.codes import TEXT
from data_utils.dedup.kernels.hashing import Array, read_only
from data_utils.dedup.kernels.plain_words import LAYOUT_COMMANDS, lexicon, outline, read_words
from data_utils.dedup.kernels.row_tokens import FIELDS
from data_utils.dedup.kernels.tokens import tokenise, utf8_of
from data_utils.dedup.rows.blocks import LineBlock, ReadBlock, read_table
from data_utils.dedup.rows.fields import Fields
from data_utils.dedup.rows.item_columns import choices_in, is_answer_column, strings_in
from data_utils.dedup.signature import Shard
from data_utils.examples.cells import plain
from data_utils.readers.columnar import python_rows
from data_utils.readers.json_blocks import JsonBlock

# A row's texts are its four fields, its choices, the correct one, and then any further answers.
CHOICES = FIELDS
CORRECT = CHOICES + 1
_MOST_ANSWERS = 8
_ESCAPE = re.compile(r"\\u[0-9a-fA-F]{4}")
_FOREIGN_LETTER = re.compile(r"[^\W\x00-\x7f]")
_SPARSE = 50  # characters for each escape, which leaves most n-grams whole

_MARKUP = re.compile(
    r"""&\#?\w{1,8};                                    # an entity
    |\\u[0-9a-fA-F]{4}                                  # an escape of JSON
    |\\(?:n(?![a-z])|[a-zA-Z]+|[][(),;!])               # its line break, or a command of LaTeX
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
    def of_unescaped(cls, texts: Sequence[str]) -> "Outline":
        return cls.of_texts(*utf8_of([_ESCAPE.sub(lambda match: _meaning(match[0]), text) for text in texts]))

    @classmethod
    def of_shard(cls, shard: Shard, rules: Rules) -> "Outline":
        """Of its rows' fields."""
        if not rules.preset.by_character:
            file = shard.open()
            return cls.of_tokens(file["tokens"], file["bounds"])
        assert shard.block is not None
        parsed = shard.block.parse(shard.content(rules))
        return cls.of_texts(parsed.data, parsed.bounds)


def escapes_can_hide(text: str) -> bool:
    """Whether a copy's stored tokens may not show the text, once JSON has escaped all but its ASCII."""
    is_foreign = not text.isascii() and len(_FOREIGN_LETTER.findall(text)) * _SPARSE > len(text)
    return is_foreign or bool(_ESCAPE.search(text))


def rows_with_escapes(shard: Shard, rules: Rules) -> Array:
    """Those whose texts hold JSON's escapes, as a tool's result or a log may."""
    assert shard.block is not None
    content = shard.content(rules)
    if (rb"\\u" if isinstance(shard.block, LineBlock) else rb"\u") not in content:
        return np.empty(0, np.int64)
    parsed = shard.block.parse(content)
    buffers = [None, pa.py_buffer(parsed.bounds[::FIELDS].copy()), pa.py_buffer(parsed.data)]
    rows = pa.Array.from_buffers(pa.large_string(), shard.rows, buffers)
    return np.flatnonzero(pyarrow.compute.match_substring_regex(rows, _ESCAPE.pattern).to_numpy(zero_copy_only=False))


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
    if _ESCAPE.fullmatch(markup):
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
    choices, correct = choices_in(cells)
    texts = [fields.system, fields.prompt, fields.chosen, fields.rejected, "\n".join(choices), correct]
    names = ["system", "text" if fields.kind == TEXT else "prompt", "chosen", "rejected", "choices", "choices"]
    for name in filter(is_answer_column, cells):
        answers = strings_in(cells[name])
        for answer in ["\n".join(answers)] if plain(name).startswith("test") else answers[:_MOST_ANSWERS]:
            if answer not in texts:
                texts.append(answer)
                names.append(name)
    return Row(fields.kind, texts, names)
