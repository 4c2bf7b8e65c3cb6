import json
import os
import re
import shlex
import signal
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from runs import ROOT, flags, run

from training import PPOConfig, RewardConfig
from training.cli import main
from training.cli.commands import COMMANDS
from training.cli.settings import resolve


@pytest.fixture
def given(model_folder, data_file):
    return flags(model_name_or_path=model_folder("gpt2"), data_path=data_file)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sft --data_path nowhere.jsonl", "The data file nowhere.jsonl does not exist"),
        ("train --data_path broken.jsonl", "broken.jsonl, line 2, column 2: not valid JSON"),
        ("sft --learning_rat 1", "no flag --learning_rat. Did you mean --learning_rate?"),
        ("sft --config typo.yaml", "unknown key zero_stag. Did you mean zero_stage?"),
        ("sft --config nowhere.yaml", "nowhere.yaml cannot be read"),
        ("sft --zero_stage 4", "--zero_stage must be at most 3"),
        ("sft --max_steps 1.5", "--max_steps must be a whole number"),
        ("sft --learning_rate nan", "--learning_rate must be a finite number"),
        ("sft --dtype int4", "--dtype must be one of auto, fp32, bf16"),
        ("sft --max_steps", "expected one argument"),
        ("sft --model_name_or_path nobody/no-model", "The model nobody/no-model cannot be found"),
        ("reward --model_name_or_path output/sft", "Run the stage that writes it first"),
        ("train --data_split 5,5,0", "The ppo phase has no training rows: --data_split 5,5,0 gives it no share"),
        ("prepare --data_path empty.jsonl", "the data is empty"),
        ("train --data_split 1,1", "Give three shares"),
        ("train --max_answer_seq_len 256", "but {model} has only 256 positions"),
        ("sft --output_dir broken.jsonl/run", "broken.jsonl is not a folder"),
        ("sft --enable_tensorboard --tensorboard_path broken.jsonl/t", "Choose another --tensorboard_path"),
        ("sft --ds_config_dir clash", 'sets "bf16", which comes from --dtype'),
        ("sft --ds_config_dir clash --zero_stage 1", "DeepSpeed refuses clash/zero1.json"),
        ("sft --ds_config_dir clash --zero_stage 2", 'offloads to "nvme", which d3-rlhf does not offer'),
        ("sft --ds_config_dir clash --zero_stage 3", 'sets "gradient_cliping", which comes from --max_grad_norm'),
        ("sft --lr_scheduler_type polynomial --num_warmup_steps 1", "a warm-up shorter than"),
        ("sft --data_path ~pairs.jsonl", "~pairs.jsonl does not exist"),
        ("sft --data_path tickets", "tickets is no file and no known data set. The known names are example, Dahoas/"),
        ("sft --dataset_module nowhere.py", "--dataset_module nowhere.py does not exist"),
        ("sft --data_encoding base64", "--data_encoding base64 is not known"),
        ("sft --data_weights 1 2", "--data_weights needs 1 numbers"),
        ("sft --data_weights -1", "--data_weights must be above 0"),
        ("prepare --clear_caches", "takes no --data_path"),
        ("sft --d3_window 8 --data_order random", "--d3_window has no effect on a random order"),
        ("trian", "Did you mean train?"),
    ],
)
def test_a_mistake_gives_status_2_one_message_and_no_output(arguments, message, given, capsys, tmp_path):
    Path("broken.jsonl").write_text('{"prompt": "a"}\n{oops}\n')
    Path("empty.jsonl").touch()
    Path("typo.yaml").write_text("zero_stag: 1")
    Path("clash").mkdir()
    Path("clash/zero0.json").write_text('{"zero_optimization": {"stage": 0}, "bf16": {"enabled": true}}')
    Path("clash/zero1.json").write_text('{"zero_optimization": {"stage": 1, "reduce_bucket_size": "large"}}')
    Path("clash/zero2.json").write_text('{"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "nvme"}}}')
    Path("clash/zero3.json").write_text('{"zero_optimization": {"stage": 3}, "gradient_cliping": 2}')
    command, *rest = arguments.split()
    capsys.readouterr()
    assert main([command, *given[: 2 if "--data_path" in rest else None], *rest]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    assert message.format(model=given[1]) in line
    assert not (tmp_path / "output").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiler", "message"), [("no-such-g++", "needs a C++ compiler"), ("false", "could not compile")]
)
def test_a_missing_or_broken_compiler_gives_one_message(compiler, message, given, tmp_path):
    environment = {"CXX": compiler, "TORCH_EXTENSIONS_DIR": str(tmp_path / "ops")}
    (line,) = run(["d3rlhf", "sft", *given], tmp_path, status=2, **environment)[1].splitlines()
    assert message in line
    assert "apt install g++" in line


