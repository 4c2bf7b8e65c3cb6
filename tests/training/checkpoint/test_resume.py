"""Checkpoints in one process: a resumed run equals an unbroken one, to the last bit."""

import json
import os
import pickle
import shutil
import signal
from pathlib import Path

import pytest
import tiny
import torch
from runs import assert_identical, flags, steps
from troubles import signalled, start

from training.checkpoint import store
from training.cli import main
from training.errors import Interrupted, UserError

D3 = {"data_order": "d3", "d3_window": 4, "num_train_epochs": 2}
PPO = {"enable_ema": True, "target_kl": 0.01, "kl_horizon": 8}
LORA = {"actor_lora_dim": 2, "critic_lora_dim": 2, "only_optimize_lora": True}


def stop(settings, at, name="SIGTERM", troubles=None):
    with pytest.raises(Interrupted, match=f"Stopped by {name}"):
        start(**settings, troubles=(troubles or {}) | {"signalled": (name, "pause", at)})


def checkpoints(folder="run"):
    return sorted(path.name for path in Path(folder, "checkpoints").iterdir())


@pytest.fixture
def sft(stage_settings):
    return stage_settings("sft") | {"output_dir": "run", "max_steps": 8}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "changes", "stops"),
    [
        # At the start, inside a window, on a window's last step, on an epoch's last step and on the run's.
        (
            "sft",
            D3 | {"d3_solver": "balanced", "dropout": 0.1, "num_warmup_steps": 3, "eval_interval": 2},
            [1, 2, 2, 1, 5],
        ),
        ("sft", {"zero_stage": 3, "lora_dim": 2, "gradient_checkpointing": True, "dtype": "bf16"}, [3]),
        ("sft", {"dtype": "bf16", "weight_decay": 0.1}, [3]),
        ("sft", {"dtype": "fp16", "max_steps": 8}, [3]),
        ("reward", {"zero_stage": 2, "offload": True, "dtype": "fp16", "max_steps": 8}, [4]),
        ("reward", D3 | {"zero_stage": 1, "lora_dim": 2, "only_optimize_lora": True}, [4]),
        # With a fresh pool, in its second epoch, and between two pools.
        ("ppo", PPO | {"actor_dropout": 0.1}, [2, 4, 3]),
        ("ppo", PPO | LORA | {"actor_zero_stage": 3, "critic_zero_stage": 3, "enable_hybrid_engine": True}, [8]),
    ],
    ids=str,
)
def test_a_run_that_is_stopped_and_resumed_equals_an_unbroken_one(stage, changes, stops, stage_settings):
    settings, troubles = stage_settings(stage, with_text=True) | changes, {"fp16_on_any_cpu": ()}
    expected = start(**settings, output_dir="unbroken", troubles=troubles)
    settings |= {"output_dir": "run", "resume": True}
    for at, name in zip(stops, ["SIGTERM", "SIGINT"] * 3, strict=False):
        stop(settings, at, name, troubles)
    summary = start(**settings, troubles=troubles)
    assert_identical("run", "unbroken")
    assert [summary[key] for key in ("tokens", "before", "after")] == [
        expected[key] for key in ("tokens", "before", "after")
    ]
    assert not Path("run/checkpoints").exists()


def test_ppo_saves_its_pool_and_does_not_sample_it_again(stage_settings, monkeypatch):
    settings = stage_settings("ppo") | {"output_dir": "run", "max_steps": 1, "eval_fraction": 0}
    stop(settings, 4)
    assert checkpoints() == ["step-000000-update-2"]
    monkeypatch.setattr("training.rollout.experience.ExperienceMaker.collect", lambda *_: 1 / 0)
    start(**settings, resume=True)
    assert [line["updates"] for line in steps("run")] == [4]


