"""A sampled answer with all that is known of it, and how such answers are stored and batched."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

import torch
from torch import Tensor

from data_utils.batching import PackedBatch, TokenRow, pack, predicting

Item = TypeVar("Item")


def unset() -> Any:
    """The default of a tensor field that is filled in later."""
    return field(default_factory=lambda: torch.empty(0))


@dataclass
class Episode:
    """Per-token tensors have an entry for each sampled token and no more."""

    prompt: Tensor
    answer: Tensor
    log_probs: Tensor = unset()
    reference_log_probs: Tensor = unset()
    values: Tensor = unset()
    score: Tensor = unset()  # one number; a reward model's part is centred as that model was saved
    parts: Tensor = unset()  # of the score, before their weights

    @property
    def kl(self) -> float:
        return float((self.log_probs - self.reference_log_probs).sum())


def as_tensors(episodes: dict[int, Episode]) -> dict[str, Tensor]:
    return {f"{row}/{name}": tensor for row, episode in episodes.items() for name, tensor in vars(episode).items()}


def as_episodes(tensors: dict[str, Tensor], count: int) -> list[Episode]:
    return [Episode(*(tensors[f"{row}/{each.name}"] for each in fields(Episode))) for row in range(count)]


def in_groups(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def group_tokens(group: Sequence[Episode]) -> int:
    """The answers to one prompt have it once."""
    return len(group[0].prompt) + sum(len(episode.answer) for episode in group)


def pack_groups(groups: Sequence[Sequence[Episode]], row_of: Callable[[Episode], TokenRow]) -> PackedBatch:
    return pack([[row_of(episode) for episode in group] for group in groups])


def at_actions(episode: Episode) -> TokenRow:
    """The row whose wanted positions are those at which the answer's tokens were chosen."""
    ids = torch.cat([episode.prompt, episode.answer])
    return predicting(ids, torch.arange(len(episode.prompt), len(ids)))


def joined(groups: Sequence[Sequence[Episode]], name: str) -> Tensor:
    return torch.cat([getattr(episode, name) for group in groups for episode in group])
