"""DeepSpeed-Chat's flags that are no settings here: needless ones, other spellings of ours, and two refused ones."""

import argparse
import logging
from dataclasses import replace
from typing import NamedTuple

from training.config.commands import TrainConfig
from training.config.deepspeed_files import NO_INFERENCE_TP
from training.config.fields import Values, no_effect
from training.config.run import RunSettings
from training.errors import UserError

logger = logging.getLogger(__name__)


class _Flag(NamedTuple):
    kind: type
    commands: tuple[str, ...]
    why_needless: str | None = None


_PPO = ("ppo", "grpo", "train")
_ALL = ("sft", "reward", "dpo", "kto", *_PPO)
_ALWAYS_STOPS = "every answer ends with the model's own stop token"
_FLAGS = {
    "deepspeed": _Flag(bool, _ALL, "DeepSpeed always runs"),
    "compute_fp32_loss": _Flag(bool, _ALL, "losses are always computed in fp32"),
    "add_eot_token": _Flag(bool, _ALL, _ALWAYS_STOPS),
    "eot_token": _Flag(str, ("sft", "train"), _ALWAYS_STOPS),
    "num_padding_at_beginning": _Flag(
        int, ("reward", *_PPO), "scores are found by length, not by looking for pad tokens"
    ),
    "preprocessing_num_workers": _Flag(int, _PPO, "the tokenizer uses all cores"),
    "align_overflow": _Flag(bool, _PPO, "the actor and the critic always skip a step together"),
    "tp_gather_partition_size": _Flag(int, _PPO, "it only tunes an --inference_tp_size above 1"),
    "inference_tp_size": _Flag(int, _PPO),
    "enable_mixed_precision_lora": _Flag(bool, _PPO),
    "enable_test_mode": _Flag(bool, _PPO),
    "test_stop_step": _Flag(int, _PPO),
    "eval_iters": _Flag(int, ("reward",)),
}


def add_chat_flags(parser: argparse.ArgumentParser, command: str) -> None:
    """They are taken, but --help does not list them."""
    for name, flag in _FLAGS.items():
        if command in flag.commands and flag.kind is bool:
            parser.add_argument(f"--{name}", action="store_true", help=argparse.SUPPRESS)
        elif command in flag.commands:
            parser.add_argument(f"--{name}", type=flag.kind, help=argparse.SUPPRESS)


def take_chat_flags(flags: Values) -> Values:
    """Removes them from `flags`, and refuses those that cannot be followed."""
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
    for name, least in (("test_stop_step", 0), ("eval_iters", 1)):
        if taken.get(name, least) < least:
            raise UserError(f"--{name} must be at least {least}, not {taken[name]}.")
    return taken


def with_chat_flags(config: RunSettings, taken: Values) -> RunSettings:
    """Applies the two flags that limit a setting of ours, and says which others are not needed."""
    for name in taken:
        if reason := _FLAGS[name].why_needless:
            logger.info("--%s is not needed: %s.", name, reason)
    limits = {}
    if taken.get("test_stop_step"):
        limits["ppo_max_steps" if isinstance(config, TrainConfig) else "max_steps"] = taken["test_stop_step"]
    if "eval_iters" in taken:
        limits["max_eval_rows"] = taken["eval_iters"] * vars(config)["per_device_eval_batch_size"]
    return replace(config, **{name: min(limit, getattr(config, name) or limit) for name, limit in limits.items()})
