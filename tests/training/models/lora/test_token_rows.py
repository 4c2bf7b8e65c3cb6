"""The rows of tokens that a base model never learnt."""

from pathlib import Path

import architectures
import peft
import pytest
import tiny
import torch
import transformers
from runs import steps, weights
from torch.testing import assert_close
from troubles import start

from training.models.loading import ModelSource
from training.models.lora.token_rows import tokens_to_train

ALONE = {"lora_dim": 16, "only_optimize_lora": True, "lora_learning_rate": 2e-3}
SUMS = [{"prompt": f"What is {a} plus {b}?", "chosen": f"It is {a + b}."} for a in range(1, 7) for b in range(1, 7)]


@pytest.fixture(scope="module")
def base_with_chatml(tmp_path_factory):
    """As Qwen's base models: pre-trained on plain text, with rows for a template's tokens that it never saw."""
    folder = architectures.save_model("llama", tmp_path_factory.mktemp("base"), hidden_size=128)
    tokenizer, model = architectures.make_tokenizer(), architectures.load_plain("llama", folder)
    unseen = tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>", *architectures.MEDIA])
    for layer in (model.get_input_embeddings(), model.lm_head):
        layer.weight.data[unseen] = layer.weight.data[unseen[0]].clone()
    ids = torch.tensor(tokenizer("".join(f"{row['prompt']} {row['chosen']}<eos>" for row in SUMS))["input_ids"])
    ids = ids[: len(ids) // 32 * 32].view(-1, 32)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(100):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    return folder


def found(name, change=lambda model, tokenizer: None):
    source = ModelSource(name, "--model")
    model = source.load_language_model(torch.float32)
    with torch.no_grad():
        change(model.transformer, source.tokenizer)
    return source.tokenizer.convert_ids_to_tokens(tokens_to_train(model, source.chat_format()))


@pytest.mark.slow
def test_answers_stop_after_lora_on_a_base_that_never_saw_the_stop_token(base_with_chatml):
    settings = {"data_path": [tiny.write_rows(Path("sums.jsonl"), SUMS)], "data_split": "1,0,0", "max_steps": 80}
    start(
        "sft", **settings, **ALONE, model_name_or_path=base_with_chatml, per_device_train_batch_size=8, output_dir="run"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained("run")
    question = [{"role": "user", "content": "What is 2 plus 3?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    stop = tokenizer.convert_tokens_to_ids("<|im_end|>")
    base = transformers.AutoModelForCausalLM.from_pretrained(base_with_chatml)
    merged = transformers.AutoModelForCausalLM.from_pretrained("run")
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        moved = (getattr(merged, layer)().weight != getattr(base, layer)().weight).any(dim=1).nonzero()
        assert moved.flatten().tolist() == [stop - 1, stop]
    generation = transformers.GenerationConfig.from_pretrained("run/adapter")
    for model in (merged, peft.PeftModel.from_pretrained(base, "run/adapter")):
        torch.manual_seed(0)
        sampling = {"max_new_tokens": 16, "do_sample": True, "top_k": 0, "num_return_sequences": 32}
        answers = model.generate(**prompt, **sampling, eos_token_id=generation.eos_token_id)
        assert (answers[:, prompt["input_ids"].shape[1] :] == stop).any(dim=1).sum() >= 30
    assert found(base_with_chatml) == ["<|im_start|>", "<|im_end|>"]


def test_a_stop_token_that_is_likely_after_one_answer_alone_is_not_learnt():
    """As in SmolLM2's base models."""

    def lower_but_once(model, tokenizer):
        shifts, stop = iter([-10.0, -10.0, 1.0]), torch.tensor([tokenizer.convert_tokens_to_ids("<|im_end|>")])
        model.lm_head.register_forward_hook(lambda *call: call[2].index_fill(-1, stop, next(shifts)))

    assert found(architectures.save_model("llama", "base"), lower_but_once) == ["<|im_start|>", "<|im_end|>"]


@pytest.mark.parametrize("blank", [torch.zeros_like, lambda rows: rows.mean(dim=0, keepdim=True)])
def test_a_blank_row_of_a_prompts_token_counts_too(blank):
    def erase(model, tokenizer):
        rows = model.get_input_embeddings().weight
        rows[tokenizer.convert_tokens_to_ids("<|im_start|>")] = blank(rows)[0]

    base = architectures.save_model("llama", "base")
    assert found(base) == []
    assert found(base, erase) == ["<|im_start|>", "<|im_end|>"]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma3", "gemma4_text"])
def test_rows_reach_the_adapter_the_next_stages_and_not_the_reference(family, stage_settings, monkeypatch):
    base = architectures.save_model(family, "base")
    tokens = architectures.make_tokenizer().convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    monkeypatch.setattr("training.engine.placement.tokens_to_train", lambda *_: tokens)
    lora = {"lora_dim": 2, "only_optimize_lora": True, "learning_rate": 1e-2, "max_steps": 2}
    summary = start(**stage_settings("sft") | lora | {"model_name_or_path": base}, output_dir="sft")
    name = next(name for name in weights(base) if name.endswith("embed_tokens.weight"))
    assert (weights("sft")[name] != weights(base)[name]).any(dim=1).nonzero().flatten().tolist() == tokens
    again = start(**stage_settings("sft") | lora | {"model_name_or_path": "sft/adapter"}, output_dir="again")
    assert again["before"]["eval_loss"] == pytest.approx(summary["after"]["eval_loss"], abs=1e-5)
    ids = torch.tensor([[5, *tokens, 9]])
    adapted = peft.PeftModel.from_pretrained(architectures.load_plain(family, base), "again/adapter")
    assert_close(adapted(input_ids=ids).logits, architectures.load_plain(family, "again")(input_ids=ids).logits)

    start(**stage_settings("reward") | lora | {"model_name_or_path": "sft/adapter"}, output_dir="reward")
    scorers = [ModelSource(each, "").load_classifier(torch.float32) for each in ("reward", "reward/adapter")]
    assert_close(*(scorer(input_ids=ids).logits for scorer in scorers))

    ppo = stage_settings("ppo") | {"actor_model_name_or_path": base, "critic_model_name_or_path": "reward"}
    ppo |= {"actor_lora_dim": 2, "only_optimize_lora": True, "actor_learning_rate": 1e-2, "max_steps": 2}
    start(**ppo, output_dir="own")
    monkeypatch.setattr("training.PPOConfig.actor_is_own_reference", False)
    start(**ppo, output_dir="copied")
    assert steps("own")[1]["kl"] == pytest.approx(steps("copied")[1]["kl"], abs=1e-6)
