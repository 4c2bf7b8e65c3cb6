"""`Example`, the one form of a row between records and tokens, and the turns that it is made of."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from data_utils.errors import DataError
from data_utils.readers.records import MAX_ROW_CHARACTERS, TOO_LARGE

_MARKERS = {"system": "\n\n", "user": "\n\nHuman: ", "assistant": "\n\nAssistant: ", "tool": "\n\nTool: "}


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object
    id: str = ""

    @property
    def text(self) -> str:
        """The call in a plain form that belongs to no template."""
        name = json.dumps(self.name, ensure_ascii=False)
        return f'<tool_call>{{"name": {name}, "arguments": {self.arguments}}}</tool_call>'


class Turn(NamedTuple):
    role: str
    content: str
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    wanted: bool = True  # an unwanted answer may be context, but is never in the SFT loss
    call_id: str = ""  # of a tool's result: the call that it answers
    name: str = ""  # and the tool that gave it

    @property
    def text(self) -> str:
        """All that the turn says: its reasoning, content and calls. For a plain turn, that is its `content`."""
        if not (self.reasoning or self.tool_calls):
            return self.content
        thought = f"<think>\n{self.reasoning}\n</think>\n\n" if self.reasoning else ""
        return thought + self.content + "".join(call.text for call in self.tool_calls)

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
EMPTY_PROMPT = (Turn("user", ""),)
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
    closed: bool = False  # the prompt ends with a finished answer and a new cue, as some rows of hh-rlhf do
    label: bool | None = None  # whether a lone answer is desirable, if the row says

    @property
    def prefill(self) -> Turn | None:
        """The assistant's opening words at the end of the prompt, which an answer continues."""
        return self.prompt[-1] if self.prompt and self.prompt[-1].role == "assistant" and not self.closed else None

    @property
    def has_answer(self) -> bool:
        """Whether SFT has an answer to learn from: the last, or an earlier one if the last is masked or missing."""
        if self.chosen and self.chosen.wanted:
            return bool(self.chosen.text)
        if not (self.chosen or self.unanswered):
            return False
        earlier = self.prompt[:-1] if self.prefill else self.prompt
        return any(turn.role == "assistant" and turn.wanted for turn in earlier)

    @property
    def chosen_text(self) -> str | None:
        """The answer to learn from; None if the row has none, or does not want it."""
        return self.chosen.text if self.chosen and self.chosen.wanted else None

    @property
    def rejected_text(self) -> str | None:
        """The worse answer; None if the row has none, or scores it the same."""
        return self.rejected.text if self.rejected and not self.tied else None

    @property
    def subject(self) -> Dialogue:
        """What decides the row's phase and side."""
        return self.prompt if self.text is None else (Turn("text", self.text),)

    @property
    def size(self) -> int:
        """The characters of its prompt, answers and tools."""
        size = len(str(self.tools)) if self.tools else 0
        for turn in (*self.subject, self.chosen, self.rejected):
            if turn:
                size += len(turn.text if turn.reasoning or turn.tool_calls else turn.content)
        return size


def within_limit(example: Example) -> Example:
    """The example itself, unless it is too large to be a row."""
    if example.size > MAX_ROW_CHARACTERS:
        raise DataError(TOO_LARGE)
    return example


def with_markers(prompt: Dialogue, closed: bool = False) -> str:
    """The prompt as DeepSpeed-Chat writes it, with `Human:` and `Assistant:`. A prefill is left open."""
    text = "".join(_MARKERS[turn.role] + turn.text for turn in prompt)
    if closed or not prompt or prompt[-1].role != "assistant":
        text += "\n\nAssistant:"
    return text.removeprefix("\n\n") if prompt and prompt[0].role == "system" else text
