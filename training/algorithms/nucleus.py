"""Top-p. The policy is the softmax over the nucleus that a token was drawn from, so that set is kept for training.

The nuclei of some positions are int32 [entries, 2]. An entry is the number of a word of 32 tokens, and a bit for each
of those that is inside. Empty words are left out but for word 0, which starts a position, so `torch.cat` joins nuclei.
That takes at most 8 bytes for each token inside, and at most a quarter of a byte for each token of the vocabulary.
"""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

_WORD = 32
_FIRST_CANDIDATES = 64
_CANDIDATES_GROWTH = 16


def in_nucleus(weights: Tensor, top_p: float) -> Tensor:
    """The fewest tokens with `top_p` of a row's sum, and any that tie with the last. Both are [rows, vocabulary]."""
    # To look further only where needed, the host would have to wait for a GPU. That sorts fast enough.
    candidates = _FIRST_CANDIDATES if weights.is_cpu else weights.shape[1]
    return weights >= _least_inside(weights, top_p * weights.sum(dim=1, keepdim=True), candidates)


def _least_inside(weights: Tensor, wanted: Tensor, candidates: int) -> Tensor:
    takes_all = candidates >= weights.shape[1]
    largest = (weights.sort(dim=1, descending=True) if takes_all else weights.topk(candidates, dim=1)).values
    last = (largest.cumsum(dim=1) < wanted).sum(dim=1, keepdim=True)
    least = largest.gather(1, last.clamp(max=largest.shape[1] - 1))
    if not takes_all and (is_wider := last[:, 0] == candidates).any():
        least[is_wider] = _least_inside(weights[is_wider], wanted[is_wider], candidates * _CANDIDATES_GROWTH)
    return least


def word_count(vocabulary: int) -> int:
    """The words that hold a bit for each token."""
    return -(-vocabulary // _WORD)


def as_words(inside: Tensor) -> Tensor:
    """Bool [rows, vocabulary] -> int32 [rows, words]. The shape is fixed, so a CUDA graph can hold this."""
    eights = functional.pad(inside, (0, -inside.shape[1] % _WORD)).contiguous().view(torch.int64)
    for shift in (7, 14, 28):  # moves the eight bools into the lowest byte
        eights = eights | eights >> shift
    return eights.to(torch.uint8).view(torch.int32)


def as_nuclei(words: Tensor) -> Tensor:
    """[positions, words] -> [entries, 2], on the CPU."""
    is_kept = words != 0
    is_kept[:, 0] = True
    positions, numbers = is_kept.nonzero(as_tuple=True)
    return torch.stack([numbers.int(), words[positions, numbers]], dim=1).cpu()


def starts(nuclei: Tensor) -> list[int]:
    """The first entry of each position."""
    return (nuclei[:, 0] == 0).nonzero()[:, 0].tolist()


def by_position(nuclei: Tensor) -> tuple[Tensor, ...]:
    """The reverse of joining them."""
    return nuclei.tensor_split(starts(nuclei)[1:])


class Support(Protocol):
    """The tokens that a head normalises over."""

    def outside(self, logits: Tensor, targets: Tensor, rows: slice) -> Tensor:
        """True on all others, [rows, vocabulary]. `logits` and `targets` are those of the pass's positions `rows`."""
        ...


class KnownNuclei:
    """They stay as they were when sampled, however the weights move, so no action ever falls outside."""

    def __init__(self, nuclei: Tensor) -> None:
        self._bounds = [*starts(nuclei), len(nuclei)]
        self._nuclei = nuclei

    def outside(self, logits: Tensor, targets: Tensor, rows: slice) -> Tensor:
        self._nuclei = self._nuclei.to(logits.device)
        numbers, words = self._nuclei[self._bounds[rows.start] : self._bounds[rows.stop]].unbind(dim=1)
        positions = (numbers == 0).cumsum(dim=0) - 1
        count, vocabulary = logits.shape
        outside = logits.new_ones(count, word_count(vocabulary), _WORD, dtype=torch.bool)
        bits = torch.arange(_WORD, dtype=torch.int32, device=logits.device)
        outside[positions, numbers.long()] = words[:, None] >> bits & 1 == 0
        return outside.flatten(1)[:, :vocabulary]


class NucleusFinder:
    """For a generator that reports none: one pass without gradients, by the weights that sampled, fills `found`."""

    def __init__(self, top_p: float, temperature: float) -> None:
        self._top_p = top_p
        self._temperature = temperature
        self.found: list[Tensor] = []  # one nucleus for each position

    def outside(self, logits: Tensor, targets: Tensor, rows: slice) -> Tensor:
        inside = in_nucleus((logits / self._temperature).softmax(dim=1), self._top_p)
        # The generator rounds differently, and may have drawn a token from just beyond our edge.
        inside.scatter_(1, targets[:, None], True)
        self.found += by_position(as_nuclei(as_words(inside)))
        return ~inside
