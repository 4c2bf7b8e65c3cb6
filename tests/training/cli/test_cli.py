import json
import re
import shlex
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from runs import ROOT, flags, run, weights
from torch.testing import assert_close

from data_utils.sources.synthetic import SyntheticTickets, follows_rule, unseen_prompts
from training import PPOConfig, RewardConfig, SFTConfig, TrainConfig
from training.cli import main
from training.cli.commands import COMMANDS
from training.cli.settings import resolve
from training.config.commands import stage_configs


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
        ("sft --d3_window 8", "--d3_window has no effect on a random order"),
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


@pytest.mark.parametrize(
    ("compiler", "message"), [("no-such-g++", "needs a C++ compiler"), ("false", "could not compile")]
)
def test_a_missing_or_broken_compiler_gives_one_message(compiler, message, given, tmp_path):
    environment = {"CXX": compiler, "TORCH_EXTENSIONS_DIR": str(tmp_path / "ops")}
    (line,) = run(["d3rlhf", "sft", *given], tmp_path, status=2, **environment)[1].splitlines()
    assert message in line
    assert "apt install g++" in line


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
    docs = (ROOT / "docs" / ("dedup.md" if command == "dedup" else "commands.md")).read_text()
    names = {each.name for each in fields(COMMANDS[command].config)} - {"inputs", "run", "folder"}  # positional
    assert [name for name in names if f"--{name}" not in text or not re.search(f"`--{name}[` ]", docs)] == []


def test_flags_beat_yaml_which_beats_the_examples_settings_and_defaults(tmp_path):
    (tmp_path / "a.yaml").write_text("learning_rate: 3e-4\nseed: 5\ndata_split: [1, 2, 3]\n")
    config = resolve(SFTConfig, [tmp_path / "a.yaml"], {"seed": "6"})
    assert (config.learning_rate, config.seed, config.data_split) == (3e-4, 6, "1,2,3")
    assert config.model_name_or_path == "distilbert/distilgpt2"
    assert resolve(TrainConfig, [], {"data_path": ["mine.jsonl"]}) == TrainConfig(data_path=["mine.jsonl"])


def test_train_hands_its_settings_to_the_stages():
    config = TrainConfig(per_device_train_batch_size=8, zero_stage=2, critic_zero_stage=0, max_steps=9, ppo_max_steps=3)
    sft, reward, ppo = stage_configs(config)
    assert (sft.max_steps, reward.max_steps, ppo.max_steps) == (9, 9, 3)
    assert (reward.zero_stage, ppo.actor_zero_stage, ppo.critic_zero_stage) == (2, 2, 0)
    assert ppo.per_device_generation_batch_size == ppo.per_device_training_batch_size == 8
    assert reward.model_name_or_path == ppo.actor_model_name_or_path == sft.output_dir == "output/sft"


@pytest.mark.parametrize(("stage", "kind"), [(1, SFTConfig), (2, RewardConfig), (3, PPOConfig)])
def test_the_shipped_yaml_files_differ_from_the_bare_commands_only_by_d3(stage, kind):
    order = {"data_order": "d3"} if stage < 3 else {}
    assert resolve(kind, [ROOT / f"launch/stage{stage}.yaml"], {}) == resolve(kind, [], order)


def test_config_yaml_repeats_the_run_from_another_folder(model_folder, data_file, tmp_path, monkeypatch):
    settings = flags(model_name_or_path=model_folder("opt"), data_path="pairs.jsonl", learning_rate=1e-2, max_steps=2)
    assert main(["sft", *settings, "--output_dir", "first"]) == 0
    monkeypatch.chdir(tmp_path / "first")
    assert main(["sft", "--config", "config.yaml"]) == 2
    assert main(["sft", "--config", "config.yaml", "--output_dir", "../second"]) == 0
    assert_close(weights(tmp_path / "second"), weights(tmp_path / "first"), atol=0, rtol=0)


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


def test_init_keeps_edited_files_unless_asked(capsys):
    assert main(["init", "project"]) == main(["init", "project"]) == 0
    edited = Path("project/launch/stage1.yaml")
    edited.write_text("seed: 1\n")
    assert main(["init", "project"]) == 2
    assert edited.read_text() == "seed: 1\n"
    assert main(["init", "project", "--overwrite"]) == 0
    assert edited.read_bytes() == (ROOT / "launch/stage1.yaml").read_bytes()


def test_the_examples_rule_agrees_with_its_pairs_and_judges_unseen_prompts():
    rows = SyntheticTickets().get_train_data()
    assert not any(follows_rule(row["prompt"], row["rejected"]) for row in rows)
    assert 0.2 < sum(follows_rule(row["prompt"], row["chosen"]) for row in rows) / len(rows) < 0.5
    assert not {row["prompt"] for row in rows} & set(unseen_prompts())
    assert not follows_rule("I am Sam. My fan never arrived.", "Hi Tom. Sorry about your fan. We will replace it.")


def test_train_without_data_runs_the_example_and_prints_answers_before_and_after(model_folder, capsys):
    assert main(["train", *flags(model_name_or_path=model_folder("gpt2"), max_steps=1, max_eval_rows=4)]) == 0
    out = capsys.readouterr().out
    assert out.count("    SFT FAIL ") == out.count("    PPO FAIL ") == 4
    assert json.loads(Path("output/summary.json").read_text())["rule"]["prompts"] == 4
