"""A list of messages -> turns, with their reasoning, tool calls, tool results and masks."""

import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

from data_utils.errors import DataError, listed, quoted
from data_utils.examples.cells import flag_of, is_empty, is_list, is_missing, plain, text_of
from data_utils.examples.conversation import Dialogue, ToolCall, Turn
from data_utils.examples.tools import bare_results, in_order_of_calls, json_text, tool_calls, written_calls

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
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", "tool_plan")
_CALL_FIELDS = ("tool_calls", "function_call", "function_calls")
_RESULT_FIELDS = ("tool_call_id", "tool_use_id", "call_id", "tool_name")
# `plain` makes "toolcalls" of "toolCalls".
_CAMEL_CASE = {
    name.replace("_", ""): name
    for name in (*_REASONING_FIELDS, *_CALL_FIELDS, *_RESULT_FIELDS, "reasoning_details", "additional_kwargs")
}
# What a true value of each field says about being trained on.
_MASK_FIELDS = {
    **dict.fromkeys(("weight", "loss", "train", "training", "trainable", "learn"), True),
    **dict.fromkeys(("loss_weight", "loss_scale", "loss_mask", "step_loss_mask"), True),
    "masked": False,
}
_PROVIDERS_FIELDS = frozenset({"additional_kwargs", "reasoning_details", "refusal", "channel"})
MEDIA_PART = re.compile("image|audio|video|file|document")

Fields = dict[str, Any]  # of a message, by their plain names and without nulls


def is_message(value: Any) -> bool:
    """Whether a value is meant as a message, sound or not."""
    if isinstance(value, Mapping):
        return any(plain(str(name)) in ("role", "from", "content") for name in value)
    return isinstance(value, Turn)


def message_turns(messages: Collection[Any], column: str) -> Dialogue:
    """Reads messages in the format of OpenAI, Anthropic, ShareGPT or ms-swift."""
    turns: list[Turn] = []
    has_results = False
    is_thinking = False  # the last message was only the reasoning of an answer that is still to come
    for number, message in enumerate(messages, start=1):
        if isinstance(message, Turn):
            turns.append(message)
            continue
        if type(message) is dict and len(message) == 2:  # nearly all are this plain, and need none of the search below
            role = message.get("role") or message.get("from")
            content = message.get("content") or message.get("value")
            if type(role) is str and type(content) is str and role in _PLAIN_ROLES and not is_thinking:
                turns.append(Turn(_PLAIN_ROLES[role], text_of(content, column) or ""))
                continue
        try:
            read = _turns(message, messages)
        except DataError as error:
            raise DataError(f"message {number} in {quoted(column)} {error}") from None
        turn = read[0]
        if (turn.tool_calls or is_thinking) and turns and turns[-1].role == turn.role == "assistant":
            turns[-1] = _joined(turns[-1], turn, f"message {number} in {quoted(column)}")
        else:
            turns += read
        has_results |= turn.role == "tool"
        is_thinking = bool(turn.reasoning) and not (turns[-1].content or turns[-1].tool_calls)
    return in_order_of_calls(turns) if has_results else tuple(turns)


def parts_text(parts: Any, column: str) -> str:
    """The text of a column that is a list of content parts, as Anthropic's "system" may be."""
    try:
        return _parts(parts)[0]
    except DataError as error:
        raise DataError(f"{quoted(column)} {error}") from None


def _fields(message: Mapping[Any, Any]) -> Fields:
    return {_field_name(name): value for name, value in message.items() if value is not None}


@lru_cache(maxsize=1024)
def _field_name(key: Any) -> str:
    name = plain(str(key))
    return _CAMEL_CASE.get(name, name)


def _turns(message: Any, dialogue: Collection[Any]) -> list[Turn]:
    """One turn, unless the message holds several results of tools."""
    if not isinstance(message, Mapping):
        raise DataError(f'must be an object with "role" and "content", not {type(message).__name__}')
    fields = _fields(message)
    for name in fields.keys() & _REFUSED_FIELDS.keys():
        if not is_empty(fields[name]):
            raise DataError(f"has {quoted(name)}, {_REFUSED_FIELDS[name]}")
    content = fields.get("content")
    results = []
    if (
        content is not None
        and is_list(content)
        and (results := [_fields(each) for each in content if _is_result(each)])
    ):
        # Anthropic has them as parts of the user's message, ahead of what the user says.
        fields["content"] = [part for part in content if not _is_result(part)]
    turn = _turn(fields, dialogue)
    if not results:
        return bare_results(turn) if turn.role == "tool" else [turn]
    if turn.role not in ("user", "tool"):
        raise DataError('has a "tool_result" part, which belongs in a message of the user\'s')
    turns = [_result(result, result.get("content")) for result in results]
    return [*turns, turn] if fields["content"] else turns


