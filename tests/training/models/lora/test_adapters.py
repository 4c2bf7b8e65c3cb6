"""An adapter's folder as a model."""

import io
import json
import shutil
from pathlib import Path

import architectures
import peft
import pytest
import tiny
import torch
import transformers
from runs import assert_equal_but_for_rounding, flags
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from troubles import start

from training.cli import main
from training.errors import UserError
from training.models.loading import ModelSource

ALONE = {"lora_dim": 2, "learning_rate": 1e-2, "only_optimize_lora": True, "max_steps": 2}
IDS = torch.stack([tiny.random_ids(12, seed) for seed in range(3)])


def by_peft(base, folder="adapter", config=None, model=None, **settings):
    """An adapter as anyone would save it, with every trainable weight moved. Returns PEFT's model."""
    model = model or transformers.AutoModelForCausalLM.from_pretrained(base)
    config = config or peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | settings)
    adapted = peft.get_peft_model(model, config).eval()
    torch.manual_seed(1)
    for each in adapted.parameters():
        each.data += 0.05 * torch.randn_like(each) * each.requires_grad
    adapted.save_pretrained(folder)
    return adapted


def logits(name):
    return ModelSource(name, "--model").load_language_model(torch.float32).transformer(input_ids=IDS).logits


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        (
            "llama",
            {
                "use_rslora": True,
                "rank_pattern": {"q_proj": 2},
                "layers_to_transform": [1],
                "target_modules": ["q_proj", "up_proj"],
            },
        ),
        ("llama", {"alpha_pattern": {"q_proj": 2}}),
        ("llama", {"use_dora": True}),
        ("llama", {"init_lora_weights": "pissa"}),
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
        ("llama", {"config": peft.IA3Config()}),
        ("qwen3", {"modules_to_save": ["lm_head"]}),  # these three have a tied head
        ("qwen3", {"target_modules": ["q_proj", "lm_head", "embed_tokens"]}),
        ("qwen3", {"trainable_token_indices": [7, 3]}),
        ("gemma3", {}),
        ("qwen3_5", {}),  # on its text class
        ("mixtral", {}),
        ("gpt_oss", {"target_parameters": ["experts.down_proj"]}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_from_elsewhere_gives_pefts_own_outputs(family, settings):
    adapted = by_peft(architectures.save_model(family, "base"), **settings)
    assert_close(logits("adapter"), adapted(input_ids=IDS).logits, atol=1e-4, rtol=0)
    assert not torch.allclose(logits("adapter"), logits("base"), atol=1e-2)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", ["llama", "mixtral", "qwen3_moe", "deepseek_v3"])
def test_an_adapter_with_ranks_and_scales_by_layer_is_taken_into_the_next(family, stage_settings):
    """PEFT writes such patterns itself for a mixture of experts."""
    base = architectures.save_model(family, "base")
    by_peft(base, use_rslora=True, rank_pattern={"q_proj": 2}, alpha_pattern={"k_proj": 3})
    start(**stage_settings("sft") | ALONE | {"model_name_or_path": "adapter"}, output_dir="run")
    adapted = peft.PeftModel.from_pretrained(architectures.load_plain(family, base), "run/adapter")
    assert_close(adapted(input_ids=IDS).logits, logits("run"), atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_may_bring_new_tokens(stage_settings):
    base = architectures.save_model("qwen3", "base")
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(base), architectures.make_tokenizer()
    tokenizer.add_tokens([f"<new{number}>" for number in range(model.config.vocab_size - len(tokenizer) + 2)])
    tokenizer.add_special_tokens({"pad_token": "<new_pad>"})
    model.resize_token_embeddings(len(tokenizer))
    adapted = by_peft(base, model=model)
    tokenizer.save_pretrained("adapter")
    assert_close(logits("adapter"), adapted(input_ids=IDS).logits, atol=1e-4, rtol=0)
    start(**stage_settings("sft") | ALONE | {"model_name_or_path": "adapter"}, output_dir="run")
    assert_close(logits("run/adapter"), logits("run"), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "lora", "dora"),
    [("sft", False, False), ("dpo", True, False), ("reward", True, True), ("reward", True, False)],
)
def test_a_stage_from_an_adapter_equals_one_from_the_merged_model(stage, lora, dora, stage_settings):
    settings = stage_settings(stage) | (ALONE if lora else {"max_steps": 2})
    base = settings["model_name_or_path"]
    by_peft(base, use_dora=dora, target_modules=["q_proj", "down_proj"]).merge_and_unload().save_pretrained("merged")
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained("merged")
    shutil.copy(Path(base, "config.json"), "adapter")  # as some tools leave it
    for name in ("adapter", "merged"):
        start(**settings | {"model_name_or_path": name}, output_dir=f"from-{name}")
    if lora:
        # Its adapter holds the earlier one too, so that PEFT can put it on the first base.
        named = json.loads(Path("from-adapter/adapter/adapter_config.json").read_text())["base_model_name_or_path"]
        assert Path(named).samefile("adapter" if dora else base)
        auto = transformers.AutoModelForCausalLM if stage == "dpo" else transformers.AutoModelForSequenceClassification
        expected = auto.from_pretrained("from-merged")
        if dora:
            found = ModelSource("from-adapter/adapter", "").load_classifier(torch.float32)
        else:
            found = peft.PeftModel.from_pretrained(auto.from_pretrained(base, num_labels=1), "from-adapter/adapter")
        assert_close(found(IDS[:1]).logits, expected(IDS[:1]).logits, atol=1e-4, rtol=0)
        for name in ("adapter", "merged"):
            shutil.rmtree(f"from-{name}/adapter")
    assert_equal_but_for_rounding("from-adapter", "from-merged")


@pytest.mark.slow
def test_adapters_are_actor_reference_and_reward_and_serve_eval_score_and_chat(stage_settings, monkeypatch, capsys):
    start(**stage_settings("sft") | ALONE, output_dir="sft")
    start(**stage_settings("reward") | ALONE | {"model_name_or_path": "sft/adapter"}, output_dir="reward")
    tiny.write_rows(Path("pairs.jsonl"), tiny.pairs(4))
    results = []
    for ending in ("", "/adapter"):
        sft, reward, out = f"sft{ending}", f"reward{ending}", f"out{len(ending)}"
        models = {"actor_model_name_or_path": sft, "critic_model_name_or_path": reward}
        start(**stage_settings("ppo") | models, max_steps=2, output_dir=out)
        assert (
            main(["score", "pairs.jsonl", "--reward_model_name_or_path", reward, "--output", f"{out}-scores.jsonl"])
            == 0
        )
        judging = flags(reward_model_name_or_path=reward, max_answer_seq_len=6, output=f"{out}.json")
        assert main(["eval", sft, *judging]) == 0
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"red cat\n")))
        capsys.readouterr()
        assert main(["chat", sft, "--max_answer_seq_len", "6", "--temperature", "0"]) == 0
        scores = [json.loads(line)["chosen_reward"] for line in Path(f"{out}-scores.jsonl").read_text().splitlines()]
        results.append((capsys.readouterr().out, json.loads(Path(f"{out}.json").read_text())["win_rate"], scores))
    assert_equal_but_for_rounding("out8", "out0")
    assert results[1] == (*results[0][:2], pytest.approx(results[0][2], abs=1e-5))


