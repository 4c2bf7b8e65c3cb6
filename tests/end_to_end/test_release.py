"""Whatever the first release stored still opens. If one of these fails, migrate: never write the archive anew."""

import json
import os
import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
import yaml
from release import MADE_IN, command_of, contents, lines, unpack
from runs import weights
from scipy import stats
from troubles import signalled

from training.cli import main
from training.engine import trained_model
from training.models import self_check

STOPPED = (
    "sft", "sft_without_rejected", "sft_d3_zero_dedup", "reward", "dpo", "ppo", "ppo_inside_a_step", "grpo", "train",
)  # fmt: skip


def assert_has(found, expected):
    """Later releases may add keys, and another CPU rounds otherwise."""
    wanted = {name: value for name, value in expected.items() if name != "seconds"}
    figures = {name: value for name, value in wanted.items() if isinstance(value, float)}
    wanted |= {name: pytest.approx(value, rel=1e-4, abs=1e-4) for name, value in figures.items()}
    assert {name: found[name] for name in wanted} == wanted


def widened(figures, run):
    """That release's margin was the normal interval's, and a new one is Student's."""
    if "eval_reward_margin" not in figures:
        return figures
    rows = json.loads((run / "summary.json").read_text())["eval_rows"]
    factor = stats.t.ppf(0.975, rows - 1) / stats.norm.ppf(0.975)
    return figures | {"eval_reward_margin": figures["eval_reward_margin"] * factor}


def logged_in(folder):
    return [line for log in folder.rglob("metrics.jsonl") for line in lines(log)]


def paths_anew(config):
    flags = []
    for name, value in yaml.safe_load(Path(config).read_text()).items():
        values = value if isinstance(value, list) else [value]
        if any(str(each).startswith(MADE_IN) for each in values):
            flags += [f"--{name}", *(os.path.relpath(each, MADE_IN) for each in values)]
    return flags


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["old cache", "no cache"])
@pytest.mark.parametrize("way", ["same command", "moved config"])
@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_run_resumes_on_the_same_rows_to_the_same_losses(name, way, cache, monkeypatch, capsys):
    unpack(moved=way == "moved config")
    if cache == "old cache":
        monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").resolve()))
    folder, expected = Path("stopped", name), Path("expected", name)
    command = command_of(str(folder))
    if way == "moved config":
        command = [command[0], "--config", str(folder / "config.yaml"), *paths_anew(folder / "config.yaml")]
    stored = logged_in(folder)
    assert main([*command, "--resume"]) == 0
    assert "resuming from" in capsys.readouterr().out  # a run from its start would give these losses too

    logs = [path.relative_to(expected) for path in expected.rglob("*.jsonl")]
    if name == "train":  # its later stages had not begun, so they keep dialogues together as any new stage does
        logs = [log for log in logs if log.parent.name == "sft"]
        for stage in ("reward", "ppo"):
            summary, wanted = (json.loads((each / stage / "summary.json").read_text()) for each in (folder, expected))
            assert summary["data"]["data_split"] == "2,4,4"
            assert summary["data"]["max_length"] == {"reward": 512, "ppo": 256}[stage]
            assert summary["data"]["train"] == pytest.approx(wanted["data"]["train"], rel=0.2)
    assert logs
    for log in logs:
        for line, expected_line in zip(lines(folder / log), lines(expected / log), strict=True):
            assert_has(line, expected_line if line in stored else widened(expected_line, folder))
    for stage in {log.parent for log in logs}:
        summary, wanted = (json.loads((each / stage / "summary.json").read_text()) for each in (folder, expected))
        assert_has(summary["data"], {side: wanted["data"][side] for side in ("train", "eval", "tokens")})
        for key in wanted.keys() & {"before", "after", "best"}:
            assert_has(summary[key], wanted[key] if key == "before" else widened(wanted[key], folder))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["reward", "ppo", "train"])
