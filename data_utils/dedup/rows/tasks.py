"""The columns beside a row's text that change its task, such as choices, images or tests, as one digest.

Two rows have the same digest whatever format held them: a CSV has only text, and Arrow a null for each missing key.
"""

import base64
import hashlib
import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from functools import lru_cache
from typing import Any

from data_utils.dedup.rows.column_names import (
    MEDIA_SUFFIX,
    TASK_KEY,
    Use,
    may_be_asked,
    may_hold_a_passage,
    use_beside_text,
    use_of,
    words_in,
)
from data_utils.examples.cells import flag_of, is_list, is_missing, plain, written_value
from data_utils.examples.columns import USUAL_PROMPT_NAMES, Column
from data_utils.examples.conversation import Example

# A cell of these uses counts only if its JSON or its text matches, which Arrow can tell for a whole column.
HINTS = {Use.METADATA: rf"""(?i)["']({TASK_KEY})\\?["']\s*:""", Use.LOCATION: rf"(?i){MEDIA_SUFFIX}\b"}
KNOWN_TASK = re.compile(TASK_KEY, re.I)
_METADATA_HINT = re.compile(HINTS[Use.METADATA])
_MEDIA = re.compile(rf"{MEDIA_SUFFIX}($|[?#])", re.I)
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0+")
_FLAGS = {"True": "true", "TRUE": "true", "False": "false", "FALSE": "false"}
_REFERENCES = frozenset({"answer", "solution"})
_RENDERINGS = frozenset({*USUAL_PROMPT_NAMES, "text", "raw_prompt"}) - _REFERENCES
_LOADER_ROLES = {"prompt": "prompt", "chosen": "chosen", "rejected": "rejected", "tools": "tools", "kto_tag": "weight"}
_NO_CHANCE_MATCH = 20  # characters
_ANSWER_KEY = re.compile(
    r"ground.?truths?|(\w+_)?(answer|solution)s?|reward.?(model|spec)|tests|test.?(list|cases)", re.I
)
_LOWER_CASE_WORD = re.compile(r"(?<!\S)[^\W\d_A-Z]+[,;:.!?]?(?!\S)")
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")
_LONGEST_NAME = 4  # words in lower case
_LONGEST_UNSPACED_NAME = 11  # characters
_BLANK_LINES = re.compile(r"\A\s*\n")
_CODE = re.compile(r"[\n=(){}\[\];#]|^(\t|  )\s*[a-z_@]")


class Beside(Enum):
    """What a cell stands beside. The less that shows of the task, the more of the cells count."""

    TEXT = auto()
    ANSWER = auto()
    PROMPT = auto()  # with no answer to show that two tasks are the same


