"""Reads a prompt, however it is written, as a list of turns."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from data_utils.errors import DataError

ROLES = ("system", "user", "assistant")
_MARKER_ROLES = {"Human": "user", "Assistant": "assistant"}
# Strictest first: where blank lines part the turns, a "Human:" in the middle of a line is only text.
_MARKER_PATTERNS = [re.compile(rf"(?:\A\s*|{gap})(Human|Assistant): ?") for gap in (r"\r?\n\r?\n", r"\r?\n", r"\s")]


class Turn(NamedTuple):
    role: str
    content: str


Dialogue = tuple[Turn, ...]


class Example(NamedTuple):
    """One row. An answer is None where the row has none."""

    prompt: Dialogue
    chosen: str | None
    rejected: str | None


def make_example(prompt: Any, chosen: Any, rejected: Any) -> Example:
    """Check a row's three values and bring them to one form."""
    marked = _marked_turns(_text(prompt, "prompt")) if isinstance(prompt, str) else None
    if marked is not None:
        turns = marked
    elif isinstance(prompt, str):
        turns = (Turn("user", prompt),)
    elif isinstance(prompt, Sequence):
        turns = tuple(_message_turn(message) for message in prompt)
    elif prompt is None:
        turns = ()
    else:
        raise DataError(f'"prompt" must be text or a list of messages, not {type(prompt).__name__}')
    has_markers = marked is not None
    if turns and turns[-1].role == "assistant" and not (has_markers and prompt.rstrip().endswith("Assistant:")):
        raise DataError('"prompt" ends with text of the assistant\'s, which belongs in the answers')
    return Example(turns, _answer(chosen, "chosen", has_markers), _answer(rejected, "rejected", has_markers))


def _marked_turns(prompt: str) -> Dialogue | None:
    """The turns of a `Human:`/`Assistant:` prompt, less its closing cue; None for a bare prompt."""
    opens, closes = prompt.lstrip().startswith("Human:"), prompt.rstrip().endswith("Assistant:")
    if not (opens or closes):
        return None
    # Markers in the middle of a line count only in a prompt that has both ends marked.
    patterns = _MARKER_PATTERNS if opens and closes else _MARKER_PATTERNS[:2]
    for pattern in patterns:
        preamble, *parts = pattern.split(prompt)
        turns = [Turn(_MARKER_ROLES[marker], text) for marker, text in zip(parts[::2], parts[1::2], strict=True)]
        if closes:
            if not turns or turns[-1].role != "assistant" or turns[-1].content.strip():
                continue
            turns.pop()
        elif len(turns) == 1 and pattern is not patterns[-1]:
            continue
        if preamble.strip():
            turns.insert(0, Turn("system" if turns and turns[0].role == "user" else "user", preamble))
        return tuple(turns)
    return None


def _message_turn(message: Any) -> Turn:
    if not isinstance(message, Mapping) or message.get("role") not in ROLES:
        raise DataError(f'each message in "prompt" needs a "content" and a "role" out of {", ".join(ROLES)}')
    return Turn(message["role"], _text(message.get("content"), "content"))


def _answer(value: Any, column: str, has_markers: bool) -> str | None:
    if value is None:
        return None
    text = _text(value, column)
    # The space after "Assistant:" belongs to the format. Without markers, a longer run is indentation.
    return text.removeprefix(" ") if has_markers or not text.startswith("  ") else text


def _text(value: Any, column: str) -> str:
    if not isinstance(value, str):
        raise DataError(f'"{column}" must be text, not {"null" if value is None else type(value).__name__}')
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise DataError(f'"{column}" holds half of a surrogate pair at character {error.start + 1}') from None
    return value
