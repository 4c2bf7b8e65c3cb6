"""Puts a model's DeepSpeed config together: a file of `ds_configs/` or the user's own, and what the flags add."""

import copy
import difflib
import logging
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from training.config.deepspeed_files import (
    NO_INFERENCE_TP,
    SHIPPED,
    implied_settings,
    lookup,
    read_own_file,
    read_shipped_or_edited,
)
from training.config.ppo import RolloutSettings
from training.config.roles import Role
from training.config.run import RunSettings
from training.engine.runtime import load_deepspeed
from training.errors import UserError

logger = logging.getLogger(__name__)

# Keys that a run sets from its flags. In a file they would be overridden in silence.
_SET_BY_FLAGS = {
    "train_batch_size": "the batch size flags",
    "train_micro_batch_size_per_gpu": "the batch size flags",
    "gradient_accumulation_steps": "--gradient_accumulation_steps",
    "managed_gradient_accumulation": "--gradient_accumulation_steps",
    "gradient_clipping": "--max_grad_norm",
    "optimizer": "the learning rate, weight decay and Adam flags",
    "scheduler": "--lr_scheduler_type",
    "bf16": "--dtype",
    "bfloat16": "--dtype",
    "fp16": "--dtype",
    "torch_autocast": "--dtype",
    "tensor_parallel": "--tensor_parallel_size",
    "pipeline": "--pipeline_parallel_size",
    "sequence_parallel_size": "--sequence_parallel_size",
    "hybrid_engine": "--enable_hybrid_engine and hybrid_engine.json",
}
_NOT_OFFERED = (
    "compile.deepcompile", "zero_optimization.cpu_offload",
    "zero_optimization.zero_quantized_nontrainable_weights",
    # With these a checkpoint cannot be read back, or is cut wrongly for other ranks.
    "zero_optimization.round_robin_gradients", "zero_optimization.elastic_checkpoint", "checkpoint.writer",
    "checkpoint.use_node_local_storage", "checkpoint.load_universal",
)  # fmt: skip
# ZeRO's keys that are known not to change how its state is laid out.
_ONLY_FOR_SPEED = re.compile(
    r"stage|stage3_.*|.*_bucket_size|offload_.*|overlap_comm|contiguous_gradients|reduce_scatter|allgather_partitions"
)
_OFFLOADS = ("offload_optimizer", "offload_param")
_HYBRID_KEYS = (
    "enabled", "max_out_tokens", "inference_tp_size", "tp_gather_partition_size", "release_inference_cache",
    "pin_parameters", "enable_graph_capture",
)  # fmt: skip


