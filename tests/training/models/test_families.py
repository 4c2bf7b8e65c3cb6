"""Every family through every stage. Plain Transformers must open each result, and agree with us on its numbers."""

import functools
import json
import logging
import re
import shutil
from pathlib import Path

import architectures
import huggingface_hub
import pytest
import quantised
import tiny
import torch
import transformers
from architectures import ARCHITECTURES, TOWERS, load_plain
from runs import ROOT, assert_equal_but_for_rounding, flags, launch, weights
from safetensors.torch import load_file, save_file
from troubles import start

from data_utils.batching import TokenRow, pack
from data_utils.collators import pad_rows
from training.cli import main
from training.models.libraries import load_peft
from training.models.loading import ModelSource
from training.objectives.reward import head_gain
from training.trainer.stage_run import StageRun

pytestmark = pytest.mark.slow

MODELS_PAGE = ROOT / "docs/models.md"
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
    def saving(run, trained, source, chat_format, subfolder="", values=None):
        is_scalar = hasattr(trained.model, "offset")
        batch = pack([[TokenRow(IDS, torch.arange(len(IDS))[-1:] if is_scalar else torch.arange(len(IDS) - 1))]])
        with trained.weights.reading() as model:
            numbers = model(batch) if is_scalar else model(batch, IDS[1:]).log_probs
        if is_scalar and values:  # the reward stage saves its head divided by the scores' spread
            spread = trained.model.logit_scale / head_gain(source.width)
            numbers = (numbers + trained.model.offset) / spread - trained.model.offset
        found[str(Path(run.folder.path.name, subfolder))] = numbers
        save(run, trained, source, chat_format, subfolder, values)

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
def log_probs(model):
    return model(input_ids=IDS[None]).logits[0, :-1].log_softmax(-1).gather(1, IDS[1:, None])[:, 0]


def plain_log_probs(name, folder):
    model, report = load_plain(name, folder, output_loading_info=True)
    assert_nothing_amiss(report)
    return log_probs(model)


def open_classifier(folder):
    """By the Auto class, or else by the class that docs/models.md gives."""
    classifier = transformers.AutoModelForSequenceClassification
    if not hasattr(transformers, stored_config(folder)["architectures"][0]):
        names = {"folder": folder}
        exec(re.search(r"```python\n(.*?)```", MODELS_PAGE.read_text(), re.DOTALL)[1], names)
        classifier = names["Classifier"]
    model, report = classifier.from_pretrained(folder, output_loading_info=True)
    assert_nothing_amiss(report)
    return model


@torch.no_grad()
def plain_score(folder, ids=IDS):
    model = open_classifier(folder)
    return model(input_ids=ids[None]).logits[0] - model.config.d3rlhf["score_offset"]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_family_goes_through_sft_reward_dpo_and_grpo(name, published, settings, as_trained, caplog):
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

    classifier = stored_config("reward")["architectures"][0]
    cells = [
        ARCHITECTURES[name].title,
        f"`{stored_config('sft')['architectures'][0]}`",
        f"`{classifier}`" if hasattr(transformers, classifier) else "[generic](#reward-models-and-critics)",
        "no" if "padded path" in caplog.text else "yes",
    ]
    assert f"| {' | '.join(cells)} |" in MODELS_PAGE.read_text().splitlines()


def test_the_docs_list_no_other_family():
    (table,) = re.findall(r"^\| Family \|.*?\n\n", MODELS_PAGE.read_text(), re.DOTALL | re.MULTILINE)
    assert re.findall(r"^\| (.+?) \|", table, re.MULTILINE)[1:] == [each.title for each in ARCHITECTURES.values()]


