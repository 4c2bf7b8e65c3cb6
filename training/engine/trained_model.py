"""A model under a DeepSpeed engine."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from transformers import get_scheduler

from training.config.groups import RunSettings
from training.engine.ds_config import ZeroConfig
from training.engine.ranks import Ranks
from training.engine.runtime import load_deepspeed, without_prints
from training.errors import UserError
from training.models.wrappers import WrappedModel

logger = logging.getLogger(__name__)

Model = TypeVar("Model", bound=WrappedModel)


class TrainedModel(Generic[Model]):
    """The caller marks the end of a step, so a step may have any number of backward passes."""

    def __init__(
        self,
        name: str,
        model: Model,
        ranks: Ranks,
        settings: RunSettings,
        zero: ZeroConfig,
        *,
        learning_rate: float,
        weight_decay: float,
        total_steps: int,
    ) -> None:
        self.name, self.model, self.ranks = name, model, ranks
        # The same modules without ZeRO's hooks, which would communicate in every pass. See `lent`.
        self.twin, self._is_sharded = _weightless_twin(model), zero.stage == 3
        optimizer = torch.optim.AdamW(
            _parameter_groups(model, weight_decay),
            lr=learning_rate,
            betas=(settings.adam_beta1, settings.adam_beta2),
            fused=True,
        )
        config = zero.values | {
            "train_micro_batch_size_per_gpu": 1,  # required, but used only for DeepSpeed's own sample counts
            "managed_gradient_accumulation": False,
            "gradient_clipping": settings.max_grad_norm,
            "bf16": {"enabled": model.transformer.dtype == torch.bfloat16},
        }
        deepspeed = load_deepspeed()
        try:
            deepspeed.DeepSpeedConfig(copy.deepcopy(config))
        except (ValueError, AssertionError, deepspeed.DeepSpeedConfigError) as error:
            raise UserError(f"DeepSpeed refuses {zero.path}: {' '.join(str(error).split())[:300]}") from None
        with without_prints():
            self._engine, *_ = deepspeed.initialize(
                model=model,
                optimizer=optimizer,
                lr_scheduler=lambda optimizer: _schedule(optimizer, settings, total_steps),
                config=config,
            )
        model.eval()
        if zero.stage == 0 and ranks.size == 1:
            # With nothing to reduce, DeepSpeed would still copy every gradient into a bucket and back.
            self._engine.enable_backward_allreduce = False
        logger.info(
            "  %s: ZeRO-%d from %s, %d %s rank%s, %s",
            *(name, zero.stage, zero.path, ranks.size, ranks.device.type, "s" if ranks.size > 1 else ""),
            str(model.transformer.dtype).removeprefix("torch."),
        )

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self._engine(*inputs, **options)

    @property
    def learning_rate(self) -> float:
        return self._engine.get_lr()[0]

    def backward(self, loss: Tensor) -> None:
        """Add to the step's gradient, which is the sum over all calls on all ranks."""
        self._engine.backward(loss * self.ranks.size)  # DeepSpeed takes the mean over ranks

    def step(self) -> None:
        self._engine.step()

    @contextmanager
    def whole(self) -> Iterator[Model]:
        """The model with all its weights, for reading. All ranks enter together; inside, each may run any work."""
        with self.lent() if self._is_sharded else nullcontext(self.model) as model:
            yield model

    @contextmanager
    def lent(self, dtype: torch.dtype | None = None) -> Iterator[Model]:
        """The twin, holding the weights. The engine sees none of its passes. All ranks enter together."""
        parameters, borrowed = list(self.model.parameters()), list(self.twin.parameters())
        with load_deepspeed().zero.GatheredParameters(parameters, enabled=self._is_sharded):
            for parameter, borrower in zip(parameters, borrowed, strict=True):
                borrower.data = parameter.data.to(dtype or parameter.dtype)
            try:
                yield self.twin
            finally:
                for borrower in borrowed:
                    borrower.data = borrower.new_empty(0)

    def close(self) -> None:
        self._engine.destroy()


def _weightless_twin(model: Model) -> Model:
    stand_ins = {
        id(parameter): nn.Parameter(parameter.new_empty(0), requires_grad=False) for parameter in model.parameters()
    }
    return copy.deepcopy(model, {**stand_ins, **{id(buffer): buffer for buffer in model.buffers()}})


def _parameter_groups(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [
        {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": weight_decay},
        {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0},
    ]


def _schedule(optimizer: torch.optim.Optimizer, settings: RunSettings, total_steps: int) -> Any:
    if settings.lr_scheduler_type == "polynomial":
        # Transformers' version divides by the steps after the warm-up, and ends at 1e-7.
        if settings.num_warmup_steps >= total_steps or optimizer.defaults["lr"] <= 1e-7:
            raise UserError(
                f"--lr_scheduler_type polynomial needs a learning rate above 1e-7 and a warm-up shorter than the "
                f"run's {total_steps} optimizer steps."
            )
    elif settings.num_warmup_steps >= total_steps:
        logger.warning("The warm-up lasts all %d optimizer steps; the peak learning rate is never used.", total_steps)
    # Transformers' "constant" ignores the warm-up.
    name = "constant_with_warmup" if settings.lr_scheduler_type == "constant" else settings.lr_scheduler_type
    return get_scheduler(name, optimizer, settings.num_warmup_steps, total_steps)
