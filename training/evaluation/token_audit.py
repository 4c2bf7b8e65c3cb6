"""The audit of a reward model in training, whose pairs are token ids."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from data_utils.batching import shared_prefix_length
from data_utils.tokenization.answer_finder import AnswerFinder
from data_utils.tokenization.chat_format import ChatFormat
from training.evaluation.audit import ScoredAnswer, ScoredPair
from training.evaluation.probes import Texts, probe_answers


class TokenAudit:
    """`groups` are the sequences to score: each pair, and after it any probes."""

    def __init__(self, rows: Sequence[Mapping[str, Tensor]], chat_format: ChatFormat, limit: int) -> None:
        """A probe is cut to `limit` tokens as a training row is: it keeps its stop token."""
        finder = AnswerFinder(chat_format)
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