def test_a_stopped_run_keeps_its_defaults_and_its_scale_however_often_it_resumes(name, capsys):
    unpack()
    folder = Path("stopped", name)
    command = [*command_of(str(folder)), "--resume"]
    if name == "reward":
        assert main([*command, "--negative_weight", "2"]) == 2
        assert "--negative_weight was 0.0 and is 2.0" in capsys.readouterr().err
    with signalled(None, "SIGTERM", "pause", 1):
        assert main(command) == 143
    assert main(command) == 0
    assert main([name, "--config", str(folder / "config.yaml"), "--resume"]) == 0
    if name != "ppo":
        scorer = folder / "reward" if name == "train" else folder
        assert json.loads((scorer / "config.json").read_text())["d3rlhf"]["logit_scale"] == 1
        assert "negative_loss" not in (scorer / "metrics.jsonl").read_text()
    if name != "reward":
        log = folder / "ppo/metrics.jsonl" if name == "train" else folder / "metrics.jsonl"
        assert {line["kl_coef"] for line in lines(log) if "kl_coef" in line} == {0.1}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["towers", "towers_zero2", "towers_bf16", "text_class", "text_class_zero3"])
def test_a_stopped_run_of_a_multimodal_model_resumes_to_the_same_losses_and_is_saved_whole(name, capsys, monkeypatch):
    if name.endswith("bf16"):  # that release took the padded path and DeepSpeed's own step, which round otherwise
        monkeypatch.setattr(trained_model, "Zero0", lambda *_: None)
        monkeypatch.setattr(self_check, "_obstacle", lambda *_: "it is kept off it")
    unpack(archive="release-1-multimodal")
    folder = Path("stopped", name)
    command, stored = command_of(str(folder)), logged_in(folder)
    assert main([*command, "--resume"]) == 0
    assert "resuming from" in capsys.readouterr().out
    for line, expected in zip(lines(folder / "metrics.jsonl"), lines(f"expected/{name}/metrics.jsonl"), strict=True):
        if name.endswith("bf16") and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            # The record is oneDNN's. Other kernels sum in another order, which may move a state by its last bit.
            for score in expected.keys() & {"score", "eval_score"}:
                assert line[score] == pytest.approx(expected.pop(score), rel=torch.finfo(torch.bfloat16).eps)
        assert_has(line, expected if line in stored else widened(expected, folder))
    saved = weights(folder / "actor_ema" if command[0] == "ppo" else folder)
    source = weights("gemma3" if "gemma3" in command else "qwen3_5")
    assert source.keys() <= saved.keys()
    assert all(torch.equal(source[key].to(saved[key]), saved[key]) for key in source if "vis" in key)


@pytest.mark.slow
def test_a_multimodal_model_that_was_saved_as_its_text_class_trains_on():
    unpack(archive="release-1-multimodal")
    assert main(["sft", "--model_name_or_path", "expected/text_class", "--data_path", "pairs.jsonl"]) == 0
    assert weights("output/sft").keys() == weights("expected/text_class").keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["train", "lora", "function"])
def test_resuming_a_finished_run_does_nothing(name):
    unpack()
    before = contents("finished")
    assert main([*command_of(f"finished/{name}"), "--resume"]) == 0
    assert contents("finished") == before


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--overwrite", "--kl_coef", "0.3"]], ids=["stopped before it", "anew"])
def test_ppo_follows_a_reward_stage_that_was_finished_then(flags, capsys):
    unpack()
    before = contents("finished/train/reward")
    if not flags:
        shutil.rmtree("finished/train/ppo")
        Path("finished/train/summary.json").unlink()
    assert main([*command_of("finished/train"), "--resume", *flags]) == 0
    assert "too little data" in "".join(capsys.readouterr())
    assert contents("finished/train/reward") == before
    assert "chosen" in json.loads(Path("finished/train/summary.json").read_text())["ppo"]


def test_the_caches_are_listed_and_can_be_cleared(capsys):
    unpack()
    command = ["prepare", "--data_output_path", "cache/d3-rlhf", "--json"]
    assert main([*command, "--list_caches"]) == 0
    kinds = {Path(cache["path"]).name.partition("-")[0] for cache in json.loads(capsys.readouterr().out)["caches"]}
    assert kinds == {"sft", "reward", "ppo", "dedup", "reference"}
    assert main([*command, "--clear_caches"]) == 0
    assert not [path for path in Path("cache/d3-rlhf").iterdir() if path.is_dir()]


