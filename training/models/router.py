"""The routers of a mixture of experts: where they send tokens, and their load-balancing loss.

The loss is the Switch Transformer's, pooled over the layers as in Transformers: the experts' shares of the tokens
times their mean probabilities. Both are kept as sums, which add up over passes and ranks.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from data_utils.batching import Segment
from training.models.blocks import blocks_of

_COEFFICIENT = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")
_TOP_K = ("num_experts_per_tok", "moe_top_k")
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")


class Routes(NamedTuple):
    """Sums over tokens, each [routers, experts]."""

    load: Tensor  # the tokens that an expert was given
    likeliest: Tensor  # those for which it was among the top k logits: the same, unless a bias or groups decide
    probability: Tensor

    def balancing_loss(self, step: "Routes") -> Tensor:
        """These tokens' part of the loss of the `step` that they belong to."""
        shares = step.likeliest.sum(dim=0)
        routed = step.probability.sum()
        return len(shares) * shares.dot(self.probability.sum(dim=0)) / routed**2

    def imbalance(self) -> Tensor:
        """The busiest expert's load over the mean load, averaged over the routers."""
        return (self.load.amax(dim=1) / self.load.mean(dim=1)).nanmean()


class _Router(NamedTuple):
    layer: int
    module: nn.Module
    logits_at: int  # among its outputs


class _Call(NamedTuple):
    place: int  # among the routers
    outputs: Sequence[Any]
    weights: Tensor  # [tokens]


class Routers:
    """All of a model's. `coefficient` is None in a family that Transformers gives no load-balancing loss."""

    def __init__(self, transformer: PreTrainedModel, routers: Sequence[_Router]) -> None:
        self._models = _models_within(transformer)
        self._routers = routers
        self.layers = [router.layer for router in routers]
        config = transformer.config.get_text_config()
        config = getattr(config, "ffn_config", config)
        # Some configs name a coefficient for routers that are balanced in another way.
        has_loss = hasattr(sys.modules[type(routers[0].module).__module__], "load_balancing_loss_func")
        self.coefficient: float | None = (_setting(config, _COEFFICIENT) or 0.0) if has_loss else None
        self._top_k = _setting(config, _TOP_K)
        self._experts = _setting(config, _EXPERTS)
        self._calls: list[_Call] = []
        self._weights = torch.empty(0)
        self._load: Tensor | None = None

    @classmethod
    def of(cls, transformer: PreTrainedModel) -> "Routers | None":
        """The modules that Transformers would record router logits from; None for a dense model."""
        declared = (model.can_record_outputs.get("router_logits") for model in _models_within(transformer))
        logits_at = {recorder.target_class: recorder.index for recorder in declared if recorder}
        routers = [
            _Router(layer, module, logits_at[type(module)])
            for layer, block in enumerate(blocks_of(transformer))
            for module in block.modules()
            if type(module) in logits_at
        ]
        return cls(transformer, routers) if routers else None

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Around a forward pass alone, so that what the backward pass computes again is not seen."""
        with ExitStack() as hooks:
            for model in self._models:
                hooks.enter_context(model.register_forward_pre_hook(self._weigh_tokens, with_kwargs=True))
            for place, router in enumerate(self._routers):
                hooks.enter_context(router.module.register_forward_hook(partial(self._keep, place)))
            yield

    def take_routes(self) -> Tensor:
        """Of what was recorded: the fields of `Routes`, [3, routers, experts]. The probabilities have a gradient."""
        calls = self._calls
        self._calls = []
        if not calls:  # a pipeline's stage may have only dense blocks
            shape = (len(Routes._fields), len(self._routers), self._experts)
            return torch.zeros(shape, dtype=torch.float64, device=self._models[0].device)
        # A padded pass may call the model several times.
        sums = torch.stack(list(map(self._sums, calls)), dim=1)
        places = torch.tensor([call.place for call in calls], device=sums.device)
        return sums.new_zeros(len(sums), len(self._routers), sums.shape[2]).index_add(1, places, sums)

    def add_load(self, load: Tensor) -> None:
        """Keep a step's, [routers, experts], for the run's log."""
        self._load = load if self._load is None else self._load + load

    def take_load(self) -> Tensor | None:
        """All that was added since the last call."""
        load = self._load
        self._load = None
        return load

    def _weigh_tokens(self, _: nn.Module, __: Any, options: dict[str, Any]) -> None:
        mask = options.get("attention_mask")
        if (plan := options.get("attention_plan")) is not None:
            self._weights = plan.own_tokens(_rows_per_token(plan.segments))
        elif isinstance(mask, Tensor) and mask.dim() == 2:
            self._weights = mask.flatten()

    def _keep(self, place: int, _: nn.Module, __: Any, output: Any) -> None:
        # Nothing is computed here: a checkpointed block must save the same tensors when it runs again.
        outputs = output if isinstance(output, tuple) else (output,)
        self._weights = self._weights.to(outputs[self._routers[place].logits_at].device)
        self._calls.append(_Call(place, outputs, self._weights))

    def _sums(self, call: _Call) -> Tensor:
        logits = call.outputs[self._routers[call.place].logits_at].flatten(0, -2)
        probabilities = logits.softmax(dim=1, dtype=torch.float32)
        chosen = next(filter(_is_choice, call.outputs), None)
        likeliest = probabilities.detach().topk(self._top_k if chosen is None else chosen.shape[1]).indices

        def counted(experts: Tensor) -> Tensor:
            weights = call.weights.double().repeat_interleave(experts.shape[1])
            return weights.new_zeros(logits.shape[1]).index_add_(0, experts.flatten(), weights)

        probability = (probabilities * call.weights[:, None]).sum(dim=0).double()
        return torch.stack(Routes(counted(likeliest if chosen is None else chosen), counted(likeliest), probability))


def without_router_outputs(transformer: PreTrainedModel) -> None:
    """With `output_router_logits`, Transformers adds a loss of its own to every output. The config stays as it is."""
    for model in _models_within(transformer):
        if getattr(model.config.get_text_config(), "output_router_logits", False):
            model.register_forward_pre_hook(_ask_for_no_logits, with_kwargs=True)


def _ask_for_no_logits(_: nn.Module, inputs: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return inputs, options | {"output_router_logits": False}


def _models_within(transformer: PreTrainedModel) -> list[Any]:
    return [module for module in transformer.modules() if isinstance(module, PreTrainedModel)]


def _setting(config: Any, names: Sequence[str]) -> Any:
    return next((getattr(config, name) for name in names if hasattr(config, name)), None)


def _is_choice(output: Any) -> bool:
    """Most routers also return the experts that they chose, [tokens, k]. The others take the top k."""
    return isinstance(output, Tensor) and output.dim() == 2 and output.dtype in (torch.int32, torch.int64)


def _rows_per_token(segments: Sequence[Segment]) -> Tensor:
    """[tokens]: a shared prefix is computed once, and counts for every row that has it."""
    rows = [torch.ones(segment.length) for segment in segments]
    for segment in segments:
        if segment.trunk is not None:
            rows[segment.trunk][: segment.shared] += 1
    return torch.cat(rows)
