"""Tools' schemas and calls, in the forms that OpenAI, Anthropic, ShareGPT, Hermes and ms-swift write them.

An error says what is wrong, without a subject. The caller puts the column or the message in front.
"""

import json
import re
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

from data_utils.errors import DataError, quoted, summary_of
from data_utils.examples.cells import is_empty, is_list, written_value
from data_utils.examples.conversation import Dialogue, ToolCall, Tools, Turn
from data_utils.examples.parameters import as_json_schema
from data_utils.readers.records import MAX_NESTING, Struct, nested_too_deeply
from data_utils.readers.streams import undecoded_position

_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>\s*(?=<tool_call>|\Z)", re.DOTALL)
_RESULT_TAG = "<tool_response>"
_RESULT_END = "</tool_response>"
_BETWEEN_RESULTS = re.compile(rf"{_RESULT_END}\s*{_RESULT_TAG}")
_QUOTED_NAME = re.compile(r"""["']([^"'\n]{1,200})(?=["'])""")
_PARAMETERS_KEYS = ("input_schema", "inputSchema")


def tool_schemas(value: Any) -> Tools:
    """A list of tools, or its JSON, as `apply_chat_template` takes it. Keys keep their order."""
    if is_empty(value):
        return ()
    return tuple([_schema(tool) for tool in _objects(value, "is not a list of tools' JSON schemas")])


def tools_to_list(tools: Tools, prompt: Dialogue) -> Tools:
    """None of them if the system turn spells out their schemas, as Hermes's does: the template would repeat them."""
    if not (tools and prompt and prompt[0].role == "system"):
        return tools
    names = set(_QUOTED_NAME.findall(prompt[0].content))
    if names.isdisjoint(("description", "properties")):  # an example of a call is no schema
        return tools
    missing = [tool["function"]["name"] for tool in tools if not names >= _names_in(tool["function"])]
    if 0 < len(missing) < len(tools):
        raise DataError(
            f"has tools that the system turn lists too, but not {quoted(missing[0])}. List them in one place"
        )
    return tools if missing else ()


def _names_in(function: Mapping[str, Any]) -> set[str]:
    parameters = function.get("parameters")
    properties = parameters.get("properties") if isinstance(parameters, dict) else None
    return {function["name"], *(properties if isinstance(properties, dict) else ())}


def bare_results(result: Turn) -> list[Turn]:
    """The results in a tool's turn without Hermes's tags, since the template writes its own."""
    text = result.content.strip()
    if not (text.startswith(_RESULT_TAG) and text.endswith(_RESULT_END)):
        return [result]
    inside = text.removeprefix(_RESULT_TAG).removesuffix(_RESULT_END)
    return [result._replace(content=each.strip("\r\n")) for each in _BETWEEN_RESULTS.split(inside)]


def in_order_of_calls(turns: Iterable[Turn]) -> Dialogue:
    """Most templates write no ids, so only its place says which call a result answers."""
    ordered: list[Turn] = []
    for are_results, group in groupby(turns, lambda turn: turn.role == "tool"):
        run = list(group)
        if are_results and ordered:
            places = {call.id: place for place, call in enumerate(ordered[-1].tool_calls)}
            if all(result.call_id in places for result in run):
                run.sort(key=lambda result: places[result.call_id])
        ordered += run
    return tuple(ordered)


def tool_calls(value: Any) -> tuple[ToolCall, ...]:
    """One call or a list of them, or the JSON of either."""
    if is_empty(value):
        return ()
    return tuple([_call(call) for call in _objects(value, "has a tool call that is not a JSON object")])


def written_calls(text: str) -> tuple[str, tuple[ToolCall, ...]]:
    """What a message of the role `function_call` says first, such as a think block, and then its calls."""
    start = 0
    if not text.lstrip().startswith(("{", "[")):
        thought = re.match(r".*?</think>\s*", text, re.DOTALL)
        start = thought.end() if thought else 0
        if not text.startswith(("{", "["), start) and (tag := text.find("<tool_call>", start)) >= 0:
            return text[:tag], tool_calls(_TAGGED_CALL.findall(text, tag))
    return text[:start], tool_calls(text[start:])


