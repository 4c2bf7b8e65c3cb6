"""Reads each row's gradient off its training pass, where the last hidden states enter the head.

Every rank has those whole, whatever ZeRO or tensor parallelism does to the weights, and LoRA does not change them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from d3.rows.sketches import Projection, Whitener, moments_of, unit
from data_utils.batching import PackedBatch
from data_utils.phases.phase_dataset import IGNORED_LABEL
from training.models.wrappers import ScalarModel, WrappedModel
from training.objectives.preference import Row
from training.objectives.reward import real_sides
from training.trainer.step import Objective

PLACE = "place_in_step"  # a key of each row, as passes take them in any order

Veto = Callable[[Sequence[Row], Tensor], Tensor]  # from rows and their sketches to whether each is put off


def signed_answers(row: Row) -> list[tuple[Tensor, int]]:
    """The tokens that a row's label is about, with 1 for those to learn and -1 for those to unlearn."""
    if "labels" in row:
        return [(row["labels"][row["labels"] != IGNORED_LABEL], 1)]
    if "label" in row:
        return [(row["answer"], 1 if row["label"] else -1)]
    return [(row[side][row["prompt_length"] :], sign) for side, sign in (("chosen", 1), ("rejected", -1))]


@dataclass
class Reading:
    """What one pass showed."""

    places: list[int]  # -1 on a rank without rows, which runs another's at weight 0
    counts: list[int] = field(default_factory=list)  # of each row's positions
    table: Tensor = field(init=False)  # [rows, dim + 2]: the sketch, a reward model's margin, and 1 for a veto
    moments: Tensor = field(init=False)  # of a language model's tokens
    tokens: Tensor | None = None  # [2, positions, side]: their activations and output gradients, until `sketch`

    def sketch(self, whitener: Whitener) -> None:
        if self.tokens is not None:
            self.table = torch.nn.functional.pad(whitener.sketches(self.tokens, self.counts), (0, 2))
            self.tokens = None


class Tap:
    """Keeps a `Reading` of each pass that it watches. No number of a pass changes, but for the gradient of a veto."""

    def __init__(self, objective: Objective[Row], model: WrappedModel, sketch_dim: int, seed: int) -> None:
        self.readings: list[Reading] = []
        self.veto: Veto | None = None
        self.whitener: Whitener | None = None  # of the earlier steps
        self._objective = objective
        self._model = model
        self._of_pairs = Projection(sketch_dim, seed)
        self._of_tokens = Projection(math.isqrt(sketch_dim), seed)

    def watching(self, model: Callable[..., Any], rows: Sequence[Row], weight: int) -> Callable[..., Any]:
        """`model` for a pass of these rows: the trained model's engine, or a copy of that model."""
        wrapped = model if isinstance(model, WrappedModel) else self._model

        def forward(batch: PackedBatch, *inputs: Any, **options: Any) -> Any:
            reading = Reading([row[PLACE] if weight else -1 for row in rows])
            self.readings.append(reading)
            ends = list(accumulate(len(self._objective.sequences(row)) for row in rows))
            lengths = [len(each.wanted) for each in batch.rows]
            by_row = [lengths[start:end] for start, end in zip([0, *ends], ends, strict=False)]
            reading.counts = list(map(sum, by_row))
            with (
                self._on_pairs(wrapped, rows, by_row, reading)
                if isinstance(wrapped, ScalarModel)
                else self._on_tokens(wrapped, batch, reading)
            ):
                return model(batch, *inputs, **options)

        return forward

    @contextmanager
    def _on_tokens(self, model: Any, batch: PackedBatch, reading: Reading) -> Iterator[None]:
        """The gradient is that of an identity matrix put before the head."""

        def wanted(states: Tensor) -> Tensor:
            if states.ndim == 2:
                return states
            # A head that we do not know has run on the whole padded batch.
            return torch.cat([padded[row.wanted] for padded, row in zip(states, batch.rows, strict=True)])

        def before_head(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            hidden = inputs[0] if inputs[0].requires_grad else inputs[0].detach().requires_grad_()
            activations = self._of_tokens(wanted(hidden.detach()))

            def keep(gradient: Tensor) -> None:
                reading.tokens = torch.stack([activations, -unit(self._of_tokens(wanted(gradient)))])
                reading.moments = moments_of(reading.tokens)
                if self.whitener:  # so that only the first step holds more than one pass's tokens
                    reading.sketch(self.whitener)

            hidden.register_hook(keep)
            return hidden, *inputs[1:]

        head = model.head if model.has_usual_head else model.transformer.get_output_embeddings()
        with head.register_forward_pre_hook(before_head):
            yield

    @contextmanager
    def _on_pairs(
        self, model: ScalarModel, rows: Sequence[Row], lengths: list[list[int]], reading: Reading
    ) -> Iterator[None]:
        """The head's gradient for a label points from the rejected answer's states to the chosen one's.

        That is known before the backward pass, so a row can still be kept out of it.
        """

        def after_head(_: nn.Module, inputs: tuple[Tensor, ...], scores: Tensor) -> Tensor:
            differences = []
            margins = []
            by_row = (each.detach().split(reading.counts) for each in (inputs[0], scores))
            for row, own, hidden, score in zip(rows, lengths, *by_row, strict=True):
                chosen, rejected = (hidden.split(own)[side].float() for side in real_sides(row))
                differences.append(chosen[-1] + chosen.mean(dim=0) - rejected[-1] - rejected.mean(dim=0))
                chosen, rejected = (score.split(own)[side][-1] for side in real_sides(row))
                margins.append(chosen - rejected)
            sketches = self._of_pairs(torch.stack(differences))
            vetoed = self.veto(rows, sketches) if self.veto else scores.new_zeros(len(rows), dtype=torch.bool)
            reading.table = torch.column_stack([sketches, torch.stack(margins), vetoed])
            counts = torch.tensor(reading.counts, device=scores.device)
            return torch.where(vetoed.repeat_interleave(counts, output_size=len(scores)), scores.detach(), scores)

        with model.head.register_forward_hook(after_head):
            yield
