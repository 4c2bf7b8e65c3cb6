"""Whether a server has the actor's weights, by the log-probs that both give to a few fixed sentences.

Their difference is never 0, and a step may move them by less than rounding does. So the difference is measured
against what it was before, and a server whose numbers stand quite still is stale, however small the step.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

_SENTENCES = (
    "The ferry leaves at seven, and if the wind holds we shall reach the island well before the shops have closed.",
    "To divide 144 by 12, ask how many dozens it has: 12 x 12 = 144, so the answer is 12 and nothing is left over.",
    "def mean(values):\n    return sum(values) / len(values)\n\nprint(mean([3, 4, 8]))  # this prints 5.0",
    "Could you tell me why bread rises? Yeast feeds on the sugars in the dough, and gives off bubbles of gas.",
)
_LEAST_ROUNDING = 1e-4
_LARGEST_ROUNDING = 0.25  # of the log-probs' spread; two unrelated models differ by about all of it
_GROWTH = 4  # of the rounding, from one reading to the next
_FOLLOWED_SHARE = 0.5  # of the actor's move
_CLEAR_MOVE = 20  # times the rounding
_VISIBLE_MOVE = 1 / 8  # of the least rounding; among so many logits, some then round the other way


def probe_ids(tokenizer: PreTrainedTokenizerBase, longest: int) -> list[Tensor]:
    """The sentences' ids, with room for one more token within the run's `longest` sequence."""
    return [torch.tensor(tokenizer.encode(text)[: max(2, longest - 1)]) for text in _SENTENCES]


class Reading(NamedTuple):
    """Both are [tokens]."""

    actor: Tensor
    server: Tensor

    @property
    def difference(self) -> float:
        return _distance(self.actor, self.server)


class Agreement:
    """`epsilon` is that of the coarser of the two precisions."""

    def __init__(self, epsilon: float) -> None:
        self._epsilon = epsilon
        self._followed: Reading | None = None  # the last at which the server had clearly followed the actor
        self._changed: Reading | None = None  # the first with the server's present numbers

    def fault(self, now: Reading) -> str | None:
        """Take in the reading after an update, and say what is wrong with it."""
        spread = float(now.actor.std())
        least = max(_LEAST_ROUNDING, self._epsilon * max(1.0, spread))
        if not now.difference <= max(_GROWTH * least, _LARGEST_ROUNDING * spread):
            return f"its log-probs differ from the actor's by {now.difference:.2g}, which is more than rounding"
        followed = self._followed or now
        changed = self._changed if self._changed and self._changed.server.equal(now.server) else now
        if (moved := _distance(changed.actor, now.actor)) > max(_LEAST_ROUNDING, _VISIBLE_MOVE * least):
            return f"the actor's log-probs have moved by {moved:.2g}, and its own not at all"
        rounding = max(least, followed.difference)
        moved = _distance(followed.actor, now.actor)
        # In half precision, like kernels can agree far better at first than once LoRA is merged on one side alone.
        lags = _distance(followed.server, now.server) < _FOLLOWED_SHARE * moved
        if now.difference > _GROWTH * rounding and (lags or self._epsilon < _LEAST_ROUNDING):
            return (
                f"the actor's log-probs have moved by {moved:.2g}, and its own now differ from them by "
                f"{now.difference:.2g}, where rounding gave {followed.difference:.2g}"
            )
        self._changed = changed
        self._followed = now if moved > _CLEAR_MOVE * rounding else followed
        return None


def _distance(first: Tensor, second: Tensor) -> float:
    """The median, as rounding may send a few tokens to other experts."""
    return float(torch.median((first - second).abs()))
