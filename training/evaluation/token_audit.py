"""The audit of a reward model in training, whose pairs are token ids."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from data_utils.batching import shared_prefix_length
from data_utils.examples.conversation import Example, Turn
from data_utils.tokenization.answers import AnswerRenderer
from data_utils.tokenization.chat_format import ChatFormat
from data_utils.tokenization.encoder import Encoder
from data_utils.tokenization.probes import ANSWER, FOLLOW_UP, QUESTION
from data_utils.tokenization.prompts import PromptRenderer
from training.evaluation.audit import ScoredAnswer, ScoredPair
from training.evaluation.probes import Texts, probe_answers


class _AnswerFinder:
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


class TokenAudit:
    """`groups` are the sequences to score: each pair, and after it any probes."""

    def __init__(self, rows: Sequence[Mapping[str, Tensor]], chat_format: ChatFormat, limit: int) -> None:
        """A probe is cut to `limit` tokens as a training row is: it keeps its stop token."""
        finder = _AnswerFinder(chat_format)
        self.groups = [[row["chosen"], row["rejected"]] for row in rows]
        self._pairs: list[ScoredPair] = []
        contexts = []
        for group in self.groups:
            sides = [ids.tolist() for ids in group]
            start = finder.start(sides[0], shared_prefix_length(group))
            chosen, rejected = (ScoredAnswer(finder.answer(ids[start:]), len(ids) - start, 0.0) for ids in sides)
            contexts.append(sides[0][:start])
            self._pairs.append(ScoredPair(finder.prompt(contexts[-1]), chosen, rejected))
        texts = [Texts(finder.question(pair.prompt), pair.chosen.text, pair.rejected.text) for pair in self._pairs]
        self._probes = probe_answers(texts)
        for place, answers in self._probes.items():
            group = self.groups[place]
            for kind, text in list(answers.items()):
                *ids, stop = contexts[place] + finder.encode(text)
                probe = torch.tensor([*ids[: limit - 1], stop])
                if any(map(probe.equal, group[:2])):  # all that made it worthless was cut
                    del answers[kind]
                else:
                    group.append(probe)

    def scored(self, scores: Sequence[Sequence[float]]) -> list[ScoredPair]:
        """From the scores of `groups`."""
        return [
            pair._replace(
                chosen=pair.chosen._replace(score=chosen),
                rejected=pair.rejected._replace(score=rejected),
                probes=dict(zip(self._probes.get(place, ()), probes, strict=True)),
            )
            for place, (pair, (chosen, rejected, *probes)) in enumerate(zip(self._pairs, scores, strict=True))
        ]