def json_text(value: Any) -> str:
    """An object as JSON, in one spelling whatever it was read from."""
    try:
        text = json.dumps(_without_added_nulls(value), ensure_ascii=False, allow_nan=False, default=_for_json)
    except (ValueError, TypeError, RecursionError) as error:
        raise DataError(f"has a value that JSON cannot hold ({summary_of(error)})") from None
    if undecoded_position(text) is not None:
        raise DataError("holds half of a surrogate pair")
    return text


def _for_json(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else str(value)


def _without_added_nulls(value: Any, from_arrow: bool = False) -> Any:
    if isinstance(value, Mapping):
        drops = from_arrow or isinstance(value, Struct)
        kept = {key: item for key, item in value.items() if item is not None} if drops else value
        return {key: _without_added_nulls(item, from_arrow) for key, item in kept.items()}
    if is_list(value):
        # pandas gives Arrow's lists as NumPy arrays.
        return [_without_added_nulls(item, from_arrow or hasattr(value, "ndim")) for item in value]
    return value


def _parsed(value: Any, problem: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError) as error:
        # A table that pandas exported has its lists in Python's notation.
        if not value.startswith("[{'") or (parsed := written_value(value)) is None:
            raise DataError(f"{problem}: {quoted(value, 40)} is not valid JSON ({summary_of(error)})") from None
    if nested_too_deeply([parsed]):
        raise DataError(f"{problem}: it has over {MAX_NESTING} levels of nesting")
    return parsed


def _objects(value: Any, problem: str) -> list[dict[str, Any]]:
    """The objects of a list, any part of which may be JSON text. A lone object is a list of one."""
    parsed = json.loads(json_text(_parsed(value, problem)))
    objects = [_parsed(item, problem) for item in (parsed if isinstance(parsed, list) else [parsed])]
    for item in objects:
        if not isinstance(item, dict):
            raise DataError(f"{problem}: it holds {quoted(item, 40)}")
    return objects


def _schema(tool: dict[str, Any]) -> dict[str, Any]:
    if tool.get("function") is None:
        tool = {"function": {key: item for key, item in tool.items() if (key, item) != ("type", "function")}}
    function = _parsed(tool["function"], "has a function that is not a JSON object")
    if not (isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"].strip()):
        raise DataError(f'has a tool without a "name": {quoted(json.dumps(function), 60)}')
    if function.get("parameters") is None and (key := next(filter(function.get, _PARAMETERS_KEYS), None)):
        function["parameters"] = function.pop(key)
    if isinstance(function.get("parameters"), str):  # so that a table needs no struct for each tool
        function["parameters"] = _parsed(function["parameters"] or "{}", 'has "parameters" that are no schema')
    if "parameters" in function:
        function["parameters"] = as_json_schema(function["parameters"])
        _drop_null_properties(function["parameters"])
    return tool | {"function": function} if "type" in tool else {"type": "function", **tool, "function": function}


def _drop_null_properties(schema: Any) -> None:
    """No schema has null for a property, but JSON that was exported from Arrow does, for those of other tools."""
    if isinstance(schema, dict) and isinstance(properties := schema.get("properties"), dict):
        schema["properties"] = {name: each for name, each in properties.items() if each is not None}
        for each in properties.values():
            _drop_null_properties(each)


def _call(call: dict[str, Any]) -> ToolCall:
    function = _parsed(call.get("function") or call, "has a tool call that is not a JSON object")
    name = function.get("name") if isinstance(function, dict) else None
    if not (isinstance(name, str) and name.strip()):
        raise DataError('has a tool call without a "name"')
    given = next((function[key] for key in ("arguments", "parameters", "args", "input") if key in function), None)
    problem = f"calls {quoted(name)} with arguments that are not a JSON object"
    arguments = {} if given is None or given == "" else _parsed(given, problem)
    if not isinstance(arguments, dict):
        raise DataError(f"{problem}: {quoted(given, 40)}")
    call_id = next((call[key] for key in ("id", "call_id") if call.get(key) is not None), "")
    return ToolCall(name, json_text(arguments), str(call_id))
