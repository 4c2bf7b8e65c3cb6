"""What makes llama.cpp's prompts those that the model was trained on, and ends its answers where they end here."""

import json
import re
from collections.abc import Sequence

from gguf import GGUFWriter

from data_utils.tokenization import templates
from data_utils.tokenization.chat_format import ChatFormat
from data_utils.tokenization.probes import ANSWER, FOLLOW_UP, QUESTION
from training.export.llama_cpp.errors import InexpressibleError

# llama.cpp stops on these by their names, whatever a file says.
_KNOWN_STOPS = (
    "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<eos>", "<turn|>",
    "<|tool_response>", "<|return|>", "<|call|>",
)  # fmt: skip
_ESCAPE = re.compile(r"\\(?:\\|x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")


def sample_prompts(chat_format: ChatFormat) -> list[str]:
    """A first and a second question, through the template."""
    rendered = [chat_format.probes.attempt(turns, True) for turns in ((QUESTION,), (QUESTION, ANSWER, FOLLOW_UP))]
    return [prompt for prompt in rendered if prompt]


def adds_bos(chat_format: ChatFormat) -> bool:
    """llama.cpp adds BOS to a dialogue too, in place of the template's. So it may only if the template has one."""
    tokenizer = chat_format.tokenizer
    return templates.adds_bos(tokenizer) and sample_prompts(chat_format)[0].startswith(tokenizer.bos_token)


def stops_to_declare(chat_format: ChatFormat, stops: Sequence[int], room: int) -> list[int]:
    """At most `room` of them, the format's own first. llama.cpp must know the others by name."""
    names = {index: chat_format.tokenizer.convert_ids_to_tokens(index) for index in stops[1:] if index >= 0}
    others = [index for index, name in names.items() if name and index < chat_format.embedded]
    others.sort(key=lambda index: names[index] in _KNOWN_STOPS)
    if left_out := [names[index] for index in others[room - 1 :] if names[index] not in _KNOWN_STOPS]:
        raise InexpressibleError(f"the file has no room for one of its stop tokens, {left_out[0]}")
    return [stops[0], *others[: room - 1]]


def add_dialogue(writer: GGUFWriter, chat_format: ChatFormat, stops: Sequence[int]) -> None:
    """The template, and the tokens that open and end a text."""
    tokenizer = chat_format.tokenizer
    keys = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, stop in zip(keys, stops_to_declare(chat_format, stops, len(keys)), strict=False):
        add(stop)
    # Without a BOS of the file's, llama.cpp would take some ordinary token for it.
    writer.add_bos_token_id(stops[0] if tokenizer.bos_token_id is None else tokenizer.bos_token_id)
    for add, token in (
        (writer.add_pad_token_id, tokenizer.pad_token_id),
        (writer.add_unk_token_id, tokenizer.unk_token_id),
    ):
        if token is not None:
            add(token)
    writer.add_add_bos_token(adds_bos(chat_format))
    writer.add_add_eos_token(False)
    writer.add_chat_template([{"name": name, "template": text} for name, text in served_templates(chat_format).items()])


def served_templates(chat_format: ChatFormat) -> dict[str, str]:
    """By name. Each begins by setting the variables that llama.cpp would give another value than Transformers does."""
    tokens = chat_format.tokenizer.special_tokens_map
    pinned: dict[str, object] = {
        name: token for name, token in tokens.items() if name not in ("bos_token", "eos_token")
    }
    if "bos_token" not in tokens:
        pinned["bos_token"] = ""
    if tokens.get("eos_token") != chat_format.stop_token:
        pinned["eos_token"] = tokens.get("eos_token", "")
    # llama.cpp switches thinking on unasked.
    if chat_format.probes.render((QUESTION,), True, enable_thinking=True) != sample_prompts(chat_format)[0]:
        pinned["enable_thinking"] = False
    saved = chat_format.template.saved
    named = saved if isinstance(saved, dict) else {"default": saved}
    return {name: _without_escapes(_pinning(pinned, text)) for name, text in named.items()}


def _pinning(variables: dict[str, object], template: str) -> str:
    used = {name: value for name, value in variables.items() if re.search(rf"\b{name}\b", template)}
    return (
        "".join(f"{{% set {name} = {json.dumps(value, ensure_ascii=False)} %}}" for name, value in used.items())
        + template
    )


def _without_escapes(template: str) -> str:
    """llama.cpp's Jinja cannot read a character by its number, as a stored system prompt may have one."""

    def character(escape: re.Match[str]) -> str:
        return escape[0] if escape[0] == "\\\\" else chr(int(escape[0][2:], 16))

    return re.sub(r"(?s)\{%.*?%\}|\{\{.*?\}\}", lambda tag: _ESCAPE.sub(character, tag[0]), template)