@pytest.mark.slow
def test_the_pipeline_skips_its_finished_stages(stage_settings, caplog):
    settings = stage_settings("train") | {"max_steps": 2, "save_steps": 1}
    expected = start(**settings, output_dir="unbroken")
    settings["output_dir"] = "run"
    stop(settings, 5)
    written = Path("run/sft/model.safetensors").stat().st_mtime_ns
    with pytest.raises(UserError, match="holds a finished run"):
        start(**settings)
    with pytest.raises(UserError, match=r"run/sft cannot be resumed: --learning_rate was 0.001 and is 0.5"):
        start(**settings | {"learning_rate": 0.5}, resume=True)
    assert "learning_rate: 0.5" not in Path("run/config.yaml").read_text()
    summary = start(**settings, resume=True)
    assert_identical("run", "unbroken")
    assert Path("run/sft/model.safetensors").stat().st_mtime_ns == written
    assert summary["sft"]["after"] == expected["sft"]["after"]
    assert start(**settings, resume=True) == summary
    with pytest.raises(UserError, match=r"--kl_coef was 0\.05 and is 0\.2"):
        start(**settings, kl_coef=0.2, resume=True)
    assert Path("run/summary.json").exists()


@pytest.mark.slow
def test_a_pipeline_that_replaces_another_resumes_as_itself(stage_settings):
    settings = stage_settings("train") | {"max_steps": 2}
    start(**settings, output_dir="unbroken")
    settings["output_dir"] = "run"
    stop(settings | {"seed": 1}, 9)
    stop(settings | {"overwrite": True}, 2)
    assert Path("run/reward/model.safetensors").exists()
    start(**settings, resume=True)
    assert_identical("run", "unbroken")


def test_zeros_bucket_sizes_may_change_and_its_layout_may_not(sft):
    def write(**more):
        Path("ds_configs").mkdir(exist_ok=True)
        Path("ds_configs/zero3.json").write_text(json.dumps({"zero_optimization": {"stage": 3, **more}}))

    sft["zero_stage"] = 3
    start(**sft | {"output_dir": "unbroken"})
    stop(sft, 3)
    write(sub_group_size=1000)
    with pytest.raises(UserError, match=r'"sub_group_size" .* was unset and is 1000'):
        start(**sft, resume=True)
    write(reduce_bucket_size=1000, stage3_param_persistence_threshold=0)
    start(**sft, resume=True)
    assert_identical("run", "unbroken")


def test_only_the_newest_checkpoints_are_kept(sft):
    start(**sft, save_steps=2, save_total_limit=3)
    assert checkpoints() == ["step-000004", "step-000006", "step-000008"]
    assert json.loads(Path("run/checkpoints/step-000008/checkpoint.json").read_text())["format_version"] == 1
    Path("run/checkpoints/notes.txt").write_text("mine")
    start(**sft, save_steps=5, overwrite=True)
    assert checkpoints() == ["notes.txt", "step-000005"]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("model/*.pt", flip_a_bit),
        ("model/*.pt", lambda path: os.truncate(path, 100)),
        ("run/metrics.jsonl", Path.unlink),
        ("checkpoint.json", Path.unlink),
        ("checkpoint.json", lambda path: path.write_text(path.read_text().replace('"step": 4', '"step": 3'))),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(pattern, damage, sft, caplog):
    start(**sft | {"output_dir": "unbroken"})
    stop(sft | {"save_steps": 2}, 5)
    damage(next(Path("run/checkpoints/step-000004").glob(pattern)))
    with caplog.at_level("INFO", "training"):
        start(**sft, save_steps=2, resume=True)
    assert "step-000004 is damaged" in caplog.text
    assert "resuming from run/checkpoints/step-000002" in caplog.text
    assert checkpoints() == ["step-000004.damaged", "step-000006", "step-000008"]
    assert_identical("run", "unbroken")


