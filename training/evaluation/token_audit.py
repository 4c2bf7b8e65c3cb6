"""Audits a reward model on the cached pairs of its own stage, which are token ids and no longer text."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from data_utils.batching import shared_prefix_length
from data_utils.examples.conversation import Turn
from data_utils.tokenization.chat_format import ChatFormat, DialogueTokenizer
from training.evaluation.audit import Audit, ScoredAnswer, ScoredPair, audit, probe_answers, probed

Groups = Sequence[Sequence[Tensor]]  # the sequences of a group share their prompt

_QUESTION = (Turn("user", "a"),)


class _AnswerFinder:
    """Finds where an answer starts by the text that the format puts between it and the question."""

    def __init__(self, chat_format: ChatFormat) -> None:
        self._format = chat_format
        self._tokenize = DialogueTokenizer(chat_format)
        text, contents, turns = chat_format.render(_QUESTION, "b")
        self._opening = text[: contents[0][0]].strip()
        self._cue = text[contents[0][1] : turns[1][0]].strip()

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

    def answer(self, ids: list[int]) -> str:
        return self._decode(ids[:-1]).strip()

    def encode(self, answer: str) -> list[int]:
        """What follows the cue, up to the stop token."""
        (sequence,) = self._tokenize([self._format.render(_QUESTION, answer)])
        return sequence.ids[self.start(sequence.ids, sequence.turn_start(-1)) :]

    def _decode(self, ids: list[int]) -> str:
        return self._format.tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def audit_tokens(
    rows: Sequence[Mapping[str, Tensor]],
    chat_format: ChatFormat,
    limit: int,
    score: Callable[[Groups], list[list[float]]],
) -> Audit | None:
    """None if a score is not finite. A probe is cut to `limit` tokens as a training row is: it keeps its stop token."""
    finder = _AnswerFinder(chat_format)
    to_probe = set(probed(len(rows)))
    groups = []
    described = []
    for index, row in enumerate(rows):
        group = [row["chosen"], row["rejected"]]
        chosen, rejected = (ids.tolist() for ids in group)
        start = finder.start(chosen, shared_prefix_length(group))
        answers = [(finder.answer(ids[start:]), len(ids) - start) for ids in (chosen, rejected)]
        probes = probe_answers(answers[0][0], answers[1][0]) if index in to_probe else {}
        for text in probes.values():
            *ids, stop = chosen[:start] + finder.encode(text)
            group.append(torch.tensor([*ids[: limit - 1], stop]))
        groups.append(group)
        described.append((finder.prompt(chosen[:start]), answers, list(probes)))
    scores = score(groups)
    if not all(math.isfinite(each) for group_scores in scores for each in group_scores):
        return None
    pairs = [
        ScoredPair(
            prompt,
            ScoredAnswer(*answers[0], found[0]),
            ScoredAnswer(*answers[1], found[1]),
            dict(zip(names, found[2:], strict=True)),
        )
        for (prompt, answers, names), found in zip(described, scores, strict=True)
    ]
    return audit(pairs, "tokens")
