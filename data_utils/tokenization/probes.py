"""Learns what a chat template does by running it on made-up dialogues. No template is known by its name."""

import json
import re
import string
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from data_utils.examples.conversation import Dialogue, ToolCall, Tools, Turn
from data_utils.tokenization.control_tokens import THINK, THINK_END
from data_utils.tokenization.templates import Message, Template, UnrenderableError

# Plain letters, so that no template escapes or trims them.
QUESTION = Turn("user", "QuestionProbe")
ANSWER = Turn("assistant", "AnswerProbe")
FOLLOW_UP = Turn("user", "FollowUpProbe")
SYSTEM = Turn("system", "SystemProbe")
_VALUE = "ValueProbe"
CALL = Turn("assistant", "", tool_calls=(ToolCall("CallProbe", json.dumps({"key": _VALUE}), "call00001"),))
RESULT = Turn("tool", "ResultProbe", call_id="call00001")
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Key"}}, "required": ["key"]}
TOOLS = ({"type": "function", "function": {"name": "ToolProbe", "description": "Tool", "parameters": _PARAMETERS}},)
_PARTS = re.compile(r"Part\d+Probe")
_TAG_STARTS = re.compile(r"[<\[/]")
_REMEMBERED_SHAPES = 4096


class TurnShape(NamedTuple):
    """All of a turn that decides which of its parts a template writes."""

    role: str
    has_content: bool
    has_reasoning: bool
    calls: int


class Channels(NamedTuple):
    """What the model itself writes around the parts of an answer."""

    before_plain: str
    before_reasoning: str
    after_reasoning: str


def shape_of(turns: Dialogue) -> tuple[TurnShape, ...]:
    """Plain tuples, which are equal to the named ones and quicker to make."""
    return tuple([(turn.role, bool(turn.content), bool(turn.reasoning), len(turn.tool_calls)) for turn in turns])  # type: ignore[misc]