@pytest.mark.parametrize("name", ["gemma4_moe", "mistral3"])
def test_a_classifier_that_transformers_lacks_is_a_critic_and_a_judge(name, published, settings, as_trained):
    start(**settings("reward", published(name)))
    start(**settings("ppo", published(name), critic_model_name_or_path="reward", critic_learning_rate=1e-2))
    torch.testing.assert_close(plain_score("ppo/critic"), as_trained["ppo/critic"], atol=1e-4, rtol=0)
    assert as_trained["ppo/critic"] != as_trained["reward"]

    rows = tiny.write_rows(Path("rows.jsonl"), [{"prompt": "red cat", "response": "blue dog"}])
    assert main(["score", rows, "--reward_model_name_or_path", "reward", "--output", "scored.jsonl"]) == 0
    turns = [{"role": "user", "content": "red cat"}, {"role": "assistant", "content": "blue dog"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained("reward")
    ids = torch.tensor(tokenizer(tokenizer.apply_chat_template(turns, tokenize=False).rstrip()).input_ids)
    assert json.loads(Path("scored.jsonl").read_text())["reward"] == pytest.approx(plain_score("reward", ids), abs=1e-4)

    models = flags(baseline_model_name_or_path=published(name), reward_model_name_or_path="reward")
    assert main(["eval", "ppo/actor", *models, *flags(data_path=rows, max_answer_seq_len=4), "--all_rows"]) == 0


def mamba(sizes):
    return transformers.MambaForCausalLM(transformers.MambaConfig(**sizes, state_size=4))


def llama4(sizes):
    """Its text part is a whole language model, head and all."""
    text = sizes | {"head_dim": 8, "intermediate_size": 16, "intermediate_size_mlp": 16, "num_local_experts": 2}
    vision = sizes | {"intermediate_size": 16, "image_size": 8, "patch_size": 4, "vision_output_dim": 16}
    vision |= {"projector_input_dim": 16, "projector_output_dim": 16}
    config = transformers.Llama4Config(text_config=text, vision_config=vision)
    return transformers.Llama4ForConditionalGeneration(config)


@pytest.mark.parametrize("make", [mamba, llama4])
def test_a_family_of_unusual_build_becomes_a_reward_model(make, settings, as_trained):
    tokenizer = architectures.make_tokenizer()
    tokenizer.save_pretrained("source")
    torch.manual_seed(0)
    make({"vocab_size": len(tokenizer), "hidden_size": 32, "num_hidden_layers": 2}).save_pretrained("source")
    start(**settings("reward", "source"))
    ours, plain = ModelSource("reward", "--model").load_classifier(torch.float32), open_classifier("reward")
    input_ids, mask = pad_rows([IDS, IDS.repeat(2)], fill=tokenizer.pad_token_id)
    spread = plain.config.d3rlhf["logit_scale"] / head_gain(32)  # dividing by it magnifies rounding too
    expected = spread * (as_trained["reward"] + plain.config.d3rlhf["score_offset"])
    torch.testing.assert_close(spread * ours(input_ids=input_ids, attention_mask=mask).logits[0], expected)
    torch.testing.assert_close(spread * plain.score(plain.base_model(IDS[None])[0][0, -1]), expected)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5", "mistral3"])
def test_lora_and_dropout_reach_the_text_part_alone(name, published, settings, as_trained):
    start(**settings("sft", published(name), lora_dim=2, only_optimize_lora=True, dropout=0.25))
    assert_whole(name, published(name), "sft")
    config = stored_config("sft")
    assert config["text_config"]["attention_dropout"] == 0.25
    assert not config["vision_config"].get("attention_dropout")

    assert all(".language_model." in key for key in load_file("sft/adapter/adapter_model.safetensors"))
    adapted = load_peft().PeftModel.from_pretrained(load_plain(name, published(name)), "sft/adapter")
    torch.testing.assert_close(log_probs(adapted), as_trained["sft"], atol=1e-4, rtol=0)


def test_a_sharded_checkpoint_of_the_hub_is_saved_whole(published, settings, monkeypatch):
    repository = Path("hub/models--someone--tiny").absolute()
    snapshot = shutil.copytree(published("qwen3_5"), repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(snapshot.name)
    tensors = weights(published("qwen3_5"))
    (snapshot / "model.safetensors").unlink()
    shard_of = {key: f"{'extra' if key.startswith('mtp') else 'main'}.safetensors" for key in tensors}
    for shard in set(shard_of.values()):
        save_file({key: tensors[key] for key in tensors if shard_of[key] == shard}, snapshot / shard)
    (snapshot / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    start(**settings("sft", "someone/tiny"))
    assert_whole("qwen3_5", published("qwen3_5"), "sft")


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_template_that_only_the_processor_has_is_used_and_never_left_outdated(is_replaced, published, settings):
    source = shutil.copytree(published("gemma3"), Path("source"))
    (source / "chat_template.jinja").unlink()
    (source / "chat_template.json").write_text(json.dumps({"chat_template": tiny.CHATML}))
    Path("other.jinja").write_text(tiny.INSTRUCT)
    start(**settings("sft", "source", chat_template="other.jinja" if is_replaced else None))
    of_processor = transformers.ProcessorMixin.get_processor_dict("sft")[0]["chat_template"]
    of_tokenizer = transformers.AutoTokenizer.from_pretrained("sft").chat_template
    assert of_processor == of_tokenizer == (tiny.INSTRUCT if is_replaced else tiny.CHATML)


def test_tensors_that_cannot_be_kept_are_named(settings, caplog):
    source = Path(architectures.save_model("qwen3_5", "source"))
    quantised.fp8("qwen3_5", source)
    start(**settings("sft", "source"))
    assert re.search(r"saved without the checkpoint's tensors .*\(3, such as mtp\.fc\.weight", caplog.text)
    assert not [key for key in weights("sft") if key.startswith("mtp") or "scale" in key]


def test_a_reward_model_does_not_report_the_language_head_as_lost(settings, caplog):
    caplog.set_level(logging.INFO)
    tokenizer = architectures.make_tokenizer()
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(
        "in"
    )
    tokenizer.save_pretrained("in")
    assert "embed_out.weight" in load_file("in/model.safetensors")
    start(**settings("reward", "in"))
    assert "trained on" in caplog.text
    assert "saved without" not in caplog.text


def test_two_ranks_with_zero_give_what_one_rank_gives(published, settings, tmp_path):
    quantised.mxfp4("gpt_oss", mxfp4 := architectures.save_model("gpt_oss", tmp_path / "mxfp4"))
    critic = {"critic_model_name_or_path": str(tmp_path / "reward-alone"), "critic_learning_rate": 1e-2}
    cases = {
        "sft": ("sft", published("gemma3"), {"weight_decay": 0.1}, {"zero_stage": 2}),
        "dpo": ("dpo", published("qwen3_5_moe"), {}, {"zero_stage": 3}),
        "text_classifier": ("reward", published("mistral3"), {}, {"zero_stage": 3}),
        "dequantised": ("dpo", mxfp4, {}, {"zero_stage": 3, "troubles": {"watching_weights": []}}),
        "reward": ("reward", published("gemma4"), {}, {"zero_stage": 3}),
        "ppo": ("ppo", published("gemma4"), critic, {"actor_zero_stage": 3, "critic_zero_stage": 3}),
    }
    runs = []
    for name, (stage, model, what, how) in cases.items():
        start(**settings(stage, model, output_dir=f"{name}-alone", **what))
        runs.append(settings(stage, model, rows=1, output_dir=name, **what, **how))
    launch(tmp_path, {"runs": runs})
    for name in cases:
        assert_equal_but_for_rounding(name, f"{name}-alone")
    for name, folder in (("gemma3", "sft"), ("qwen3_5_moe", "dpo"), ("gemma4", "ppo/actor")):
        assert_whole(name, published(name), folder)
    assert json.loads(Path("dequantised.weights.json").read_text())["loaded"] == pytest.approx([0.5], abs=0.01)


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


def test_a_negative_count_of_positions_means_no_limit(model_folder, tmp_path):
    config = transformers.XLNetConfig(d_model=16, n_layer=1, n_head=2, d_inner=16, num_labels=1)
    assert config.max_position_embeddings == -1
    transformers.XLNetForSequenceClassification(config).save_pretrained(tmp_path / "model")
    transformers.AutoTokenizer.from_pretrained(model_folder("llama")).save_pretrained(tmp_path / "model")
    source = ModelSource(str(tmp_path / "model"), "--model")
    assert (source.position_limit, source.context) == (float("inf"), 2048)
