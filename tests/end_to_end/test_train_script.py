"""train.py, with a class of the user's, as DeepSpeed-Chat's users start it."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from runs import ROOT, deepspeed, run

from training.cli import main

AS_TYPED = ["train.py", "--data_path", "custom", "--data_split", "6,2,2"]
GUARD = 'if __name__ == "__main__":'
UNDECORATED = """
from data_utils import PromptRawDataset, register_dataset

class Custom(PromptRawDataset):
    def __init__(self, output_path, seed, local_rank):
        super().__init__(output_path, seed, local_rank, "custom")
        self.raw_datasets = {"train": [{"prompt": f"red {n}", "chosen": "cat", "rejected": "dog"} for n in range(50)]}
"""
DECORATED = UNDECORATED.replace("class ", '@register_dataset("custom")\nclass ')


@pytest.fixture
def project(model_folder):
    """A folder after `init`, where the default model's name is that of a tiny one. Adds code to its train.py."""
    shutil.copytree(model_folder("llama"), "HuggingFaceTB/SmolLM2-135M")
    assert main(["init", "."]) == 0
    script = Path("train.py")
    return lambda code: script.write_text(script.read_text().replace(GUARD, f"{code}\n{GUARD}"))


def rows_by_stage():
    summaries = [json.loads(Path("output", stage, "summary.json").read_text()) for stage in ("sft", "reward", "ppo")]
    return [summary["data"]["train"] + summary["data"]["eval"] for summary in summaries]


def recorded_modules(stage="ppo"):
    return yaml.safe_load(Path("output", stage, "config.yaml").read_text())["dataset_module"]


@pytest.mark.slow
def test_a_class_in_the_script_trains_and_later_commands_find_it(project, tmp_path):
    project(DECORATED + "print('the script runs')")
    out, _ = run(["python", *AS_TYPED], tmp_path, forked=True)
    assert out.count("the script runs") == 1
    assert rows_by_stage() == [30, 10, 10]
    assert recorded_modules() == [str(tmp_path / "train.py")]

    run(["python", *AS_TYPED, "--resume"], tmp_path, forked=True)
    run(["d3rlhf", "eval"], tmp_path, forked=True)
    run(["d3rlhf", "reward", "--output_dir", "again"], tmp_path, forked=True)
    assert json.loads(Path("again/summary.json").read_text())["data"]["sources"][0]["name"] == "custom"

    resume = ["d3rlhf", "train", *AS_TYPED[1:], "--resume"]
    assert "add --dataset_module train.py." in run(resume, tmp_path, status=2, forked=True)[1]
    run([*resume, "--dataset_module", "train.py"], tmp_path, forked=True)
    out, err = run(["d3rlhf", "eval"], tmp_path, status=2, forked=True, XDG_CACHE_HOME=str(tmp_path / "someone-else"))
    assert "train.py, which is not run unasked" in err
    assert "the script runs" not in out + err


@pytest.mark.slow
def test_an_imported_class_without_a_decorator_trains_on_two_ranks(project, tmp_path):
    Path("my_data.py").write_text(UNDECORATED)
    project("import my_data")
    run([*deepspeed(2), *AS_TYPED], tmp_path, forked=True)
    assert rows_by_stage() == [30, 10, 10]
    (elsewhere := tmp_path / "elsewhere").mkdir()
    run(["d3rlhf", "eval", "../output"], elsewhere, forked=True)


@pytest.mark.slow
def test_a_run_on_a_file_does_not_depend_on_the_script(project, data_file, tmp_path):
    project(DECORATED)
    Path("train.yaml").write_text("max_steps: 1\n")
    run(["python", "train.py", "--data_path", data_file], tmp_path, forked=True)
    assert recorded_modules() is None
    assert json.loads(Path("output/sft/summary.json").read_text())["steps"] == 1


@pytest.mark.slow
def test_a_class_that_is_added_to_a_clone_is_found_by_every_command(project, tmp_path):
    for name in ("training", "data_utils", "d3"):
        shutil.copytree(ROOT / name, name)
    with Path("data_utils/raw_datasets.py").open("a") as file:
        file.write(UNDECORATED + DECORATED.replace("ustom", "ats"))
    # New interpreters, as a fork would not import the clone.
    run([sys.executable, *AS_TYPED], tmp_path)
    assert rows_by_stage() == [30, 10, 10]
    assert recorded_modules() is None
    prepare = [sys.executable, "-m", "training", "prepare", "--json", "--data_path", "cats"]
    assert json.loads(run(prepare, tmp_path)[0])["phases"]["sft"]["train"] == 9

    with Path("data_utils/raw_datasets.py").open("a") as file:
        file.write("missing")
    assert f"in <module> ({tmp_path}/data_utils/raw_datasets.py, line" in run(prepare, tmp_path, status=2)[1]


@pytest.mark.slow
def test_a_class_below_the_launch_is_told_to_move(project, tmp_path):
    with Path("train.py").open("a") as file:
        file.write(DECORATED)
    _, err = run(["python", *AS_TYPED], tmp_path, status=2, forked=True)
    assert "Move the class Custom in train.py to the top level, above any `if __name__" in err


def test_a_script_without_its_guard_starts_no_run_as_a_module(capsys):
    Path("train.py").write_text((ROOT / "train.py").read_text().replace(GUARD, "if True:"))
    assert main(["prepare", "--dataset_module", "train.py", "--data_path", "custom"]) == 2
    assert "It starts a run when it is imported" in capsys.readouterr().err


def test_init_writes_the_script_and_never_replaces_one(capsys):
    assert main(["init", "."]) == 0
    assert Path("train.py").read_bytes() == (ROOT / "train.py").read_bytes()
    Path("train.py").write_text("mine")
    assert main(["init", "."]) == main(["init", ".", "--overwrite"]) == 0
    assert Path("train.py").read_text() == "mine"
    assert capsys.readouterr().out.count("Its train.py is kept") == 2