def test_the_reward_model_gives_its_scores_here_and_in_plain_transformers():
    unpack(moved=True)
    folder, expected = "finished/train/reward", lines("expected/scores.jsonl")
    assert main(["score", "probe.jsonl", "--reward_model_name_or_path", folder, "--output", "scores.jsonl"]) == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    for scored, row in zip(lines("scores.jsonl"), expected, strict=True):
        chat = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["chosen"]}]
        text = tokenizer.apply_chat_template(chat, tokenize=False).rstrip()
        logit = model(**tokenizer(text, add_special_tokens=False, return_tensors="pt")).logits.item()
        plain = logit - model.config.d3rlhf["score_offset"]
        assert [scored["reward"], plain] == pytest.approx([row["reward"]] * 2, abs=1e-5)


def test_peft_puts_the_adapter_on_its_base_and_gets_the_merged_model():
    unpack(moved=True)
    load, ids = transformers.AutoModelForCausalLM.from_pretrained, torch.arange(5, 25)[None]
    adapted = peft.PeftModel.from_pretrained(load("base"), "finished/lora/adapter")
    torch.testing.assert_close(adapted(ids).logits, load("finished/lora")(ids).logits, atol=1e-5, rtol=1e-5)
    assert not torch.allclose(adapted(ids).logits, load("base")(ids).logits, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "reward --model_name_or_path finished/train/sft",
        "dpo --model_name_or_path finished/lora",
        "sft --model_name_or_path finished/train/ppo/actor_best --data_path answers.jsonl",
        "ppo --actor_model_name_or_path finished/train/sft --critic_model_name_or_path finished/train/reward",
    ],
    ids=lambda command: command.split()[0],
)
def test_a_next_stage_starts_from_the_models(command):
    unpack()
    assert main([*command.split(), "--max_steps", "1", "--output_dir", "next"]) == 0
    assert json.loads(Path("next/summary.json").read_text())["steps"] == 1


def test_eval_reads_the_run_and_takes_no_prompt_that_it_did_not_hold_out():
    unpack()
    assert main(["eval", "finished/train", "--output", "eval.json"]) == 0
    result = json.loads(Path("eval.json").read_text())
    settings = result["settings"]
    assert Path(settings["baseline_model_name_or_path"]).samefile("finished/train/sft")
    assert Path(settings["reward_model_name_or_path"]).samefile("finished/train/reward")
    held_out = {line["prompt"] for line in lines("finished/train/ppo/samples.jsonl")}
    # A prompt's last question ends in its row's number.
    asked, allowed = (
        {re.findall(r"\d+", prompt)[-1] for prompt in prompts}
        for prompts in ([answer["prompt"] for answer in result["answers"]], held_out)
    )
    assert asked
    assert asked <= allowed


def test_report_reads_finished_and_stopped_runs():
    unpack(moved=True)
    for folder in (*Path("finished").iterdir(), *Path("stopped").iterdir()):
        assert main(["report", str(folder), "--output", f"{folder.parent}-{folder.name}.html"]) == 0
    assert "stone stone blue 37" in Path("finished-train.html").read_text()  # a held-out prompt


def test_the_index_still_finds_its_duplicates():
    unpack(moved=True)
    kept, new = lines("deduplicated.jsonl"), {"text": "Nothing like this is in the index."}
    rows = [kept[4], new, {"text": f"{kept[7]['text']} more"}]
    Path("more.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert main(["dedup", "more.jsonl", "--output", "new.jsonl", "--removed", "log.jsonl", "--index", "index"]) == 0
    assert lines("new.jsonl") == [new]
    assert [(line["row"], line["index_row"]) for line in lines("log.jsonl")] == [(0, 4), (2, 7)]
    assert lines("deduplicated.jsonl") == kept
