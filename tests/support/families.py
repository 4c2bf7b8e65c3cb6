"""The chat templates of real model families, read from the installed TRL, each on a tiny tokenizer."""

import importlib.util
import re
from functools import cache
from pathlib import Path

import tiny
import torch
import transformers
from tokenizers import AddedToken, Tokenizer

if not (_TRL := importlib.util.find_spec("trl")):  # its import is slow, and only its files are needed
    raise ModuleNotFoundError(name="trl")
TEMPLATES = Path(_TRL.submodule_search_locations[0], "chat_templates")
NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja"))
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Where"}},
            "required": ["city"],
        },
    },
}
_TAGS = r"<[|\uff5c][^\s<>'\"{}]+>|<[^\s<>'\"{}]+\|>|<\w+_of_\w+>|</?assistant>|\[/?[A-Z_]{4,}]|\[gMASK]|<sop>"
_ORDINARY = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>")


@cache
def _backend():
    return tiny.byte_level_tokenizer(("<bos>",), eos_token="<eos>", pad_token="<pad>").backend_tokenizer.to_str()


def tokenizer_with(name, special=()):
    """Its tags are tokens. As in the real checkpoints, some of those are not marked as special."""
    template = (TEMPLATES / f"{name}.jinja").read_text()
    named = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(_backend()), **named)
    tags = {*re.findall(_TAGS, template), *special, *(tag for tag in _ORDINARY if tag in template)}
    if re.search(r"""['"]<\|['"]""", template):  # it puts a role's marker together
        tags |= {"<|system|>", "<|user|>", "<|assistant|>"}
    tokenizer.add_tokens([AddedToken(tag, special=tag not in _ORDINARY, normalized=False) for tag in sorted(tags)])
    tokenizer.chat_template = template
    return tokenizer


def save_model(name, folder, special=(), classifier=False, without_embedding=()):
    tokenizer = tokenizer_with(name, special)
    config = tiny.make_config("qwen2", tokenizer)
    config = transformers.LlamaConfig(**config.to_dict() | {"model_type": "llama", "max_position_embeddings": 2048})
    config.num_labels, config.pad_token_id = 1, tokenizer.pad_token_id
    torch.manual_seed(0)
    auto = transformers.AutoModelForSequenceClassification if classifier else transformers.AutoModelForCausalLM
    auto.from_config(config).save_pretrained(folder)
    tokenizer.add_tokens(list(without_embedding), special_tokens=True)
    tokenizer.save_pretrained(folder)
    return str(folder)


def call(city, call_id="call00001"):
    return {"id": call_id, "type": "function", "function": {"name": "get_weather", "arguments": {"city": city}}}


def sequences(row):
    """Of a row as the tokeniser gives it: each sequence's ids, and the spans of those that are in the loss."""
    ids = row["input_ids"]
    start = len(ids) - sum(branch[1] for branch in row["branches"])
    found = [(ids[:start], row["label_spans"])]
    for shared, own, *bounds in row["branches"]:
        found.append((ids[:shared] + ids[start : start + own], bounds))
        start += own
    return [(ids, list(zip(bounds[::2], bounds[1::2], strict=True))) for ids, bounds in found]