class TaskColumns:
    """Of rows with these columns. `roles` are those that make the text; None where a user's getters choose them."""

    def __init__(self, names: Sequence[str], roles: Mapping[str, Column] | None) -> None:
        self._by_getters = roles is None
        if roles is None:
            roles = {role: Column(name) for name, role in _LOADER_ROLES.items() if name in names}
            roles |= {"desirable": Column("label")} if "label" in names and "completion" in names else {}
        self._roles = roles
        self._whole = {column.name: role for role, column in roles.items() if not column.inside}
        self._paths = [column for column in roles.values() if column.inside]
        use = use_beside_text if "text" in roles else use_of
        self._others = [name for name in names if name not in self._whole and use(name) != Use.BOOKKEEPING]
        self.names = [name for name in self._others if use_of(name) not in HINTS]  # those that always count
        self._answers = [name for name in names if _ANSWER_KEY.fullmatch(name)]
        ignored = [name for name in names if name not in self._whole and use(name) == Use.BOOKKEEPING]
        ignored = [name for name in ignored if "text" not in roles and all(name != path.name for path in self._paths)]
        self.doubtful = [name for name in ignored if may_be_asked(name) or may_hold_a_passage(name)]
        self._is_kto = self._by_getters or plain(str(roles.get("chosen"))) == "completion"

    def read(self, row: Mapping[str, Any], example: Example | None = None) -> list[str]:
        """A digest for each cell that counts. What `example` holds is compared as text, and may differ a little."""
        cells = {name: row[name] for name in self._others}
        for name in {column.name for column in self._paths} & cells.keys():
            rest = cells.pop(name)
            for column in self._paths:
                rest = _without(rest, column.inside) if column.name == name else rest
            cells[f"{name} info"] = rest  # as in any such object, its ids do not count
        if example is None or example.text is not None:
            return [cell_digest(name, value) for name, value in cells.items()]
        cells |= {name: row.get(name) for name, role in self._whole.items() if self._is_left_out(role, row, example)}
        has_answer = (example.chosen and example.chosen.text.strip()) or any(
            canonical(row[name]) for name in self._answers
        )
        beside = Beside.ANSWER if has_answer else Beside.PROMPT
        cells |= {name: row[name] for name in self.doubtful if _holds_a_task(name, row[name], beside)}
        turns = (*example.prompt, example.chosen, example.rejected)
        texts = [text for turn in turns if turn and (text := turn.content.strip())] if cells else []
        if self._by_getters:
            cells = {name: value for name, value in cells.items() if not _was_read(name, value, texts)}
        return [cell_digest(name, value, texts, beside) for name, value in cells.items()]

    def _is_left_out(self, role: str, row: Mapping[str, Any], example: Example) -> bool:
        """Whether a column has a role, and yet the example does not show it: a list of references, or a class."""
        answer = example.chosen
        if role in ("chosen", "completions"):
            is_reference = plain(self._roles[role].name) in _REFERENCES and example.rejected is None
            # A table has a list of references as text, which passes for an answer.
            return answer is None or (is_reference and not isinstance(_parsed(answer.content), str))
        if role == "reasoning":
            return not (answer and "</think>" in answer.text)
        if role == "tool_calls":
            return not any(turn and "<tool_call>" in turn.text for turn in (*example.prompt, answer))
        if role == "desirable":
            label = row.get(self._roles[role].name)
            is_verdict = self._is_kto or plain(self._roles[role].name) != "label" or canonical(label) in _FLAGS.values()
            return not (is_verdict and answer and flag_of(label) == answer.wanted)
        return False


@lru_cache(maxsize=1024)
def task_columns(names: tuple[str, ...], roles: tuple[tuple[str, Column], ...] | None) -> TaskColumns:
    """The same for all rows of one shape."""
    return TaskColumns(names, None if roles is None else dict(roles))


def task_of(digests: Iterable[str], media: Sequence[Any] = ()) -> str | None:
    """One text for a row's cells, in whatever order they stand, and for the media within its messages."""
    return "".join(sorted(digests)) + (cell_digest("media", media) if media else "") or None


def cell_digest(name: str, value: Any, texts: Sequence[str] = (), beside: Beside = Beside.TEXT) -> str:
    """Empty for a cell that holds nothing of the task. `texts` are the row's turns."""
    try:
        counted = _counted(name, value, texts, beside)
        written = "" if counted is None else json.dumps(counted, sort_keys=True)
    except RecursionError:  # text may spell a value that is nested without end
        written = ascii(value) if isinstance(value, str) else "nested"
    return written and hashlib.blake2b(f"{_key(name)}={written}".encode(), digest_size=12).hexdigest()


@lru_cache(maxsize=4096)
def _key(name: str) -> str:
    return ascii("".join(words_in(name)) or name)


def _counted(name: str, value: Any, texts: Sequence[str], beside: Beside) -> Any:
    """The part of a cell that counts, in its canonical form."""
    use = use_of(name)
    if use == Use.BOOKKEEPING:
        return canonical(_parsed(value)) if beside != Beside.TEXT and _holds_a_task(name, value, beside) else None
    if use == Use.LOCATION:
        places = _parsed(value)
        return canonical(places) if any(_MEDIA.search(str(each)) for each in _as_list(places)) else None
    if use == Use.METADATA and beside == Beside.TEXT and isinstance(value, str) and not _METADATA_HINT.search(value):
        return None
    value = _parsed(value)
    if use == Use.METADATA and not (beside == Beside.PROMPT and isinstance(value, Mapping)):
        return _task_keys(value, texts, beside)
    if use != Use.TASK and isinstance(value, Mapping):
        return _filled((key, _counted(str(key), item, texts, beside)) for key, item in value.items())
    if texts and isinstance(value, str) and plain(name) in _RENDERINGS:
        for text in texts:  # of a prompt that is given twice, only its template is left
            for paragraph in [text] if text in value else text.split("\n\n"):
                value = value.replace(paragraph, "", 1)
        value = value.strip()
    return canonical(value)


