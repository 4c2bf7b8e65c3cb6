"""Whether two passes of a model differ only by rounding."""

from collections.abc import Callable

import torch
from torch import Tensor

from training.models.wrappers import WrappedModel

# Relative to the size of the outputs. In most models, rounding alone stays well below these.
_FULL_PRECISION_TOLERANCE = 1e-3
_HALF_PRECISION_TOLERANCE = 5e-2
_TIMES_THE_NOISE = 2
_WIDEST_TOLERANCE = 0.2  # however noisy the model
_NUDGES = 8  # most of the noise comes from the odd token that attends elsewhere, so one may show little


def agree(outputs: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """For passes whose blocks round alike."""
    tolerance = _FULL_PRECISION_TOLERANCE if dtype == torch.float32 else _HALF_PRECISION_TOLERANCE
    return _distance(outputs, expected) <= tolerance * float(expected.float().norm())


def agrees_with_pass(
    outputs: Tensor, model: WrappedModel, run: Callable[[], Tensor], own: Tensor | None = None
) -> bool:
    """For a pass whose blocks round otherwise. In bf16, that can move pythia-14m's outputs by a tenth.

    So outputs that are too far apart are compared with what the last digit of the embeddings does to `run`.
    That is the trusted pass, and `own` its result if it has run. Ranks may repeat it unequally often.
    """
    dtype = model.transformer.dtype
    own = run() if own is None else own
    if agree(outputs, own, dtype):
        return True
    distance = _distance(outputs, own)
    may_be_noise = dtype != torch.float32 and distance < _WIDEST_TOLERANCE * float(own.float().norm())

    def noise(nudge: int) -> float:
        embedding = model.transformer.get_input_embeddings()
        with embedding.register_forward_hook(lambda _, __, embeddings: _nudged(embeddings, nudge)):
            return _distance(run(), own)

    return may_be_noise and any(distance < _TIMES_THE_NOISE * noise(nudge) for nudge in range(_NUDGES))


def _nudged(embeddings: Tensor, seed: int) -> Tensor:
    is_nudged = torch.rand(embeddings.shape, generator=torch.Generator().manual_seed(seed), device="cpu") < 0.5
    larger = embeddings * (1 + torch.finfo(embeddings.dtype).eps)
    return torch.where(is_nudged.to(embeddings.device), larger, embeddings)


def _distance(outputs: Tensor, expected: Tensor) -> float:
    return float((outputs.float() - expected.float()).norm())
