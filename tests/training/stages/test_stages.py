"""SFT, the reward stage and the pipeline, in this process on real DeepSpeed."""

import json
import shutil
import statistics

import pytest
import tiny
import torch
import transformers
from runs import metrics, steps, weights
from torch.testing import assert_close

from data_utils import create_prompt_dataset
from training import RewardConfig, SFTConfig, TrainConfig, run_pipeline, run_reward, run_sft
from training.errors import UserError
from training.stages import supervised

STEP_KEYS = {"step", "loss", "tokens", "seconds"}
PPO_KEYS = {"reward", "kl", "clip_fraction", "entropy", "answer_length", "eos_rate"}


@pytest.fixture
def sft(model_folder, data_file):
    defaults = {"model_name_or_path": model_folder("gpt2"), "data_path": [data_file], "output_dir": "sft"}
    return lambda **changes: run_sft(SFTConfig(**defaults | changes))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [*tiny.PACKED_LAYOUTS, "bloom"])
def test_the_pipeline_leaves_folders_that_plain_transformers_loads(layout, model_folder, data_file, tmp_path):
    settings = {"data_split": "6,2,2", "per_device_train_batch_size": 8, "max_answer_seq_len": 8, "learning_rate": 3e-3}
    summary = run_pipeline(TrainConfig(model_name_or_path=model_folder(layout), data_path=[data_file], **settings))
    output = shutil.move("output", tmp_path / "moved")

    for stage, evaluated in (("sft", "eval_loss"), ("reward", "eval_accuracy"), ("ppo", "eval_reward")):
        first, *middle, last = metrics(output / stage)
        assert (first["step"], last["step"]) == (0, summary[stage]["steps"])
        assert evaluated in first.keys() & last.keys()
        if stage == "ppo":  # it also evaluates as it goes
            middle = [line for line in middle if evaluated not in line]
        assert [line["step"] for line in middle] == list(range(1, last["step"] + 1))
        assert all(line.keys() >= STEP_KEYS | (PPO_KEYS if stage == "ppo" else set()) for line in middle)
        assert json.loads((output / stage / "summary.json").read_text())["format_version"] == 1
    assert summary["sft"]["after"]["eval_loss"] < summary["sft"]["before"]["eval_loss"]
    assert sum(line["tokens"] for line in steps(output / "sft")) == summary["sft"]["data"]["tokens"]
    assert summary["reward"]["data"]["cache"] == summary["ppo"]["data"]["cache"] == "hit"

    tokenizer = transformers.AutoTokenizer.from_pretrained(output / "ppo/actor")
    actor = transformers.AutoModelForCausalLM.from_pretrained(output / "ppo/actor")
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "red"}, {"role": "assistant", "content": "cat"}])
    assert set(torch.tensor(actor.generation_config.eos_token_id).view(-1).tolist()) & set(chat["input_ids"][-2:])
    assert transformers.AutoModelForSequenceClassification.from_pretrained(output / "ppo/critic").num_labels == 1
    assert not list(output.rglob("*.bin"))


