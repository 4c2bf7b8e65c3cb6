"""From a stage's settings to the plan that is estimated."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from training.config.roles import Role
from training.engine.ds_config import EngineConfig
from training.models.passes import share_out
from training.trainer.memory.estimate import ModelPlan, Outline

_STEPS_LOOKED_AT = 1000
_ROWS_LOOKED_AT = 100_000


def model_plan(
    transformer: Any, scalar: bool, role: Role, config: EngineConfig, frozen_copy: bool = False, offloaded: bool = False
) -> ModelPlan:
    """`frozen_copy` is its reference or reward model, and `offloaded` says where that is kept."""
    lora = role.lora
    zero = config.values["zero_optimization"]
    return ModelPlan(
        role.prefix,
        Outline.of(transformer, scalar, lora.module_name if lora else None, f"--{role.prefix}lora_module_name"),
        config.stage,
        offloads_optimizer=config.offloads("optimizer"),
        offloads_weights=config.offloads("param"),
        checkpointing=role.gradient_checkpointing,
        lora_rank=lora.rank if lora else 0,
        lora_alone=bool(lora and lora.alone),
        bucket=int(float(zero.get("reduce_bucket_size", 5e8))),  # DeepSpeed's defaults
        live_limit=int(float(zero.get("stage3_max_live_parameters", 1e9))),
        has_frozen_copy=frozen_copy,
        offloads_frozen_copy=frozen_copy and offloaded,
    )


def largest_pass(
    row_tokens: NDArray[np.int64], steps: Iterable[list[int]], batch_size: int, replicas: int, token_limit: float
) -> int:
    """In tokens, on either path: which one a model takes is known only once it is loaded."""
    largest = seen = 0
    for rows in itertools.islice(steps, _STEPS_LOOKED_AT):
        tokens = row_tokens[rows].tolist()
        for packed in (True, False):
            passes = itertools.chain.from_iterable(share_out(tokens, batch_size, replicas, token_limit, packed))
            largest = max(largest, *(sum(tokens[place] for place in places) for places in passes))
        if (seen := seen + len(rows)) >= _ROWS_LOOKED_AT:
            break
    return largest
