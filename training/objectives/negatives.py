"""Worthless answers made from a reward model's own pairs, which it learns to rank below both real ones.

People compare only sensible answers, so without these a reward model may pay for anything else. Most of them start as
one of the pair's answers does, and a packed pass computes only the tokens from where they part.
"""

import random
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from statistics import median
from typing import Any, NamedTuple

import torch

from data_utils.batching import shared_prefix_length
from data_utils.examples.conversation import Example, Turn
from data_utils.tokenization.answers import AnswerRenderer
from data_utils.tokenization.chat_format import ChatFormat
from data_utils.tokenization.encoder import Encoder
from data_utils.tokenization.probes import QUESTION
from data_utils.tokenization.prompts import PromptRenderer

Ids = list[int]
Pair = Mapping[str, Any]

_SIDES = ("chosen", "rejected")
_PHRASE = 12  # tokens
_ADDED = 32
_BORROWED = 64
_SHORTEST_TO_SPOIL = 4
_SHORTEST_LIMIT = 16  # of a sampler. Shorter answers of one length are more likely a form that was asked for.
_ENDING = 4  # characters: a full stop, and the quotes after it
_PARTIAL = "\ufffd"  # what some of a character's bytes decode to
_CHARACTER_BYTES = 4
LONGER_BY = _BORROWED  # than the longest pair
MOST_TOKENS = _BORROWED + 2 * _ADDED  # that a row's negatives add to a packed pass, but for the template's


class _Material(NamedTuple):
    """Answers without the template's tokens around them."""

    own: Ids
    other: Ids  # to another prompt; empty if none was found
    draw: random.Random


