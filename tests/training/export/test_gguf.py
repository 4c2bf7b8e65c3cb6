"""Each exported file is run by the real llama.cpp, and compared with Transformers."""

import json
import os
import runpy
import shutil
import sys
from pathlib import Path

import architectures
import gguf
import pytest
import tiny
import torch
import transformers
from runs import ROOT
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN3_5

from training.cli import main
from training.export.llama_cpp.families import FAMILIES
from training.export.llama_cpp.vocabulary import PRE_TOKENIZERS
from training.models.loading import ModelSource

pytestmark = pytest.mark.slow

WITH_MARKS = "नमस्ते"
TEXT = f"It's 12345 o'Clock,  no?\n\n  if (redDog >= 3.14):/\n\tHTTPCat  \r\n naïve Ünï 日本語 {WITH_MARKS} 🙂 !!"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# A family of `architectures` or a layout of `tiny`, with what is changed in its config.
MODELS = [
    ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "vocab_size": 448}),
    ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}}),
    ("llama", {"rope_parameters": YARN | {"beta_fast": 4.0, "truncate": False, "attention_factor": 1.5}}),
    ("mistral", {"sliding_window": 2048, "max_position_embeddings": 4096}),
    ("qwen3", {"rope_parameters": YARN}),
    ("gpt_oss", {"rope_parameters": YARN}),
    *((name, {}) for name in ("mixtral", "mistral3", "ministral3", "qwen3_moe", "gemma2", "gemma3_text", "gemma3")),
    *((name, {}) for name in ("gemma4", "gemma4_moe", "qwen3_5", "qwen3_5_moe", "qwen2", "gpt2", "neox")),
]


@pytest.fixture(scope="module")
def serving():
    if not shutil.which("llama-server"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs llama.cpp on PATH, which conda-forge has")
    start = runpy.run_path(str(ROOT / "benchmarks/llama_server.py"))["serving"]
    exact = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
    return lambda: start("model.gguf", *exact)


def save(name="llama", tokenizer=None, **settings):
    if name in architectures.ARCHITECTURES:
        model = architectures.make_model(name, **({"vocab_size": len(tokenizer)} if tokenizer else {}) | settings)
    else:
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(tiny.make_config(name, architectures.make_tokenizer()))
        for weight in model.parameters():
            weight.data += 0.1 * torch.randn_like(weight)  # biases and norms start as constants
    tokenizer = tokenizer or architectures.make_tokenizer()
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    return model.eval()


def export(*flags, status=0):
    assert main(["export", "model", "--format", "gguf", "--output", "model.gguf", *flags]) == status
    return gguf.GGUFReader("model.gguf") if status == 0 else None


def largest_difference(ask, model):
    """Of the log-probs of all tokens, after prompts that are shorter and longer than any sliding window."""
    differences = []
    for length in (3, 40, 100):
        ids = tiny.random_ids(length, seed=length) + 10  # past the tokens that stand for images
        with torch.no_grad():
            expected = model(input_ids=ids[None]).logits[0, -1].log_softmax(-1)
        # The server holds back an answer that is half a character, so the answer is fixed.
        answer = ask("completion", prompt=ids.tolist(), n_predict=1, n_probs=len(expected), grammar='root ::= "aa"')
        found = {each["id"]: each["logprob"] for each in answer["completion_probabilities"][0]["top_logprobs"]}
        differences.append((torch.tensor([found[index] for index in range(len(expected))]) - expected).abs().max())
    return max(differences)


def assert_same_prompts(ask, text=TEXT):
    turns = [("user", text), ("assistant", "blue bird"), ("user", "red cat")]
    dialogue = [{"role": role, "content": content} for role, content in turns]
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    tokenizer.chat_template = ModelSource("model", "MODEL").chat_format().template.saved
    expected = tokenizer.apply_chat_template(dialogue, add_generation_prompt=True)["input_ids"]
    prompt = ask("apply-template", messages=dialogue)["prompt"]
    assert ask("tokenize", content=prompt, add_special=True)["tokens"] == expected


@pytest.mark.parametrize(("name", "settings"), MODELS, ids=[name for name, _ in MODELS])
def test_llama_cpp_gives_the_same_log_probs(serving, name, settings):
    model = save(name, **settings)
    reader = export()
    with serving() as ask:
        assert largest_difference(ask, model) < 5e-3  # its GELU is a table in fp16
    if name == "mistral":
        assert reader.fields["llama.context_length"].contents() == 2048


def test_every_family_that_is_written_is_compared():
    tested = {save(name).config.get_text_config().model_type for name in dict(MODELS)}
    assert tested == FAMILIES.keys()


@pytest.mark.parametrize(("name", "dtype", "tolerance"), [("qwen3_5_moe", "fp16", 0.05), ("gpt_oss", "bf16", 0.2)])
def test_half_precision_has_fp32_where_llama_cpp_needs_it(serving, name, dtype, tolerance):
    model = save(name, **({"rope_parameters": YARN} if name == "gpt_oss" else {}))
    types = {tensor.name: tensor.tensor_type.name for tensor in export("--dtype", dtype).tensors}
    assert types["token_embd.weight"] == {"fp16": "F16", "bf16": "BF16"}[dtype]
    with serving() as ask:
        assert largest_difference(ask, model) < tolerance


def byte_level(splits, ignore_merges=False, normalizer=None):
    """Trained without splits, so that its merges cross every boundary that a wrong split would leave open."""
    backend = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    options = {"special_tokens": ["<bos>", "<|im_start|>", "<|im_end|>"], "show_progress": False}
    pieces = [TEXT[start : start + 4] for start in range(len(TEXT))]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(pieces, trainers.BpeTrainer(vocab_size=500, initial_alphabet=alphabet, **options))
    steps = [pre_tokenizers.Digits(True)] if "Digits" in splits else []
    steps += [
        pre_tokenizers.Split(Regex(split), "isolated") for split in splits if split not in ("Digits", "ByteLevel")
    ]
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex="ByteLevel" in splits)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, last])
    backend.normalizer = normalizer
    backend.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 0)])
    named = {"bos_token": "<bos>", "eos_token": "<|im_end|>", "chat_template": tiny.CHATML}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **named)


