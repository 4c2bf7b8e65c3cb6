"""The tokenizer, as llama.cpp has it: one of a few built-in ways to split text, and a list of tokens."""

import json
import re
from collections.abc import Iterator
from typing import Any

from gguf import GGUFWriter, TokenType

from data_utils.tokenization.chat_format import ChatFormat
from data_utils.tokenization.control_tokens import pattern_of
from training.export.llama_cpp.dialogue import adds_bos, sample_prompts
from training.export.llama_cpp.errors import InexpressibleError, UnknownError

_SPACE = "▁"
_BYTE = re.compile("<0x[0-9A-F]{2}>")
_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_QWEN2 = rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_QWEN3_5 = rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_LLAMA3 = _QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_CASED = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_TEKKEN = "|".join([*_CASED, r"\p{N}", _SIGNS, _SPACES])
_O200K = "|".join([*(f"{word}{_ENDINGS}?" for word in _CASED), r"\p{N}{1,3}", _SIGNS, _SPACES])
# llama.cpp's name, by the splits of a byte-level tokenizer and by whether it takes a known word whole.
PRE_TOKENIZERS = {
    (("ByteLevel",), False): "gpt-2",
    (("Digits", "ByteLevel"), False): "smollm",
    ((_QWEN2,), False): "qwen2",
    ((_QWEN3_5,), False): "qwen35",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "dbrx",
    ((_TEKKEN,), True): "tekken",
    ((_O200K,), True): "gpt-4o",
    ((_O200K,), False): "gpt-4o",
}
_SPACE_STEPS = (
    {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE},
    {"type": "Prepend", "prepend": _SPACE},
    {"type": "Metaspace", "replacement": _SPACE, "split": False},
    {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"},  # Gemma's, once no space is left
)


def add_vocabulary(writer: GGUFWriter, chat_format: ChatFormat, size: int) -> None:
    """`size` is the number of embeddings, which may be more or fewer than the tokens."""
    backend = json.loads(chat_format.serialized)
    model = backend["model"]
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise UnknownError(f"its tokenizer is a {model['type']} of an unknown kind")
    steps = [*_steps(backend["normalizer"]), *_steps(backend["pre_tokenizer"])]
    is_byte_level = any(step["type"] == "ByteLevel" for step in steps)
    tokens, types = _tokens(chat_format, size, is_byte_level)
    if is_byte_level:
        _add_byte_level(writer, chat_format, model, steps)
    else:
        _add_sentencepiece(writer, chat_format, model, steps, tokens)
    writer.add_token_list(tokens)
    writer.add_token_types(types)


def _steps(step: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if step and step["type"] == "Sequence":
        for inner in step.get("normalizers") or step.get("pretokenizers") or ():
            yield from _steps(inner)
    elif step:
        yield step


def _tokens(chat_format: ChatFormat, size: int, is_byte_level: bool) -> tuple[list[str], list[int]]:
    tokenizer = chat_format.tokenizer
    known = {index: token for token, index in tokenizer.get_vocab().items()}
    added = tokenizer.added_tokens_decoder
    unshown = {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id, *chat_format.stop_ids}

    def type_of(index: int) -> TokenType:
        if index not in known:
            return TokenType.UNUSED
        if not is_byte_level and _BYTE.fullmatch(known[index]):
            return TokenType.BYTE
        if index not in added:
            return TokenType.NORMAL
        # llama.cpp leaves a control token out of an answer's text, so think and call tags must not be among them.
        if index in unshown or (added[index].special and not chat_format.decode([index])):
            return TokenType.CONTROL
        # Gemma's runs of spaces are added tokens, and must be shown as spaces.
        return TokenType.USER_DEFINED if is_byte_level or known[index].strip(_SPACE) else TokenType.NORMAL

    return [known.get(index, f"[UNUSED_ROW_{index}]") for index in range(size)], [*map(type_of, range(size))]


def _add_byte_level(
    writer: GGUFWriter, chat_format: ChatFormat, model: dict[str, Any], steps: list[dict[str, Any]]
) -> None:
    splits = tuple(filter(None, map(_split_of, steps)))
    name = PRE_TOKENIZERS.get((splits, model["ignore_merges"]))
    if name is None:
        raise UnknownError("its tokenizer splits text in an unknown way")
    if not _gives_same_prompts(chat_format, None):
        raise InexpressibleError("its template has tokens that swallow the spaces beside them")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])