@pytest.mark.slow
def test_a_pipeline_saves_the_last_adapter_alone_and_that_is_a_model_after_a_move(stage_settings):
    start(**stage_settings("train") | ALONE, save_adapter_only=True, output_dir="run")
    assert Path("run/sft/model.safetensors").exists()
    assert [path.name for path in Path("run/ppo/actor").iterdir()] == ["adapter"]
    expected = logits("run/ppo/actor")
    shutil.move("run", "moved")
    assert_close(logits("moved/ppo/actor"), expected)
    assert main(["eval", "moved", "--max_eval_rows", "2"]) == 0


def test_the_base_of_an_adapter_is_not_replaced_and_a_changed_one_is_refused(stage_settings):
    settings = stage_settings("sft") | {"max_steps": 1}
    start(**settings, output_dir="first")
    start(**settings | ALONE | {"model_name_or_path": "first"}, save_adapter_only=True, output_dir="second")
    for folder in ("first", "second"):
        with pytest.raises(UserError, match="would replace"):
            start(**settings | {"model_name_or_path": "second"}, overwrite=True, output_dir=folder)
    Path("elsewhere").mkdir()
    for name in ("first", "second"):
        shutil.copytree(name, f"elsewhere/{name}")
    with pytest.raises(UserError, match="would replace"):
        start(**settings | {"model_name_or_path": "elsewhere/second"}, overwrite=True, output_dir="elsewhere/first")
    start(**settings, seed=1, overwrite=True, output_dir="first")
    with pytest.raises(UserError, match="was trained on other weights than"):
        ModelSource("second", "--model").load_language_model(torch.float32)


