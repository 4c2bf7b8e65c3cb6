"""Which models AutoTP can split, and a check that it has split one rightly."""

import math
from typing import Any

import torch

from training.engine.ranks import Ranks
from training.engine.runtime import load_deepspeed
from training.engine.weights import Weights
from training.errors import UserError
from training.models.agreement import agrees_with_pass
from training.models.blocks import layer_configs
from training.models.self_check import probe_states

_WAY_OUT = "ZeRO-3 shards any model."


def check_splittable(config: Any, name: str, size: int) -> None:
    load_deepspeed()
    from deepspeed.module_inject.tp_plan_converter import SUPPORTED_STYLES

    plan = getattr(config, "base_model_tp_plan", None) or {}
    if not plan or not set(plan.values()) <= SUPPORTED_STYLES:
        raise UserError(
            f"--tensor_parallel_size cannot split {name}: Transformers has no plan for {config.model_type} models "
            f"that AutoTP can follow. {_WAY_OUT}"
        )
    layers = layer_configs(config, 1)
    heads = math.gcd(*(getattr(each, "num_key_value_heads", None) or each.num_attention_heads for each in layers))
    if heads % size:
        raise UserError(f"--tensor_parallel_size {size} must divide the {heads} key-value heads of {name}. {_WAY_OUT}")


@torch.no_grad()
def check_split(weights: Weights[Any], name: str, ranks: Ranks) -> None:
    """A fused matrix that is cut in the wrong place still runs, and would train to nonsense."""
    with weights.gathered() as unsharded:
        differs = not agrees_with_pass(probe_states(weights.model), unsharded, lambda: probe_states(unsharded))
    if ranks.any(differs):
        raise UserError(f"Split by --tensor_parallel_size, {name} gives other outputs than whole. {_WAY_OUT}")
