"""A model under a DeepSpeed engine."""

import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Generic

from torch import Tensor, nn

from training.config.roles import Role
from training.config.run import RunSettings
from training.engine import engine_files
from training.engine.ds_config import EngineConfig
from training.engine.kernels import without_kernels
from training.engine.optimizer import ScheduledAdamW
from training.engine.pipeline_parallel import Pass, Pipeline
from training.engine.precision import DTYPE_NAMES
from training.engine.ranks import Ranks
from training.engine.runtime import initialize, load_deepspeed, seeded, without_bf16_optimizer
from training.engine.staged_weights import StagedWeights
from training.engine.tensor_parallel import check_split
from training.engine.weights import Model, Weights
from training.engine.zero0 import Zero0
from training.errors import UserError, see
from training.models.overriding import overriding
from training.models.rounding import UnbiasedCopies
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
        self._pipeline = Pipeline(weights, name, ranks) if isinstance(weights, StagedWeights) else None
        self._adam = ScheduledAdamW(self.model, role, settings, total_steps)
        self._steps = self._passes = self._faults = 0  # steps count the skipped ones too
        module = self._pipeline.module if self._pipeline else self.model
        with without_kernels() if config.hybrid else nullcontext(), without_bf16_optimizer():
            self.engine = initialize(module, config.in_precision(self._dtype), self._adam.optimizer)
        if self._pipeline:
            self._pipeline.adopt(self.engine)
        self._adam.forget_trial_step()
        self.model.eval()
        self._zero0 = None if config.stage else Zero0(self.engine, ranks, self.model)
        if ranks.tensor_size > 1:
            self.engine.first_dataloader_check.remove()  # it sends pickles, and our rows follow from the seed
            check_split(weights, f"the {name}", ranks)
        logger.info("  %s: %s", name, ", ".join(self._description()))

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return (self.model if self._pipeline else self.engine)(*inputs, **options)

    @property
    def learning_rate(self) -> float:
        return self._adam.learning_rate

    def rate_factors(self, steps: int) -> list[float]:
        """Each step's share of the peak learning rate, if none is skipped."""
        return list(map(self._adam.factor, range(steps)))

    @property
    def updates(self) -> int:
        """The steps that have moved the weights."""
        return self._adam.updates

    def train_on(self, passes: Sequence[Pass]) -> None:
        """Add each pass's gradient to the step's, which is the sum over all passes on all replicas."""

        def in_pipeline(loss_of: Pass) -> Tensor:
            with self.training_pass():
                return self._scaled(loss_of())

        if self._pipeline:
            with self._with_dropout():  # checkpointed blocks run again after their pass has ended
                self._pipeline.run([functools.partial(in_pipeline, loss_of) for loss_of in passes])
            return
        for loss_of in passes:
            with self.training_pass():
                self.backward(loss_of())

    @contextmanager
    def training_pass(self, ahead: int | None = None) -> Iterator[None]:
        """Around a forward pass and its backward pass. Dropout's masks follow from the step, so they resume too.

        With `ahead`, it is a preview, with the masks of the pass that comes so many after the next.
        """
        if not self.role.dropout:
            yield
            return
        number = self._passes + 1 + (ahead or 0)
        if ahead is None:
            self._passes = number
        own = self.ranks.rank // self.ranks.tensor_size  # split layers need the same masks
        with seeded([self._seed, len(self.role.prefix), self._steps, number, own], self.ranks), self._with_dropout():
            yield

    def backward(self, loss: Tensor) -> None:
        """Of one pass, outside a pipeline."""
        self.engine.backward(self._scaled(loss))

    def step(self, loss: float, others_agree: Callable[[], bool] = lambda: True) -> bool:
        """Use the gradient up, and say whether the weights have moved.

        They do not if `loss` or the gradient is not finite. Otherwise `others_agree` is asked, once, and decides.
        """
        optimizer = self._adam.optimizer
        gradient_is_finite = False

        @functools.cache
        def applies() -> bool:
            nonlocal gradient_is_finite
            # In any other case the gradient has been checked and clipped before Adam is reached.
            gradient_is_finite = self._zero0.clip() if self._zero0 and self._dtype == "fp32" else True
            return gradient_is_finite and math.isfinite(loss) and others_agree()

        def gated(update: Callable[[], Any] = optimizer.step) -> None:
            if applies():
                update()

        self._adam.set_rates()
        if self._zero0:
            self._zero0.fill_gradients()
        try:
            # DeepSpeed reduces and checks the gradient inside its step, and reaches Adam only if all is well.
            with overriding(optimizer, "step", gated), self._refreshing_weights():
                (self._pipeline or self.engine).step()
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

    def master(self, parameter: nn.Parameter) -> Tensor | None:
        """The unsharded fp32 copy of a trained half-precision weight. All ranks call it together."""
        if self._dtype == "fp32":
            return None
        if self._zero0:
            return self._zero0.masters[parameter].data
        return load_deepspeed().utils.safe_get_full_fp32_param(parameter)

    def save_state(self, folder: Path) -> dict[str, Any]:
        """Write weights and optimizer state. Returns the counters that `load_state` needs."""
        engine_files.save(self.engine, folder)
        counts = {"steps": self._steps, "updates": self._adam.updates, "faults": self._faults}
        return counts | {"replicas": self.ranks.data_parallel_size}

    def load_state(self, folder: Path, state: dict[str, Any]) -> None:
        """Resume, also from a checkpoint of another number of ranks."""
        reshards = self.config.stage > 0 and state["replicas"] != self.ranks.data_parallel_size
        if reshards and state["updates"] and self._pipeline:
            raise UserError(
                "ZeRO-1's state of a pipeline cannot be cut for another number of ranks. "
                f"Resume on {state['replicas'] * self.ranks.parts}."
            )
        if state["updates"] or not reshards:  # before the first update there is no state that could be cut
            with self._refreshing_weights():
                engine_files.load(self.engine, folder, self.ranks, reshards)
        self._adam.resume(state["updates"])
        self._steps = state["steps"]
        self._faults = state["faults"]

    def close(self) -> None:
        self.engine.destroy()

    @contextmanager
    def _with_dropout(self) -> Iterator[None]:
        was_on = self.model.training
        self.model.train(bool(self.role.dropout))
        try:
            yield
        finally:
            self.model.train(was_on)

    def _scaled(self, loss: Tensor) -> Tensor:
        # Under ZeRO-0 DeepSpeed divides fp16 gradients by the loss scale, but never multiplies the loss by it.
        scale = self.engine.optimizer.loss_scale if self._dtype == "fp16" and self.config.stage == 0 else 1
        return loss * (self.ranks.data_parallel_size * scale)  # it takes the mean over those ranks

    def _refreshing_weights(self) -> AbstractContextManager[Any]:
        """Around whatever makes ZeRO copy the master weights into the model."""
        return UnbiasedCopies() if self.config.stage and self._dtype != "fp32" else nullcontext()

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
        if isinstance(self.weights, StagedWeights):
            counts = (str(stop - start) for start, stop in itertools.pairwise(self.weights.cuts))
            yield f"in stages of {' + '.join(counts)} blocks"
        if ranks.sequence_size > 1:
            yield f"each pass's tokens split over {ranks.sequence_size}"
        if self.config.offloads("optimizer"):
            yield "optimizer and weights offloaded" if self.config.offloads("param") else "optimizer offloaded"
        if self.routers:
            coefficient = self.routers.coefficient
            yield f"router_aux_loss_coef {coefficient:g}" if coefficient else "no load-balancing loss"