@pytest.mark.parametrize(("splits", "ignore_merges"), PRE_TOKENIZERS, ids=PRE_TOKENIZERS.values())
def test_byte_level_tokenizers_give_the_same_prompts(serving, splits, ignore_merges):
    """Each adds a BOS that its template lacks."""
    assert {((QWEN2,), False), ((QWEN3_5,), False)} < PRE_TOKENIZERS.keys()
    save(tokenizer=byte_level(splits, ignore_merges))
    export()
    with serving() as ask:
        # llama.cpp's own patterns for these two part a letter from a combining mark.
        parts_marks = PRE_TOKENIZERS[splits, ignore_merges] in ("tekken", "gpt-4o")
        assert_same_prompts(ask, TEXT.replace(WITH_MARKS, "") if parts_marks else TEXT)


def sentencepiece(kind, template):
    tokenizer = tiny.sentencepiece_tokenizer(Path("pieces"))
    if kind.startswith("gemma"):
        model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
        named = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
        tokenizer = transformers.GemmaTokenizer(model["vocab"], list(map(tuple, model["merges"])), **named)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("llama", tiny.INSTRUCT),
        ("llama", tiny.CHATML),
        ("llama", None),
        ("gemma3_text", "{{ bos_token }}" + tiny.CHATML),
        ("gemma4_moe", "{{ bos_token }}" + tiny.CHATML),
    ],
    ids=["instruct", "chatml", "markers", "gemma3", "gemma4"],
)
def test_sentencepiece_tokenizers_give_the_same_prompts(serving, name, template):
    save(name, sentencepiece(name, template))
    export()
    with serving() as ask:
        assert_same_prompts(ask)


def test_a_trained_model_keeps_its_defaults_and_stops(serving, model_folder):
    """Its template reads EOS, which is not its stop token, and a switch that llama.cpp would turn on."""
    Path("chat.jinja").write_text(
        "{{ eos_token + pad_token }}" + tiny.CHATML + "{{ 'red' if enable_thinking else '' }}"
    )
    rows = [{"prompt": f"{word} {index}", "chosen": "good dog"} for word in tiny.WORDS for index in range(4)]
    flags = ["--model_name_or_path", model_folder("qwen2"), "--data_path", tiny.write_rows(Path("rows.jsonl"), rows)]
    flags += [
        "--chat_template",
        "chat.jinja",
        "--system_prompt",
        'Be\u200b "it\'s" \\u0041 %} é\n',
        "--max_steps",
        "30",
    ]
    flags += ["--chat_template_kwargs", '{"enable_thinking": false}', "--learning_rate", "1e-2"]
    assert main(["sft", *flags, "--per_device_train_batch_size", "4", "--output_dir", "model"]) == 0
    reader = export()
    with serving() as ask:
        assert_same_prompts(ask)
        answer = ask(
            "v1/chat/completions", messages=[{"role": "user", "content": "red 1"}], temperature=0, max_tokens=9
        )
    assert (answer["choices"][0]["message"]["content"], answer["choices"][0]["finish_reason"]) == ("good dog", "stop")
    assert reader.fields["general.dataset.0.name"].contents() == "rows.jsonl"
    assert Path("model.README.md").read_text().endswith(reader.fields["general.description"].contents())
    assert str(Path.cwd().parent).encode() not in Path("model.gguf").read_bytes()


