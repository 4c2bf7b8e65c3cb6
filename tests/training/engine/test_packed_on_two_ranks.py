"""Linear attention and sinks are called more often on one rank than on another, which ZeRO must not notice."""

import random

import architectures
import pytest
import tiny
from runs import assert_equal_but_for_rounding, launch
from troubles import start


@pytest.mark.slow
def test_sharded_steps_on_rows_of_unlike_length_equal_those_of_one_rank(tmp_path):
    generator = random.Random(0)
    rows = [pair | {"chosen": tiny.sentence(generator, 1, generator.choice([3, 150]))} for pair in tiny.pairs(24)]
    common = {"stage": "dpo", "data_path": [tiny.write_rows(tmp_path / "pairs.jsonl", rows)], "data_split": "0,1,0"}
    common |= {"data_output_path": str(tmp_path / "cache"), "learning_rate": 1e-3, "max_steps": 3}
    jobs = {}
    for name, stages in (("qwen3_5_text", (2, 3)), ("gpt_oss", (3,))):
        settings = common | {"model_name_or_path": architectures.save_model(name, tmp_path / name)}
        start(**settings, per_device_train_batch_size=6, output_dir=str(tmp_path / f"{name}-alone"))
        for stage in stages:
            spread = {"per_device_train_batch_size": 3, "zero_stage": stage, "gradient_checkpointing": True}
            jobs[name, stage] = settings | spread | {"output_dir": str(tmp_path / f"{name}-{stage}")}
    launch(tmp_path, {"runs": list(jobs.values()), "collective_timeout": 60})
    for name, stage in jobs:
        assert_equal_but_for_rounding(tmp_path / f"{name}-{stage}", tmp_path / f"{name}-alone")
