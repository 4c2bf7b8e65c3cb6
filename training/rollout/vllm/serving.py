"""What a run needs of a server, and the command that starts such a one. Nothing here changes its weights."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig

from training.config.commands import PPOConfig
from training.errors import ServerError
from training.models.loading import ModelSource
from training.rollout.vllm.server import Json, Server

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the values of its --max-lora-rank
_DTYPES = {str(dtype): dtype for dtype in (torch.float32, torch.bfloat16, torch.float16)}
_ARCHITECTURE = (
    "model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "head_dim", "rope_parameters",
)  # fmt: skip


@dataclass(frozen=True)
class Serving:
    """A server that suits the run."""

    server: Server
    command: str
    model: str  # its name in requests
    dtype: torch.dtype | None  # None if the server does not say
    lora_rank: int  # the largest of an adapter that can be loaded while it runs; 0 for none


@contextmanager
def advising(command: str) -> Iterator[None]:
    """An error of the server's ends with the command that starts it."""
    try:
        yield
    except ServerError as error:
        raise ServerError(f"{error} The run needs a server from `{command}`.") from None


def connect(config: PPOConfig, actor: ModelSource, longest: int) -> Serving:
    """Refuse a server that cannot sample episodes of `longest` tokens for this run."""
    assert config.vllm_server
    server = Server(config.vllm_server, config.vllm_server_timeout)
    command = serve_command(config, actor)
    with advising(command):
        card = _model_card(server)
        if server.ask_if_served("/reset_prefix_cache", {}) is None:
            raise ServerError(f"{server.name} is not in development mode, so it takes no weights.")
        info = server.ask_if_served("/server_info?config_format=json")
        model = _part(info, "vllm_config", "model_config")
        _check_architecture(server, model.get("model") or card.get("root") or card["id"], actor)
        if (card.get("max_model_len") or longest) < longest:
            raise ServerError(
                f"{server.name} takes {card['max_model_len']} tokens, but episodes reach {longest}. "
                "Raise its --max-model-len."
            )
        mode = model.get("logprobs_mode", "raw_logprobs")
        is_unprocessed = config.temperature == 1 and config.top_p == 1
        if not (mode == "processed_logprobs" or (mode == "raw_logprobs" and is_unprocessed)):
            raise ServerError(f"{server.name} reports {mode}, which are not the log-probs that it samples by.")
    lora = _part(info, "vllm_config", "lora_config")
    takes_adapters = _part(info, "vllm_env").get("VLLM_ALLOW_RUNTIME_LORA_UPDATING") and not lora.get("target_modules")
    rank = lora.get("max_lora_rank", 0) if takes_adapters else 0
    return Serving(server, command, card["id"], _DTYPES.get(model.get("dtype", "")), rank)


def serve_command(config: PPOConfig, actor: ModelSource) -> str:
    """Any model of the actor's architecture would do, as its weights are replaced."""
    variables = ["VLLM_SERVER_DEV_MODE=1"]
    flags = ["--host 127.0.0.1", "--logprobs-mode processed_logprobs"]
    ranks = [rank for rank in _LORA_RANKS if rank >= (config.actor_lora_dim or 0)]
    if config.actor_is_own_reference and ranks:
        variables.append("VLLM_ALLOW_RUNTIME_LORA_UPDATING=1")
        flags.append(f"--enable-lora --max-lora-rank {ranks[0]}")
    return " ".join([*variables, "vllm serve", shlex.quote(actor.whole_model), *flags])


def _model_card(server: Server) -> dict[str, Json]:
    listed = server.ask_if_served("/v1/models")
    try:
        return next(card for card in listed["data"] if card["id"] and not card.get("parent"))
    except (TypeError, KeyError, StopIteration):
        raise ServerError(f"{server.name} lists no model at /v1/models, so it is something else.") from None


def _part(info: Json, *keys: str) -> dict[str, Json]:
    for key in keys:
        info = info.get(key) if isinstance(info, dict) else None
    return info if isinstance(info, dict) else {}


def _check_architecture(server: Server, served: str, actor: ModelSource) -> None:
    """Weights that do not fit would end the server. If its config cannot be read from here, they are the test."""
    try:
        theirs: Any = AutoConfig.from_pretrained(served, local_files_only=True, trust_remote_code=False)
    except (OSError, ValueError):
        return
    for key in _ARCHITECTURE:
        found, wanted = (getattr(config.get_text_config(), key, None) for config in (theirs, actor.config))
        if found != wanted:
            raise ServerError(
                f"{server.name} has another model, {served}: its {key} is {found}, and the actor's is {wanted}."
            )