def test_each_stop_token_stops_and_other_added_tokens_are_shown(serving, capsys):
    tokenizer = architectures.make_tokenizer()
    tokenizer.chat_template = None
    tokenizer.add_tokens(["<|a|>", "<|b|>", "<|c|>", "<|yes|>"], special_tokens=True)
    stops = tokenizer.convert_tokens_to_ids(["<eos>", "<|a|>", "<|b|>", "<|c|>"])
    save(tokenizer=tokenizer)
    transformers.GenerationConfig(eos_token_id=stops).save_pretrained("model")
    export(status=2)
    assert "no room for one of its stop tokens, <|c|>" in capsys.readouterr().err
    transformers.GenerationConfig(eos_token_id=stops[:3]).save_pretrained("model")
    export()
    with serving() as ask:
        assert_same_prompts(ask)

        def made_to_say(token):
            answer = ask("completion", prompt="red", n_predict=2, temperature=0, logit_bias=[[token, 100]])
            return answer["stop_type"], answer["content"]

        assert [made_to_say(stop)[0] for stop in (tokenizer.eos_token_id, *stops)] == 4 * ["eos"] + ["limit"]
        assert made_to_say(len(tokenizer) - 1) == ("limit", "<|yes|><|yes|>")


def swallowing_spaces():
    tokenizer = architectures.make_tokenizer()
    tokenizer.add_tokens([AddedToken("<|end|>", rstrip=True)], special_tokens=True)
    tokenizer.chat_template = tiny.CHATML.replace("<|im_end|>", "<|end|>")
    return tokenizer


@pytest.mark.parametrize(
    ("name", "tokenizer", "settings", "reason"),
    [
        ("llama", None, {"hidden_act": "gelu"}, "hidden_act is gelu"),
        ("mistral", None, {}, "sliding_window is 6"),
        ("qwen3", None, {"rope_parameters": LLAMA3}, "llama3 rope_parameters"),
        ("qwen3_moe", None, {"norm_topk_prob": False}, "norm_topk_prob is False"),
        ("gemma3_text", None, {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("llama", swallowing_spaces, {}, "swallow the spaces"),
        ("llama", lambda: byte_level([r"\w+"]), {}, "splits text in an unknown way"),
        ("llama", lambda: byte_level(["ByteLevel"], normalizer=normalizers.Lowercase()), {}, "in an unknown way"),
        ("deepseek_v3", None, {}, "--format merged --output DIR, and run: python convert_hf_to_gguf.py DIR"),
    ],
)
def test_what_would_run_wrongly_is_refused_before_weights_are_loaded(
    name, tokenizer, settings, reason, capsys, monkeypatch
):
    save(name, tokenizer and tokenizer(), **settings)
    monkeypatch.setenv("PATH", "")
    monkeypatch.delattr(ModelSource, "load_language_model")
    export(status=2)
    assert reason in capsys.readouterr().err
    assert not list(Path().glob("*model.*"))


def test_other_families_go_to_the_converter_on_the_path(monkeypatch, capsys):
    """conda-forge's llama.cpp has no converter, so a script stands in for it, and keeps what it was given."""
    tokenizer = architectures.make_tokenizer()
    tokenizer.eos_token = "<eos>"
    save("deepseek_v3", tokenizer)
    script = Path("bin/convert_hf_to_gguf.py")
    script.parent.mkdir()
    script.write_text("raise SystemExit('Model is not supported')")
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(script.parent.resolve()))
    export(status=2)
    assert "(Model is not supported)" in capsys.readouterr().err
    script.write_text(
        "import shutil, sys\nshutil.copytree(sys.argv[1], 'given')\nopen(sys.argv[3], 'w').write(sys.argv[5])"
    )
    assert main(["export", "model", "--format", "gguf", "--output", "model.gguf", "--dtype", "fp16"]) == 0
    assert Path("model.gguf").read_text() == "f16"
    assert transformers.AutoTokenizer.from_pretrained("given").eos_token == "<|im_end|>"


def test_a_reward_model_and_a_missing_extra_are_refused(model_folder, monkeypatch, capsys):
    shutil.copytree(model_folder("qwen2", True), "model")
    export(status=2)
    assert "is a reward model" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "gguf", None)
    export(status=2)
    assert "pip install gguf" in capsys.readouterr().err