def _split_of(step: dict[str, Any]) -> str | None:
    """None for a step that splits nothing. llama.cpp does not normalise, but nearly all text is in NFC as it comes."""
    if step["type"] == "NFC":
        return None
    if step["type"] == "ByteLevel" and step.get("add_prefix_space") is False:
        return "ByteLevel" if step["use_regex"] else None
    if step["type"] == "Digits" and step["individual_digits"]:
        return "Digits"
    if step["type"] == "Split" and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True)):
        return step["pattern"].get("Regex", "unknown")
    return "unknown"


def _add_sentencepiece(
    writer: GGUFWriter, chat_format: ChatFormat, model: dict[str, Any], steps: list[dict[str, Any]], tokens: list[str]
) -> None:
    vocabulary = model["vocab"]
    has_bytes = all(f"<0x{byte:02X}>" in vocabulary or (byte < 128 and chr(byte) in vocabulary) for byte in range(256))
    marks_spaces = all(any(known.items() <= step.items() for known in _SPACE_STEPS) for step in steps)
    if not (steps and marks_spaces and model["byte_fallback"] and has_bytes) or model["ignore_merges"]:
        raise UnknownError("its tokenizer is neither byte-level nor SentencePiece's BPE with bytes")
    # llama.cpp puts a space after every special token, or never. Transformers has more ways, so the template decides.
    prefix = next((each for each in (_SPACE, "") if _gives_same_prompts(chat_format, each)), None)
    if prefix is None:
        raise InexpressibleError("llama.cpp would put other spaces around the tokens of its template")
    writer.add_add_space_prefix(bool(prefix))
    if writer.arch == "gemma4" and not prefix and adds_bos(chat_format):
        writer.add_tokenizer_model("gemma4")
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
        return
    ranks = _ranks(model, set(chat_format.tokenizer.get_added_vocab()))
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([-float(ranks.get(token, len(model["merges"]))) for token in tokens])


def _ranks(model: dict[str, Any], added: set[str]) -> dict[str, int]:
    """Each token's first merge. llama.cpp joins any two pieces that make a token, as SentencePiece does."""
    merges = {tuple(pair) for pair in model["merges"]}
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(model["merges"]):
        ranks.setdefault("".join(pair), rank)
    pieces = model["vocab"].keys() - added
    for token in ranks.keys() - added:
        for cut in range(1, len(token)):
            pair = (token[:cut], token[cut:])
            if pair not in merges and pieces.issuperset(pair):
                raise InexpressibleError("its tokenizer's merges are not SentencePiece's, which llama.cpp would follow")
    return ranks


def _gives_same_prompts(chat_format: ChatFormat, prefix: str | None) -> bool:
    """llama.cpp cuts a prompt at its added tokens, and tokenises each part alone: in SentencePiece, after `prefix`."""
    tokenizer = chat_format.tokenizer
    added = tokenizer.get_added_vocab()
    cuts = re.compile(f"({pattern_of(added).pattern})")

    def ids_of(part: str) -> list[int]:
        if part in added:
            return [added[part]]
        if prefix is None:
            return tokenizer.encode(part, add_special_tokens=False)
        return [token.id for token in tokenizer.backend_tokenizer.model.tokenize(prefix + part.replace(" ", _SPACE))]

    return all(
        [index for part in filter(None, cuts.split(prompt)) for index in ids_of(part)]
        == tokenizer.encode(prompt, add_special_tokens=False)
        for prompt in sample_prompts(chat_format)
    )
