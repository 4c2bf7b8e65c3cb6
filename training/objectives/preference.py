"""What DPO learns from pairs of answers, and KTO from answers that are labelled good or bad."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from data_utils.batching import pack, predicting, shared_prefix_length
from training.algorithms.preferences import KTOWeights, PreferenceInputs, kto_loss
from training.algorithms.tables import PREFERENCE_LOSSES
from training.models.heads import HeadOutput

Row = Mapping[str, Any]
Pair = Row  # `chosen` and `rejected`, each with its prompt, and that `prompt_length`
Labelled = Row  # `prompt`, `answer` and `label`
# Implicit rewards are compared to so many places: rounding alone must not decide the ties that all start as.
TIE_DECIMALS = 3


def packed_tokens(group: Sequence[Tensor]) -> int:
    """What a packed pass computes of sequences that share a prompt."""
    first, *others = group
    return len(first) + sum(len(ids) - shared_prefix_length([first, ids]) for ids in others)


class Scored(NamedTuple):
    """A sequence, and the places of the tokens whose log-probs count."""

    ids: Tensor
    start: int
    end: int


class AnswerObjective(ABC):
    """A loss on answers' log-probs. If it has a reference, a row's "reference" is the starting model's `log_probs`."""

    sides: ClassVar[tuple[str, ...]]  # the names of a row's answers

    @abstractmethod
    def tokens(self, row: Row) -> int: ...

    @abstractmethod
    def count(self, row: Row) -> int: ...

    @abstractmethod
    def sequences(self, row: Row) -> list[Tensor]: ...

    @abstractmethod
    def sums(self, model: Callable[..., HeadOutput], rows: Sequence[Row]) -> dict[str, Tensor]: ...

    @abstractmethod
    def scored(self, row: Row) -> list[Scored]:
        """One for each of `sides`."""

    def log_probs(self, model: Callable[..., HeadOutput], rows: Sequence[Row]) -> Tensor:
        """[rows, sides], each summed over its answer."""
        groups = list(map(self.scored, rows))
        batch = pack([[predicting(ids, torch.arange(start, end)) for ids, start, end in group] for group in groups])
        targets = [ids[start:end] for group in groups for ids, start, end in group]
        answers = model(batch, torch.cat(targets)).log_probs.split(list(map(len, targets)))
        return torch.stack([answer.sum() for answer in answers]).view(len(rows), -1)


@dataclass(frozen=True)
class DPOObjective(AnswerObjective):
    """One of `PREFERENCE_LOSSES`."""

    beta: float
    max_length: int
    loss_type: str = "sigmoid"
    gamma: float = 0.0
    sides = ("chosen", "rejected")

    def tokens(self, row: Pair) -> int:
        return packed_tokens(_sides(row))

    def count(self, row: Pair) -> int:
        return 1

    def sequences(self, row: Pair) -> list[Tensor]:
        return _sides(row)

    def scored(self, row: Pair) -> list[Scored]:
        shared = shared_prefix_length(_sides(row))
        start = row["prompt_length"] if PREFERENCE_LOSSES[self.loss_type].whole_answers else shared
        # An answer that fills the limit was cut, and learning its stop token would teach stopping in mid-sentence.
        return [Scored(ids, start, max(len(ids) - (len(ids) == self.max_length), shared + 1)) for ids in _sides(row)]

    def sums(self, model: Callable[..., HeadOutput], rows: Sequence[Pair]) -> dict[str, Tensor]:
        loss = PREFERENCE_LOSSES[self.loss_type]
        log_probs = self.log_probs(model, rows)
        reference = _references(rows).to(log_probs.device) if loss.has_reference else None
        lengths = log_probs.new_tensor([[end - start for _, start, end in self.scored(row)] for row in rows])
        inputs = PreferenceInputs(log_probs, reference, lengths, self.beta, self.gamma)
        chosen, rejected = inputs.rewards.detach().unbind(dim=1)
        margins = chosen - rejected
        return {
            "loss": loss.function(inputs).sum(),
            "accuracy": wins(margins.round(decimals=TIE_DECIMALS) if loss.has_reference else margins),
            "margin": margins.sum(),
            "chosen_reward": chosen.sum(),
            "rejected_reward": rejected.sum(),
        }


@dataclass(frozen=True)
class KTOObjective(AnswerObjective):
    """`kl` is the reference point of a whole step, so it must be known before the step's first pass."""

    beta: float
    weights: KTOWeights
    kl: float = 0.0
    sides = ("answer",)

    def tokens(self, row: Labelled) -> int:
        return len(row["prompt"]) + len(row["answer"])

    def count(self, row: Labelled) -> int:
        return 1

    def sequences(self, row: Labelled) -> list[Tensor]:
        return [torch.cat([row["prompt"], row["answer"]])]

    def scored(self, row: Labelled) -> list[Scored]:
        return [Scored(ids, len(row["prompt"]), len(ids)) for ids in self.sequences(row)]

    def log_ratios(self, model: Callable[..., HeadOutput], rows: Sequence[Labelled]) -> Tensor:
        """[rows], to the reference."""
        log_probs = self.log_probs(model, rows)
        return (log_probs - _references(rows).to(log_probs.device)).squeeze(1)

    def sums(self, model: Callable[..., HeadOutput], rows: Sequence[Labelled]) -> dict[str, Tensor]:
        return self.sums_of(self.log_ratios(model, rows), rows)

    def sums_of(self, log_ratios: Tensor, rows: Sequence[Labelled]) -> dict[str, Tensor]:
        """As TRL names them, the desirable answers are the chosen ones."""
        is_desirable = torch.tensor([row["label"] for row in rows], device=log_ratios.device)
        rewards = self.beta * log_ratios.detach()
        return {
            "loss": kto_loss(log_ratios, is_desirable, self.kl, self.beta, self.weights).sum(),
            "chosen_reward": (rewards * is_desirable).sum(),
            "rejected_reward": (rewards * ~is_desirable).sum(),
        }


def _references(rows: Sequence[Row]) -> Tensor:
    return torch.stack([row["reference"] for row in rows])


def _sides(row: Pair) -> list[Tensor]:
    return [row["chosen"], row["rejected"]]


def wins(margins: Tensor) -> Tensor:
    """A tie counts as half."""
    return (margins.sign() + 1).sum() / 2