def _holds_a_task(name: str, value: Any, beside: Beside) -> bool:
    """Of a cell beside a prompt, in spite of its bookkeeping name."""
    if may_be_asked(name) and beside == Beside.PROMPT:
        return True
    is_one_word = isinstance(value, str) and value.isascii() and " " not in value and "\n" not in value
    return not is_one_word and may_hold_a_passage(name) and _is_passage(_parsed(value))


def _task_keys(value: Any, texts: Sequence[str], beside: Beside) -> Any:
    """Of metadata, what is known to hold a task, and beside a prompt any passage."""

    def counted(key: str, item: Any) -> Any:
        if KNOWN_TASK.fullmatch(key):
            return canonical(item)
        if beside != Beside.TEXT and not isinstance(item, Mapping) and _is_passage(item):
            return _counted(key, item, texts, beside)
        return _task_keys(item, texts, beside)

    return (
        _filled((key, counted(str(key), item)) for key, item in value.items()) if isinstance(value, Mapping) else None
    )


def _is_passage(value: Any) -> bool:
    """Whether it is running text or lines of code, or holds some. A name has few words, or capitalises them."""
    if isinstance(value, Mapping):
        return any(map(_is_passage, value.values()))
    if not isinstance(value, str):
        return is_list(value) and any(map(_is_passage, value))
    text = value.strip()
    if "\n" in text or len(_UNSPACED.findall(text)) > _LONGEST_UNSPACED_NAME:
        return True
    words = len(_LOWER_CASE_WORD.findall(text))
    is_sentence = words > 0 and text.rstrip("\"')").endswith((".", "!", "?")) and not text.endswith(" et al.")
    return is_sentence or words > _LONGEST_NAME or len(text.split()) > 3 * _LONGEST_NAME


def _parsed(value: Any) -> Any:
    """A table has a list or an object as text."""
    if isinstance(value, str) and value[:1] + value[-1:] in ("[]", "{}"):
        written = written_value(value)
        return written if isinstance(written, list | dict) else value
    return value


def _as_list(value: Any) -> Any:
    return value if is_list(value) else [value]


def canonical(value: Any) -> Any:
    """Text, or lists and objects of it. None for all that is empty."""
    if isinstance(value, str):
        value = _unpadded(unicodedata.normalize("NFC", value))
        if whole := _WHOLE_NUMBER.fullmatch(value):  # pandas makes floats of a column that has a gap
            return whole[1]
        return _FLAGS.get(value, value) or None
    if isinstance(value, Mapping):
        return _filled((key, canonical(item)) for key, item in value.items())
    if isinstance(value, bytes):
        return base64.b64encode(value).decode() or None
    if is_list(value):
        return [canonical(item) for item in value] or None
    if is_missing(value):
        return None
    if hasattr(value, "tobytes") and getattr(value, "ndim", None) != 0:  # a decoded image, whose text is an address
        return [str(getattr(value, "shape", value.size)), hashlib.blake2b(value.tobytes()).hexdigest()]
    return canonical(value.tolist() if hasattr(value, "tolist") else str(value))


def _unpadded(text: str) -> str:
    """Code keeps its indentation."""
    text = text.rstrip()
    if not text[:1].isspace():
        return text
    text = _BLANK_LINES.sub("", text)
    return text if _CODE.search(text) else text.lstrip()


def _filled(items: Iterable[tuple[Any, Any]]) -> dict[str, Any] | None:
    return {str(key): item for key, item in items if item is not None} or None


def _without(value: Any, path: Sequence[str]) -> Any:
    """A value less the place in it that is compared as text."""
    if not path:
        return None
    if isinstance(value, Mapping):
        return {key: _without(item, path[1:]) if key == path[0] else item for key, item in value.items()}
    if is_list(value):
        return {at: _without(item, path[1:]) if str(at) == path[0] else item for at, item in enumerate(value)}
    return value


def _was_read(name: str, value: Any, texts: Sequence[str]) -> bool:
    """Whether a getter has put a cell into the turns. A short one, or a reference, may stand in them by chance."""
    if isinstance(value, str):
        value = value.strip()
        may_be_part = len(value) >= _NO_CHANCE_MATCH and not KNOWN_TASK.fullmatch(name)
        return value in texts or (may_be_part and any(value in text for text in texts))
    if isinstance(value, Mapping):
        return _was_read(name, value.get("content", value.get("value")), texts)
    return is_list(value) and all(isinstance(item, Mapping) and _was_read(name, item, texts) for item in value)