@pytest.mark.parametrize(
    ("base", "message"),
    [
        ("./gone", r"adapter adapter goes on \./gone"),
        ("adapter", "goes on itself"),
        (None, "has no base_model_name_or_path"),
        ("gpt2", "not found in the base model"),
        ("wider", "another size"),
    ],
)
def test_an_adapter_without_its_base_is_explained(base, message, model_folder):
    by_peft(architectures.save_model("llama", "base"))
    shutil.copytree(model_folder("gpt2"), "gpt2")
    architectures.save_model("llama", "wider", intermediate_size=80)
    config = Path("adapter/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": base}))
    with pytest.raises(UserError, match=message):
        logits("adapter")


@pytest.mark.parametrize("lost", ["lora_", "layers.1.", "layers.0.mlp.up_proj.lora_B"])
def test_an_adapter_that_lacks_tensors_is_refused(lost):
    by_peft(architectures.save_model("llama", "base"))
    path = "adapter/adapter_model.safetensors"
    save_file({name: each.clone() for name, each in load_file(path).items() if lost not in name}, path)
    with pytest.raises(UserError, match="lacks weights such as"):
        logits("adapter")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_may_have_cut_a_padded_vocabulary():
    size = len(architectures.make_tokenizer())
    model = architectures.load_plain("llama", architectures.save_model("llama", "base", vocab_size=size + 9))
    model.resize_token_embeddings(size)
    adapted = by_peft("base", model=model)
    assert_close(logits("adapter"), adapted(IDS).logits, atol=1e-4, rtol=0)


def test_a_classifiers_adapter_has_all_its_labels():
    base = architectures.save_model("llama", "base")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    adapted = by_peft(base, model=model, task_type="SEQ_CLS")
    source = ModelSource("adapter", "--model")
    assert list(source.config.id2label) == [0, 1, 2]
    assert_close(source.load_classifier(torch.float32)(IDS).logits, adapted(IDS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("text", ['{"peft_type": "LORA",}', '{"peft_type": "lora"}'])
def test_a_slip_in_an_edited_config_names_the_file(text):
    Path("adapter").mkdir()
    Path("adapter/adapter_config.json").write_text(text)
    with pytest.raises(UserError, match=r"its adapter_config\.json is not valid"):
        logits("adapter")


def test_a_pickled_adapter_is_read_only_on_request():
    adapted = by_peft(architectures.save_model("llama", "base"))
    adapted.save_pretrained("pickled", safe_serialization=False)
    with pytest.raises(UserError, match="--allow_pickle"):
        logits("pickled")
    model = ModelSource("pickled", "--model", allow_pickle=True).load_language_model(torch.float32)
    assert_close(model.transformer(IDS).logits, adapted(IDS).logits, atol=1e-4, rtol=0)
