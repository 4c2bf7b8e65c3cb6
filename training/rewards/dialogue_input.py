"""A sample -> the ids of a reward model that has a chat template."""

import os.path
from typing import NamedTuple

from data_utils.examples.conversation import Turn
from data_utils.tokenization.answers import AnswerRenderer
from data_utils.tokenization.control_tokens import THINK, THINK_END
from data_utils.tokenization.encoder import Encoder
from data_utils.tokenization.probes import QUESTION, shape_of
from data_utils.tokenization.prompts import Prompt, PromptRenderer
from data_utils.tokenization.reasoning import opens_reasoning
from data_utils.tokenization.templates import UnrenderableError
from training.errors import RewardError
from training.models.loading import ModelSource
from training.rewards.sample import Sample


class DialogueIds(NamedTuple):
    """The parts join to the whole sequence."""

    opening: list[int]  # the template's, before the first turn
    prompt: list[int]
    answer: list[int]
    closing: list[int]  # from the stop token on

    def within(self, limit: int) -> list[int]:
        """Of one that is too long, the template's opening, the prompt's end, the answer's start and the stop stay."""
        opening = self.opening if len(self.opening) <= limit // 2 or sum(map(len, self)) <= limit else []
        room = limit - len(opening) - len(self.closing)
        answer = self.answer[: max(room - len(self.prompt), room // 2)]
        return [*opening, *self.prompt[max(0, len(self.prompt) + len(answer) - room) :], *answer, *self.closing]


class DialogueInput:
    """One of our reward models reads what it was trained on, and any other what Transformers would give it."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self._format = source.chat_format()
        self._prompt = PromptRenderer(self._format)
        self._answer = AnswerRenderer(self._prompt)
        self._encoder = Encoder(self._format)
        # Others train a head on the template's very last token, which may be a line break after the stop token.
        self._tail = [] if source.was_saved_here else self._encoder.ids([self._format.after_stop])[0]

    def __call__(self, sample: Sample) -> DialogueIds:
        try:
            ids, first, start = self._as_trained(sample) if self._source.was_saved_here else self._as_rendered(sample)
        except UnrenderableError as error:
            raise RewardError(f"The chat template of {self._source.name} refuses {sample} ({error}).") from None
        end = len(ids) - 1 - len(self._tail)
        start = min(start, end)
        first = min(first, start)
        return DialogueIds(ids[:first], ids[first:start], ids[start:end], ids[end:])

    def _as_trained(self, sample: Sample) -> tuple[list[int], int, int]:
        prompt = self._prompt(sample.example)
        answer = Turn("assistant", sample.completion) if prompt.is_prefilled else sample.dialogue[-1]
        is_sampled = sample.answer is None and not prompt.is_prefilled
        if is_sampled and opens_reasoning(prompt.text) and THINK_END not in answer.content:
            answer = Turn("assistant", THINK + answer.content)  # its reasoning was cut off, and is no final answer
        text = self._answer.as_sampled(prompt, answer)
        (context,) = self._encoder([prompt.text])
        (ids,) = self._encoder.continuations([prompt.text], [text])
        return context.ids + ids + self._tail, context.position(self._first_turn(prompt)), len(context.ids)

    def _as_rendered(self, sample: Sample) -> tuple[list[int], int, int]:
        probes = self._format.probes
        *turns, answer = sample.dialogue
        tools = sample.tools if sample.tools and probes.shows_tools else ()
        prompt = self._prompt(sample.example._replace(prompt=tuple(turns), tools=tools, closed=True))
        if prompt.is_verbatim:
            return self._as_trained(sample)
        if answer.tool_calls and "calls" in probes.lost(shape_of((QUESTION, answer)), False, bool(prompt.tools)):
            answer = Turn("assistant", answer.text)  # or all calls would score the same
        answer = self._format.control.escaped_turn(answer)
        text = probes.attempt((*prompt.turns, answer), False, prompt.tools)
        # Some templates refuse an empty answer.
        text = text or probes.render(
            (*prompt.turns, answer._replace(content=answer.content or " ")), False, prompt.tools
        )
        (whole,) = self._encoder([text])
        start = len(os.path.commonprefix([prompt.text, text]))  # noqa: RUF071 (text, not paths)
        return whole.ids, whole.position(self._first_turn(prompt)), whole.position(start)

    def _first_turn(self, prompt: Prompt) -> int:
        return self._prompt.spans(prompt)[0][0]