def test_the_sft_loss_is_transformers_own_on_the_labels(sft, model_folder, data_file, tokenizer_of):
    sft(per_device_train_batch_size=5, gradient_accumulation_steps=20)
    plain = transformers.AutoModelForCausalLM.from_pretrained(model_folder("gpt2"))
    sides = create_prompt_dataset(-1, data_file, "2,4,4", None, 1, 1234, tokenizer_of("gpt2"), 512)
    for dataset, reported in zip(sides, (steps("sft")[0]["loss"], metrics("sft")[0]["eval_loss"]), strict=True):
        counts = [int((row["labels"] != -100).sum()) for row in dataset]
        losses = [plain(row["input_ids"][None], labels=row["labels"][None]).loss.item() for row in dataset]
        assert reported == pytest.approx(statistics.fmean(losses, counts), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("layout", tiny.PACKED_LAYOUTS)
def test_the_reward_model_learns_has_unit_scale_and_scores_the_same_in_plain_transformers(
    layout, model_folder, tmp_path
):
    data = tiny.write_rows(tmp_path / "pairs.jsonl.gz", tiny.pairs(200))
    settings = {"data_path": [data], "data_split": "0,1,0", "learning_rate": 5e-3, "num_train_epochs": 4}
    summary = run_reward(RewardConfig(model_name_or_path=model_folder(layout), **settings))
    assert summary["before"]["eval_accuracy"] == 0.5
    assert summary["after"]["eval_accuracy"] >= 0.9

    tokenizer = transformers.AutoTokenizer.from_pretrained("output/reward")
    plain = transformers.AutoModelForSequenceClassification.from_pretrained("output/reward")
    held_out = create_prompt_dataset(-1, data, "0,1,0", None, 2, 1234, tokenizer, 512)[1]
    sequences = [row[side].tolist() for row in held_out for side in ("chosen", "rejected")]
    scores = plain(**tokenizer.pad({"input_ids": sequences}, padding_side="right", return_tensors="pt")).logits.view(
        -1, 2
    )
    loss = -torch.nn.functional.logsigmoid((scores[:, 0] - scores[:, 1]) * plain.config.d3rlhf["logit_scale"]).mean()
    assert loss.item() == pytest.approx(summary["after"]["eval_loss"], abs=1e-5)
    assert scores.mean().item() == pytest.approx(plain.config.d3rlhf["score_offset"], abs=1e-5)
    assert scores.std(correction=0).item() == pytest.approx(1, abs=1e-4)


def test_step_limits_epochs_and_evaluations(sft):
    rows = sft(output_dir="a", per_device_train_batch_size=4, num_train_epochs=2, eval_interval=2)["data"]["train"]
    assert rows == 11
    assert [line["step"] for line in metrics("a") if "eval_loss" in line] == [0, 2, 4, 6]
    tokens = [line["tokens"] for line in steps("a")]
    assert tokens[:3] != tokens[3:]
    assert sum(tokens[:3]) == sum(tokens[3:])
    assert sft(output_dir="b", max_steps=3)["steps"] == 3
    assert sft(output_dir="c", max_steps=3, num_train_epochs=2, eval_fraction=0)["steps"] == 2


def test_warm_up_applies_to_the_constant_schedule_too(sft):
    sft(max_steps=4, num_warmup_steps=2, lr_scheduler_type="constant", learning_rate=1e-3)
    assert [line["learning_rate"] for line in steps("sft")] == pytest.approx([0, 5e-4, 1e-3, 1e-3])


def test_a_finished_run_is_kept_unless_asked_and_until_its_replacement_is_done(sft, tmp_path, monkeypatch):
    sft()
    first = weights("sft")
    (tmp_path / "sft/notes.txt").write_text("mine")
    with pytest.raises(UserError, match=r"holds a finished run.*--overwrite"):
        sft(learning_rate=1e-2)
    with pytest.raises(UserError, match="which it starts from"):
        sft(model_name_or_path="sft", overwrite=True)
    assert_close(weights("sft"), first, atol=0, rtol=0)

    with monkeypatch.context() as patch:
        patch.setattr(supervised, "optimizer_step", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            sft(overwrite=True)
    assert (tmp_path / "sft/summary.json").exists()
    assert_close(weights("sft"), first, atol=0, rtol=0)

    sft(learning_rate=1e-2, overwrite=True)
    assert not weights("sft")["transformer.wte.weight"].equal(first["transformer.wte.weight"])
    assert len(steps("sft")) == 1
    assert (tmp_path / "sft/notes.txt").read_text() == "mine"
    assert not (tmp_path / "sft/.new_run").exists()


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "metrics.jsonl", "config.yaml", "special_tokens_map.json"]
)
def test_someone_elses_file_is_refused_by_name_and_stays(name, sft, tmp_path):
    (tmp_path / "sft").mkdir()
    (path := tmp_path / "sft" / name).write_text("mine")
    for overwrite in (False, True):
        with pytest.raises(UserError, match=name):
            sft(overwrite=overwrite)
    assert path.read_text() == "mine"


@pytest.mark.parametrize(("layout", "message"), [("roberta", "Only causal"), ("longrope", "depend on its neighbours")])
def test_a_model_that_would_train_wrongly_is_refused(layout, message, sft, model_folder):
    with pytest.raises(UserError, match=message):
        sft(model_name_or_path=model_folder(layout), max_seq_len=64)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"n_layer": "two"}, "cannot be found or opened"),
        ("config.json", {"quantization_config": {"quant_method": "gptq"}}, "is quantised with gptq"),
        ("tokenizer.json", {"added_tokens": [{}]}, "cannot be found or opened"),
    ],
)
def test_a_model_folder_that_cannot_be_used_gives_a_message(file, changes, message, sft, model_folder, tmp_path):
    path = shutil.copytree(model_folder("gpt2"), tmp_path / "damaged") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(UserError, match=message):
        sft(model_name_or_path="damaged")


def test_a_diverging_run_stops_and_saves_nothing(sft, tmp_path):
    with pytest.raises(UserError, match="3 steps in a row, so no model was saved"):
        sft(learning_rate=1e30, max_steps=5)
    assert not (tmp_path / "sft/model.safetensors").exists()


def test_pickled_weights_load_only_when_asked(sft, model_folder, tmp_path):
    folder = shutil.copytree(model_folder("gpt2"), tmp_path / "pickled")
    torch.save(weights(folder), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(UserError, match="--allow_pickle"):
        sft(model_name_or_path=folder)
    assert sft(model_name_or_path=folder, allow_pickle=True)["steps"] == 1


def test_a_model_from_a_later_format_is_refused(sft, tmp_path):
    sft()
    path = tmp_path / "sft/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"d3rlhf": {"format_version": 2}}))
    with pytest.raises(UserError, match="format version 2"):
        sft(model_name_or_path="sft", output_dir="again")
