"""An answer -> the text that the model must generate after a prompt, up to and with its stop token.

That is what the template adds when the answer is the last turn. Where the template drops the answer's reasoning, or
its generation prompt is not how it starts a turn, the generation prompt decides.
"""

import os.path
import re

from data_utils.examples.conversation import Turn
from data_utils.tokenization.control_tokens import THINK, THINK_END
from data_utils.tokenization.probes import QUESTION, shape_of
from data_utils.tokenization.prompts import END_MARK, OTHER_TEMPLATE, Prompt, PromptRenderer
from data_utils.tokenization.reasoning import (
    ThinkBlock,
    closes_reasoning,
    continued,
    is_left_open,
    opens_reasoning,
    split_think_block,
    with_tags_hidden,
    with_tags_shown,
)
from data_utils.tokenization.templates import NoPlaceError, UnrenderableError

_EMPTY_BLOCK = re.compile(rf"\s*(?:{THINK}\s*)?{THINK_END}\n*")
_NO_PLACE_FOR_REASONING = (
    f"the chat template has no place for this answer's reasoning. {OTHER_TEMPLATE}; "
    f"or write the reasoning into the content, between {THINK} and {THINK_END}. "
    "If it is in a column that you do not want, pass --data_columns reasoning="
)


class AnswerRenderer:
    """Raises `UnrenderableError` for what the template refuses or would lose."""

    def __init__(self, prompts: PromptRenderer) -> None:
        self._format = prompts.format
        self._probes = prompts.format.probes
        self._header = prompts.header

    def __call__(self, prompt: Prompt, answer: Turn) -> str:
        """For an answer as the data has it."""
        content = self._format.without_stop(answer.content)
        if prompt.is_verbatim:
            content = content.removeprefix(prompt.turns[0].content).removeprefix(self._header)
            is_rendered = any(marker in content for marker in self._format.control.markers)
            if is_rendered or not prompt.text.endswith(self._probes.cue):
                return self._continuing(answer._replace(content=content))
            prompt = Prompt((QUESTION,), (), prompt.text)
        turn = answer if content is answer.content else answer._replace(content=content)
        turn = self._format.control.escaped_turn(turn)
        return self._continuing(turn) if prompt.is_prefilled else self.of_escaped(prompt, turn)

    def as_sampled(self, prompt: Prompt, answer: Turn) -> str:
        """For an answer that needs a score whatever it holds, such as reasoning where thinking is off."""
        try:
            return self(prompt, answer)
        except NoPlaceError:
            return with_tags_shown(self(prompt, Turn("assistant", with_tags_hidden(answer.text))))
        except UnrenderableError:
            if answer.text.strip():
                raise
            return self._probes.opening.rstrip(" ") + self._format.closing  # some templates refuse an empty answer

    def of_escaped(self, prompt: Prompt, answer: Turn) -> str:
        """For a turn of another `Prompt`."""
        knows_tags = self._probes.knows_think_tags
        if knows_tags and is_left_open(answer):
            return self._left_open(prompt, answer.content)
        block = None
        if "think>" in answer.content and (knows_tags or answer.reasoning):
            block, content = split_think_block(answer.content)
            if block and not answer.reasoning and (text := self._as_given(prompt, answer, block)):
                return text
            inline = block.reasoning if block else ""
            if len({inline.strip(), answer.reasoning.strip()} - {""}) > 1:
                raise UnrenderableError("an answer has one reasoning inline and another in a field")
            answer = answer._replace(content=with_tags_hidden(content), reasoning=answer.reasoning or inline)
        if answer.reasoning:
            answer = answer._replace(reasoning=with_tags_hidden(answer.reasoning) if answer.reasoning.strip() else "")
        return with_tags_shown(self._in_parts(prompt, answer, block))

    def _in_parts(self, prompt: Prompt, answer: Turn, written: ThinkBlock | None) -> str:
        """For an answer whose reasoning, if it has any, is in its field. It may have been `written` inline."""
        if "reasoning" in self._lost(prompt, answer):
            return self._with_inline_reasoning(prompt, answer, written)
        text, is_exact = self._following(prompt, answer)
        is_thinking = opens_reasoning(prompt.text)
        if answer.reasoning and (closes_reasoning(prompt.text) or not (is_exact or is_thinking)):
            raise self._thinking_is_off()
        if is_thinking and not answer.reasoning and not _EMPTY_BLOCK.match(text):
            return self._block(prompt, "").closing + text  # or the whole answer would pass for reasoning
        return text

    def _lost(self, prompt: Prompt, answer: Turn) -> frozenset[str]:
        if not (answer.reasoning or answer.tool_calls):
            return frozenset()
        lost = self._probes.lost(shape_of((QUESTION, answer)), False, bool(prompt.tools))
        if "calls" in lost:
            calls = "tool calls" if len(answer.tool_calls) == 1 else f"{len(answer.tool_calls)} tool calls in one turn"
            raise NoPlaceError(f"the chat template has no place for {calls}. {OTHER_TEMPLATE}")
        if "assistant" in lost:
            raise NoPlaceError(f"the chat template has no place for text beside a tool call. {OTHER_TEMPLATE}")
        return lost

    def _as_given(self, prompt: Prompt, answer: Turn, block: ThinkBlock) -> str | None:
        """The template's own text for inline reasoning, if that is one whole block after the generation prompt."""
        if answer.content.count(THINK_END) > 1 or closes_reasoning(prompt.text):
            return None
        self._lost(prompt, answer)
        text, is_exact = self._following(prompt, answer)
        head, found, tail = text.partition(THINK_END)
        is_opened_once = head.count(THINK) + opens_reasoning(prompt.text) == 1
        is_whole = found and block.reasoning.strip() in head and THINK_END not in tail
        return text if is_exact and is_opened_once and is_whole else None

    def _with_inline_reasoning(self, prompt: Prompt, answer: Turn, written: ThinkBlock | None) -> str:
        """For a template that knows think tags, but writes no reasoning between them."""
        if not (self._probes.knows_think_tags or (written and written.reasoning.strip())):
            raise NoPlaceError(_NO_PLACE_FOR_REASONING)
        if closes_reasoning(prompt.text):
            raise self._thinking_is_off()
        usual = self._block(prompt, answer.reasoning)
        block = written if written and written.reasoning.strip() else usual
        rest = self._following(prompt, answer._replace(reasoning=""))[0]
        if empty := _EMPTY_BLOCK.match(rest):
            rest = rest[empty.end() :]
        opening = "" if opens_reasoning(prompt.text) else block.opening or usual.opening
        return opening + block.reasoning + block.closing + rest

    def _left_open(self, prompt: Prompt, content: str) -> str:
        """Reasoning that was cut off, as a rejected or a sampled answer may be, must not come after a closed block."""
        if closes_reasoning(prompt.text):
            raise self._thinking_is_off()
        return continued(prompt.text, content) + self._format.closing

    def _block(self, prompt: Prompt, reasoning: str) -> ThinkBlock:
        return ThinkBlock.around(reasoning, on_own_lines=not prompt.text.endswith(THINK))

    def _following(self, prompt: Prompt, answer: Turn) -> tuple[str, bool]:
        """What the template writes for the answer after the prompt, and whether it writes the whole cue before it."""
        probes = self._probes
        turns = prompt.turns
        if turns and turns[-1].role == "user" and not prompt.tools and prompt.text.endswith(probes.cue):
            # After the usual cue, any question will do, and a short one is quicker.
            cue = probes.cue
            whole = probes.after_short_question(answer)
        else:
            cue = prompt.text
            whole = probes.render((*turns, answer), False, prompt.tools)
            if turns and not whole.startswith(cue):
                # It writes the history in another way once it is answered, so only what follows that is compared.
                marked = (*turns[:-1], turns[-1]._replace(content=turns[-1].content + END_MARK))
                cue = probes.after(END_MARK, marked, True, prompt.tools)
                whole = probes.after(END_MARK, (*marked, answer), False, prompt.tools)
        is_exact = whole.startswith(cue)
        shared = len(cue) if is_exact else shared_markers(cue, whole)
        return self._format.ended(whole[shared:], bool(answer.tool_calls)), is_exact

    def _continuing(self, answer: Turn) -> str:
        """After a prefill, or to rendered text, the template has nothing to add but the stop token."""
        if answer.reasoning or answer.tool_calls:
            raise NoPlaceError(
                "an answer with reasoning or tool calls in fields of their own cannot follow a prefill or a rendered "
                "prompt. Give the prompt as messages that end with the user's, or the answer as text"
            )
        return answer.content + self._format.closing

    def _thinking_is_off(self) -> NoPlaceError:
        switch = self._probes.thinking_switch
        way_out = f"Pass --chat_template_kwargs '{switch}'" if switch else "Give --chat_template FILE one that thinks"
        return NoPlaceError(
            f"the answer has reasoning, but the chat template's generation prompt switches thinking off. {way_out}, "
            "or take the reasoning out"
        )


def shared_markers(cue: str, whole: str) -> int:
    """The length of their common start, short of a tag that they share only a part of."""
    shared = os.path.commonprefix([cue, whole])  # noqa: RUF071 (text, not paths)
    return shared.rfind("<") if shared.rfind("<") > shared.rfind(">") else len(shared)
