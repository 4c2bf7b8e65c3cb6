"""`Example`, the one form of a row between records and tokens, and how a prompt and its answers are read as turns."""

import datetime
import json
import math
import numbers
import os.path
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from data_utils.errors import DataError, listed, quoted
from data_utils.readers.records import MAX_ROW_CHARACTERS, TOO_LARGE, Unreadable
from data_utils.readers.streams import undecoded_position

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "model", "ai"), "assistant"),
}
_MARKER_ROLES = {"Human": "user", "Assistant": "assistant"}
# Strictest first: where blank lines part the turns, a "Human:" in the middle of a line is only text.
_MARKER_PATTERNS = [re.compile(rf"(?:\A\s*|{gap})(Human|Assistant): ?") for gap in (r"\r?\n\r?\n", r"\r?\n", r"\s")]
_USUAL_MARKERS = re.compile(r"\n\n(Human|Assistant): ?")  # the first of those, many times faster where it applies
_CUE_PATTERNS = [re.compile(rf"{gap}Assistant:") for gap in (r"\n\r?\n", r"\n", r"\s")]


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object
    id: str = ""


class Turn(NamedTuple):
    role: str
    content: str
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    wanted: bool = True  # an unwanted answer may be context, but is never in the SFT loss
    call_id: str = ""  # of a tool's result: the call that it answers
    name: str = ""  # and the tool that gave it

    def message(self) -> dict[str, Any]:
        """The turn as chat templates and reward functions take it."""
        message: dict[str, Any] = {"role": self.role, "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        for call in self.tool_calls:
            function = {"name": call.name, "arguments": json.loads(call.arguments)}
            named = {"id": call.id} if call.id else {}
            message.setdefault("tool_calls", []).append({**named, "type": "function", "function": function})
        if self.call_id:
            message["tool_call_id"] = self.call_id
        if self.name:
            message["name"] = self.name
        return message

    def stored(self) -> tuple[Any, ...]:
        """The turn for JSON. A plain one is only its role and content, which is what checkpoints have hashed."""
        return self[:2] if self == Turn(self.role, self.content) else self

    @classmethod
    def from_stored(cls, fields: Sequence[Any]) -> "Turn":
        turn = cls(*fields)
        return turn._replace(tool_calls=tuple(ToolCall(*call) for call in turn.tool_calls))


Dialogue = tuple[Turn, ...]
Tools = tuple[Mapping[str, Any], ...]  # JSON schemas, as `apply_chat_template` takes them


class Example(NamedTuple):
    """One row: a prompt with up to two answers, or else plain `text`."""

    prompt: Dialogue
    chosen: Turn | None = None
    rejected: Turn | None = None
    text: str | None = None
    tools: Tools = ()
    tied: bool = False  # its scores prefer neither answer
    unanswered: bool = False  # a whole dialogue that goes on after its last answer
    columns: Mapping[str, Any] = {}  # the row's other columns, for reward functions
    as_messages: bool = False  # the row has its dialogue as a list of messages, and not as text

    @property
    def chosen_text(self) -> str | None:
        """The answer to learn from; None if the row has none, or does not want it."""
        return self.chosen.content if self.chosen and self.chosen.wanted else None

    @property
    def rejected_text(self) -> str | None:
        """The worse answer; None if the row has none, or scores it the same."""
        return self.rejected.content if self.rejected and not self.tied else None

    @property
    def subject(self) -> Dialogue:
        """What decides the row's phase and side."""
        return self.prompt if self.text is None else (Turn("text", self.text),)

    @property
    def size(self) -> int:
        """The characters of its prompt and answers."""
        return sum([len(turn.content) for turn in (*self.subject, self.chosen, self.rejected) if turn])


class ColumnNames(NamedTuple):
    """What an error calls a row's three values."""

    prompt: str = "prompt"
    chosen: str = "chosen"
    rejected: str = "rejected"


_USUAL_NAMES = ColumnNames()


def make_example(prompt: Any, chosen: Any, rejected: Any, names: ColumnNames = _USUAL_NAMES) -> Example:
    """Brings a row's three values to one form. Each is text or messages, and answers may be whole dialogues."""
    if prompt is None and isinstance(chosen, str):
        prompt, chosen, rejected = _split_transcripts(chosen, rejected, names)
    marked_prompt = ""
    if is_list(prompt):
        turns = message_turns(prompt, names.prompt)
    else:
        prompt = text_of(prompt, names.prompt)
        marked = _marked_turns(prompt) if prompt else ()
        turns = (Turn("user", prompt),) if marked is None else marked
        marked_prompt = prompt if marked else ""
    lead, chosen = _answer(chosen, names.chosen, marked_prompt)
    other_lead, rejected = _answer(rejected, names.rejected, marked_prompt)
    if lead and other_lead and lead != other_lead:
        raise DataError(f"{quoted(names.chosen)} and {quoted(names.rejected)} differ before their last turns")
    if lead := lead or other_lead:
        turns = _with_lead(turns, lead, names)
    if turns and turns[-1].role == "assistant" and not marked_prompt.rstrip().endswith("Assistant:"):
        raise DataError(f"{quoted(names.prompt)} ends with text of the assistant's, which belongs in the answers")
    return within_limit(Example(turns, chosen, rejected))


def within_limit(example: Example) -> Example:
    """The example itself, unless it is too large to be a row."""
    if example.size > MAX_ROW_CHARACTERS:
        raise DataError(TOO_LARGE)
    return example


def is_list(value: Any) -> bool:
    """Whether a cell holds several values, as a sequence or a NumPy array does."""
    return not isinstance(value, str | bytes) and (isinstance(value, Sequence) or getattr(value, "ndim", 0) == 1)


def text_of(value: Any, column: str) -> str | None:
    """A cell as text; None for null, and for the NaN or NA that pandas writes in its place."""
    if isinstance(value, str):
        if (position := undecoded_position(value)) is not None:
            raise DataError(f"{quoted(column)} holds half of a surrogate pair at character {position + 1}")
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)) or type(value).__name__ == "NAType":
        return None
    if isinstance(value, Unreadable):
        raise DataError(f"{quoted(column)} {value.problem}")
    if type(value) is float:  # pandas makes floats of whole numbers in a column that has a gap
        return str(value).removesuffix(".0")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, numbers.Number | datetime.date | datetime.time):
        return str(value)
    raise DataError(f"{quoted(column)} must be text, not {type(value).__name__}")


