"""The data of gold_reward.py: a model's own continuations of real sentences, model-labelled by a classifier."""

import gzip
import json
import random
import re
from pathlib import Path

import torch

from data_utils.examples.conversation import Turn
from training.models.loading import ModelSource
from training.rewards.classifier import TextRewardModel
from training.rewards.sample import Sample
from training.rollout.decoder import Decoder
from training.rollout.protocol import Request, Sampling

GOLD, GOLD_LABEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "POSITIVE"
NEW_TOKENS, OPENING_WORDS = 24, 5
SIZES = {"pairs": 3000, "prompts": 3400, "unseen": 400}
# An answer simply goes on from its prompt.
TEMPLATE = (
    "{% for turn in messages %}{% if turn['role'] == 'assistant' %}{{ ' ' + turn['content'] + eos_token }}"
    "{% else %}{{ turn['content'] }}{% endif %}{% endfor %}"
)


def build(text_file: str, model_name: str, folder: Path) -> None:
    """Writes the model with that template into `base`, and pairs, prompts and unseen prompts that share no opening."""
    source, cpu = ModelSource(model_name, "--model"), torch.device("cpu")
    model, tokenizer = source.language_model(torch.float32, cpu, 128), source.tokenizer
    openings = iter(_openings(text_file))
    rows = {name: [{"prompt": next(openings)} for _ in range(size)] for name, size in SIZES.items()}
    prompts = [torch.tensor(tokenizer.encode(row["prompt"])) for row in rows["pairs"]]
    requests = [Request(prompt, (row, side)) for row, prompt in enumerate(prompts) for side in (0, 1)]
    completions = Decoder(model).generate(requests, Sampling(NEW_TOKENS - 1, [tokenizer.eos_token_id]), 128)
    texts = [" ".join(tokenizer.decode(tokens, skip_special_tokens=True).split()) for tokens, *_ in completions]
    gold = TextRewardModel(ModelSource(GOLD, "the gold reward"), GOLD_LABEL, answer_only=True)
    gold.load(torch.float32, cpu, 64)
    scores = gold([Sample((Turn("user", ""),), text) for text in texts])
    for index, row in enumerate(rows["pairs"]):
        worse, better = sorted((2 * index, 2 * index + 1), key=scores.__getitem__)
        row |= {"chosen": texts[better], "rejected": texts[worse]}
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder / "base")
    model.transformer.save_pretrained(folder / "base")
    for name, lines in rows.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def _openings(text_file: str) -> list[str]:
    with gzip.open(text_file, "rt") as file:
        sentences = [each.split() for line in file for each in re.split(r"(?<=[.!?])\s+", json.loads(line)["text"])]
    starts = (words[:OPENING_WORDS] for words in sentences if len(words) > 2 * OPENING_WORDS)
    found = {" ".join(words).lower(): " ".join(words) for words in starts if all(map(str.isalpha, words))}
    if len(found) < sum(SIZES.values()):
        raise SystemExit(f"{text_file} has {len(found)} distinct openings, and {sum(SIZES.values())} are needed.")
    return random.Random(0).sample(sorted(found.values()), len(found))
