"""What ZeRO-3 or a pipeline notes on a parameter when it empties it."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from training.models.libraries import load_peft


def is_sharded(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_id")


def is_trained(parameter: Tensor) -> bool:
    """On this rank, or in another stage of its pipeline."""
    return parameter.requires_grad or getattr(parameter, "trains_elsewhere", False)


def whole_shape(parameter: Tensor) -> tuple[int, ...]:
    """Whether it is sharded or not."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


@contextmanager
def editing(parameter: nn.Parameter) -> Iterator[Tensor]:
    """Its whole values, to change in place."""
    if is_sharded(parameter):  # it is being loaded under ZeRO-3
        with load_peft().utils.integrations.gather_params_ctx(parameter):
            yield parameter.data
    else:
        # It may be a trainer's own tensor, unless it is a copy that was put in a file for lack of memory.
        if parameter.untyped_storage().filename is None:
            parameter.data = parameter.data.clone()
        yield parameter.data
