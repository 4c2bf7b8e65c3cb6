"""From a row's tokens back to the text of its prompt and its answer."""

from data_utils.examples.conversation import Example, Turn
from data_utils.tokenization.answers import AnswerRenderer
from data_utils.tokenization.chat_format import ChatFormat
from data_utils.tokenization.encoder import Encoder
from data_utils.tokenization.probes import ANSWER, FOLLOW_UP, QUESTION
from data_utils.tokenization.prompts import PromptRenderer


class AnswerFinder:
    """Finds where an answer starts by the text that the format puts between it and the question."""

    def __init__(self, chat_format: ChatFormat) -> None:
        self._format = chat_format
        self._encoder = Encoder(chat_format)
        prompts = PromptRenderer(chat_format)
        self._answer = AnswerRenderer(prompts)
        self._question = prompts(Example((QUESTION,)))
        self._opening = self._question.text.partition(QUESTION.content)[0].strip()
        second = chat_format.probes.attempt((QUESTION, ANSWER, FOLLOW_UP), True).rpartition(ANSWER.content)[2]
        self._before_question = second.rpartition(FOLLOW_UP.content)[0].strip()
        self._before_answer = chat_format.probes.opening.strip()
        self._cue = chat_format.probes.cue.strip()

    def start(self, ids: list[int], at_most: int) -> int:
        """Just after the last cue. Spaces are left out of the match, since decoding may add some."""
        cue = "".join(self._cue.split())
        for end in range(at_most, 0, -1):
            text = self._decode(ids[max(0, end - len(self._cue.encode()) - 2) : end])
            if text == text.rstrip() and "".join(text.split()).endswith(cue):
                return end
        return at_most

    def prompt(self, ids: list[int]) -> str:
        return self._decode(ids).strip().removeprefix(self._opening).removesuffix(self._cue).strip()

    def question(self, prompt: str) -> str:
        """The last turn of a `prompt`."""
        return prompt.rpartition(self._before_question)[2].strip() if self._before_question else prompt

    def answer(self, ids: list[int]) -> str:
        return self._format.turn_of(self._decode(ids[:-1]).lstrip()).content.removeprefix(self._before_answer).strip()

    def encode(self, answer: str) -> list[int]:
        """What follows the cue, up to the stop token."""
        text = self._answer.as_sampled(self._question, Turn("assistant", answer))
        (context,) = self._encoder.ids([self._question.text])
        (ids,) = self._encoder.continuations([self._question.text], [text])
        return context[self.start(context, len(context)) :] + ids

    def _decode(self, ids: list[int]) -> str:
        return self._format.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
