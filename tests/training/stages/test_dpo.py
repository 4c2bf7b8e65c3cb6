import json
import logging
import math
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
from runs import assert_equal_but_for_rounding, assert_identical, flags, metrics, steps
from troubles import start

from data_utils.phases.cache import list_caches
from training import DPOConfig
from training.cli import main
from training.errors import UserError
from training.models.loading import ModelSource
from training.objectives.preference import DPOObjective


@pytest.mark.slow
def test_it_learns_with_one_model_and_reads_its_reference_from_the_cache(stage_settings, caplog, monkeypatch):
    loads, load = [], ModelSource.load_language_model
    monkeypatch.setattr(ModelSource, "load_language_model", lambda *a, **k: loads.append(1) or load(*a, **k))
    settings = stage_settings("dpo") | {"data_output_path": "cache", "num_train_epochs": 4, "eval_fraction": 0.3}
    with caplog.at_level(logging.INFO):
        summary = start(**settings, output_dir="run")
        start(**settings, output_dir="other", beta=0.5, seed=5)
        start(**settings | {"model_name_or_path": "run"}, output_dir="further")
    said = [line.rpartition(": ")[2] for line in caplog.messages if "reference log-probs" in line]
    assert (said, len(loads)) == (["computing", "cache hit", "computing"], 3)
    assert sum("reference" in Path(entry["path"]).name for entry in list_caches(Path("cache"))) == 2
    for name in ("run", "other", "further"):
        assert (steps(name)[0]["loss"], steps(name)[0]["accuracy"]) == pytest.approx((math.log(2), 0.5), abs=1e-5)
    assert summary["after"]["eval_accuracy"] > 0.9
    assert summary["after"]["eval_loss"] < summary["before"]["eval_loss"] - 0.02


@pytest.mark.slow
def test_a_resumed_run_keeps_the_starting_model_as_reference_without_its_cache(stage_settings):
    settings = stage_settings("dpo") | {"d3_solver": "balanced", "d3_window": 3, "num_train_epochs": 2}
    start(**settings, output_dir="unbroken")
    start(**settings, output_dir="run", troubles={"signalled": ("SIGTERM", "pause", 3)}, may_stop=True)
    assert "step-000002" in Path("run.stopped0").read_text()
    start(**settings | {"data_output_path": "empty"}, output_dir="run", resume=True)
    assert_identical("run", "unbroken")
    assert Path("run/d3_windows.jsonl").exists()


def test_the_reference_pass_runs_on_the_back_ends_of_training(stage_settings, monkeypatch):
    back_ends = {True: set(), False: set()}
    log_probs = DPOObjective.log_probs

    def recording(*given):
        back_ends[torch.is_grad_enabled()].add((torch.backends.mkldnn.enabled, torch.backends.cuda.cudnn_sdp_enabled()))
        return log_probs(*given)

    monkeypatch.setattr(DPOObjective, "log_probs", recording)
    settings = {"data_output_path": "cache", "max_steps": 1, "eval_fraction": 0}
    start(**stage_settings("dpo") | settings, output_dir="run")
    assert back_ends[False] == back_ends[True] != set()


def test_the_result_does_not_depend_on_how_a_step_is_cut(stage_settings):
    start(**stage_settings("dpo"), output_dir="whole")
    cut = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "zero_stage": 3}
    start(**stage_settings("dpo") | cut, output_dir="cut")
    assert_equal_but_for_rounding("cut", "whole")


def test_only_a_loss_with_a_reference_computes_one_and_ipos_is_not_dpos(stage_settings):
    settings = stage_settings("dpo") | {"data_output_path": "cache", "max_steps": 1, "data_split": "0,1,0"}
    alike = [row | {side: f" cat{row[side]}" for side in ("chosen", "rejected")} for row in tiny.pairs(8)]
    settings["data_path"] = tiny.write_rows(Path("alike.jsonl"), alike)
    for name, caches in (("simpo", 0), ("orpo", 0), ("sigmoid", 1), ("ipo", 2)):
        start(**settings, loss_type=name, output_dir=name)
        assert len(list(Path("cache").glob("reference-*"))) == caches
    assert steps("ipo")[0]["loss"] == pytest.approx(25, abs=1e-3)


def test_each_loss_has_its_own_defaults():
    def values(name, **given):
        config = replace(DPOConfig(loss_type=name, **given))
        return config.beta, config.simpo_gamma, config.learning_rate

    assert values("sigmoid") == values("ipo") == (0.1, None, 1e-6)
    assert (values("simpo"), values("orpo")) == ((2, 0.5, 1e-6), (0.1, None, 8e-6))
    assert values("simpo", beta=0.1, simpo_gamma=0) == (0.1, 0, 1e-6)
    assert values("orpo", learning_rate=1e-6)[2] == 1e-6
    with pytest.raises(UserError, match="--simpo_gamma has no effect without --loss_type simpo"):
        values("orpo", simpo_gamma=0.5)


def test_the_command_follows_on_from_sft(model_folder, data_file, capsys):
    assert main(["sft", *flags(model_name_or_path=model_folder("gpt2"), data_path=data_file, max_steps=1)]) == 0
    assert main(["dpo", "--max_steps", "2", "--lora_dim", "2"]) == 0
    assert shlex.split(capsys.readouterr().out.rpartition("Next: ")[2])[1::2] == ["chat", "output/dpo"]
    summary = json.loads(Path("output/dpo/summary.json").read_text())
    assert (summary["stage"], summary["data"]["sources"][0]["name"]) == ("dpo", data_file)
    assert "eval_margin" in metrics("output/dpo")[-1]
