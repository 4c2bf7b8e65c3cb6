"""The launch scripts and the wheel, as users start them."""

import json
import shutil
import sys
import zipfile

import pytest
from runs import ROOT, deepspeed, flags, run, steps

pytestmark = pytest.mark.slow


@pytest.fixture
def given(model_folder, data_file):
    return flags(model_name_or_path=model_folder("llama"), data_path=data_file, data_split="6,2,2")


def test_the_three_scripts_follow_on_under_each_way_of_starting_them(given, tmp_path):
    for name in ("launch", "ds_configs"):
        shutil.copytree(ROOT / name, tmp_path / name)
    with (tmp_path / "launch/stage3.yaml").open("a") as file:
        file.write("max_answer_seq_len: 8\n")

    out, err = run([*deepspeed(2), "launch/stage1.sh", *given, "--zero_stage", "3"], tmp_path)
    assert out.count("ZeRO-3 from ds_configs/zero3.json, 2 cpu ranks") == 1
    assert "Next: deepspeed launch/stage2.sh\n" in out
    assert "tokens/s" in out
    assert len((out + err).splitlines()) < 30
    out, err = run(["bash", "launch/stage2.sh"], tmp_path)
    assert "the longer answer wins" in out
    assert err == ""
    run([*deepspeed(), "launch/stage3.sh"], tmp_path, forked=True)
    data = json.loads((tmp_path / "output/ppo/summary.json").read_text())["data"]
    assert data["train"] + data["eval"] == 12
    assert steps(tmp_path / "output/ppo")[0]["answer_length"] <= 8


def test_a_mistake_on_two_ranks_is_reported_once(tmp_path):
    _, err = run([*deepspeed(2), str(ROOT / "launch/stage1.sh"), "--max_step", "1"], tmp_path, status=2, forked=True)
    assert err.count("error: ") == 1
    assert "Traceback" not in err


def test_the_wheel_trains_from_an_empty_folder_and_writes_the_launch_scripts(given, tmp_path):
    run([sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", str(tmp_path / "dist")], ROOT)
    with zipfile.ZipFile(next((tmp_path / "dist").glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert {path.name for path in (tmp_path / "site").iterdir() if "dist-info" not in path.name} == {
        "training",
        "data_utils",
        "d3",
    }
    (empty := tmp_path / "empty").mkdir()
    installed = {"PYTHONPATH": str(tmp_path / "site")}

    out, _ = run(["d3rlhf", "train", *given, "--max_answer_seq_len", "4", "--output_dir", "all"], empty, **installed)
    assert str(tmp_path / "site/training/bundled/ds_configs/zero0.json") in out
    assert (empty / "all/ppo/actor/model.safetensors").exists()
    run(["d3rlhf", "init", "."], empty, **installed)
    assert (empty / "train.py").read_bytes() == (ROOT / "train.py").read_bytes()
    run([*deepspeed(), "launch/stage1.sh", *given], empty, **installed)
    assert (empty / "output/sft/summary.json").exists()