@dataclass(frozen=True)
class EngineConfig:
    path: Path
    values: dict[str, Any]
    global_batch: int | None = None  # what the user's file expects

    @property
    def stage(self) -> int:
        return self.values["zero_optimization"]["stage"]

    @property
    def communicates_each_pass(self) -> bool:
        """From ZeRO-2 on, gradients are reduced after every pass, not once a step."""
        return self.stage > 1

    @property
    def hybrid(self) -> dict[str, Any] | None:
        return self.values.get("hybrid_engine")

    @property
    def layout(self) -> dict[str, Any]:
        """What a checkpoint may depend on."""
        zero = self.values["zero_optimization"]
        return {key: value for key, value in zero.items() if not _ONLY_FOR_SPEED.fullmatch(key)}

    def offloads(self, what: str) -> bool:
        """`what` is "optimizer" or "param"."""
        return lookup(self.values, f"zero_optimization.offload_{what}.device") == "cpu"

    def in_precision(self, dtype: str) -> dict[str, Any]:
        """What DeepSpeed is given. `dtype` is fp32, bf16 or fp16."""
        values = copy.deepcopy(self.values)
        # DeepSpeed's default of 1000 steps is longer than many runs here, in which the scale would never recover.
        values["fp16"] = {"loss_scale_window": 100} | values.get("fp16", {}) | {"enabled": dtype == "fp16"}
        values["bf16"] = values.get("bf16", {}) | {"enabled": dtype == "bf16", "check_grad_overflow": True}
        if dtype != "fp32":  # gradients are summed in fp32, over passes and over ranks
            values.setdefault("communication_data_type", "fp32")
            if self.stage:
                values["data_types"] = {"grad_accum_dtype": "fp32"} | values.get("data_types", {})
        return values

    def settle_output_limit(self, longest: int) -> None:
        limit = longest if self.hybrid is None else self.hybrid.setdefault("max_out_tokens", longest)
        if not isinstance(limit, int) or limit < longest:
            raise UserError(
                f'Sequences reach {longest} tokens, but the Hybrid Engine\'s "max_out_tokens" is {limit}. '
                'Raise it, or write "auto".'
            )

    def check(self, dtype: str, global_batch: int) -> None:
        if self.global_batch not in (None, global_batch):
            raise UserError(
                f'{self.path} has "train_batch_size": {self.global_batch}, but batch size x accumulation x ranks is '
                f'{global_batch}. Make them agree, or write "auto" in the file.'
            )
        if lookup(self.values, f"{dtype}.enabled") is False:
            raise UserError(
                f'{self.path} turns "{dtype}" off, which this run uses. Give another --dtype, or write "auto".'
            )
        deepspeed = load_deepspeed()
        try:
            deepspeed.DeepSpeedConfig(self.in_precision(dtype))
        except (ValueError, AssertionError, deepspeed.DeepSpeedConfigError) as error:
            raise UserError(f"DeepSpeed refuses {self.path}: {' '.join(str(error).split())[:300]}") from None


def engine_config(settings: RunSettings, role: Role) -> EngineConfig:
    path, given = _own_file(settings) if settings.deepspeed_config else _stage_file(settings, role.zero_stage)
    for key in _NOT_OFFERED:
        if lookup(given, key):
            raise UserError(f'{path} sets "{key}", which d3-rlhf does not offer. Remove it from the file.')
    values = {key: value for key, value in given.items() if key not in _SET_BY_FLAGS}
    if role.zero_stage < 2 and (summed_in := lookup(given, "data_types.grad_accum_dtype")):
        if summed_in != "fp32":
            raise UserError(f'"grad_accum_dtype" in {path} needs ZeRO-2 or ZeRO-3. Remove it from the file.')
        values["data_types"] = {key: value for key, value in given["data_types"].items() if key != "grad_accum_dtype"}
    values |= {"fp16": given.get("fp16", {}), "bf16": given.get("bf16", given.get("bfloat16", {}))}
    values["zero_optimization"] = _zero_section(path, given.get("zero_optimization", {}), role, settings.offload)
    values |= {
        "train_micro_batch_size_per_gpu": 1,  # required, but used only for DeepSpeed's own sample counts
        "managed_gradient_accumulation": settings.pipeline_parallel_size > 1,  # that engine insists; we mark its steps
        "gradient_clipping": settings.max_grad_norm,
        "zero_force_ds_cpu_optimizer": False,  # PyTorch's fused AdamW runs on the host too, and compiles nothing
    }
    if settings.tensor_parallel_size > 1:
        values["tensor_parallel"] = tensor_parallel_section(settings.tensor_parallel_size)
    if isinstance(settings, RolloutSettings) and settings.enable_hybrid_engine and role.prefix == "actor_":
        values["hybrid_engine"] = _hybrid_section(settings, path, given.get("hybrid_engine"))
    return EngineConfig(path, values, given.get("train_batch_size"))


def tensor_parallel_section(size: int) -> dict[str, Any]:
    # The output layer stays whole: it runs only on the wanted positions, in chunks.
    return {"autotp_size": size, "vocab_parallel_lm_head": False}


