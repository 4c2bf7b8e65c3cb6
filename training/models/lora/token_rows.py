"""The embeddings of a template's tokens, trained beside LoRA where the base model never learnt them.

LoRA cannot make up for them: the rows of tokens that pre-training never saw are all alike, so no hidden state picks out
the stop token, and answers never end.
"""

import math
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from data_utils.examples.conversation import Turn
from data_utils.tokenization.chat_format import ChatFormat
from data_utils.tokenization.control_tokens import pattern_of
from training.models.shards import whole_shape
from training.models.wrappers import LanguageModel

_DIALOGUES = (
    ("What is the capital of France?", "The capital of France is Paris."),
    ("What is 2 plus 2?", "4"),
    ("Hello!", "Hello! How can I help you today?"),
)
# Pre-training pushes an unseen token far below an even share of the probability, and a seen one is far above it.
# That holds for the geometric mean: an unseen token can reach an even share after one answer or another.
_SHARE_OF_EVEN = 0.25
_SHARE_OF_USUAL_DISTANCE = 0.1
_SAMPLED_ROWS = 1024


@torch.no_grad()
def tokens_to_train(model: LanguageModel, chat_format: ChatFormat) -> list[int]:
    """All the template's own tokens if `model`, which is whole, has not learnt one of them. Otherwise none."""
    vocabulary = chat_format.tokenizer.get_added_vocab()
    added = {text: token for text, token in vocabulary.items() if text.strip() and token < chat_format.embedded}
    in_frames = set(chat_format.stop_ids)
    log_probs: dict[int, list[float]] = {}  # by token, where an answer needs it
    for ids, answer_start in _rendered(chat_format):
        inputs = torch.tensor([ids], device=model.device)
        with model.plain_attention():
            logits = model.transformer(input_ids=inputs, use_cache=False).logits[0]
        for place in range(max(1, answer_start), len(ids)):
            if (token := ids[place]) in added.values():
                log_probs.setdefault(token, []).append(float(logits[place - 1].float().log_softmax(0)[token]))
        in_frames.update(set(ids).intersection(added.values()))
    embeddings = model.transformer.get_input_embeddings().weight
    is_unlikely = min(map(fmean, log_probs.values()), default=0) < math.log(_SHARE_OF_EVEN / len(embeddings))
    if not (is_unlikely or _has_blank_row(embeddings, sorted(in_frames - log_probs.keys()))):
        return []
    mentioned = pattern_of(added).findall(f"{chat_format.template.bare} {chat_format.probes.with_result}")
    return sorted(in_frames.union(added[text] for text in mentioned))


def _rendered(chat_format: ChatFormat) -> Iterator[tuple[list[int], int]]:
    """Each dialogue's ids up to its stop token, and where the answer starts."""
    for question, answer in _DIALOGUES:
        turns = (Turn("user", question), Turn("assistant", answer))
        prompt = chat_format.probes.attempt(turns[:1], True)
        whole = chat_format.ended(chat_format.probes.render(turns, False), has_calls=False)
        prompt_ids, ids = chat_format.tokenizer([prompt, whole], add_special_tokens=False)["input_ids"]
        yield ids, min(len(prompt_ids), len(ids) - 1)


def _has_blank_row(embeddings: Tensor, tokens: list[int]) -> bool:
    """A prompt's tokens are never predicted. One that was added later is zero, or the mean of the others."""
    sample = embeddings[:: max(1, len(embeddings) // _SAMPLED_ROWS)].float()
    rows = embeddings[tokens].float()
    return any(
        ((rows - blank).norm(dim=1) < _SHARE_OF_USUAL_DISTANCE * (sample - blank).norm(dim=1).median()).any()
        for blank in (0, embeddings.mean(dim=0).float())
    )


def add_token_rows(model: LanguageModel, tokens: list[int]) -> None:
    """The whole matrices stay frozen. What is added to these rows trains, so the base is still there without it."""
    embeddings = model.transformer.get_input_embeddings()
    head = model.transformer.get_output_embeddings()
    rows: dict[Tensor, nn.Parameter] = {}  # tied matrices share theirs
    for module in (embeddings, head, model.head):
        weight = module.weight
        width = whole_shape(weight)[1]
        module.lora_rows = rows.setdefault(weight, nn.Parameter(weight.new_zeros(len(tokens), width)))
        module.register_buffer("lora_tokens", torch.tensor(tokens), persistent=False)
    embeddings.register_forward_hook(_shift_embeddings)
    head.register_forward_hook(_shift_logits)


def with_token_rows(model: nn.Module) -> dict[str, Any]:
    """Those of its modules, by name."""
    return {name: module for name, module in model.named_modules() if getattr(module, "lora_tokens", None) is not None}


def _shift_embeddings(module: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    if module.lora_tokens is None:
        return output
    shifts = (inputs[0][..., None] == module.lora_tokens).to(output.dtype) @ module.lora_rows
    return output + (shifts * getattr(module, "embed_scale", 1)).to(output.dtype)


def _shift_logits(module: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    if module.lora_tokens is None:
        return output
    shifts = functional.linear(inputs[0].to(output.dtype), module.lora_rows.to(output.dtype))
    return output.index_add(-1, module.lora_tokens, shifts)
