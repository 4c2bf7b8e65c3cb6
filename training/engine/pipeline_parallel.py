"""Trains a model's stages on DeepSpeed's pipeline engine, with its one-forward-one-backward schedule."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor, nn

from training.engine.environment import rank_environment
from training.engine.ranks import Ranks
from training.engine.runtime import load_deepspeed, replica_group, without_prints
from training.engine.staged_weights import StagedWeights
from training.errors import UserError
from training.models.overriding import overriding

Pass = Callable[[], Tensor]  # runs the model once, and returns the loss to go backward from


class Pipeline:
    """`module` is for DeepSpeed to make an engine of, and that goes to `adopt`."""

    def __init__(self, weights: StagedWeights[Any], name: str, ranks: Ranks) -> None:
        self._ranks = ranks
        self._layer = _Layer(weights)
        if ranks.any(not list(self._layer.parameters())):
            raise UserError(
                f"A stage of the {name} has nothing to train. Put LoRA on more blocks, or use fewer stages."
            )
        pipe = load_deepspeed().runtime.pipe
        # Neighbouring ranks form a pipeline, as they do a replica in the other layouts.
        topology = pipe.ProcessTopology(axes=["data", "pipe"], dims=[ranks.replicas, ranks.parts])
        layers = [self._layer if stage == ranks.part else nn.Identity() for stage in range(ranks.parts)]
        with rank_environment(), without_prints():
            self.module = pipe.PipelineModule(layers, topology=topology, partition_method="uniform", dynamic_shape=True)
        self._tied: list[tuple[Any, Any]] = []
        for parameter, stages in weights.tied:
            group = replica_group(ranks, stages)
            if parameter.requires_grad:
                self._tied.append((parameter, group))
                parameter.ds_pipe_replicated = ranks.part != stages[0]  # type: ignore[attr-defined]

    def adopt(self, engine: Any) -> None:
        self._engine = engine
        engine._compute_loss = False  # the layer returns it
        engine.pipeline_enable_backward_allreduce = engine.zero_optimization() or self._ranks.replicas > 1
        if engine.zero_optimization():
            own_norm = engine.optimizer.scaled_global_norm
            engine.optimizer.scaled_global_norm = lambda: self._whole_norm(own_norm)

    def run(self, passes: Sequence[Pass]) -> None:
        """Adds the passes' gradients to the step's. Every rank gives equally many."""
        engine = self._engine
        schedule = load_deepspeed().runtime.pipe.schedule
        of_the_step = (schedule.ReduceTiedGrads, schedule.ReduceGrads, schedule.OptimizerStep)
        self._layer.passes = iter(passes)
        self._layer.loss_scale = engine.optimizer.loss_scale if engine.zero_optimization() else 1
        engine.micro_batches = len(passes)
        engine.total_loss = None
        engine.set_dataiterator(itertools.repeat((torch.zeros(()), None)))  # every rank has the rows already
        instructions = engine._INSTRUCTION_MAP | dict.fromkeys(of_the_step, lambda _: None)
        with overriding(engine, "_INSTRUCTION_MAP", instructions):
            engine._exec_schedule(engine._train_schedule())

    def step(self) -> None:
        for parameter, group in self._tied:
            # DeepSpeed's own sum would pass over a half-precision weight, whose gradient ZeRO keeps in fp32 elsewhere.
            distributed.all_reduce(parameter.grad_accum if parameter.grad is None else parameter.grad, group=group)
        self._engine._exec_reduce_grads()
        self._engine._exec_optimizer_step()

    def _whole_norm(self, own_norm: Callable[[], Tensor]) -> Tensor:
        """ZeRO would sum over the stages once for each group of weights, and they need not have the same groups."""
        with overriding(self._engine.optimizer, "model_parallel_group", None):
            squared = own_norm().square()
        distributed.all_reduce(squared, group=replica_group(self._ranks))
        return squared.sqrt()


class _Layer(nn.Module):
    """A whole stage. The engine sees only the weights that train here."""

    def __init__(self, weights: StagedWeights[Any]) -> None:
        super().__init__()
        self._weights = weights
        self.passes: Iterator[Pass] = iter(())
        self.loss_scale = 1.0  # that ZeRO puts on the last stage's loss
        for name, parameter in weights.model.named_parameters():
            if parameter.requires_grad:
                self.register_parameter(name.replace(".", "/"), parameter)

    def forward(self, received: Tensor) -> Tensor:
        with self._weights.scheduled(received) as for_next_stage:
            loss = next(self.passes)()
            hidden = for_next_stage()
        if hidden is None:
            return loss
        return (
            _WithLoss.apply(hidden.contiguous(), loss * self.loss_scale) if loss.requires_grad else hidden.contiguous()
        )


class _WithLoss(torch.autograd.Function):
    """An earlier stage's own loss, that of its routers, goes backward together with its hidden states."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, loss: Tensor) -> Tensor:
        ctx.one = torch.ones_like(loss)
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        return upstream, ctx.one
