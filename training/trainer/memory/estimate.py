"""A rank's peak memory, from shapes alone. `benchmarks/memory.py` measures how close it comes."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from training.models.blocks import blocks_of, tower_parameters
from training.models.heads import GPU_CHUNK_FACTOR, LOGITS_PER_CHUNK
from training.models.lora.four_bit import BYTES_PER_NUMBER, count_quantisable
from training.models.lora.targets import lora_targets
from training.models.mixers import mixers_of
from training.rollout.cuda_graphs import graph_width
from training.trainer.memory.widths import cached_width, inner_width

_FP32 = 4
# What a block keeps of each token for the backward pass, in multiples of its two widths.
_KEPT_WIDTHS = 9
_KEPT_INNER_WIDTHS = 3.5


@dataclass(frozen=True)
class Outline:
    """The sizes of a model that its memory follows from."""

    parameters: int
    in_blocks: int
    in_towers: int  # of a multimodal model, and never trained
    blocks: int
    width: int
    inner_width: int  # of the MLPs and experts that a token goes through in a block
    cached_width: int  # of a token's keys and values in all blocks
    vocabulary: int  # 0 for a score head
    adapted: int  # the parameters that LoRA goes on
    per_lora_rank: int
    quantisable: int
    splits_rows: bool  # whether sequence parallelism can take it, as far as shows without a pass

    @classmethod
    def of(cls, transformer: Any, scalar: bool, lora_parts: Sequence[str], flag: str) -> "Outline":
        """`transformer` may be on the meta device."""
        config = transformer.config.get_text_config()
        blocks = blocks_of(transformer)
        vocabulary, embedded = transformer.get_input_embeddings().weight.shape
        width = getattr(config, "hidden_size", embedded)
        in_blocks = [parameter for block in blocks for parameter in block.parameters()]
        targets = [matrix.shape for matrix in lora_targets(transformer, lora_parts, flag).values()]
        return cls(
            parameters=sum(parameter.numel() for parameter in transformer.parameters()),
            in_blocks=sum(parameter.numel() for parameter in in_blocks),
            in_towers=sum(parameter.numel() for parameter in tower_parameters(transformer)),
            blocks=max(len(blocks), 1),
            width=width,
            inner_width=inner_width(config, blocks, width),
            cached_width=cached_width(config, len(blocks), width),
            vocabulary=0 if scalar else vocabulary,
            adapted=sum(map(math.prod, targets)),
            per_lora_rank=sum(math.prod(shape[:-2]) * sum(shape[-2:]) for shape in targets),
            quantisable=count_quantisable(transformer),
            splits_rows=transformer.is_backend_compatible() and not mixers_of(transformer),
        )


@dataclass(frozen=True)
class ModelPlan:
    """A trained model, and in PPO its frozen start."""

    prefix: str
    outline: Outline
    zero_stage: int
    offloads_optimizer: bool
    offloads_weights: bool
    checkpointing: bool
    lora_rank: int
    lora_alone: bool
    in_4bit: bool
    bucket: int  # gradients that ZeRO reduces at once
    live_limit: int  # weights that ZeRO-3 keeps gathered for the backward pass
    has_frozen_copy: bool
    offloads_frozen_copy: bool
    stored_bytes: int = 2  # of a number in its files; it is saved no coarser

    @property
    def trained(self) -> int:
        adapters = self.lora_rank * self.outline.per_lora_rank
        for_text = self.outline.parameters - self.outline.in_towers
        if not self.lora_rank:
            return for_text
        return adapters if self.lora_alone else adapters + for_text - self.outline.adapted


@dataclass(frozen=True)
class ScorerPlan:
    """A reward model that is no trained model's start."""

    parameters: int
    is_sharded: bool
    is_offloaded: bool


@dataclass(frozen=True)
class RunPlan:
    models: tuple[ModelPlan, ...]  # an actor comes first
    element_bytes: int
    replicas: int  # the ranks that ZeRO shards over
    tensor_size: int
    pass_tokens: int  # of the largest forward pass
    cache_slots: int = 0  # of the decoder
    cache_length: int = 0
    copied_bytes: int = 0  # of the decoder's own copy of the actor's matrices
    has_average: bool = False  # of the first model
    probes: str | None = None  # the --data_order, if D3 makes passes of its own
    orders_batches: bool = False  # and not rows, so that each rank probes alone
    scorer: ScorerPlan | None = None
    gathers_whole: bool = True
    on_gpu: bool = False
    pipeline_size: int = 1
    sequence_size: int = 1


@dataclass
class Estimate:
    """Bytes, by what they hold."""

    device: Counter[str]
    host: Counter[str]


def estimate(plan: RunPlan) -> Estimate:
    """What lasts through a run, and the largest of what comes and goes."""
    result = Estimate(Counter(), Counter())
    for model in plan.models:
        _add_lasting(result, model, plan)
    if scorer := plan.scorer:
        share = scorer.parameters * plan.element_bytes // (plan.replicas if scorer.is_sharded else 1)
        (result.host if scorer.is_offloaded else result.device)["frozen models"] += share
    if plan.has_average:
        actor = plan.models[0]
        place = result.host if actor.offloads_optimizer else result.device
        place["EMA"] += int(_local(actor.trained, actor, plan) * _FP32 / plan.replicas)
    # Training, the update and reading take turns, so only the largest counts.
    turns = [turn(model, plan) for model in plan.models for turn in (_training, _updating, _reading)]
    if scorer and (scorer.is_sharded or scorer.is_offloaded):
        turns.append(Counter({"gathered weights": scorer.parameters * plan.element_bytes}))
    result.device.update(max(turns, key=lambda turn: sum(turn.values())))
    return result


