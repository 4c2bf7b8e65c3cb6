"""A list of messages -> turns, with their reasoning, tool calls, tool results and masks."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from data_utils.errors import DataError, listed, quoted
from data_utils.examples.cells import flag_of, is_empty, is_list, is_missing, plain, text_of
from data_utils.examples.conversation import Dialogue, ToolCall, Turn
from data_utils.examples.tools import json_text, tool_calls, written_calls

# Columns and fields of a message that are part of what the model should see, and that text cannot carry.
UNSUPPORTED_INPUTS = frozenset(
    [
        "documents",
        *(kind + end for kind in ("image", "audio", "video") for end in ("", "s", "_url", "_urls", "_path", "_paths")),
    ]
)
_SPAN_MASKS = ("train_detail", "train_details", "training_detail", "training_details")
_REFUSED_FIELDS = {
    **dict.fromkeys([*UNSUPPORTED_INPUTS, "attachments"], "but the model can only be given text. Remove it"),
    **dict.fromkeys(_SPAN_MASKS, 'but only whole messages can be masked. Use "weight": 0 or 1'),
    **dict.fromkeys(("tools", "functions"), 'which belongs in a "tools" column of the row'),
    **dict.fromkeys(("tool_responses", "tool_results"), 'which belong in messages of the role "tool"'),
}
_PLAIN_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "model", "ai"), "assistant"),
}
_CALL_ROLES = ("function_call", "tool_call")
_RESULT_ROLES = ("tool", "function", "ipython", "observation", "tool_response", "tool_result", "function_response")
_ROLES = _PLAIN_ROLES | dict.fromkeys(_CALL_ROLES, "assistant") | dict.fromkeys(_RESULT_ROLES, "tool")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_CALL_FIELDS = ("tool_calls", "function_call", "function_calls")
# What a true value of each field says about being trained on.
_MASK_FIELDS = {
    **dict.fromkeys(("weight", "loss", "train", "training", "trainable", "learn"), True),
    **dict.fromkeys(("loss_weight", "loss_scale", "loss_mask", "step_loss_mask"), True),
    "masked": False,
}
_MEDIA_PART = re.compile("image|audio|video|file|document")

Fields = dict[str, Any]  # of a message, by their plain names and without nulls


def is_message(value: Any) -> bool:
    """Whether a value is meant as a message, sound or not."""
    if isinstance(value, Mapping):
        return any(plain(str(name)) in ("role", "from", "content") for name in value)
    return isinstance(value, Turn)


def message_turns(messages: Collection[Any], column: str) -> Dialogue:
    """Reads messages in the format of OpenAI, ShareGPT or ms-swift."""
    turns: list[Turn] = []
    for number, message in enumerate(messages, start=1):
        if isinstance(message, Turn):
            turns.append(message)
            continue
        if type(message) is dict and len(message) == 2:  # nearly all are this plain, and need none of the search below
            role = message.get("role") or message.get("from")
            content = message.get("content") or message.get("value")
            if type(role) is str and type(content) is str and role in _PLAIN_ROLES:
                turns.append(Turn(_PLAIN_ROLES[role], text_of(content, column) or ""))
                continue
        try:
            turn = _turn(message, messages)
        except DataError as error:
            raise DataError(f"message {number} in {quoted(column)} {error}") from None
        if turn.tool_calls and turns and turns[-1].role == "assistant":
            turns[-1] = _joined(turns[-1], turn, f"message {number} in {quoted(column)}")
        else:
            turns.append(turn)
    return tuple(turns)


def _fields(message: Mapping[Any, Any]) -> Fields:
    return {plain(str(name)): value for name, value in message.items() if value is not None}


def _turn(message: Any, dialogue: Collection[Any]) -> Turn:
    if not isinstance(message, Mapping):
        raise DataError(f'must be an object with "role" and "content", not {type(message).__name__}')
    fields = _fields(message)
    for name in fields.keys() & _REFUSED_FIELDS.keys():
        if not is_empty(fields[name]):
            raise DataError(f"has {quoted(name)}, {_REFUSED_FIELDS[name]}")
    given_role = fields.get("role", fields.get("from"))
    content = fields.get("content", fields.get("value"))
    role = _ROLES.get(plain(str(given_role)))
    if role is None and given_role is not None:
        raise DataError(f"has the role {quoted(given_role)}, not system, user, assistant or tool")
    calls = tuple([call for name in _CALL_FIELDS if name in fields for call in tool_calls(fields[name])])
    reasoning = _reasoning(fields) if role == "assistant" else ""
    if role is None or (content is None and not calls and not reasoning):
        raise DataError(
            f'needs a "role" and a "content" (or "from" and "value"), and has {listed(fields) or "nothing"}'
        )
    if calls and role != "assistant":
        raise DataError(f"calls a tool, but has the role {quoted(given_role)}. Only the assistant can")
    if role == "tool":
        return _result(fields, content)
    if plain(given_role) in _CALL_ROLES and not calls:
        content, calls = written_calls(content) if isinstance(content, str) else ("", tool_calls(content))
        if not calls:
            raise DataError(f"has the role {quoted(given_role)}, but no call")
    if content is not None and is_list(content):
        content, thought, more_calls = _parts(content)
        if role != "assistant" and (thought or more_calls):
            raise DataError("has a part with reasoning or a call, which only the assistant's messages can have")
        reasoning = reasoning or thought
        calls += more_calls
    wanted = role != "assistant" or _is_wanted(fields, dialogue)
    return Turn(role, _text(content, "content"), reasoning, calls, wanted)


def _text(value: Any, field: str) -> str:
    try:
        return text_of(value, field) or ""
    except DataError as error:
        raise DataError(f"cannot be read: {error}") from None


def _reasoning(fields: Fields) -> str:
    for name in _REASONING_FIELDS:
        value = fields.get(name, False)
        if not isinstance(value, bool):  # a flag only says that the model was let think
            text = _parts(value)[0] if is_list(value) else _text(value, name)
            if text.strip():
                return text
    return ""


def _parts(parts: Collection[Any]) -> tuple[str, str, tuple[ToolCall, ...]]:
    """The text, the reasoning and the calls in a list of content parts."""
    texts = []
    thoughts = []
    calls: tuple[ToolCall, ...] = ()
    for part in parts:
        fields = _fields(part) if isinstance(part, Mapping) else {}
        kind = str(fields.get("type", "text")).lower()
        text = fields.get("text", fields.get("value", fields.get("content")))
        if any(flag_of(fields[name]) is not _MASK_FIELDS[name] for name in fields.keys() & _MASK_FIELDS.keys()):
            raise DataError('masks one of its parts, but only whole messages can be masked. Use "weight": 0 or 1')
        if kind in _REASONING_FIELDS:
            thoughts.append(_reasoning(fields) or _text(text, kind))
        elif kind in (*_CALL_ROLES, "tool_use"):
            calls += tool_calls(part if text is None else text)
        elif isinstance(text, str) and ("text" in kind or "text" in fields) and not _MEDIA_PART.search(kind):
            texts.append(text)
        else:
            named = "" if kind == "text" else f" ({quoted(kind)})"
            raise DataError(f"has a part that is not text{named}. Remove it, or give it as text")
    return _text("".join(texts), "content"), "\n\n".join(filter(None, thoughts)), calls


def _result(fields: Fields, content: Any) -> Turn:
    if is_list(content) and len(content) and all(map(_is_part, content)):
        content = _parts(content)[0]
    elif is_list(content) or isinstance(content, Mapping):
        content = json_text(content)
    call_id = _text(fields.get("tool_call_id", fields.get("call_id")), "tool_call_id")
    name = _text(fields.get("name", fields.get("tool_name")), "name")
    return Turn("tool", _text(content, "content"), call_id=call_id, name=name)


def _is_part(item: Any) -> bool:
    """Whether an item of a tool's result is a content part, and not the tool's own data."""
    if not isinstance(item, Mapping):
        return False
    fields = _fields(item)
    if fields.get("type") == "text":
        return bool(fields.keys() & {"text", "value"}) and fields.keys() <= {"type", "text", "value", "annotations"}
    return fields.get("type") in ("image", "image_url", "input_image", "audio", "input_audio", "video")


def _is_wanted(fields: Fields, dialogue: Collection[Any]) -> bool:
    wanted = True
    for name in fields.keys() & _MASK_FIELDS.keys():
        value = fields[name]
        if is_missing(value) or value == "":
            continue
        flag = flag_of(value)
        if flag is None or str(value).startswith("-"):
            raise DataError(
                f"has {quoted(name)}: {quoted(value)}, which cannot be honoured: an answer is trained on in full or "
                "not at all. Use 1 or 0"
            )
        wanted &= flag == _MASK_FIELDS[name]
    return wanted and ("mask" not in fields or _mask_keeps(fields["mask"], dialogue))


def _mask_keeps(mask: Any, dialogue: Collection[Any]) -> bool:
    """A true "mask" means "train" to some tools and "skip" to others. The user's turns, never trained, show which."""
    flags = {"user": set[bool | None](), "assistant": set[bool | None]()}
    for fields in (_fields(message) for message in dialogue if isinstance(message, Mapping)):
        role = _ROLES.get(plain(str(fields.get("role", fields.get("from")))))
        if role in flags and "mask" in fields:
            flags[role].add(flag_of(fields["mask"]))
    skipped = flags["user"]
    if len(skipped) != 1 or None in skipped | flags["assistant"] or flags["assistant"] == skipped:
        raise DataError('has a "mask", which could mean either to train on it or not to. Use "weight": 1 or 0')
    return flag_of(mask) not in skipped


def _joined(first: Turn, calls: Turn, place: str) -> Turn:
    """Some formats give each call a message of its own, after the text that leads up to it. They are one turn."""
    if first.wanted != calls.wanted:
        raise DataError(f"{place} is one turn with the message before it, but only one is masked. Mask both or neither")
    content = "\n\n".join(filter(None, [first.content, calls.content]))
    reasoning = "\n\n".join(filter(None, [first.reasoning, calls.reasoning]))
    return first._replace(content=content, reasoning=reasoning, tool_calls=first.tool_calls + calls.tool_calls)
