"""What PPO needs from a generator, whichever one runs."""

from collections.abc import Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from training.errors import see
from training.models.wrappers import LanguageModel

NOT_FINITE = "The actor's outputs are no longer finite, so no model was saved. Lower its learning rate. " + see(
    "unstable-training"
)


class Responder(Protocol):
    """The other side of an episode of several turns, such as an environment's tools."""

    def reply(self, turn: Sequence[int], room: int) -> Future[list[int]] | None:
        """Given each turn that ends with a stop token, in order and from any one thread. It does not block.

        `room` is what is left of `max_new_tokens`, which counts replies too; it may be 0. The future has fewer ids than
        that, which are appended with the mask off before sampling goes on, or none if they would not fit.
        That ends the episode, and so does None, which is for a turn that asks for nothing.
        """
        ...


class Request(NamedTuple):
    prompt: Tensor
    seed: tuple[int, ...]  # decides the answer's random draws, whatever else is decoded beside it
    responder: Responder | None = None  # without one, the first stop token ends the answer


class Completion(NamedTuple):
    tokens: Tensor  # at least one; ends with a stop token unless the limit came first
    log_probs: Tensor | None  # of those tokens, at the temperature and within the nucleus, if the generator keeps them
    action_mask: Tensor | None = None  # false on tokens that the model did not choose, such as a tool's result
    nuclei: Tensor | None = None  # one for each action, as in algorithms/nucleus.py; the trainer finds any it lacks


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    stop_ids: Collection[int]
    temperature: float = 1.0  # 0 is greedy
    dtype: torch.dtype | None = None  # bf16 or int8, to decode with a rounded copy of the matrices
    top_p: float = 1.0


class Rollout(Protocol):
    """Generates with the weights that it was last given. There are `Decoder`, `HybridRollout` and `VLLMRollout`."""

    def set_weights(self, model: LanguageModel) -> None:
        """Called before each rollout, with whole weights that stay valid until it has ended."""
        ...

    def generate(self, requests: Sequence[Request], sampling: Sampling, batch_size: int) -> list[Completion]:
        """One completion per request, in order, with at most `batch_size` in progress at a time."""
        ...