def message_turns(messages: Collection[Any], column: str) -> Dialogue:
    """Reads messages in OpenAI's or ShareGPT's format."""
    return tuple([_message_turn(message, column, number) for number, message in enumerate(messages, start=1)])


def with_markers(prompt: Dialogue) -> str:
    """The prompt as DeepSpeed-Chat writes it, with `Human:` and `Assistant:`."""
    markers = {"system": "\n\n", "user": "\n\nHuman: ", "assistant": "\n\nAssistant: "}
    text = "".join(markers[turn.role] + turn.content for turn in prompt) + "\n\nAssistant:"
    return text.removeprefix("\n\n") if prompt and prompt[0].role == "system" else text


def _message_turn(message: Any, column: str, number: int) -> Turn:
    def refuse(problem: str) -> DataError:
        return DataError(f"message {number} in {quoted(column)} {problem}")

    if isinstance(message, Turn):
        return message
    if not isinstance(message, Mapping):
        raise refuse(f'must be an object with "role" and "content", not {type(message).__name__}')
    fields = {str(name).strip().lower(): value for name, value in message.items() if value is not None}
    role = fields.get("role", fields.get("from"))
    content = fields.get("content", fields.get("value"))
    if fields.get("tool_calls") or fields.get("function_call"):
        raise refuse("calls a tool, which cannot be trained on")
    if role is None or content is None:
        raise refuse(f'needs a "role" and a "content" (or "from" and "value"), and has {listed(fields) or "nothing"}')
    if (known_role := _ROLES.get(str(role).strip().lower())) is None:
        raise refuse(f"has the role {quoted(role)}, not system, user or assistant")
    if fields.get("weight") == 0:
        raise refuse('has "weight": 0, but single turns cannot be left out of the loss (see --train_on)')
    if is_list(content):
        if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
            raise refuse("has a part that is not text")
        content = "".join(part["text"] for part in content)
    return Turn(known_role, text_of(content, column) or "")