def _stage_file(settings: RunSettings, stage: int) -> tuple[Path, dict[str, Any]]:
    path, values = read_shipped_or_edited(f"zero{stage}.json", settings.ds_config_dir)
    if lookup(values, "zero_optimization.stage") != stage:
        raise UserError(f'{path} must have "zero_optimization": {{"stage": {stage}}}.')
    _refuse_keys(path, [*values])
    return path, values


def _own_file(settings: RunSettings) -> tuple[Path, dict[str, Any]]:
    assert settings.deepspeed_config is not None
    path, values = read_own_file(settings.deepspeed_config)
    implied_settings(settings.deepspeed_config, type(settings), asdict(settings))
    for key in ("zero_optimization", "fp16", "bf16", "bfloat16", "hybrid_engine", "tensor_parallel"):
        if not isinstance(values.get(key, {}), dict):
            raise UserError(f'"{key}" in {path} must be an object.')
    # These have a flag's value, or none.
    agreed = {"train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"}
    agreed |= {"fp16", "bf16", "bfloat16", "hybrid_engine"}
    if values.get("tensor_parallel", {}).keys() <= {"autotp_size"}:
        agreed.add("tensor_parallel")
    if values.get("sequence_parallel_size") == settings.sequence_parallel_size:
        agreed.add("sequence_parallel_size")
    if not values.get("pipeline"):
        agreed.add("pipeline")
    if not lookup(values, "optimizer.params") and str(lookup(values, "optimizer.type")).lower() in ("adam", "adamw"):
        agreed.add("optimizer")
    if not lookup(values, "scheduler.params"):
        agreed.add("scheduler")
        if "scheduler" in values:
            logger.info(
                'The "scheduler" of %s is not used: --lr_scheduler_type is %s.', path, settings.lr_scheduler_type
            )
    _refuse_keys(path, [key for key in values if key not in agreed])
    return path, values


def _refuse_keys(path: Path, keys: list[str]) -> None:
    for key in keys:
        # Near misses too: DeepSpeed passes over a top-level key that it does not know.
        for meant in difflib.get_close_matches(key, _SET_BY_FLAGS, n=1, cutoff=0.92):
            raise UserError(f'{path} sets "{key}", which comes from {_SET_BY_FLAGS[meant]}. Remove it from the file.')


def _zero_section(path: Path, given: dict[str, Any], role: Role, offload: bool) -> dict[str, Any]:
    zero = {key: value for key, value in given.items() if key not in _OFFLOADS} | {"stage": role.zero_stage}
    for key, least_stage in zip(_OFFLOADS, (1, 3), strict=True):
        device = lookup(given, f"{key}.device") or "none"
        if device not in ("cpu", "none"):
            raise UserError(f'{path} offloads to "{device}", which d3-rlhf does not offer. Write "cpu".')
        if device == "cpu" and role.zero_stage < least_stage:
            raise UserError(f'"{key}" in {path} has no effect below ZeRO-{least_stage}. Remove it from the file.')
        if role.zero_stage >= least_stage and (offload or device == "cpu"):
            zero[key] = (given[key] if isinstance(given.get(key), dict) else {}) | {"device": "cpu"}
    return zero


def _hybrid_section(settings: Any, path: Path, section: Any) -> dict[str, Any]:
    if section is None:
        path, values = read_shipped_or_edited("hybrid_engine.json", settings.ds_config_dir)
        section = values.get("hybrid_engine")
    if not isinstance(section, dict):
        raise UserError(f'{path} must have a "hybrid_engine" object. {SHIPPED}')
    if unknown := section.keys() - set(_HYBRID_KEYS):
        raise UserError(f'{path} has the unknown key "{min(unknown)}". Known are {", ".join(_HYBRID_KEYS[1:])}.')
    if section.get("inference_tp_size", 1) != 1:
        raise UserError(f'"inference_tp_size" in {path} must be 1. {NO_INFERENCE_TP}')
    return section | {
        "enabled": True,
        "release_inference_cache": settings.release_inference_cache or section.get("release_inference_cache", False),
        "pin_parameters": section.get("pin_parameters", True) and not settings.unpin_actor_parameters,
    }
