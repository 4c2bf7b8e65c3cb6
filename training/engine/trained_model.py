"""A model under a DeepSpeed engine."""

import functools
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Generic

import torch
from torch import Tensor

from training.config.roles import Role
from training.config.run import RunSettings
from training.engine import engine_files
from training.engine.ds_config import EngineConfig
from training.engine.kernels import without_kernels
from training.engine.optimizer import ScheduledAdamW, multi_tensor_step
from training.engine.ranks import Ranks
from training.engine.runtime import DTYPE_NAMES, initialize, seeded
from training.engine.tensor_parallel import check_split
from training.engine.weights import Model, Weights
from training.errors import UserError, see
from training.models.fast.in_place import accumulate_in_place
from training.models.overriding import overriding
from training.models.router import Routers

logger = logging.getLogger(__name__)

_FAULTS_IN_A_ROW = 3


class TrainedModel(Generic[Model]):
    """The caller marks the end of a step, so a step may have any number of backward passes."""

    def __init__(
        self,
        name: str,
        weights: Weights[Model],
        ranks: Ranks,
        settings: RunSettings,
        role: Role,
        config: EngineConfig,
        total_steps: int,
    ) -> None:
        self.name = name
        self.weights = weights
        self.model = weights.model
        self.ranks = ranks
        self.role = role
        self.config = config
        self.routers = Routers.of(self.model.transformer)
        self._seed = settings.seed
        self._dtype = DTYPE_NAMES[self.model.transformer.dtype]
        self._adam = ScheduledAdamW(self.model, role, settings, total_steps)
        self._steps = self._passes = self._faults = 0  # steps count the skipped ones too
        self.restore_weights: Callable[[], None] | None = None  # set while other weights stand in, to be saved
        with without_kernels() if config.hybrid else nullcontext():
            self.engine = initialize(self.model, config.in_precision(self._dtype), self._adam.optimizer)
        self._adam.forget_trial_step()
        self.model.eval()
        if config.stage == 0 and ranks.replicas == 1:
            # With nothing to reduce, DeepSpeed would still copy every gradient into a bucket and back.
            self.engine.enable_backward_allreduce = False
        if config.stage == 0 and self._dtype != "fp32" and ranks.tensor_size == 1:
            self.engine.optimizer.step = functools.partial(multi_tensor_step, self.engine.optimizer)
        self._owns_gradient = config.stage == 0 and self._dtype == "fp32" and ranks.tensor_size == 1
        if self._owns_gradient:
            self.engine.clip_fp32_gradients = lambda: None  # one norm serves both the clip and our check
        if self._owns_gradient and ranks.device.type == "cpu":
            accumulate_in_place(self.model)
            self.engine.zero_grad = functools.partial(self.model.zero_grad, set_to_none=False)
        if ranks.tensor_size > 1:
            self.engine.first_dataloader_check.remove()  # it sends pickles, and our rows follow from the seed
            check_split(weights, f"the {name}", ranks)
        logger.info("  %s: %s", name, ", ".join(self._description()))

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self.engine(*inputs, **options)

    @property
    def learning_rate(self) -> float:
        return self._adam.learning_rate

    @contextmanager
    def training_pass(self, ahead: int = 0) -> Iterator[None]:
        """Around a forward pass and its backward pass. Dropout's masks follow from the step, so they resume too.

        With `ahead`, it is a preview, with the masks of the pass that comes so many after the next.
        """
        if not self.role.dropout:
            yield
            return
        number = self._passes + 1 + ahead
        if not ahead:
            self._passes = number
        with seeded([self._seed, len(self.role.prefix), self._steps, number, self.ranks.replica], self.ranks):
            self.model.train()
            try:
                yield
            finally:
                self.model.eval()

    def backward(self, loss: Tensor) -> None:
        """Add to the step's gradient, which is the sum over all calls on all replicas."""
        # Under ZeRO-0 DeepSpeed divides fp16 gradients by the loss scale, but never multiplies the loss by it.
        scale = self.engine.optimizer.loss_scale if self._dtype == "fp16" and self.config.stage == 0 else 1
        self.engine.backward(loss * (self.ranks.replicas * scale))  # it takes the mean over the replicas

    def step(self, loss: float, others_agree: Callable[[], bool] = lambda: True) -> bool:
        """Use the gradient up, and say whether the weights have moved.

        They do not if `loss` or the gradient is not finite. Otherwise `others_agree` is asked, once, and decides.
        """
        optimizer = self._adam.optimizer
        gradient_is_finite = False

        @functools.cache
        def applies() -> bool:
            nonlocal gradient_is_finite
            gradient_is_finite = self._check_and_clip()
            return gradient_is_finite and math.isfinite(loss) and others_agree()

        def gated(update: Callable[[], Any] = optimizer.step) -> None:
            if applies():
                update()

        self._adam.set_rates()
        try:
            # DeepSpeed reduces and checks the gradient inside its step, and reaches Adam only if all is well.
            with overriding(optimizer, "step", gated):
                self.engine.step()
        except Exception as error:
            if "loss scale already at minimum" not in str(error):
                raise
            raise UserError(f"The {self.name}'s gradient overflows fp16 at any scale. Use --dtype bf16.") from None
        applied = gradient_is_finite and applies()
        self._steps += 1
        self._passes = 0
        self._adam.updates += applied
        self._count_faults(loss, gradient_is_finite)
        return applied

    def save_state(self, folder: Path) -> dict[str, Any]:
        """Write weights and optimizer state. Returns the counters that `load_state` needs."""
        if self.restore_weights:
            self.restore_weights()
            self.restore_weights = None
        engine_files.save(self.engine, folder)
        counts = {"steps": self._steps, "updates": self._adam.updates, "faults": self._faults}
        return counts | {"replicas": self.ranks.replicas}

    def load_state(self, folder: Path, state: dict[str, Any]) -> None:
        """Resume, also from a checkpoint of another number of ranks."""
        reshards = self.config.stage > 0 and state["replicas"] != self.ranks.replicas
        if state["updates"] or not reshards:  # before the first update there is no state that could be cut
            engine_files.load(self.engine, folder, self.ranks, reshards)
        self._adam.resume(state["updates"])
        self._steps = state["steps"]
        self._faults = state["faults"]

    def close(self) -> None:
        self.engine.destroy()

    def _check_and_clip(self) -> bool:
        """Whether the gradient is finite."""
        if self.config.stage > 0 or self._dtype != "fp32":
            return True  # DeepSpeed has looked
        gradients = [parameter.grad for parameter in self.model.parameters() if parameter.grad is not None]
        # A dot product is twice as fast as PyTorch's norm on a CPU, and rounds less.
        norm = math.sqrt(sum(each.flatten().dot(each.flatten()) for each in gradients))
        if self._owns_gradient and 0 < (limit := self.config.values["gradient_clipping"]) < norm:
            torch._foreach_mul_(gradients, limit / (norm + 1e-6))
        return not self.ranks.any(not math.isfinite(norm))

    def _count_faults(self, loss: float, gradient_is_finite: bool) -> None:
        # In fp16 an overflow is how the loss scale finds its level.
        adapts = self._dtype == "fp16" and self.engine.dynamic_loss_scale() and self.engine.optimizer.loss_scale > 1
        if math.isfinite(loss) and (gradient_is_finite or adapts):
            self._faults = 0
            return
        self._faults += 1
        fault = f"The {self.name}'s " + ("gradient is not finite" if math.isfinite(loss) else f"loss is {loss}")
        if self._faults == _FAULTS_IN_A_ROW:
            advice = "Use --dtype bf16, or lower" if self._dtype == "fp16" else "Lower"
            raise UserError(
                f"{fault}, {self._faults} steps in a row, so no model was saved. {advice} its learning rate. "
                + see("unstable-training")
            )
        logger.warning("%s, so the step is skipped.", fault)

    def _description(self) -> Iterator[str]:
        ranks = self.ranks
        yield f"ZeRO-{self.config.stage} from {self.config.path}"
        yield f"{ranks.size} {ranks.device.type} rank{'s' if ranks.size > 1 else ''}"
        yield str(self.model.transformer.dtype).removeprefix("torch.")
        if ranks.tensor_size > 1:
            yield f"each layer split over {ranks.tensor_size}"
        if self.config.offloads("optimizer"):
            yield "optimizer and weights offloaded" if self.config.offloads("param") else "optimizer offloaded"
        if self.routers:
            coefficient = self.routers.coefficient
            yield f"router_aux_loss_coef {coefficient:g}" if coefficient else "no load-balancing loss"