class Probes:
    """Renders turns in the form that this template takes them in, and knows what it puts around them."""

    def __init__(self, template: Template) -> None:
        self.template = template
        self.lost = lru_cache(_REMEMBERED_SHAPES)(self._lost)
        self._takes_json_text = False
        if not self.attempt((QUESTION, CALL), False, TOOLS):
            self._takes_json_text = True  # some add a call's arguments to a string, which fails with an object
            self._takes_json_text = bool(self.attempt((QUESTION, CALL), False, TOOLS))
        # The text that follows a question: with the generation prompt, or cue, and without.
        self.cue = self.after(QUESTION.content, (QUESTION,), cue=True)
        self.after_question = self.attempt((QUESTION,), cue=False).partition(QUESTION.content)[2]
        self.before_answer, found, self.after_answer = self.after(
            QUESTION.content, (QUESTION, ANSWER), cue=False
        ).partition(ANSWER.content)
        if not found:
            raise UnrenderableError("it leaves out the answer")
        # What the model generates before a plain answer's first word.
        self.opening = self.before_answer.removeprefix(self.cue) if self.before_answer.startswith(self.cue) else ""
        two_questions = self.attempt((QUESTION, ANSWER, FOLLOW_UP), cue=True)
        self.between_turns = two_questions.partition(ANSWER.content)[2].partition(FOLLOW_UP.content)[0]
        self.knows_think_tags = THINK_END in template.bare or THINK in self.cue

    def render(self, turns: Sequence[Turn], cue: bool, tools: Tools = (), **variables: Any) -> str:
        """The template's text for these turns."""
        return self.template.render([self._message(turn) for turn in turns], cue, tools, **variables)

    def attempt(self, turns: Sequence[Turn], cue: bool, tools: Tools = (), **variables: Any) -> str:
        """The same, or nothing if the template refuses them."""
        with suppress(UnrenderableError):
            return self.render(turns, cue, tools, **variables)
        return ""

    def after(self, mark: str, turns: Sequence[Turn], cue: bool, tools: Tools = ()) -> str:
        """What is written after `mark`, with which one of the turns ends."""
        _, found, rest = self.render(turns, cue, tools).rpartition(mark)
        if not found:
            raise UnrenderableError("it leaves out a turn whose content is text")
        return rest

    def after_short_question(self, answer: Turn) -> str:
        """What is written after `QUESTION` when this answers it. A text that is only copied needs no rendering."""
        text = answer.content
        is_bare = text and not (answer.reasoning or answer.tool_calls) and text == text.strip()
        if is_bare and self._copies_bare_text and not _TAG_STARTS.search(text):
            return self.before_answer + text + self.after_answer
        return self.render((QUESTION, answer), cue=False).partition(QUESTION.content)[2]

    @cached_property
    def _copies_bare_text(self) -> bool:
        """Tried on all kinds of characters, and on the template's own source, which has any word that it looks for."""
        text = _TAG_STARTS.sub("", f"a{string.printable}\r\n\n\n  \u00e9\u732b{self.template.bare}z")
        written = self.attempt((QUESTION, Turn("assistant", text)), cue=False).partition(QUESTION.content)[2]
        return written == self.before_answer + text + self.after_answer

    @cached_property
    def channels(self) -> Channels:
        """Empty for a template with think tags, which are text to whoever reads an answer."""
        if self.knows_think_tags:
            return Channels("", "", "")
        text = self.attempt((QUESTION, ANSWER._replace(reasoning="ReasoningProbe")), cue=False)
        found = re.search(f"{QUESTION.content}{re.escape(self.cue)}(.+)ReasoningProbe(.+){ANSWER.content}", text, re.S)
        return Channels(self.opening, *(found.groups() if found else ("", "")))

    @cached_property
    def with_result(self) -> str:
        """The prompt that has a call and its result; empty if the template refuses it."""
        return self.attempt((QUESTION, CALL, RESULT), True, TOOLS)

    @cached_property
    def after_call(self) -> str:
        """What follows the last argument of a call that ends the dialogue."""
        return self.attempt((QUESTION, CALL), False, TOOLS).partition(_VALUE)[2]

    @cached_property
    def after_answered_call(self) -> str:
        """What follows it once the call has its result."""
        return self.with_result.partition(_VALUE)[2]

    @cached_property
    def shows_tools(self) -> bool:
        return "ToolProbe" in self.attempt((QUESTION,), True, TOOLS)

    @cached_property
    def doubles_think_tags(self) -> bool:
        """Whether it writes a think block of its own, and one that is inline in the content after that."""
        inline = ANSWER._replace(content=f"{THINK}Reasoning{THINK_END}{ANSWER.content}")
        return self.attempt((QUESTION, inline), cue=False).partition(QUESTION.content)[2].count(THINK_END) > 1

    @cached_property
    def thinking_switch(self) -> str:
        """JSON for the variable that changes its generation prompt to one that thinks; empty if none is found."""
        for name in sorted(set(re.findall(r"\w*thinking\b", self.template.bare, re.ASCII))):
            cue = self.attempt((QUESTION,), True, **{name: True}).partition(QUESTION.content)[2]  # type: ignore[arg-type]
            if cue and cue != self.cue:
                return json.dumps({name: True})
        return ""

    def _lost(self, shape: tuple[TurnShape, ...], cue: bool, has_tools: bool) -> frozenset[str]:
        """The kinds of text that such a dialogue loses: a role, "calls" or "reasoning".

        Without a cue, those of its last turn alone. With one, those that no template has reason to drop from a history.
        """
        kinds: dict[str, str] = {}

        def part(kind: str, counts: bool) -> str:
            text = f"Part{len(kinds)}Probe"
            kinds[text] = kind if counts else ""
            return text

        turns = []
        waiting: list[str] = []
        for place, (role, has_content, has_reasoning, count) in enumerate(shape, start=1):
            counts = cue or place == len(shape)
            calls = []
            for _ in range(count):
                arguments = json.dumps({"key": part("calls", counts)})
                calls.append(ToolCall(part("calls", counts), arguments, f"call{len(kinds) % 10**5:05}"))
            waiting = [call.id for call in calls] or waiting
            # Beside a call, the content may count as reasoning.
            content = part(role, counts and not (cue and count)) if has_content else ""
            reasoning = part("reasoning", counts and not cue) if has_reasoning else ""
            call_id = waiting.pop(0) if role == "tool" and waiting else ""
            turns.append(Turn(role, content, reasoning, tuple(calls), call_id=call_id))
        written = set(_PARTS.findall(self.render(turns, cue, TOOLS if has_tools else ())))
        return frozenset(kind for text, kind in kinds.items() if kind and text not in written)

    def _message(self, turn: Turn) -> Message:
        message = turn.message()
        if turn.reasoning:
            message["thinking"] = turn.reasoning  # as Transformers adds it
        if turn.tool_calls and self._takes_json_text:
            for call, own in zip(message["tool_calls"], turn.tool_calls, strict=True):
                call["function"]["arguments"] = own.arguments
        return message
