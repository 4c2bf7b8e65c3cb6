"""DeepSpeed-Chat's features: its saved reward models, the pre-training loss, TensorBoard and printing."""

import re
import shutil
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from runs import assert_identical, metrics, steps, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from troubles import start

from data_utils.errors import DataError
from data_utils.phases.text_blocks import TextBlocks
from data_utils.sources.base import SourceOptions
from data_utils.sources.lookup import find_source
from data_utils.tokenization.chat_format import ChatFormat
from training.errors import Interrupted, UserError


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "prefix", "zero_stage"), [("opt", "rwtransformer", 0), ("llama", "rwtranrsformer", 3)]
)
def test_its_saved_reward_model_trains_ppo_as_the_same_weights_in_our_format_do(
    layout, prefix, zero_stage, stage_settings, model_folder
):
    settings = stage_settings("ppo", layout) | {"max_steps": 2, "critic_zero_stage": zero_stage}
    start(**settings, output_dir="ours")
    ours = transformers.AutoModelForSequenceClassification.from_pretrained(settings["critic_model_name_or_path"])
    folder = Path(shutil.copytree(model_folder(layout), "chat"))  # it keeps the language model's config
    (folder / "model.safetensors").unlink()
    state = {f"{prefix}.{name}": value for name, value in ours.base_model.state_dict().items()}
    torch.save(state | {"v_head.weight": ours.score.weight.data}, folder / "pytorch_model.bin")
    settings |= {"critic_model_name_or_path": "chat", "output_dir": "theirs"}
    with pytest.raises(UserError, match="--allow_pickle"):
        start(**settings)
    start(**settings, allow_pickle=True)
    assert_identical("theirs", "ours")
    with pytest.raises(UserError, match="is a reward model"):
        start(**settings | {"actor_model_name_or_path": "chat"}, allow_pickle=True, overwrite=True)


@pytest.mark.slow
def test_the_pretraining_loss_is_the_models_own_and_pulls_by_its_weight(stage_settings, tmp_path):
    text = " ".join(tiny.WORDS)
    (tmp_path / "one.txt").write_text(text + "\n")
    settings = stage_settings("ppo") | {"ppo_epochs": 1, "generation_batches": 1}
    start(**settings, output_dir="without")
    for weight in (0, 5):
        start(**settings, unsupervised_dataset_name="one.txt", unsup_coef=weight, output_dir=f"by{weight}")
    source = settings["actor_model_name_or_path"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    ids = torch.tensor([[*tokenizer(text)["input_ids"], tokenizer.eos_token_id]])
    expected = transformers.AutoModelForCausalLM.from_pretrained(source)(ids, labels=ids).loss.item()
    idle, pulled = ([line["unsupervised_loss"] for line in steps(name)] for name in ("by0", "by5"))
    assert idle[0] == pulled[0] == pytest.approx(expected, abs=1e-5)
    assert pulled[-1] < idle[-1] - 0.2
    torch.testing.assert_close(weights("by0/actor"), weights("without/actor"), atol=0, rtol=0)


def test_text_is_cut_into_blocks_with_nothing_lost(tokenizer_of, tmp_path):
    chat_format = ChatFormat(tokenizer_of("opt"))

    def blocks(rows, skip_bad_rows=False):
        source = find_source(tiny.write_rows(tmp_path / "text.jsonl", rows), SourceOptions())
        return TextBlocks(source, chat_format, 7, tmp_path / "cache", skip_bad_rows)

    texts = [" ".join(tiny.WORDS[index % 9 :]) for index in range(1100)]
    cut = blocks([{"id": 1, "Text": text} for text in [*texts, "", None]])
    stop = chat_format.tokenizer.eos_token_id
    expected = [token for text in texts for token in (*chat_format.tokenizer(text)["input_ids"], stop)]
    assert (
        torch.cat([cut[index] for index in range(len(cut))]).tolist()
        == expected[: None if len(expected) % 7 != 1 else -1]
    )
    assert {len(cut[index]) for index in range(len(cut) - 1)} == {7}
    with pytest.raises(DataError, match='line 2: the row has no column "text"'):
        blocks([{"text": "red"}, {"title": "cat", "body": "dog"}])
    assert blocks([{"text": "red"}, {"text": 5}], skip_bad_rows=True).bad_rows == 1
    with pytest.raises(DataError, match="holds no text"):
        blocks([{"text": " "}])


def test_tensorboard_has_every_step_once_after_a_resume(stage_settings):
    settings = stage_settings("sft") | {"enable_tensorboard": True, "output_dir": "run", "save_steps": 2}
    with pytest.raises(KeyboardInterrupt) as stop:
        start(**settings, troubles={"crash": ("log", 5)})
    assert not isinstance(stop.value, Interrupted)
    start(**settings, resume=True)
    events = EventAccumulator("run/tensorboard").Reload()
    assert [(each.step, each.value) for each in events.Scalars("train/loss")] == [
        (line["step"], pytest.approx(line["loss"])) for line in steps("run")
    ]
    assert [each.step for each in events.Scalars("eval/loss")] == [0, metrics("run")[-1]["step"]]


def test_losses_and_answers_are_printed_on_request_as_harmless_text(stage_settings, tmp_path, caplog):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": f"red \x1b[2J {index}"} for index in range(8)])
    settings = stage_settings("ppo") | {"data_path": [data], "data_split": "0,0,1", "eval_fraction": 0, "max_steps": 4}
    with caplog.at_level("INFO", "training"):
        start(**settings, print_loss=True, print_answers=True, print_answers_interval=3, output_dir="run")
    text = "\n".join(caplog.messages)
    assert re.findall(r"step (\d)/4, loss", text) == ["1", "2", "3", "4"]
    assert re.findall(r"step (\d), score", text) == ["3"] * 8
    assert "\x1b" not in text
