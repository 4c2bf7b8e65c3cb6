"""A model and preference pairs for a machine that has neither, and no network."""

import json
import random
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from data_utils.common.output_files import write_atomically

SMOLLM2_135M = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
_END = "<|endoftext|>"


def synthetic_pairs(count: int) -> list[dict[str, str]]:
    """Of about hh-rlhf's lengths. The words' frequencies follow Zipf's law, so a short SFT has something to learn."""
    generator = random.Random(0)
    words = ["".join(generator.choices("abcdefghijklmnopqrstuvwxyz", k=5)) for _ in range(500)]
    weights = [1 / rank for rank in range(1, len(words) + 1)]

    def text(mean: int) -> str:
        return " ".join(generator.choices(words, weights, k=2 + int(generator.expovariate(1 / mean))))

    return [
        {"prompt": f"\n\nHuman: {text(120)}\n\nAssistant:", "chosen": f" {text(60)}.", "rejected": f" {text(60)}!"}
        for _ in range(count)
    ]


def write_pairs(path: Path, count: int) -> str:
    if not path.exists():
        lines = (json.dumps(pair).encode() + b"\n" for pair in synthetic_pairs(count))
        write_atomically(path, b"".join(lines))
    return str(path)


def write_model(folder: Path, shape: dict[str, int]) -> str:
    """A Llama with random weights, and a tokenizer for the synthetic pairs."""
    if not (folder / "tokenizer.json").exists():
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=shape["vocab_size"], special_tokens=[_END], initial_alphabet=alphabet, show_progress=False
        )
        backend.train_from_iterator(("".join(pair.values()) for pair in synthetic_pairs(200)), trainer)
        torch.manual_seed(0)
        LlamaForCausalLM(LlamaConfig(**shape, bos_token_id=0, eos_token_id=0)).save_pretrained(folder)
        PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END).save_pretrained(folder)
    return str(folder)
