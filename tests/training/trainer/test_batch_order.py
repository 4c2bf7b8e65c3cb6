"""D3 on whole batches in the SFT and reward stages, under DeepSpeed."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny
from runs import launch, steps, weights
from torch.testing import assert_close

from training import RewardConfig, SFTConfig, run_reward, run_sft

STAGES = {"sft": (SFTConfig, run_sft), "reward": (RewardConfig, run_reward)}
ORDERS = ("d3", "d3_paper")


def windows(folder):
    return [json.loads(line) for line in Path(folder, "d3_windows.jsonl").read_text().splitlines()]


def settings_of(folder, model, data, **changes):
    """Nine steps of four rows, so windows of 4, 4 and 1."""
    settings = {"model_name_or_path": model, "data_path": [data], "data_split": "1,1,0", "output_dir": str(folder)}
    settings |= {
        "max_steps": 9,
        "learning_rate": 1e-3,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
    }
    settings |= {"d3_solver": "balanced"} if changes.get("data_order") == "d3" else {}
    return settings | ({"d3_window": 4} if "data_order" in changes else {}) | changes


@pytest.fixture
def train(model_folder, data_file, tmp_path):
    def start(name, stage="sft", layout="qwen2", data=data_file, **changes):
        kind, run_stage = STAGES[stage]
        run_stage(kind(**settings_of(tmp_path / name, model_folder(layout), data, **changes)))
        return tmp_path / name

    return start


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("stage", "layout", "zero_stage", "dtype"),
    [
        ("sft", "qwen2", 0, "fp32"),
        ("reward", "gpt2", 1, "fp32"),
        ("sft", "bloom", 2, "bf16"),
        ("reward", "opt", 3, "fp32"),
    ],
)
def test_with_the_order_kept_a_stage_equals_a_plain_run(order, stage, layout, zero_stage, dtype, train):
    common = {"stage": stage, "layout": layout, "zero_stage": zero_stage, "dtype": dtype}
    plain, probed = train("plain", **common), train("probed", data_order=order, d3_solver="keep", **common)
    assert_close(weights(probed), weights(plain), atol=0, rtol=0)
    assert np.abs(windows(probed)[1]["advantage"]).max() > 0


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("stage", ["sft", "reward", "text"])
def test_the_stored_order_is_the_one_that_is_trained(order, stage, train, tmp_path):
    common = {"stage": stage} | ({"negative_weight": 0} if stage == "reward" else {})  # their tokens go by the step
    if stage == "text":
        rows = [{"text": " ".join(tiny.WORDS * 3)[count:]} for count in range(80)]
        common = {"data": tiny.write_rows(tmp_path / "text.jsonl", rows)}
    planned = [line["tokens"] for line in steps(train("plain", **common))]
    folder = train("ordered", data_order=order, **common)
    trained = [window["start"] + index for window in windows(folder) for index in window["order"]]
    assert sorted(trained) == list(range(9)) != trained
    assert [line["tokens"] for line in steps(folder)] == [planned[index] for index in trained]
    for window in windows(folder):
        assert window["finite"]
        assert np.shape(window["advantage"]) == (len(window["order"]),) * 2
        assert steps(folder)[window["start"]]["seconds"] > window["seconds"] > 0


def test_a_run_without_d3_leaves_no_windows_of_the_one_it_replaces(train):
    train("run", data_order="d3")
    assert not (train("run", overwrite=True) / "d3_windows.jsonl").exists()


@pytest.mark.slow
def test_two_ranks_reach_one_order_at_every_zero_stage(train, model_folder, data_file, tmp_path):
    cases = [("d3", 0), ("d3", 1), ("d3", 2), ("d3", 3), ("d3_paper", 2), ("d3_paper", 3)]
    runs = [
        settings_of(tmp_path / f"{order}{stage}", model_folder("qwen2"), data_file, data_order=order, zero_stage=stage)
        | {"gradient_accumulation_steps": 1}
        for order, stage in cases
    ]
    launch(tmp_path, {"runs": [{"stage": "sft", **each} for each in runs]})
    alone = {order: train(order, data_order=order) for order in ORDERS}
    for order, stage in cases:
        folder = tmp_path / f"{order}{stage}"
        assert [window["order"] for window in windows(folder)] == [window["order"] for window in windows(alone[order])]
        # Ranks that disagreed would each have trained on half of another batch.
        losses = [[line["loss"] for line in steps(each)] for each in (folder, alone[order])]
        assert losses[0] == pytest.approx(losses[1], abs=1e-4)