class Negatives:
    """They follow from the seed, the step and its rows alone."""

    def __init__(self, chat_format: ChatFormat, limit: int, seed: int, per_row: int | None) -> None:
        """No sequence gets more than `limit` tokens. `per_row` is for a model that cannot share prefixes."""
        self._tokenizer = chat_format.tokenizer
        self._limit = limit
        self._seed = seed
        self._per_row = per_row
        prompts = PromptRenderer(chat_format)
        question = prompts(Example((QUESTION,)))
        render = AnswerRenderer(prompts).as_sampled
        texts = [render(question, Turn("assistant", text)) for text in ("", "A", "B")]
        empty, *others = Encoder(chat_format).continuations([question.text] * len(texts), texts)
        # The template's tokens around an answer. A negative that lacked them would be known by that alone.
        self._closing = others[0][-shared_prefix_length([ids[::-1] for ids in others]) :]
        self._opening = empty[: -self._closing_length(empty)]  # such as a thought with nothing in it
        self._text: Callable[[int], str] = cache(lambda token: self._decode([token]))

    def added_to(self, rows: Sequence[Pair], step: int) -> list[dict[str, Any]]:
        """Each pair with its `negatives`, and in `trunk` the side that they were made from."""
        draw = random.Random(f"{self._seed} {step}")
        # Either side, or the model would learn to dislike what chosen answers say.
        trunks = [draw.choice(_SIDES) for _ in rows]
        parts = list(map(self._parts, rows, trunks))
        real = [[self._parts(row, side)[1] for side in _SIDES] for row in rows]
        were_cut = self._were_cut([answer for pair in real for answer in pair])
        found = []
        for at, (row, trunk, (before, own, after)) in enumerate(zip(rows, trunks, parts, strict=True)):
            # It counts as good in its own row and as bad in this one, so all that a step learns of it is its fit.
            other = next((answer for prompt, answer, _ in parts[at:] + parts[:at] if prompt != before), [])
            material = _Material(own, other, draw)
            kinds = [] if were_cut else [self._cut_off]
            kinds += [self._off_topic, draw.choice((self._repeated, self._padded, self._garbled))]
            answers = [[], *filter(None, (kind(material) for kind in kinds))]
            answers = [each for each in answers if each not in real[at] and len(before + each + after) <= self._limit]
            answers = draw.sample(answers, self._per_row) if self._per_row and answers else answers
            found.append(
                {**row, "trunk": trunk, "negatives": [torch.tensor(before + each + after) for each in answers]}
            )
        return found

    def _parts(self, row: Pair, side: str) -> tuple[Ids, Ids, Ids]:
        """All before the answer's own words, those, and all after them."""
        ids = row[side].tolist()
        start = row["prompt_length"]
        end = len(ids) - self._closing_length(ids[start:])
        if ids[start:end][: len(self._opening)] == self._opening:
            start += len(self._opening)
        return ids[:start], ids[start:end], ids[end:]

    def _closing_length(self, answer: Ids) -> int:
        """One that was cut, or that calls a tool, may have only a stop token."""
        return len(self._closing) if answer[-len(self._closing) :] == self._closing else 1

    def _were_cut(self, answers: Sequence[Ids]) -> bool:
        """Whether most stop in mid-sentence at one length, as a sampler's limit leaves them.

        A cut-off negative would then differ from them only in being shorter, and teach the model to pay for length.
        """
        usual = median(map(len, answers)) if answers else 0
        at_limit = [each for each in answers if abs(len(each) - usual) <= usual / 8]
        cut = sum(not _ends_sentence(self._decode(each)[-_ENDING:]) for each in at_limit)
        return usual >= _SHORTEST_LIMIT and 2 * cut > len(answers)

    def _cut_off(self, material: _Material) -> Ids:
        """In mid-sentence. An answer that ends after fewer sentences may well be a good one."""
        own = material.own
        texts = self._texts(own)
        ends = [end for end in range(1, len(own) - 2) if texts[end - 1][-1:].isalnum()]
        following = (next(filter(None, texts[end : end + _CHARACTER_BYTES]), "") for end in ends)
        ends = [end for end, text in zip(ends, following, strict=True) if not _ends_sentence(text)]
        return own[: material.draw.choice(ends)] if ends else []

    def _off_topic(self, material: _Material) -> Ids:
        return self._whole_sentences(material.other, _BORROWED)

    def _repeated(self, material: _Material) -> Ids:
        """It gets stuck on a phrase or a sentence, at its end or before."""
        own, _, draw = material
        if not own:
            return []
        kept = own[: draw.choice((len(own), draw.randint(1, len(own))))]
        if draw.random() < 0.5:
            loop = self._spaced(kept[-draw.randint(1, _PHRASE) :])
            return kept + (loop * _ADDED)[: draw.randint(2 * _PHRASE, _ADDED)] if loop else []
        kept = self._whole_sentences(own, len(kept))
        loop = self._spaced(draw.choice(self._sentences(kept)))[:_ADDED]
        return kept + loop * draw.randint(1, _ADDED // len(loop)) if loop else []

    def _padded(self, material: _Material) -> Ids:
        """Longer, and with nothing more to say about the prompt."""
        own, other, draw = material
        filler = self._spaced(draw.choice(self._sentences(other)))[:_ADDED] if other else []
        return own + filler if filler else []

    def _garbled(self, material: _Material) -> Ids:
        """From some point on, its tokens and the other answer's in any order."""
        own, other, draw = material
        if len(own) < _SHORTEST_TO_SPOIL:
            return []
        start = draw.choice((0, draw.randrange(len(own))))
        return own[:start] + draw.choices(own + other, k=draw.randint(_PHRASE, _ADDED))

    def _texts(self, ids: Ids) -> list[str]:
        """Each token's. A character that takes several tokens is the text of their last, and the others have none."""
        texts = list(map(self._text, ids))
        for at, text in enumerate(texts):
            if text.endswith(_PARTIAL):
                # From every start, since SentencePiece decodes none of a run of bytes that opens inside a character.
                endings = (self._decode(ids[max(0, at - back) : at + 1])[-1:] for back in range(1, _CHARACTER_BYTES))
                texts[at] = next((each for each in endings if each != _PARTIAL), "")
        return texts

    def _sentences(self, ids: Ids) -> list[Ids]:
        found: list[Ids] = [[]]
        for token, before in zip(ids, ["", *self._texts(ids)], strict=False):
            if len(found[-1]) >= _SHORTEST_TO_SPOIL and _ends_sentence(before):
                found.append([])
            found[-1].append(token)
        return found

    def _whole_sentences(self, ids: Ids, at_most: int) -> Ids:
        """The first, and as many more as fit."""
        first, *others = self._sentences(ids)
        for sentence in others:
            if len(first) + len(sentence) > at_most:
                return first
            first += sentence
        return first if others else first[: max(at_most, _BORROWED)]

    def _decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _spaced(self, ids: Sequence[int]) -> Ids:
        """As they would be tokenised after other words."""
        text = self._decode(ids).strip(_PARTIAL).strip()
        if not text:
            return []
        is_unspaced = text[0].isalpha() and unicodedata.east_asian_width(text[0]) == "W"  # as Chinese is
        return self._tokenizer.encode(
            text if is_unspaced else f" {text}", add_special_tokens=False, split_special_tokens=True
        )


def _ends_sentence(text: str) -> bool:
    return "\n" in text or text.rstrip("\"')”’ ").endswith(tuple(".!?。！？"))  # noqa: RUF001
