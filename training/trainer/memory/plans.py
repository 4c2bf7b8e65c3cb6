"""From a stage's settings to the plan that is estimated."""

import itertools
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from training.config.run import RunSettings
from training.engine.precision import agree_on_dtype
from training.engine.runtime import start_ranks
from training.models.passes import share_out
from training.trainer.memory.estimate import ModelPlan, RunPlan

_STEPS_LOOKED_AT = 1000
_ROWS_LOOKED_AT = 100_000


def run_plan(config: RunSettings, models: Iterable[ModelPlan]) -> RunPlan:
    """For the run's precision and ranks, which it joins. The caller fills in the work."""
    ranks = start_ranks(config)
    element_bytes = agree_on_dtype(config, ranks).itemsize
    plan = RunPlan(tuple(models), element_bytes, ranks.data_parallel_size, ranks.tensor_size, pass_tokens=0)
    return replace(plan, pipeline_size=ranks.pipeline_size, sequence_size=ranks.sequence_size)


def largest_pass(
    row_tokens: NDArray[np.int64],
    steps: Iterable[list[int]],
    batch_size: int,
    replicas: int,
    token_limit: float,
    stages: int = 1,
) -> int:
    """In tokens, on either path: which one a model takes is known only once it is loaded."""
    largest = seen = 0
    for rows in itertools.islice(steps, _STEPS_LOOKED_AT):
        tokens = row_tokens[rows].tolist()
        for packed in (True, False):
            passes = itertools.chain.from_iterable(share_out(tokens, batch_size, replicas, token_limit, packed, stages))
            largest = max(largest, *(sum(tokens[place] for place in places) for places in passes))
        if (seen := seen + len(rows)) >= _ROWS_LOOKED_AT:
            break
    return largest
