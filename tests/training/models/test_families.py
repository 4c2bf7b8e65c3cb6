"""Every family through every stage. Plain Transformers must open each result, and agree with us on its numbers."""

import functools
import json
import logging
from pathlib import Path

import architectures
import pytest
import quantised
import tiny
import torch
import transformers
from architectures import ARCHITECTURES, TOWERS, load_plain
from runs import weights
from troubles import start

from data_utils.batching import TokenRow, pack
from training.trainer.stage_run import StageRun

pytestmark = pytest.mark.slow

IDS = tiny.random_ids(3 * architectures.WINDOW, seed=0).clamp(min=20)  # no special token


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return tmp_path_factory.mktemp("families")


@pytest.fixture(scope="module")
def published(inputs):
    return functools.cache(lambda name: architectures.save_model(name, inputs / name))


@pytest.fixture(scope="module")
def settings(inputs):
    data = {"data_path": [tiny.write_rows(inputs / "pairs.jsonl", tiny.pairs(12))], "data_split": "1,1,1"}
    data |= {"data_output_path": str(inputs / "cache"), "max_steps": 2, "eval_fraction": 0}

    def of(stage, model, rows=2, **changes):
        own = {"model_name_or_path": model, "learning_rate": 1e-2, "per_device_train_batch_size": rows}
        if stage == "ppo":
            own = {"actor_model_name_or_path": model, "actor_learning_rate": 1e-2, "max_answer_seq_len": 4}
            own |= {"per_device_generation_batch_size": rows, "per_device_training_batch_size": rows}
        return {"stage": stage, "output_dir": stage} | data | own | changes

    return of


@pytest.fixture
def as_trained(monkeypatch):
    """By a run's folder, our own log-probs or score for `IDS`, taken from the engine's model as it is being saved."""
    found, save = {}, StageRun.save

    @torch.no_grad()
    def saving(run, trained, source, chat_format, subfolder=""):
        is_scalar = hasattr(trained.model, "offset")
        batch = pack([[TokenRow(IDS, torch.arange(len(IDS))[-1:] if is_scalar else torch.arange(len(IDS) - 1))]])
        with trained.weights.reading() as model:
            numbers = model(batch) if is_scalar else model(batch, IDS[1:]).log_probs
        found[str(Path(run.folder.path.name, subfolder))] = numbers
        save(run, trained, source, chat_format, subfolder)

    monkeypatch.setattr(StageRun, "save", saving)
    return found


def stored_config(folder):
    return json.loads(Path(folder, "config.json").read_text())


def assert_nothing_amiss(report):
    assert not any(report.values()), report


def assert_whole(name, source, folder):
    """The same class, files and tensors as its source, of which only the text part has moved."""
    architecture = ARCHITECTURES[name]
    assert stored_config(folder)["architectures"] == [architecture.class_name]
    for file in architecture.processor_files:
        assert Path(folder, file).read_bytes() == Path(source, file).read_bytes()
    before, after = weights(source), weights(folder)
    assert after.keys() == before.keys()
    untouched = {key for key in before if key in architecture.unloaded or set(key.split(".")) & set(TOWERS)}
    assert all(torch.equal(before[key], after[key]) for key in untouched)
    assert not all(torch.equal(before[key], after[key]) for key in before if "norm" not in key)


@torch.no_grad()
def plain_log_probs(name, folder):
    model, report = load_plain(name, folder, output_loading_info=True)
    assert_nothing_amiss(report)
    return model(input_ids=IDS[None]).logits[0, :-1].log_softmax(-1).gather(1, IDS[1:, None])[:, 0]


def open_classifier(folder):
    """As docs/models.md says."""
    config = transformers.AutoConfig.from_pretrained(folder)
    classifier = transformers.AutoModelForSequenceClassification
    if type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        family = transformers.MODEL_MAPPING[type(config)].__base__

        class Classifier(transformers.modeling_layers.GenericForSequenceClassification, family):
            config_class = type(config)

        classifier = Classifier
    model, report = classifier.from_pretrained(folder, output_loading_info=True)
    assert_nothing_amiss(report)
    return model


@torch.no_grad()
def plain_score(folder):
    model = open_classifier(folder)
    return model(input_ids=IDS[None]).logits[0] - model.config.d3rlhf["score_offset"]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_family_goes_through_sft_reward_dpo_and_grpo(name, published, settings, as_trained):
    source = published(name)
    start(**settings("sft", source, weight_decay=0.1))
    start(**settings("reward", "sft"))
    start(**settings("dpo", "sft"))
    start(**settings("ppo", "dpo", reward_model_name_or_path="reward", advantage="grpo", samples_per_prompt=2))

    for origin, folder in ((source, "sft"), ("sft", "dpo"), ("dpo", "ppo/actor")):
        assert_whole(name, origin, folder)
        torch.testing.assert_close(plain_log_probs(name, folder), as_trained[folder], atol=1e-4, rtol=0)
    assert as_trained["reward"].abs() > 1e-3
    torch.testing.assert_close(plain_score("reward"), as_trained["reward"], atol=1e-4, rtol=0)


QUANTISED = [
    ("gpt_oss", quantised.mxfp4),
    ("qwen3_moe", quantised.fp8),
    ("ministral3", quantised.fp8_by_tensor),
    ("gemma3", quantised.nf4),
    ("qwen3", quantised.int8),
]


@pytest.mark.parametrize(("name", "quantise"), QUANTISED)
def test_a_quantised_checkpoint_is_dequantised_and_saved_plain(name, quantise, settings, caplog):
    expected = quantise(name, architectures.save_model(name, "source"))
    transformers.GenerationConfig(do_sample=True, temperature=0.3).save_pretrained("source")
    with caplog.at_level(logging.INFO, "training"):
        start(**settings("dpo", "source", learning_rate=1e-12))
    assert caplog.text.count("is dequantised from") == 1
    assert "quantization_config" not in Path("dpo/config.json").read_text()
    assert transformers.GenerationConfig.from_pretrained("dpo").temperature == 0.3
    torch.testing.assert_close(weights("dpo"), expected, atol=1e-6, rtol=0)
    plain_log_probs(name, "dpo")
    start(**settings("reward", "source"))
    assert plain_score("reward").abs() > 1e-3
