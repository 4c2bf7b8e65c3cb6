"""Holds the estimate against what a rank has, and names the flags that would help."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import psutil
import torch

from training.config.run import RunSettings
from training.engine.host_memory import host_capacity
from training.engine.ranks import Ranks
from training.engine.runtime import start_ranks
from training.errors import see
from training.trainer.memory.estimate import ModelPlan, RunPlan, estimate
from training.trainer.memory.layouts import layouts

logger = logging.getLogger(__name__)

GPU_RUNTIME_BYTES = 2 * 10**9  # CUDA's context, and the buffers of cuBLAS and NCCL
_SAFE_SHARE = 0.8  # the estimate may be a quarter too low
_FEWEST_TOKENS = 512  # if these do not fit, length is not what is wrong
_USUAL_LORA_RANK = 16


def settle_memory(plan: RunPlan, ranks: Ranks, batch_flag: str) -> tuple[bool, int]:
    """Print the estimate. Returns whether sharded weights are gathered whole for reading, and the estimated bytes."""
    on_cpu = ranks.device.type == "cpu"
    needs = partial(_needs, device=ranks.device, runtime=_runtime_bytes(ranks.device))
    room = min(ranks.each(lambda: capacity(ranks.device)))
    if ranks.any(needs(plan).total() > _SAFE_SHARE * room):
        plan = replace(plan, gathers_whole=False)
    parts = needs(plan)
    host = 0 if on_cpu else estimate(plan).host.total()
    listed = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in parts.most_common() if size >= 5e7)
    offloaded = f"; {host / 1e9:.1f} GB in host memory" if host else ""
    logger.info(f"  memory per rank: about {parts.total() / 1e9:.1f} of {room / 1e9:.1f} GB ({listed}){offloaded}")
    if not plan.gathers_whole and "gathered weights" in parts:
        logger.info("  no room for a whole model beside that, so weights are gathered block by block, which is slower")
    if parts.total() > room:
        advice = _advice(plan, lambda plan: needs(plan).total(), batch_flag)
        fitting = (flags for flags, other in layouts(plan) if needs(other).total() <= _SAFE_SHARE * room)
        if flags := next(fitting, None):
            advice = f"On these ranks, {flags} should. {advice}"
        logger.warning("That will probably not fit. %s %s", advice, see("running-out-of-memory"))
    if host > (host_room := capacity(torch.device("cpu"))):
        logger.warning("A rank has only %.1f GB of host memory for what is offloaded. Use more nodes.", host_room / 1e9)
    return plan.gathers_whole, parts.total()


def length_that_fits(settings: RunSettings, longest: int, plan_for: Callable[[int], RunPlan]) -> int | None:
    """A limit, if memory cannot hold the `longest` sequence. Only a long one makes it join the other ranks."""
    if longest <= _FEWEST_TOKENS:
        return None
    if fitting := tokens_that_fit(longest, plan_for, start_ranks(settings)):
        logger.warning(
            f"Sequences reach {longest:,} tokens, but memory holds only about {fitting:,}, so longer ones are cut. "
            "Gradient checkpointing makes room for more, and a length flag overrules this."
        )
    return fitting


def tokens_that_fit(wanted: int, plan_for: Callable[[int], RunPlan], ranks: Ranks) -> int | None:
    """The largest power of two that fits on every rank; None if `wanted` fits, or nothing does."""
    if wanted <= _FEWEST_TOKENS:
        return None
    runtime = max(ranks.each(lambda: _runtime_bytes(ranks.device)))
    room = _SAFE_SHARE * min(ranks.each(lambda: capacity(ranks.device)))

    def fits(tokens: int) -> bool:
        return _needs(replace(plan_for(tokens), gathers_whole=False), ranks.device, runtime).total() <= room

    if fits(wanted):
        return None
    powers = (2**exponent for exponent in reversed(range((wanted - 1).bit_length())))
    return next((tokens for tokens in powers if tokens >= _FEWEST_TOKENS and fits(tokens)), None)


def _needs(plan: RunPlan, device: torch.device, runtime: int) -> Counter[str]:
    found = estimate(replace(plan, on_gpu=device.type != "cpu"))
    return found.device + (found.host if device.type == "cpu" else Counter()) + Counter(libraries=runtime)


def capacity(device: torch.device) -> int:
    """What this rank could hold, with what it holds now."""
    if device.type != "cpu":
        return torch.accelerator.get_memory_info(device)[0] + torch.accelerator.memory_reserved(device)
    return host_capacity()


def _runtime_bytes(device: torch.device) -> int:
    return psutil.Process().memory_info().rss if device.type == "cpu" else GPU_RUNTIME_BYTES


def _advice(plan: RunPlan, total: Callable[[RunPlan], int], batch_flag: str) -> str:
    savings = {flags: total(plan) - total(changed) for flags, changed in _options(plan, batch_flag)}
    best = [
        f"{flags} ({saved / 1e9:.1f} GB)"
        for flags, saved in Counter(savings).most_common(5)
        if saved > total(plan) / 50
    ]
    return f"These would each save some: {'; '.join(best)}." if best else "It needs more ranks, or a smaller model."


def _options(plan: RunPlan, batch_flag: str) -> Iterator[tuple[str, RunPlan]]:
    least = 1 if plan.pipeline_size > 1 else 2  # ZeRO's stage for --offload

    def flags(text: str) -> str:
        return " ".join(f"--{model.prefix}{text}" for model in plan.models)

    def changing(change: Callable[[ModelPlan], dict[str, Any]]) -> RunPlan:
        return replace(plan, models=tuple(replace(model, **change(model)) for model in plan.models))

    def offloaded(model: ModelPlan) -> dict[str, Any]:
        stage = model.zero_stage or least
        return {"zero_stage": stage, "offloads_optimizer": True, "offloads_weights": stage == 3}

    def lora_alone(model: ModelPlan) -> dict[str, Any]:
        has_copy = model.has_frozen_copy and model.prefix != "actor_"
        return {"lora_rank": model.lora_rank or _USUAL_LORA_RANK, "lora_alone": True, "has_frozen_copy": has_copy}

    yield flags("gradient_checkpointing"), changing(lambda _: {"checkpointing": True})
    yield f"half the {batch_flag} with twice the accumulation", replace(plan, pass_tokens=plan.pass_tokens // 2)
    yield "half the --per_device_generation_batch_size", replace(plan, cache_slots=-(-plan.cache_slots // 2))
    needs_zero = any(model.zero_stage == 0 for model in plan.models)
    yield "--offload" + f" {flags(f'zero_stage {least}')}" * needs_zero, changing(offloaded)
    yield (
        "--offload_reference_model --offload_reward_model",
        changing(lambda model: {"offloads_frozen_copy": model.has_frozen_copy}),
    )
    yield "--dtype bf16", replace(plan, element_bytes=2)
    yield "twice the ranks", replace(plan, replicas=2 * plan.replicas)
    if plan.probes:
        yield "--data_order random without any --d3_ flag", replace(plan, probes=None)
    if plan.tensor_size == plan.pipeline_size == 1:
        yield flags("zero_stage 3"), changing(lambda _: {"zero_stage": 3})
        yield f"{flags(f'lora_dim {_USUAL_LORA_RANK}')} --only_optimize_lora", changing(lora_alone)
        qlora = changing(lambda model: lora_alone(model) | {"in_4bit": True, "checkpointing": True})
        yield f"{flags(f'lora_dim {_USUAL_LORA_RANK}')} --load_in_4bit", qlora
