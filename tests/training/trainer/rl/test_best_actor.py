"""A policy really hacks a learned reward here, and the run hands back an actor from before that."""

import errno
import json
import random
from pathlib import Path
from unittest import mock

import pytest
import tiny
import torch
import transformers
from runs import all_weights, assert_identical, launch, metrics, weights
from torch.testing import assert_close
from troubles import start

from training.cli import main
from training.errors import UserError
from training.folders.run_folder import RunFolder

pytestmark = pytest.mark.slow


def fit_reward(sft, folder, worth):
    """By plain regression, so that nothing keeps it from being gamed."""
    torch.manual_seed(0)
    generator = random.Random(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(sft)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(sft, num_labels=1, pad_token_id=1).eval()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(120):
        answers = [generator.choices(tiny.WORDS + ["good"] * 6, k=generator.randint(1, 11)) for _ in range(16)]
        texts = [f"{row['prompt']} {' '.join(words)}" for row, words in zip(tiny.pairs(16), answers, strict=True)]
        rows = [torch.tensor([*ids, tokenizer.eos_token_id]) for ids in tokenizer(texts)["input_ids"]]
        scores = model(torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=1)).logits[:, 0]
        optimizer.zero_grad()
        (scores - torch.tensor([float(worth(words)) for words in answers])).square().mean().backward()
        optimizer.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def hackable(tmp_path_factory, model_folder):
    """The reward pays for every "good", so a little more of it is a gain, and then comes nothing else."""
    folder = tmp_path_factory.mktemp("hackable")
    common = {"data_path": [tiny.write_rows(folder / "pairs.jsonl", tiny.pairs(500))], "data_split": "1,0,1"}
    common["data_output_path"] = str(folder / "cache")
    sft = str(folder / "sft")
    start("sft", model_name_or_path=model_folder("gpt2"), output_dir=sft, learning_rate=5e-3, max_steps=60, **common)
    reward = fit_reward(sft, folder / "reward", lambda words: words.count("good"))
    return common | {
        "stage": "grpo", "actor_model_name_or_path": sft, "reward_model_name_or_path": reward, "eval_fraction": 0.2,
        "max_answer_seq_len": 12, "kl_coef": 0.001, "actor_learning_rate": 2e-3, "lr_scheduler_type": "constant",
        "per_device_generation_batch_size": 8, "generation_batches": 1, "samples_per_prompt": 4, "ppo_epochs": 1,
        "num_warmup_steps": 0, "missing_eos_penalty": 0, "max_steps": 40, "eval_interval": 2,
    }  # fmt: skip


@pytest.fixture(scope="module")
def hacked(hackable, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hacked") / "run"
    return folder, start(**hackable, enable_ema=True, output_dir=str(folder))


def kinds(folder):
    return [json.loads(line)["kind"] for line in Path(folder, "warnings.jsonl").read_text().splitlines()]


def test_a_hacked_run_stops_early_and_hands_back_an_earlier_actor(hacked, hackable):
    folder, summary = hacked
    chosen = summary["chosen"]
    assert 0 < chosen["step"] <= summary["steps"] - 4 < 30
    assert summary["before"]["eval_reward"] < chosen["eval_reward"] < summary["after"]["eval_reward"]
    assert chosen["stopped_early"]
    assert kinds(folder)[-3:].count("earlier-actor") == 1
    assert [line["step"] for line in metrics(folder) if "eval_reward" in line] == [*range(0, summary["steps"] + 1, 2)]
    assert f"handed back: step {chosen['step']}," in (folder / "report.html").read_text()
    assert (folder / "actor/model.safetensors").samefile(folder / "actor_best/model.safetensors")
    assert not (folder / "actor/best.json").exists()
    assert start(**hackable, enable_ema=True, output_dir=str(folder), resume=True) == summary
    assert main(["export", str(folder / "actor"), "--output", "out"]) == 0
    assert f"Steps: {chosen['step']}\n" in Path("out/README.md").read_text()

    healthy = start(**hackable | {"max_steps": chosen["step"], "eval_interval": 1}, output_dir="healthy")
    assert healthy["chosen"]["step"] == healthy["best"]["step"] == chosen["step"]
    assert_close(weights("healthy/actor"), weights(folder / "actor"), atol=0, rtol=0)
    assert not Path("healthy/actor_last").exists()

    ends_only = start(**hackable | {"max_steps": summary["steps"], "eval_interval": 0}, output_dir="ends")
    assert ends_only["chosen"]["step"] == 0
    assert "STARTING model" in Path("ends/report.html").read_text()
    assert_close(weights("ends/actor"), weights(hackable["actor_model_name_or_path"]), atol=0, rtol=0)
    assert_close(weights("ends/actor_last"), weights(folder / "actor_last"), atol=0, rtol=0)


def test_kills_and_a_failed_save_change_nothing(hacked, hackable):
    folder, summary = hacked
    settings = hackable | {"enable_ema": True, "output_dir": "run", "resume": True}
    start(**settings, troubles={"signalled": ("SIGTERM", "pause", 1)}, may_stop=True)
    with pytest.raises(KeyboardInterrupt):  # the chosen actor is then newer than the checkpoint
        start(**settings, troubles={"crash": ("finish", 1)})
    full = mock.patch.object(RunFolder, "take_best_as_actor", side_effect=OSError(errno.ENOSPC, "No space"))
    with full, pytest.raises(UserError, match="The training is kept"):
        start(**settings)
    assert start(**settings)["chosen"] == summary["chosen"]
    assert_identical("run", folder)


def test_the_start_is_handed_back_from_shards_and_as_an_adapter(hackable, tmp_path):
    settings = hackable | {"actor_zero_stage": 3, "per_device_generation_batch_size": 4, "eval_interval": 0}
    settings |= {"max_steps": 10, "actor_learning_rate": 1e-2}
    lora = {"actor_lora_dim": 4, "only_optimize_lora": True, "actor_lora_learning_rate": 5e-2}
    runs = {"whole": settings | {"dtype": "bf16"}, "lora": settings | lora | {"actor_learning_rate": 5e-2}}
    launch(tmp_path, {"runs": [each | {"output_dir": name} for name, each in runs.items()]})
    for name in runs:
        assert_close(weights(f"{name}/actor"), weights(hackable["actor_model_name_or_path"]), atol=0, rtol=0)
        assert all_weights(f"{name}/actor").keys() == all_weights(f"{name}/actor_last").keys()
    assert Path("lora/actor/adapter").exists()


def test_an_actor_that_is_clearly_worse_is_passed_over_though_its_answers_pass(hackable):
    Path("rewards.py").write_text(
        "def f(completions, trainer_state):\n    return [-99 * (trainer_state.global_step == 3)] * len(completions)"
    )
    settings = hackable | {"reward_function": "rewards.py:f", "actor_learning_rate": 7e-4, "max_steps": 3}
    summary = start(**settings, output_dir="run")
    assert (summary["chosen"]["step"], summary["steps"], kinds("run")) == (2, 3, ["earlier-actor"])
    assert start(**settings, output_dir="run", resume=True) == summary
