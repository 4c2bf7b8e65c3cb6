"""Which layouts combine with what. A refusal names what to use."""

import pytest

from training import GRPOConfig, PPOConfig, SFTConfig, TrainConfig, run_sft
from training.config.commands import stage_configs
from training.errors import UserError

PIPELINE, SEQUENCE = {"pipeline_parallel_size": 2}, {"sequence_parallel_size": 2}
SERVED = PIPELINE | {"vllm_server": "http://127.0.0.1:8000"}


@pytest.mark.parametrize(
    ("kind", "given", "message"),
    [
        (SFTConfig, PIPELINE | SEQUENCE, "do not combine. Use one of them, with --zero_stage"),
        (SFTConfig, PIPELINE | {"tensor_parallel_size": 2}, "do not combine"),
        (SFTConfig, PIPELINE | {"zero_stage": 2}, "only ZeRO-0 and ZeRO-1. Give --zero_stage 1"),
        (SFTConfig, PIPELINE | {"lora_dim": 2, "load_in_4bit": True}, "--load_in_4bit. Use --zero_stage 3"),
        (PPOConfig, SEQUENCE, "Use --actor_gradient_checkpointing"),
        (PPOConfig, PIPELINE, "needs --vllm_server.*use --actor_zero_stage and --critic_zero_stage 3"),
        (GRPOConfig, PIPELINE, "needs --vllm_server.*use --actor_zero_stage 3"),
        (PPOConfig, SERVED | {"critic_zero_stage": 3}, "only ZeRO-0 and ZeRO-1"),
        (PPOConfig, SERVED | {"enable_ema": True}, "--enable_ema"),
        (PPOConfig, SERVED | {"top_p": 0.9}, "--top_p"),
    ],
)
def test_what_cannot_combine_is_refused(kind, given, message):
    with pytest.raises(UserError, match=message):
        kind(**given)


def test_train_gives_each_stage_what_it_can_use():
    assert [each.sequence_parallel_size for each in stage_configs(TrainConfig(**SEQUENCE))] == [2, 2, 1]
    assert [each.pipeline_parallel_size for each in stage_configs(TrainConfig(**SERVED))] == [2, 2, 2]
    with pytest.raises(UserError, match="needs --vllm_server"):
        stage_configs(TrainConfig(**PIPELINE))


@pytest.mark.parametrize("layout", [PIPELINE, SEQUENCE])
def test_an_order_of_whole_batches_is_refused(layout, model_folder, data_file):
    config = SFTConfig(model_name_or_path=model_folder("llama"), data_path=[data_file], data_order="d3_paper", **layout)
    with pytest.raises(UserError, match="order of whole batches"):
        run_sft(config)
