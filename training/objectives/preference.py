"""What the reward model and DPO learn from pairs of a chosen and a rejected answer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from data_utils.batching import last_token, pack, predicting, shared_prefix_length
from training.algorithms.losses import PreferenceInputs, pairwise_loss
from training.algorithms.tables import PREFERENCE_LOSSES
from training.models.heads import HeadOutput

Pair = Mapping[str, Tensor]


class _PerPair:
    def tokens(self, row: Pair) -> int:
        return sum(map(len, _sides(row))) - shared_prefix_length(_sides(row))

    def count(self, row: Pair) -> int:
        return 1

    def sequences(self, row: Pair) -> list[Tensor]:
        return _sides(row)


class RewardObjective(_PerPair):
    """The pairwise loss on the score at each answer's stop token."""

    def sums(self, model: Callable[..., Tensor], rows: Sequence[Pair]) -> dict[str, Tensor]:
        scores = model(pack([[last_token(ids) for ids in _sides(row)] for row in rows]))
        chosen, rejected = scores.view(-1, 2).unbind(dim=1)
        return {
            "loss": pairwise_loss(chosen, rejected).sum(),
            "accuracy": _wins(chosen - rejected),
            "score": scores.sum() / 2,
        }


@dataclass(frozen=True)
class DPOObjective(_PerPair):
    """A preference loss on log-probs. Each row also has its "reference": the starting model's `log_probs`."""

    beta: float
    max_length: int
    loss_type: str = "sigmoid"

    def log_probs(self, model: Callable[..., HeadOutput], rows: Sequence[Pair]) -> Tensor:
        """[pairs, 2]: of the chosen and the rejected answer."""
        return _summed(self._per_token(model, rows))

    def sums(self, model: Callable[..., HeadOutput], rows: Sequence[Pair]) -> dict[str, Tensor]:
        answers = self._per_token(model, rows)
        log_probs = _summed(answers)
        reference = torch.stack([row["reference"] for row in rows]).to(log_probs.device)
        lengths = log_probs.new_tensor(list(map(len, answers))).view(-1, 2)
        inputs = PreferenceInputs(log_probs, reference, lengths, self.beta)
        chosen, rejected = inputs.rewards.detach().unbind(dim=1)
        return {
            "loss": PREFERENCE_LOSSES[self.loss_type].function(inputs).sum(),
            # Rounding alone must not decide the ties that every pair starts as.
            "accuracy": _wins((chosen - rejected).round(decimals=3)),
            "margin": (chosen - rejected).sum(),
            "chosen_reward": chosen.sum(),
            "rejected_reward": rejected.sum(),
        }

    def _per_token(self, model: Callable[..., HeadOutput], rows: Sequence[Pair]) -> Sequence[Tensor]:
        """Each answer's log-probs after its pair's common start, which would add the same to both."""
        groups = []
        targets = []
        for pair in map(_sides, rows):
            start = shared_prefix_length(pair)
            # An answer that fills the limit was cut, and learning its stop token would teach stopping in mid-sentence.
            ends = [max(len(ids) - (len(ids) == self.max_length), start + 1) for ids in pair]
            groups.append([predicting(ids, torch.arange(start, end)) for ids, end in zip(pair, ends, strict=True)])
            targets += [ids[start:end] for ids, end in zip(pair, ends, strict=True)]
        return model(pack(groups), torch.cat(targets)).log_probs.split(list(map(len, targets)))


def _summed(answers: Sequence[Tensor]) -> Tensor:
    return torch.stack([answer.sum() for answer in answers]).view(-1, 2)


def _sides(row: Pair) -> list[Tensor]:
    return [row["chosen"], row["rejected"]]


def _wins(margins: Tensor) -> Tensor:
    """A tie counts as half."""
    return (margins.sign() + 1).sum() / 2
