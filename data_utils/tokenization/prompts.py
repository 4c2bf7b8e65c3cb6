"""A dialogue -> the text that the model is given when it is served, and where each turn lies in that."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from data_utils.examples.conversation import Dialogue, Example, Tools, Turn
from data_utils.tokenization.chat_format import ChatFormat
from data_utils.tokenization.control_tokens import THINK, THINK_END
from data_utils.tokenization.probes import QUESTION, RESULT, shape_of
from data_utils.tokenization.reasoning import continued, with_reasoning_apart, with_tags_hidden, with_tags_shown
from data_utils.tokenization.templates import NoPlaceError, UnrenderableError

Span = tuple[int, int]
END_MARK = "~d3rlhf-end~"
_LEAD_CHARACTERS = 10
OTHER_TEMPLATE = "Give --chat_template FILE one that has, or use another model"


class Prompt(NamedTuple):
    """Its turns and tools have stand-ins for control tokens, and so has its text."""

    turns: Dialogue
    tools: Tools
    text: str
    is_prefilled: bool = False  # it ends with an assistant's opening words
    is_verbatim: bool = False  # the data has it rendered already


class PromptRenderer:
    """Raises `UnrenderableError` for what the template refuses or would lose."""

    def __init__(self, chat_format: ChatFormat) -> None:
        self.format = chat_format
        self._probes = probes = chat_format.probes
        self._user_opening = probes.between_turns.removeprefix(chat_format.closing).lstrip() or probes.between_turns
        self.header = probes.cue.removeprefix(probes.after_question)  # what opens the assistant's turn

    def __call__(self, example: Example) -> Prompt:
        """Its prompt. One that the data has as a bare text may be rendered already."""
        turns = example.prompt
        tools = self.format.tools or example.tools
        if not example.as_messages and turns[-1].role == "user" and self.is_rendered(turns[-1].content):
            if len(turns) > 1 or tools or self.format.template.defaults.system_prompt:
                raise NoPlaceError(
                    "the prompt is rendered with the chat template already, so no system prompt, history or tools "
                    "can be added to it. Give it as messages, or leave those out"
                )
            return Prompt(turns, (), self._completed(turns[0].content), is_verbatim=True)
        escaped = tuple([self._as_history(turn) for turn in turns])
        tools = tuple(self.format.control.escaped(tools)) if tools else ()
        return self.of_escaped(escaped, tools, example.prefill is not None)

    def of_escaped(self, turns: Dialogue, tools: Tools, is_prefilled: bool = False) -> Prompt:
        """For some of the turns of another `Prompt`."""
        probes = self._probes
        if tools and not probes.shows_tools:
            way_out = f"{OTHER_TEMPLATE}; if the system prompt describes them, pass --data_columns tools="
            raise NoPlaceError(f"the chat template has no place for tools. {way_out}")
        history = turns[:-1] if is_prefilled else turns
        if lost := probes.lost(shape_of(history), True, bool(tools)):
            if lost & {"calls", "tool"}:
                raise NoPlaceError(f"the chat template has no place for these tool calls or results. {OTHER_TEMPLATE}")
            raise UnrenderableError(f"it leaves out a {min(lost)} turn")
        text = self._prefilled(history, turns[-1], tools) if is_prefilled else probes.render(turns, True, tools)
        return Prompt(turns, tools, text, is_prefilled)

    def spans(self, prompt: Prompt) -> list[Span]:
        """Where each turn's content lies in the text. A turn that the template has rewritten gets an empty span."""
        text = prompt.text
        if prompt.is_verbatim:
            start = text.find(self._user_opening.strip()) + len(self._user_opening)
            return [(start, max(start, text.rfind(self._cue_core)))]
        leads = {
            "user": (self._user_opening, ""),
            "assistant": (self._probes.cue + self._probes.opening, ""),
            "tool": (self._before_result,),  # alone, a short result might be found in its call
        }
        spans = []
        end = 0
        for turn in prompt.turns:
            forms = (
                (lead, own) for lead in leads.get(turn.role, ("",)) for own in (turn.content, turn.content.strip())
            )
            start, end = next(_found(text, forms, end), (end, end))
            spans.append((start, end))
        return spans

    def answer_span(self, text: str, content: Span) -> Span | None:
        """An earlier answer's content widened to all that the model generated, if the history has it as that was."""
        start, end = content
        if not text.endswith(self._probes.cue + self._probes.opening, 0, start):
            return None
        start -= len(self._probes.opening)
        if text.startswith(self.format.closing, end):
            return start, end + len(self.format.closing)
        # The marker format is DeepSpeed-Chat's, which ends only the last answer with a stop token.
        return (start, end) if self.format.template.has_markers else None

    def is_rendered(self, text: str) -> bool:
        """Whether a text starts as the template's do, and has a whole turn of the user's."""
        return (
            text.lstrip().startswith(self._starts)
            and self._user_opening.strip() in text
            and (
                self._cue_core in text or text.rstrip().endswith(self._probes.after_question.strip() or self._cue_core)
            )
        )

    def with_bos(self, rendered: str) -> str:
        """Rendered text is often saved without the BOS token, for a tokenizer to add."""
        bos = self.format.tokenizer.bos_token
        return (
            bos + rendered
            if bos and self._first_text.startswith(bos) and not rendered.lstrip().startswith(bos)
            else rendered
        )

    @cached_property
    def _first_text(self) -> str:
        return self._probes.render((QUESTION,), cue=True).partition(QUESTION.content)[0]

    @cached_property
    def _before_result(self) -> str:
        return self._probes.with_result.partition(RESULT.content)[0][-_LEAD_CHARACTERS:]

    @cached_property
    def _cue_core(self) -> str:
        """The cue without what it says about reasoning, which a variable may change."""
        return re.split(f"{THINK}|{THINK_END}", self._probes.cue)[0].strip()

    @cached_property
    def _starts(self) -> tuple[str, ...]:
        """The first marker of each way in which a dialogue may begin."""
        if self.format.template.has_markers or not (self._cue_core and self._user_opening.strip()):
            return ()  # the readers have taken such text apart into turns
        bos = self.format.tokenizer.bos_token or ""
        system = self._probes.attempt((Turn("system", " "), QUESTION), cue=True)
        texts = (self._first_text, self._first_text.removeprefix(bos), system.removeprefix(bos), self._user_opening)
        return tuple({found[1] for text in texts if (found := re.match(r"\s*(<[^<>\s]+>|\[[^]\s]+]|#+ ?\w+:)", text))})

    def _completed(self, rendered: str) -> str:
        """Rendered text may stop short of the assistant's header, or have lost the white space after it."""
        text = self.with_bos(rendered)
        cue = self._probes.cue
        for end in (cue.rstrip(), self._probes.after_question.rstrip()):
            if end and text.rstrip().endswith(end):
                return text.rstrip() + cue.removeprefix(end)
        return text

    def _as_history(self, turn: Turn) -> Turn:
        if turn.role == "assistant":
            if (content := self.format.without_stop(turn.content)) is not turn.content:
                turn = turn._replace(content=content)
            if THINK_END in content and self._probes.doubles_think_tags:
                turn = with_reasoning_apart(turn)
        return self.format.control.escaped_turn(turn)

    def _prefilled(self, history: Dialogue, opening: Turn, tools: Tools) -> str:
        """As Transformers' `continue_final_message`, but words that open a think block get no second one."""
        probes = self._probes
        if opening.tool_calls:
            raise UnrenderableError("the prompt ends with a tool call that has no result")
        words = opening.content
        if opening.reasoning and "reasoning" in probes.lost(shape_of((QUESTION, opening)), False, False):
            raise NoPlaceError(f"the chat template has no place for the reasoning of a prefill. {OTHER_TEMPLATE}")
        if words.lstrip().startswith(THINK) and probes.knows_think_tags:
            text = probes.render(history, True, tools)
            return text + continued(text, words)
        if words or not opening.reasoning:
            marked = opening._replace(content=with_tags_hidden(words) + END_MARK)
        else:
            marked = opening._replace(reasoning=opening.reasoning + END_MARK)
        text, found, _ = probes.render((*history, marked), False, tools).rpartition(END_MARK)
        if not found:
            raise UnrenderableError("it leaves out the assistant's opening words")
        return with_tags_shown(text)


def _found(text: str, forms: Iterator[tuple[str, str]], cursor: int) -> Iterator[Span]:
    for lead, content in forms:
        if (start := text.find(lead + content, cursor)) >= 0:
            yield start + len(lead), start + len(lead) + len(content)
