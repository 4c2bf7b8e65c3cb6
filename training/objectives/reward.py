"""What a reward model learns from pairs of answers, and from the negatives that were made of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from data_utils.batching import TokenRow, last_token, pack, shared_prefix_length
from training.algorithms.preferences import pairwise_loss
from training.objectives.preference import Pair, packed_tokens, wins

_CENTER_REWARDS_COEFFICIENT = 0.01
_LARGEST_GAIN = 20
_GAIN_TIMES_WIDTH = 12_000
_LENGTH_MAY_EXPLAIN = 0.6  # of the pairs
_LARGEST_PRIOR = 1.0  # in log-odds. Beyond it, data in which length always agrees would teach nothing else either.


def head_gain(width: int) -> float:
    """A factor on a new head's output. Under Adam it is one on the head's rate, which has to grow it from zero."""
    return max(1.0, min(_LARGEST_GAIN, _GAIN_TIMES_WIDTH / width))


def length_prior(rows: Sequence[Pair]) -> float:
    """The labels' log-odds for the longer answer, beyond what a reward model may learn; below 0 for the shorter."""
    signs = [longer_side(row) for row in rows]
    odds = math.log((signs.count(1) + 1) / (signs.count(-1) + 1))
    excess = abs(odds) - math.log(_LENGTH_MAY_EXPLAIN / (1 - _LENGTH_MAY_EXPLAIN))
    return math.copysign(min(max(excess, 0), _LARGEST_PRIOR), odds)


def pair_sums(scores: Tensor) -> dict[str, Tensor]:
    """The plain pairwise loss and its figures, from `scores` [pairs, 2] with the chosen answer first."""
    chosen, rejected = scores.unbind(dim=1)
    return {
        "loss": pairwise_loss(chosen, rejected).sum(),
        "accuracy": wins(chosen - rejected),
        "score": scores.sum() / 2,
    }


@dataclass(frozen=True)
class PairwiseObjective:
    """The pairwise loss on the score at each answer's stop token."""

    gain: float = 1.0  # from the model's output to log-odds

    def tokens(self, row: Pair) -> int:
        return packed_tokens(self.sequences(row))

    def count(self, row: Pair) -> int:
        return 1

    def sequences(self, row: Pair) -> list[Tensor]:
        return [row["chosen"], row["rejected"]]

    def sums(self, model: Callable[..., Tensor], rows: Sequence[Pair]) -> dict[str, Tensor]:
        return pair_sums(
            self.gain * model(pack([list(map(last_token, self.sequences(row))) for row in rows])).view(-1, 2)
        )


@dataclass(frozen=True)
class RewardObjective(PairwiseObjective):
    """That loss, and the same for a row's `negatives`. Both are also taken on the mean score of an answer's tokens.

    The stop token has yet to learn to sum up an answer, while the others know their own worth from the first step.
    They are also the values that PPO's critic starts with.
    """

    negative_weight: float = 1.0
    length_prior: float = 0.0

    def sequences(self, row: Pair) -> list[Tensor]:
        """A packed pass shares tokens with the first."""
        sides = super().sequences(row)
        return [*(sides[::-1] if _is_swapped(row) else sides), *row.get("negatives", ())]

    def sums(self, model: Callable[..., Tensor], rows: Sequence[Pair]) -> dict[str, Tensor]:
        groups = list(map(self._own_tokens, rows))
        by_answer = (self.gain * model(pack(groups))).split([len(each.wanted) for group in groups for each in group])
        scores = torch.stack([torch.stack([each[-1], each.mean()]) for each in by_answer]).split(list(map(len, groups)))
        # [pairs, chosen and rejected, at the stop token and on average]
        real = torch.stack(
            [own[:2].flip(0) if _is_swapped(row) else own[:2] for row, own in zip(rows, scores, strict=True)]
        )
        # What the prior already explains, the model need not learn.
        priors = real.new_tensor([[self.length_prior * longer_side(row)] for row in rows])
        loss = pairwise_loss(real[:, 0] + priors, real[:, 1]).sum()
        # Differences leave each prompt's level free, and PPO's critic would have to learn it.
        loss = loss + _CENTER_REWARDS_COEFFICIENT * real.sum(dim=1).square().sum()
        # Against both answers alike, so that neither is raised above the other.
        losses = [pairwise_loss(own[:2, None], own[2:]).sum() / max(1, 2 * len(own[2:])) for own in scores]
        below = torch.stack(losses).sum()
        sums = pair_sums(real[..., 0])
        sums |= {"loss": (loss + self.negative_weight * below) / 2, "pairwise_loss": sums["loss"]}
        return sums | ({"negative_loss": below / 2} if self.negative_weight else {})

    def _own_tokens(self, row: Pair) -> list[TokenRow]:
        """An answer's after the prompt, and a negative's from where it parts from the answer that it was made of."""
        sequences = self.sequences(row)
        starts = [row["prompt_length"]] * 2 + [shared_prefix_length([sequences[0], ids]) for ids in sequences[2:]]
        return [
            TokenRow(ids, torch.arange(min(start, len(ids) - 1), len(ids)))
            for ids, start in zip(sequences, starts, strict=True)
        ]


def real_sides(row: Pair) -> tuple[int, int]:
    """The places of the chosen and the rejected answer among a row's `sequences`."""
    return (1, 0) if _is_swapped(row) else (0, 1)


def _is_swapped(row: Pair) -> bool:
    return row.get("trunk") == "rejected"


def longer_side(row: Pair) -> int:
    """1 if the chosen answer is, and -1 if the rejected one is."""
    margin = len(row["chosen"]) - len(row["rejected"])
    return (margin > 0) - (margin < 0)
