"""An episode is tokens with an action mask. This is what is known of one, and how episodes are stored and batched."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from itertools import islice
from typing import Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from data_utils.batching import PackedBatch, TokenRow, pack, predicting
from training.algorithms.nucleus import KnownNuclei, starts

PerToken = Literal["log_probs", "reference_log_probs", "sampling_log_probs", "values", "advantages"]


def _unknown() -> Tensor:
    return torch.empty(0)


@dataclass
class Episode:
    """Per-token tensors are as long as `answer`, or empty until they are known. Only their actions' entries count."""

    prompt: Tensor
    answer: Tensor  # all that follows the prompt, tool results included
    action_mask: Tensor = field(default_factory=_unknown)  # true where the policy chose the token; by default, all
    log_probs: Tensor = field(default_factory=_unknown)
    reference_log_probs: Tensor = field(default_factory=_unknown)
    values: Tensor = field(default_factory=_unknown)
    advantages: Tensor = field(default_factory=_unknown)
    score: Tensor = field(default_factory=_unknown)  # one number; a reward model's part is less its saved offset
    parts: Tensor = field(default_factory=_unknown)  # of the score, before their weights
    sampling_log_probs: Tensor = field(default_factory=_unknown)  # the sampler's, where `log_probs` are not those
    nuclei: Tensor = field(default_factory=_unknown)  # under top-p, one for each action, as in algorithms/nucleus.py
    is_truncated: Tensor = field(default_factory=_unknown)  # one bool: whether a limit ended it
    transcript: Tensor = field(default_factory=_unknown)  # with an environment: the bytes of a `Transcript`'s JSON

    def __post_init__(self) -> None:
        if not len(self.action_mask):
            self.action_mask = torch.ones_like(self.answer, dtype=torch.bool)
        if self.action_mask.shape != self.answer.shape or self.action_mask.dtype != torch.bool:
            raise ValueError("An action mask has one bool for each token of the answer.")
        if not self.action_mask.any():
            raise ValueError("An episode needs at least one action.")
        if len(self.nuclei) and len(starts(self.nuclei)) != len(self.actions):
            raise ValueError("An episode has one nucleus for each action, or none at all.")

    @property
    def actions(self) -> Tensor:
        """The tokens that the policy chose, [actions]."""
        return self.answer[self.action_mask]

    @property
    def kl(self) -> float:
        """The sum of the actions' log-ratios to the reference: the k1 estimator."""
        return float((self.log_probs - self.reference_log_probs)[self.action_mask].sum())

    def row(self) -> TokenRow:
        """Its tokens, and the positions at which the actions were chosen."""
        return predicting(torch.cat([self.prompt, self.answer]), len(self.prompt) + self.action_mask.nonzero()[:, 0])


# The episodes of one prompt. They stay together, so that it is computed once.
Group = Sequence[Episode]


def in_groups(episodes: Sequence[Episode], size: int) -> list[Group]:
    """Cut episodes that follow each other by prompt."""
    return [episodes[start : start + size] for start in range(0, len(episodes), size)]


def group_tokens(group: Group) -> int:
    """The tokens of a group, with its prompt counted once."""
    return len(group[0].prompt) + sum(len(episode.answer) for episode in group)


def as_tensors(episodes: dict[int, Episode]) -> dict[str, Tensor]:
    """Named by place and field, as checkpoints store them and ranks exchange them."""
    return {f"{row}/{name}": tensor for row, episode in episodes.items() for name, tensor in vars(episode).items()}


def as_episodes(tensors: dict[str, Tensor], count: int) -> list[Episode]:
    """The reverse of `as_tensors`. A checkpoint of release 0.1.0 lacks some fields."""
    names = [each.name for each in fields(Episode)]
    return [Episode(*(tensors.get(f"{row}/{name}", _unknown()) for name in names)) for row in range(count)]


class EpisodeBatch:
    """Converts between the two layouts of some groups: a model's [actions], and an algorithm's [episodes, tokens]."""

    def __init__(self, groups: Sequence[Group], device: torch.device | str = "cpu") -> None:
        self._groups = groups
        self.episodes = [episode for group in groups for episode in group]
        mask = pad_sequence([episode.action_mask for episode in self.episodes], batch_first=True)
        # Indexing by the mask itself would make the host wait for the device.
        self._places = mask.flatten().nonzero().squeeze(1).to(device)
        self.mask = mask.to(device)

    def packed(self) -> PackedBatch:
        """A model's input, with one wanted position for each action."""
        return pack([[episode.row() for episode in group] for group in self._groups])

    def actions(self) -> Tensor:
        """The targets of `packed`, [actions]."""
        return torch.cat([episode.actions for episode in self.episodes])

    def support(self) -> KnownNuclei | None:
        """The tokens that the sampler could choose at the positions of `packed`, unless it could choose any."""
        nuclei = [episode.nuclei for episode in self.episodes]
        return KnownNuclei(torch.cat(nuclei)) if any(map(len, nuclei)) else None

    def store_nuclei(self, nuclei: Sequence[Tensor]) -> None:
        """Set every episode's from one for each position of `packed`."""
        following = iter(nuclei)
        for episode in self.episodes:
            episode.nuclei = torch.cat(list(islice(following, len(episode.actions))))

    def spread(self, per_action: Tensor) -> Tensor:
        """[actions] -> [episodes, tokens], with 0 where the mask is off. It keeps the gradient."""
        return per_action.new_zeros(self.mask.numel()).index_copy(0, self._places, per_action).view_as(self.mask)

    def has(self, name: PerToken) -> bool:
        """Whether that field of every episode is known."""
        return all(len(getattr(episode, name)) for episode in self.episodes)

    def padded(self, name: PerToken) -> Tensor:
        """That field of every episode, [episodes, tokens], with 0 where the mask is off."""
        rows = pad_sequence([getattr(episode, name) for episode in self.episodes], batch_first=True)
        return rows.to(self.mask.device).where(self.mask, 0)

    def store(self, name: PerToken, padded: Tensor) -> None:
        """Set that field of every episode from [episodes, tokens]."""
        for episode, row in zip(self.episodes, padded.detach().cpu(), strict=True):
            setattr(episode, name, row[: len(episode.answer)])