def _marked_turns(prompt: str) -> Dialogue | None:
    """The turns of a `Human:`/`Assistant:` prompt, less its closing cue; None for a bare prompt."""
    if "Human:" not in prompt and prompt.rstrip().endswith("\nAssistant:"):
        prompt = re.sub(r"(?m)^User:", "Human:", prompt)
        if "Human:" not in prompt and prompt.count("\nAssistant:") > 1:
            return None  # with the user's turns unmarked, they would pass for the assistant's
    opens = prompt.lstrip().startswith("Human:")
    closes = prompt.rstrip().endswith("Assistant:")
    if not (opens or closes):
        return None
    # Markers in the middle of a line count only in a prompt that has both ends marked.
    patterns = _MARKER_PATTERNS[: 3 if opens and closes else 2]
    if prompt.startswith("\n\nHuman:") and "\r" not in prompt:
        patterns[0] = _USUAL_MARKERS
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


def _split_transcripts(chosen: str, rejected: Any, names: ColumnNames) -> tuple[str | None, str, Any]:
    """Cuts whole dialogues at the last cue that they share, so an answer may itself hold a marker."""
    other = rejected if isinstance(rejected, str) and rejected.strip() else None
    shared = chosen if other is None else os.path.commonprefix([chosen, other])  # noqa: RUF071 (text, not paths)
    for pattern in _CUE_PATTERNS if "Human:" in shared else ():
        if ends := [cue.end() for cue in pattern.finditer(shared)]:
            return chosen[: ends[-1]], chosen[ends[-1] :], rejected if other is None else other[ends[-1] :]
    if other is not None and chosen.lstrip().startswith("Human:"):
        raise DataError(f"{quoted(names.chosen)} and {quoted(names.rejected)} differ before their first answers")
    return None, chosen, rejected


def _answer(value: Any, column: str, marked_prompt: str) -> tuple[Dialogue, Turn | None]:
    """The turns that an answer brings along ahead of itself, and the answer."""
    lead: Dialogue = ()
    answer = None
    if not isinstance(value, str) and (isinstance(value, Mapping) or is_list(value)):
        turns = message_turns([value] if isinstance(value, Mapping) else value, column)
        if turns and turns[-1].role != "assistant":
            raise DataError(f"{quoted(column)} must end with a message of the assistant's")
        lead = turns[:-1]
        answer = turns[-1] if turns else None
        value = answer.content if answer else None
    text = text_of(value, column)
    if text is None:
        return lead, None
    text = text.removeprefix(marked_prompt)
    # The space after "Assistant:" belongs to the format. Without markers, a longer run is indentation.
    if marked_prompt or not text.startswith("  "):
        text = text.removeprefix(" ")
    return lead, answer._replace(content=text) if answer else Turn("assistant", text)


def _with_lead(prompt: Dialogue, lead: Dialogue, names: ColumnNames) -> Dialogue:
    """Answers that are dialogues either repeat the prompt or continue it."""
    if not prompt or lead[0].role == "assistant" or prompt[-1].role != "user":
        return prompt + lead
    if not any(prompt[-1].content.strip() in turn.content for turn in lead):
        raise DataError(f"{quoted(names.chosen)} is a dialogue that does not hold the row's {quoted(names.prompt)}")
    system = tuple(turn for turn in prompt if turn.role == "system")
    return lead if lead[0].role == "system" else system + lead
