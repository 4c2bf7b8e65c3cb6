"""What ZeRO-3 notes on a parameter when it empties it."""

from torch import Tensor


def is_sharded(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_id")


def whole_shape(parameter: Tensor) -> tuple[int, ...]:
    """Whether it is sharded or not."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))
