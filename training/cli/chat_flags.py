"""DeepSpeed-Chat's flags that are no settings here: needless ones, other spellings of ours, and two refused ones."""

import argparse
import logging
from dataclasses import replace
from typing import Any

from training.config.deepspeed_files import NO_INFERENCE_TP
from training.config.fields import no_effect
from training.errors import UserError

logger = logging.getLogger(__name__)

_ANY, _LATER, _PPO = ("sft", "reward", "dpo", "ppo", "train"), ("reward", "ppo", "train"), ("ppo", "train")
_ALWAYS_STOPS = "every answer ends with the model's own stop token"
# A flag's type, the commands that take it, and why it is not needed.
_FLAGS: dict[str, tuple[type, tuple[str, ...], str | None]] = {
    "deepspeed": (bool, _ANY, "DeepSpeed always runs"),
    "compute_fp32_loss": (bool, _ANY, "losses are always computed in fp32"),
    "add_eot_token": (bool, _ANY, _ALWAYS_STOPS),
    "eot_token": (str, ("sft", "train"), _ALWAYS_STOPS),
    "num_padding_at_beginning": (int, _LATER, "scores are found by length, not by looking for pad tokens"),
    "preprocessing_num_workers": (int, _PPO, "the tokenizer uses all cores"),
    "align_overflow": (bool, _PPO, "the actor and the critic always skip a step together"),
    "tp_gather_partition_size": (int, _PPO, "it only tunes an --inference_tp_size above 1"),
    "inference_tp_size": (int, _PPO, None),
    "enable_mixed_precision_lora": (bool, _PPO, None),
    "enable_test_mode": (bool, _PPO, None),
    "test_stop_step": (int, _PPO, None),
    "eval_iters": (int, ("reward",), None),
}


def add_chat_flags(parser: argparse.ArgumentParser, command: str) -> None:
    for name, (kind, commands, _) in _FLAGS.items():
        if command in commands:
            options: dict[str, Any] = {"action": "store_true"} if kind is bool else {"type": kind}
            parser.add_argument(f"--{name}", default=argparse.SUPPRESS, help=argparse.SUPPRESS, **options)


def take_chat_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """Removes them from `flags`, and answers those that need no settings to be answered."""
    taken = {name: flags.pop(name) for name in _FLAGS if name in flags}
    if taken.get("inference_tp_size", 1) != 1:
        raise UserError(f"--inference_tp_size must be 1. {NO_INFERENCE_TP}")
    if "enable_mixed_precision_lora" in taken:
        raise UserError(
            "--enable_mixed_precision_lora is not offered: it quantises the frozen weights, which are also the "
            "reference and the saved model. --offload, or more ranks under ZeRO-3, make room for them unchanged."
        )
    if taken.get("test_stop_step") and "enable_test_mode" not in taken:
        raise no_effect("test_stop_step", "--enable_test_mode")
    for name in ("test_stop_step", "eval_iters"):
        if taken.get(name, 1) < (least := int(name == "eval_iters")):
            raise UserError(f"--{name} must be at least {least}, not {taken[name]}.")
    for name in taken:
        if reason := _FLAGS[name][2]:
            logger.info("--%s is not needed: %s.", name, reason)
    return taken


def with_chat_flags(config: Any, taken: dict[str, Any]) -> Any:
    limits = {}
    if taken.get("test_stop_step"):
        limits["ppo_max_steps" if hasattr(config, "ppo_max_steps") else "max_steps"] = taken["test_stop_step"]
    if "eval_iters" in taken:
        limits["max_eval_rows"] = taken["eval_iters"] * config.per_device_eval_batch_size
    return replace(config, **{name: min(limit, getattr(config, name) or limit) for name, limit in limits.items()})