def _is_result(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "tool_result"


def _turn(fields: Fields, dialogue: Collection[Any]) -> Turn:
    given_role = fields.get("role", fields.get("from"))
    role = _ROLES.get(plain(str(given_role)))
    if role == "assistant" and not _PROVIDERS_FIELDS.isdisjoint(fields):
        fields = _in_usual_fields(fields)
    content = fields.get("content", fields.get("value"))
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


def _in_usual_fields(given: Fields) -> Fields:
    """Moves what LangChain, OpenRouter, OpenAI and Harmony keep elsewhere into the content, reasoning and calls."""
    fields = dict(given)
    extra = fields.get("additional_kwargs")
    extra = _fields(extra) if isinstance(extra, Mapping) else {}
    for names in (_CALL_FIELDS, _REASONING_FIELDS, ("refusal",)):
        if all(is_empty(fields.get(name)) for name in names):  # else it is a copy
            fields |= {name: extra[name] for name in names if name in extra}
    details = fields.get("reasoning_details", ())
    if not (is_empty(details) or _reasoning(fields)):
        if not (is_list(details) and all(isinstance(each, Mapping) for each in details)):
            raise DataError('has "reasoning_details" that are not a list of objects. Give them as "reasoning_content"')
        texts = (_text(each.get("text") or each.get("summary"), "reasoning_details") for each in details)
        fields["reasoning"] = "\n\n".join(filter(None, texts))
    content = fields.get("content", fields.get("value", ""))
    if isinstance(refusal := fields.get("refusal"), str) and not is_empty(refusal) and flag_of(refusal) is None:
        if not is_empty(content) and content != refusal:
            raise DataError('has both a "refusal" and a "content". Keep the one that is the answer')
        fields["content"] = refusal
    channel = str(fields.get("channel"))
    is_sent = not is_empty(recipient := fields.get("recipient")) and recipient not in ("all", "user")
    if channel in ("analysis", "commentary") and is_sent and is_empty(fields.get("tool_calls")):
        raise DataError(f'has the "recipient" {quoted(recipient)}. Write that call in "tool_calls"')
    if channel == "analysis" and not is_empty(content):
        thought = _parts(content)[0] if is_list(content) else _text(content, "content")
        fields |= {"reasoning_content": "\n\n".join(filter(None, [_reasoning(fields), thought])), "content": ""}
    return fields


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
        if kind in _REASONING_FIELDS or fields.get("thought") is True:
            thoughts.append(_reasoning(fields) or _text(text, kind))
        elif kind == "refusal":
            texts.append(_text(fields.get("refusal", text), kind))
        elif kind in (*_CALL_ROLES, "tool_use"):
            calls += tool_calls(part if text is None else text)
        elif isinstance(text, str) and ("text" in kind or "text" in fields) and not MEDIA_PART.search(kind):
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
    call_id = _text(fields.get("tool_call_id", fields.get("tool_use_id", fields.get("call_id"))), "tool_call_id")
    name = _text(fields.get("name", fields.get("tool_name")), "name")
    return Turn("tool", _text(content, "content"), call_id=call_id, name=name)


def _is_part(item: Any) -> bool:
    """Whether an item of a tool's result is a content part, and not the tool's own data."""
    if not isinstance(item, Mapping):
        return False
    fields = _fields(item)
    if fields.get("type") == "text":
        others = fields.keys() - {"type", "annotations", "citations", "cache_control"}
        return bool(others) and others <= {"text", "value"}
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


def _joined(first: Turn, second: Turn, place: str) -> Turn:
    """Some formats give each call a message of its own, or the reasoning ahead of an answer. They are one turn."""
    if first.wanted != second.wanted:
        raise DataError(f"{place} is one turn with the message before it, but only one is masked. Mask both or neither")
    content = "\n\n".join(filter(None, [first.content, second.content]))
    reasoning = "\n\n".join(filter(None, [first.reasoning, second.reasoning]))
    return first._replace(content=content, reasoning=reasoning, tool_calls=first.tool_calls + second.tool_calls)
