"""The other ways in which a run could lie on its ranks."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from typing import Any

from training.trainer.memory.estimate import RunPlan


def layouts(plan: RunPlan) -> Iterator[tuple[str, RunPlan]]:
    """Each with its flags, the least costly in time first. None changes what is trained, or in which precision."""
    ranks = plan.replicas * plan.tensor_size * plan.pipeline_size
    first = plan.models[0]
    splits = [size for size in range(2, ranks + 1) if ranks % size == 0 and not (first.prefix or plan.orders_batches)]
    # As ZeRO's stage, the pipeline's size and the sequence's.
    shapes = [(stage, 1, 1) for stage in (0, 1, 2, 3) if stage == 0 or ranks > 1]
    shapes += [(stage, 1, size) for size in splits if first.outline.splits_rows for stage in (1, 2, 3)]
    shapes += [(1, size, 1) for size in splits if size <= first.outline.blocks and not first.in_4bit]
    shapes += [(3, 1, 1)] * (ranks == 1)  # for what it can offload
    for offloads, checkpointing, (stage, stages, shares) in itertools.product((False, True), (False, True), shapes):
        if (offloads and not stage) or (first.checkpointing and not checkpointing):
            continue
        settings = [f"zero_stage {stage}", *["gradient_checkpointing"] * checkpointing]
        flags = [f"--{model.prefix}{setting}" for setting in settings for model in plan.models]
        flags += ["--offload"] * offloads
        for name, size, now in (
            ("tensor", 1, plan.tensor_size),
            ("pipeline", stages, plan.pipeline_size),
            ("sequence", shares, plan.sequence_size),
        ):
            flags += [f"--{name}_parallel_size {size}"] * (size > 1 or now > 1)
        # The ranks of a replica take the same rows.
        if (factor := Fraction(stages * shares, plan.tensor_size * plan.pipeline_size * plan.sequence_size)) != 1:
            flags += [f"with {factor} times the accumulation"]
        offloaded: dict[str, Any] = {"offloads_optimizer": offloads, "offloads_weights": offloads and stage == 3}
        models = tuple(
            replace(each, zero_stage=stage, checkpointing=checkpointing, **offloaded) for each in plan.models
        )
        other = replace(plan, replicas=ranks // stages, tensor_size=1, pipeline_size=stages, sequence_size=shares)
        yield " ".join(flags), replace(other, models=models)
