"""Tiny random models, tokenizers trained on the spot, and small data files."""

import gzip
import io
import json
import random

import sentencepiece
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from torch.utils.flop_counter import FlopCounterMode

from training.models.loading import ModelSource
from training.models.self_check import choose_path

WORDS = "red blue green cat dog bird tree river stone cloud good bad quick slow bright dark".split()  # noqa: SIM905
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
# Writes BOS itself, trims the turns, and insists that roles alternate.
INSTRUCT = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if loop.previtem and loop.previtem['role'] == message['role'] %}{{ raise_exception('roles must alternate') }}"
    "{% elif message['role'] == 'assistant' %}{{ ' ' + message['content'] | trim + eos_token }}"
    "{% else %}{{ '[INST] ' + message['content'] | trim + ' [/INST]' }}{% endif %}{% endfor %}"
)
PACKED_LAYOUTS = ("gpt2", "llama", "qwen2", "opt")
PADDED_LAYOUTS = ("bloom", "rwkv")


def sentence(generator, shortest=1, longest=6):
    return " ".join(generator.choices(WORDS, k=generator.randint(shortest, longest)))


def _corpus():
    generator = random.Random(0)
    roles = "\n\nHuman: {} \n\nAssistant: {}. system user assistant [INST] [/INST] 0123456789"
    return [roles.format(sentence(generator), sentence(generator)) for _ in range(200)]


def byte_level_tokenizer(specials=(), bos=None, **named):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokens = list(dict.fromkeys([*named.values(), *specials]))
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=tokens, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(_corpus(), trainer)
    if bos:
        backend.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))]
        )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=bos, **named)


def sentencepiece_tokenizer(folder):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_corpus()),
        model_writer=model,
        model_type="bpe",
        vocab_size=380,
        byte_fallback=True,
        minloglevel=2,
    )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True)


def make_tokenizer(layout, folder):
    if layout == "llama":
        tokenizer = sentencepiece_tokenizer(folder)
        tokenizer.chat_template = INSTRUCT
    elif layout == "qwen2":
        end = "<|endoftext|>"
        tokenizer = byte_level_tokenizer(("<|im_start|>", "<|im_end|>"), eos_token=end, pad_token=end)
        tokenizer.chat_template = CHATML
    elif layout == "opt":
        tokenizer = byte_level_tokenizer(bos="</s>", eos_token="</s>", pad_token="<pad>")
    else:
        tokenizer = byte_level_tokenizer(eos_token="<|endoftext|>", pad_token="<|endoftext|>")
    return tokenizer


def make_config(layout, tokenizer):
    # Weights large enough that attention and positions matter; dropout as checkpoints have it.
    common = {
        "vocab_size": len(tokenizer),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": None,
    }
    size = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
    rotary = {**common, **size, "intermediate_size": 64, "num_key_value_heads": 2, "initializer_range": 0.1}
    return {
        "gpt2": lambda: transformers.GPT2Config(**common, **size, initializer_range=0.1),
        "llama": lambda: transformers.LlamaConfig(**rotary, attention_dropout=0.1),
        "qwen2": lambda: transformers.Qwen2Config(**rotary, tie_word_embeddings=True),
        "qwen3": lambda: transformers.Qwen3Config(**rotary, head_dim=16),
        "mistral": lambda: transformers.MistralConfig(**rotary, sliding_window=None),
        "llama_gelu": lambda: transformers.LlamaConfig(**rotary, hidden_act="gelu", mlp_bias=True),
        "opt": lambda: transformers.OPTConfig(**common, **size, ffn_dim=64, word_embed_proj_dim=16, init_std=0.1),
        "neox": lambda: transformers.GPTNeoXConfig(**common, **size, intermediate_size=64, initializer_range=0.1),
        "bloom": lambda: transformers.BloomConfig(**common, hidden_size=32, n_layer=2, n_head=4, initializer_range=0.1),
        "mistral_window": lambda: transformers.MistralConfig(**rotary, sliding_window=16),
        "granite": lambda: transformers.GraniteConfig(**rotary, logits_scaling=4.0),
        "rwkv": lambda: transformers.RwkvConfig(**common, hidden_size=32, num_hidden_layers=2, rescale_every=0),
        "roberta": lambda: transformers.RobertaConfig(
            **common | {"pad_token_id": 1}, **size, intermediate_size=64, initializer_range=0.1
        ),
        "longrope": lambda: transformers.Phi3Config(
            **rotary,
            original_max_position_embeddings=10,
            rope_parameters={"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4},
        ),
    }[layout]()


def save_tiny_model(layout, folder, classifier=False):
    tokenizer = make_tokenizer(layout, folder)
    config = make_config(layout, tokenizer)
    torch.manual_seed(0)
    if classifier:
        config.num_labels = 1
    auto = transformers.AutoModelForSequenceClassification if classifier else transformers.AutoModelForCausalLM
    model = auto.from_config(config)
    if layout == "rwkv":  # its embeddings start near 0 under a layer norm, which magnifies rounding hundreds of times
        torch.nn.init.normal_(model.get_input_embeddings().weight, std=0.1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def stopping_early(source, target):
    """A copy that stops on one token in twenty, so that the ranks' answers differ in length."""
    if not target.exists():
        model = transformers.AutoModelForCausalLM.from_pretrained(source)
        model.generation_config.eos_token_id = list(range(0, model.config.vocab_size, 20))
        model.save_pretrained(target)
        transformers.AutoTokenizer.from_pretrained(source).save_pretrained(target)
    return str(target)


def load_language_model(folder, dtype=torch.float32, device="cpu"):
    return ModelSource(str(folder), "--model").language_model(dtype, torch.device(device), 256)


def load_scalar_model(folder):
    model = ModelSource(str(folder), "--model").load_scalar_model(torch.float32, trained=True)
    choose_path(model, 256, str(folder))
    return model


def counting_flops():
    """Of matmuls. PyTorch's counter does not know the one that adds in place."""
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left[0] * left[1] * right[1]}
    return FlopCounterMode(display=False, custom_mapping=in_place)


def random_ids(length, seed):
    return torch.randint(5, 300, (length,), generator=torch.Generator().manual_seed(seed))


def pairs(count):
    """Distinct prompts. The chosen answer ends in "good" and the rejected one in "bad"."""
    generator = random.Random(count)
    return [
        {
            "prompt": f"\n\nHuman: {sentence(generator)} {index}\n\nAssistant:",
            "chosen": f" {sentence(generator, 1, 4)} good",
            "rejected": f" {sentence(generator, 1, 4)} bad",
        }
        for index in range(count)
    ]


def write_rows(path, rows):
    text = "".join(json.dumps(row) + "\n" for row in rows).encode()
    path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
    return str(path)