@pytest.mark.slow
def test_a_start_after_a_killed_build_compiles_again(given, tmp_path):
    ops, killer = tmp_path / "ops", tmp_path / "killer"
    killer.write_text(
        f'#!/bin/sh\nif [ -e "{ops}/deepspeed_shm_comm/lock" ]; then kill -9 "$RUN"; else exec c++ "$@"; fi\n'
    )
    killer.chmod(0o755)
    command = ["sh", "-c", 'RUN=$$ exec d3rlhf sft "$@"', "sh", *given]
    run(command, tmp_path, status=-signal.SIGKILL, CXX=str(killer), TORCH_EXTENSIONS_DIR=str(ops))
    assert list(ops.glob("*/lock"))
    # A compiler that fails shows as well that the build has begun, and takes no minute.
    _, err = run([*command, "--overwrite"], tmp_path, status=2, CXX="false", TORCH_EXTENSIONS_DIR=str(ops))
    assert "could not compile" in err


def test_help_needs_no_heavy_library(tmp_path):
    program = "import sys; from training.cli import main; main([]); print({'torch', 'numpy'} & set(sys.modules))"
    out, _ = run([sys.executable, "-c", program], tmp_path)
    assert all(command in out for command in COMMANDS)
    assert out.endswith("set()\n")


@pytest.mark.parametrize("command", COMMANDS)
def test_every_setting_is_a_flag_in_help_and_in_the_docs(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    text = capsys.readouterr().out
    docs = (ROOT / "docs" / (f"{command}.md" if command in ("dedup", "export") else "commands.md")).read_text()
    names = {each.name for each in fields(COMMANDS[command].config)} - {"inputs", "run", "folder"}  # positional
    names -= set(getattr(COMMANDS[command].config, "unlisted", ()))
    assert [name for name in names if f"--{name}" not in text or not re.search(f"`--{name}[` ]", docs)] == []


def test_the_printed_next_commands_carry_on_with_the_same_split(given, capsys, tmp_path):
    command = ["sft", *given, *flags(data_split="1,1,4", data_seed=3, output_dir="my $(runs)/sft")]
    for extra in ([], [], ["--max_answer_seq_len", "4"]):
        assert main(command + extra) == 0
        command = shlex.split(capsys.readouterr().out.split("Next: ")[1])[1:]
    summaries = [
        json.loads(Path("my $(runs)", stage, "summary.json").read_text()) for stage in ("sft", "reward", "ppo")
    ]
    assert [summary["data"]["train"] + summary["data"]["eval"] for summary in summaries] == [10, 10, 40]
    assert command[-1] == "my $(runs)/ppo/actor"

    again = resolve(PPOConfig, [], {"actor_model_name_or_path": command[-1]})
    assert (again.data_path, again.data_split) == ([given[-1]], "1,1,4")
    moved = {"model_name_or_path": "my $(runs)/sft", "data_path": ["moved.jsonl"]}
    assert resolve(RewardConfig, [], moved).data_seed == 3
    assert "warning" not in capsys.readouterr().out
    resolve(RewardConfig, [], moved | {"data_seed": 4})
    assert "phases may share prompts" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("chat one --model_name_or_path other", "MODEL and --model_name_or_path stand for the same"),
        ("score a.jsonl --data_path b.jsonl", "INPUT and --data_path stand for the same"),
        ("report", "arguments are required: RUN"),
        ("init one other", "'other' belongs to no flag"),
        ("dedup --output kept.jsonl", "Give the inputs first"),
        ("eval --config mine.json --output mine.json --overwrite", "--output would replace --config mine.json"),
        ("dedup a.jsonl --output b.jsonl --config mine.json --removed mine.json", "--removed would replace --config"),
    ],
)
def test_the_first_arguments_and_the_config_file_are_checked_for_every_command(arguments, message, capsys):
    Path("mine.json").write_text("{}")
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["mine.json"]


def test_init_keeps_edited_files_unless_asked(capsys):
    assert main(["init", "project"]) == main(["init", "project"]) == 0
    assert os.access("project/launch/stage1.sh", os.X_OK)
    edited = Path("project/launch/stage1.yaml")
    edited.write_text("seed: 1\n")
    assert main(["init", "project"]) == 2
    assert edited.read_text() == "seed: 1\n"
    assert main(["init", "project", "--overwrite"]) == 0
    assert edited.read_bytes() == (ROOT / "launch/stage1.yaml").read_bytes()
