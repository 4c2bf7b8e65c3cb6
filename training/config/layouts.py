"""Which ways of splitting a model or its rows over ranks combine with what."""

from collections.abc import Sequence

from training.config.roles import EngineSettings, Role
from training.errors import UserError

SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "sequence_parallel_size")
# Each setting's value when it is left out.
_NOT_IN_A_PIPELINE = {
    "load_in_4bit": False,
    "enable_ema": False,
    "environment": None,
    "top_p": 1,
    "offload_reference_model": False,
    "offload_reward_model": False,
}


def check_layout(settings: EngineSettings, roles: Sequence[Role]) -> None:
    """`roles` are those of the models that the stage trains."""
    given = [name for name in SIZES if getattr(settings, name) > 1]
    zero = " and ".join(f"--{role.prefix}zero_stage" for role in roles)
    is_rl = hasattr(settings, "vllm_server")
    if given[1:]:
        raise UserError(f"--{given[0]} and --{given[1]} do not combine. Use one of them, with {zero}.")
    if settings.tensor_parallel_size > 1:
        if any(role.lora for role in roles):
            raise UserError(f"--tensor_parallel_size does not split LoRA layers. Use {zero} 3 with LoRA.")
        if any(role.zero_stage == 3 for role in roles):
            raise UserError(f"--tensor_parallel_size and ZeRO-3 both split the weights. Lower {zero}.")
    if settings.sequence_parallel_size > 1 and is_rl:
        raise UserError(
            "--sequence_parallel_size does not split episodes. "
            "Use --actor_gradient_checkpointing, or --tensor_parallel_size."
        )
    if settings.pipeline_parallel_size == 1:
        return
    if is_rl and not getattr(settings, "vllm_server", None):
        raise UserError(
            "--pipeline_parallel_size needs --vllm_server to sample the answers, since all stages but one would wait "
            f"for each token. Without a server, use {zero} 3."
        )
    if max(getattr(settings, "critic_zero_stage", 0), *(role.zero_stage for role in roles)) > 1:
        raise UserError(f"DeepSpeed's pipeline takes only ZeRO-0 and ZeRO-1. Give {zero} 1, or ZeRO-3 and no pipeline.")
    for name, unset in _NOT_IN_A_PIPELINE.items():
        if getattr(settings, name, unset) != unset:
            raise UserError(f"--pipeline_parallel_size does not combine with --{name}. Use {zero} 3 in its place.")