def _local(count: float, model: ModelPlan, plan: RunPlan) -> float:
    """Tensor parallelism and a pipeline split the blocks. The rest counts whole, as a stage needs it if it is tied."""
    in_blocks = model.outline.in_blocks / model.outline.parameters
    return count * (1 - in_blocks + in_blocks / (plan.tensor_size * plan.pipeline_size))


def _add_lasting(result: Estimate, model: ModelPlan, plan: RunPlan) -> None:
    size = plan.element_bytes
    stage = model.zero_stage
    trained = _local(model.trained, model, plan)
    quantised = model.outline.quantisable * model.in_4bit  # whole on every rank's device
    result.device["weights"] += int(quantised * BYTES_PER_NUMBER * (1 + model.has_frozen_copy))
    base = _local(model.outline.parameters - quantised, model, plan) * size / (plan.replicas if stage == 3 else 1)
    adapters = model.lora_rank * model.outline.per_lora_rank * size / (plan.replicas if stage == 3 else 1)
    (result.host if model.offloads_weights else result.device)["weights"] += int(base + adapters)
    if model.has_frozen_copy:
        on_host = model.offloads_frozen_copy or model.offloads_weights
        (result.host if on_host else result.device)["frozen models"] += int(base)
    state = result.host if model.offloads_optimizer else result.device
    # Adam's two moments, and an fp32 copy of the weights wherever DeepSpeed makes one.
    copies = 2 if stage == 0 and size == _FP32 else 3
    state["optimizer"] += int(trained * _FP32 * copies / (plan.replicas if stage else 1))
    if model.offloads_optimizer:
        result.host["gradients"] += int(trained * 2 * _FP32 / plan.replicas)
    if stage == 3:
        result.device["buffers"] += model.bucket * size
    if stage < 2 or not model.offloads_optimizer:
        result.device["gradients"] += int(trained * _FP32 / (plan.replicas if stage >= 2 else 1))


def _activations(model: ModelPlan, plan: RunPlan, blocks: int) -> int:
    """A pipeline's first stage has its share of the blocks, but as many passes under way as there are stages."""
    outline = model.outline
    tokens = plan.pass_tokens // plan.sequence_size
    per_block = _KEPT_WIDTHS * outline.width + _KEPT_INNER_WIDTHS * outline.inner_width / plan.tensor_size
    kept = outline.width * blocks + per_block if model.checkpointing else per_block * blocks
    chunk = LOGITS_PER_CHUNK * (GPU_CHUNK_FACTOR if plan.on_gpu else 1)
    logits = 3 * _FP32 * min(chunk, tokens * outline.vocabulary)
    return int(tokens * kept * plan.element_bytes + logits)


def _training(model: ModelPlan, plan: RunPlan) -> Counter[str]:
    outline = model.outline
    head = outline.vocabulary * outline.width
    buffers = 0 if model.lora_alone else head * _FP32  # the output layer's gradient
    if model.zero_stage == 2:
        buffers += min(model.bucket, model.trained) * plan.element_bytes
    if model.zero_stage == 3:
        for_text = outline.parameters - outline.in_towers
        in_use = for_text - outline.in_blocks + 2 * outline.in_blocks // outline.blocks
        buffers += min(for_text - outline.quantisable * model.in_4bit, in_use + model.live_limit) * plan.element_bytes
    return Counter({"activations": _activations(model, plan, outline.blocks), "buffers": buffers})


def _updating(model: ModelPlan, plan: RunPlan) -> Counter[str]:
    """ZeRO gives Adam a flat copy of the gradient."""
    if model.offloads_optimizer or model.zero_stage == 0:
        return Counter()
    return Counter(buffers=int(_local(model.trained, model, plan) * _FP32 / plan.replicas))


def _reading(model: ModelPlan, plan: RunPlan) -> Counter[str]:
    """Rollouts, scoring and D3's probes."""
    outline = model.outline
    held = Counter[str]()
    if not (plan.cache_slots or plan.probes):
        return held
    if model.zero_stage == 3 or model.offloads_frozen_copy or (plan.probes and plan.tensor_size > 1):
        is_whole = plan.gathers_whole or plan.probes == "d3_paper"
        streamed = 0 if is_whole else outline.in_blocks * (1 - 3 / outline.blocks)
        left_out = max(streamed, outline.quantisable * model.in_4bit)
        held["gathered weights"] = int((outline.parameters - left_out) * plan.element_bytes)
    if plan.probes == "d3_paper":
        held["activations"] = _activations(model, plan, outline.blocks)
        held["D3"] = 5 * model.trained * _FP32
    elif plan.probes:
        held["activations"] = _activations(model, plan, 3)
        held["D3"] = 3 * 2 * min(model.trained, outline.in_blocks) // outline.blocks * _FP32
    else:
        held["activations"] = _activations(model, plan, 1)
    if outline.vocabulary:
        tokens = plan.cache_slots * (graph_width(plan.cache_length) if plan.on_gpu else plan.cache_length)
        held["KV cache"] = tokens * outline.cached_width * plan.element_bytes // plan.tensor_size
        held["decoder's weights"] = plan.copied_bytes
    return +held
