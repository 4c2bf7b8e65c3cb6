"""A --deepspeed_config file stands for flags, and never loses to them in silence."""

import json
from pathlib import Path

import pytest
from runs import assert_identical, flags, steps
from troubles import start

from training.cli import main
from training.errors import UserError


@pytest.fixture
def sft_with(model_folder, data_file):
    def run(content, *more):
        Path("ds.json").write_text(json.dumps(content))
        given = flags(model_name_or_path=model_folder("qwen2"), data_path=data_file, deepspeed_config="ds.json")
        return main(["sft", *given, *more])

    return run


def test_a_deepspeed_config_of_ones_own_sets_what_flags_would(sft_with, capsys):
    zero = {"stage": 3, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": "auto"}
    content = {"zero_optimization": zero, "train_batch_size": 4, "train_micro_batch_size_per_gpu": 2}
    content |= {"gradient_accumulation_steps": 2, "gradient_clipping": "auto", "bf16": {"enabled": True}}
    content |= {"fp16": {"enabled": False}, "optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}
    assert sft_with(content, "--zero_stage", "3") == 0
    assert "ZeRO-3 from ds.json, 1 cpu rank, bfloat16, optimizer offloaded" in capsys.readouterr().out
    assert len(steps("output/sft")) == 3
    assert main(["sft", "--config", "output/sft/config.yaml", "--output_dir", "again"]) == 0
    assert_identical("again", "output/sft")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            {"gradient_accumulation_steps": 4},
            '"gradient_accumulation_steps": 4, but --gradient_accumulation_steps is 2',
        ),
        ({"train_batch_size": 8}, "batch size x accumulation x ranks is 32"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "Make them agree"),
        ({"optimizer": {"type": "Lion"}}, 'sets "optimizer", which comes from the learning rate'),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 5}}}, "--lr_scheduler_type"),
        ({"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}}, "no effect below ZeRO-3"),
        ({"gradient_clipping": "n/a"}, '"gradient_clipping" in ds.json stands for a flag, and --max_grad_norm must be'),
        ({"zero_optimization": True}, "must be an object"),
        ({"zero_optimization": {"stage": 2, "round_robin_gradients": True}}, "does not offer"),
        ({"zero_optimization": {"stage": 2, "elastic_checkpoint": True}}, "does not offer"),
        ({"data_types": {"grad_accum_dtype": "bf16"}}, "needs ZeRO-2 or ZeRO-3"),
        ({"pipeline": {"stages": 2}}, "comes from --pipeline_parallel_size"),
        ({"sequence_parallel_size": 2}, "comes from --sequence_parallel_size"),
        ({"compile": {"deepcompile": True}}, "does not offer"),
        ([], "must hold one JSON object"),
    ],
)
def test_a_deepspeed_config_that_would_be_overridden_is_refused(content, message, sft_with, capsys):
    assert sft_with(content, "--gradient_accumulation_steps", "2") == 2
    assert message in capsys.readouterr().err


def test_a_config_that_only_ppo_or_the_dtype_contradicts_stops_train_before_its_first_stage(stage_settings):
    Path("ds.json").write_text('{"train_batch_size": 4, "bf16": {"enabled": false}}')
    settings = stage_settings("train") | {"deepspeed_config": "ds.json", "output_dir": "run"}
    for changes, message in (
        ({"per_device_training_batch_size": 2}, "ranks is 2"),
        ({"dtype": "bf16"}, 'turns "bf16" off'),
    ):
        with pytest.raises(UserError, match=message):
            start(**settings | changes)
    assert not Path("run").exists()