def test_a_run_is_not_started_again_in_silence_when_no_checkpoint_can_be_used(sft):
    stop(sft, 3)
    with pytest.raises(UserError, match=r"--resume goes on with it, and --overwrite starts again"):
        start(**sft)
    manifest = Path("run/checkpoints/step-000002/checkpoint.json")
    manifest.write_text(manifest.read_text().replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(UserError, match="format version 2"):
        start(**sft, resume=True)
    manifest.write_text("")
    with pytest.raises(UserError, match=r"No checkpoint in \S+ is whole"):
        start(**sft, resume=True)
    assert (checkpoints(), len(steps("run"))) == (["step-000002"], 2)


def test_changes_are_refused_by_name_and_moves_are_not(sft, model_folder, tmp_path):
    start(**sft | {"output_dir": "unbroken"})
    stop(sft, 3)
    rows = [json.loads(line) for line in Path(sft["data_path"][0]).read_text().splitlines()]
    edited = tiny.write_rows(tmp_path / "edited.jsonl", [*rows[:-1], rows[-1] | {"chosen": " cat"}])
    other_model = shutil.copytree(sft["model_name_or_path"], "other")
    flip_a_bit(Path(other_model, "model.safetensors"))
    other_config = Path(shutil.copytree(sft["model_name_or_path"], "gelu"), "config.json")
    other_config.write_text(other_config.read_text().replace("silu", "gelu"))
    for changes, message in [
        ({"model_name_or_path": "gelu"}, "the content of --model_name_or_path differs"),
        ({"learning_rate": 0.01, "seed": 7}, "--seed was 1234 and is 7; --learning_rate was 0.001 and is 0.01"),
        ({"max_steps": None}, "--max_steps was 8 and is unset"),
        ({"data_split": "2,1,1"}, "--data_split was 1,1,1 and is 2,1,1\\. "),
        ({"dtype": "bf16"}, "--dtype was fp32 and is bf16"),
        ({"gradient_accumulation_steps": 2}, "--gradient_accumulation_steps gave 4 rows over all ranks and gives 8"),
        ({"data_path": [edited]}, "the content of --data_path differs"),
        ({"model_name_or_path": other_model}, "the content of --model_name_or_path differs"),
    ]:
        with pytest.raises(UserError, match=message):
            start(**sft | changes, resume=True)
    moved = {"output_dir": shutil.move("run", "moved"), "data_path": [shutil.copy(sft["data_path"][0], "copy.jsonl")]}
    moved["model_name_or_path"] = shutil.copytree(sft["model_name_or_path"], "same")
    start(**sft | moved, gradient_checkpointing=True, save_steps=3, resume=True)
    assert_identical("moved", "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("zero_stage", [0, 3])
def test_a_full_disk_leaves_the_last_checkpoint_usable(zero_stage, sft):
    sft |= {"zero_stage": zero_stage, "save_total_limit": 1}
    start(**sft | {"output_dir": "unbroken"})
    with pytest.raises(UserError, match=r"File too large\). Check its free space; --resume goes on from step-000002"):
        start(**sft, save_steps=2, troubles={"disk_fills": ("pause", 5)})
    assert checkpoints() == ["step-000002"]
    with pytest.raises(UserError, match="Saving to run failed"):
        start(**sft, save_steps=7, resume=True, troubles={"disk_fills": ("log", 7)})
    start(**sft, resume=True)
    assert_identical("run", "unbroken")


def test_a_checkpoint_cannot_run_code(sft, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    stop(sft, 2)
    folder = Path("run/checkpoints/step-000001")
    torch.save({"module": MakesAFolder()}, next(folder.glob("model/*.pt")), pickle_module=pickle)
    manifest = json.loads((folder / "checkpoint.json").read_text())
    content = {"state": manifest["state"], "files": store._checksums(folder, list(manifest["files"]))}
    (folder / "checkpoint.json").write_text(json.dumps(manifest | content | {"crc32": store._crc_of(content)}))
    with pytest.raises(UserError, match="It was not run"):
        start(**sft, resume=True)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 143), ("SIGINT", 130)])
def test_the_command_says_how_to_go_on_and_its_config_file_does(name, status, sft, capsys):
    given = flags(**{key: value[0] if key == "data_path" else value for key, value in sft.items() if key != "stage"})
    before = signal.getsignal(getattr(signal, name))
    with signalled(None, name, "log", 3):
        assert main(["sft", *given]) == status
    assert "saved run/checkpoints/step-000002. The same command with --resume" in capsys.readouterr().err
    assert signal.getsignal(getattr(signal, name)) == before
    assert main(["sft", "--config", "run/config.yaml", "--resume"]) == 0
    assert [line["step"] for line in steps("run")] == list(range(1, 9))


def test_a_second_ctrl_c_stops_at_once_and_one_during_the_last_save_waits_for_it(sft):
    with signalled(None, "SIGINT", "log", 3), signalled(None, "SIGINT", "pause", 3), pytest.raises(KeyboardInterrupt):
        start(**sft)
    assert not Path("run/checkpoints").exists()
    with pytest.raises(KeyboardInterrupt):
        start(**sft, troubles={"signalled": ("SIGINT", "finish", 1)})
    assert Path("run/summary.json").exists()
