"""Finds the calls in a sampled turn. Their syntax is learnt from how the chat template writes a made-up call.

Arguments are read as data: JSON, or Python's literals. Nothing is evaluated.
"""

import ast
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from data_utils.errors import DataError, summary_of
from data_utils.examples.conversation import Example, ToolCall, Turn
from data_utils.examples.tools import tool_calls
from data_utils.tokenization.answers import AnswerRenderer
from data_utils.tokenization.chat_format import ChatFormat
from data_utils.tokenization.control_tokens import THINK, THINK_END
from data_utils.tokenization.probes import ANSWER, CALL, QUESTION
from data_utils.tokenization.prompts import OTHER_TEMPLATE, PromptRenderer
from data_utils.tokenization.reasoning import opens_reasoning
from data_utils.tokenization.templates import UnrenderableError

_NAME = "CallProbe"
_ARGUMENTS = {"FirstKey": "FirstValue", "SecondKey": "SecondValue"}
_PROBE = ToolCall(_NAME, json.dumps(_ARGUMENTS), CALL.tool_calls[0].id)
_TAG = re.compile(r"<[^<>]*(?:>|$)|\[[A-Z_]+]")
_WORD = re.compile(r"\s*([\w.-]+)")
_JSON_START = re.compile(r"\s*(?=[\[{])")
_UNTAGGED_CALL = re.compile(r'\s*(?:<[^<>]+>\s*)?(?=\{.*"(?:parameters|arguments)")(?=.*"name")', re.DOTALL)
_JSON = json.JSONDecoder(strict=False)  # models break lines inside strings
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, DataError)

# From a text and the place after a call's lead, to one call or a list of them as JSON values, and where they end.
Reader = Callable[[str, int], tuple[Any, int]]


class ParsedTurn(NamedTuple):
    turn: Turn
    faults: list[str]  # of the calls that cannot be read, in words for the model


class CallParser:
    """For a format that has `tools`. Several threads may share one."""

    def __init__(self, chat_format: ChatFormat) -> None:
        self._format = chat_format
        self._starts_thinking = opens_reasoning(chat_format.probes.cue)
        self._schemas = {
            tool["function"]["name"]: tool["function"]["parameters"]["properties"] for tool in chat_format.tools
        }
        with suppress(UnrenderableError, ValueError, IndexError):
            prompts = PromptRenderer(chat_format)
            write = partial(AnswerRenderer(prompts), prompts(Example((QUESTION,), as_messages=True)))
            written = write(CALL._replace(tool_calls=(_PROBE,)))
            self._learn(written.rpartition(THINK_END)[2], write(ANSWER) + "".join(chat_format.probes.channels))
            if [call[:2] for call in self(written).turn.tool_calls] == [_PROBE[:2]]:
                return
        raise DataError(f"The chat template has no syntax for tool calls that can be read back. {OTHER_TEMPLATE}.")

    def __call__(self, text: str) -> ParsedTurn:
        """`text` is a decoded turn. What looks like a call within its reasoning is none."""
        cursor = 0
        if self._starts_thinking or text.lstrip().startswith(THINK):
            cursor = len(text) - len(text.partition(THINK_END)[2])
        if self._opener:
            start = text.find(self._opener, cursor)
        else:
            start = cursor if _UNTAGGED_CALL.match(text, cursor) else -1
        if start < 0:
            return ParsedTurn(self._format.turn_of(text), [])
        calls, faults = self._calls(text, start)
        # Text that could not be read stays in the content, for rewards and the report to show.
        said = self._format.turn_of(text if faults else text[:start].rstrip())
        return ParsedTurn(said._replace(tool_calls=calls), faults)

    def _calls(self, text: str, cursor: int) -> tuple[tuple[ToolCall, ...], list[str]]:
        calls: list[ToolCall] = []
        faults = []
        while (start := text.find(self._lead, cursor)) >= 0:
            cursor = start + len(self._lead)
            try:
                found, end = self._read(text, cursor)
                calls += tool_calls(found)
                cursor = end
            except _UNREADABLE as error:
                problem = f"it {error}" if isinstance(error, DataError) else summary_of(error)
                faults.append(f"The tool call cannot be read: {problem}")
            if self._lead == "{":
                break
        return tuple(calls), faults if faults or calls else ["The tool call cannot be read: it names no tool"]

    def _learn(self, written: str, plain: str) -> None:
        """The `_opener` starts a turn's calls, and the `_lead` each of them. `plain` is what other answers have."""
        first_key = written.index("FirstKey")
        name = written.rindex(_NAME, 0, first_key)
        head = written[:name]
        after_name = written[name + len(_NAME) : first_key]
        after_key = written[first_key + len("FirstKey") : written.index("FirstValue")]
        tail = written.partition("SecondValue")[2]
        self._read: Reader
        if head.endswith('"') and "{" in head:
            head = head[: head.index("{")].rstrip("[ \n")
            self._read = _json_calls if head.strip() else _untagged_call
        elif after_name == "(":
            head = head.rstrip("[")
            self._read = partial(_python_calls, _first_tag(tail))
        elif after_name.endswith('{"'):
            self._read = _name_and_json
        elif after_name == "{":
            self._read = partial(_name_and_quoted, after_key.removeprefix(":"), _first_tag(tail.partition("}")[2]))
        else:
            self._read = _TaggedArguments(after_name, after_key, tail, self._schemas)
        tags = [*_TAG.finditer(head)]
        self._lead = head[tags[-1].start() if tags else 0 :].strip() or "{"
        self._opener = next((tag[0] for tag in tags if tag[0] not in plain), self._lead if head.strip() else "")


class _TaggedArguments:
    """Each argument between tags, as Qwen3-Coder and GLM write them. Only its schema tells a text from a number."""

    def __init__(self, after_name: str, after_key: str, tail: str, schemas: Mapping[str, Any]) -> None:
        self._schemas = schemas
        key_lead = after_name[after_name.rindex("<") :]
        value_end, rest = tail.split(">", 1)
        value_end += ">"
        between = _loose(after_key).replace("true", r"\w+")  # some say there whether it is a text
        self._name = re.compile(rf"{_WORD.pattern}{_loose(after_name.removesuffix(key_lead).strip())}")
        self._argument = re.compile(rf"\s*{_loose(key_lead)}([\w.-]+){between}(.*?){_loose(value_end)}", re.DOTALL)
        self._end = re.compile(rf"\s*{re.escape(_first_tag(rest))}")

    def __call__(self, text: str, start: int) -> tuple[Any, int]:
        named = _expect(self._name, text, start, "a tool's name")
        schemas = self._schemas.get(named[1], {})
        arguments = {}
        cursor = named.end()
        while found := self._argument.match(text, cursor):
            arguments[found[1]] = _typed(found[2], schemas.get(found[1], {}))
            cursor = found.end()
        end = _expect(self._end, text, cursor, "an argument or the closing tag").end()
        return {"name": named[1], "arguments": arguments}, end


def _json_calls(text: str, start: int) -> tuple[Any, int]:
    """An object with the name and the arguments, or a list of them."""
    start = _expect(_JSON_START, text, start, "a JSON object").end()
    found, length = _JSON.raw_decode(text[start:])
    return found, start + length


def _untagged_call(text: str, start: int) -> tuple[Any, int]:
    """As Llama 3 writes it. The lead is the object's own brace."""
    return _json_calls(text, start - 1)


def _name_and_json(text: str, start: int) -> tuple[Any, int]:
    named = _expect(_WORD, text, start, "a tool's name")
    arguments, end = _json_calls(text, max(named.end(), text.find("{", named.end())))
    return {"name": named[1], "arguments": arguments}, end


def _name_and_quoted(quote: str, closer: str, text: str, start: int) -> tuple[Any, int]:
    """JSON with bare keys and a token for a quotation mark, as Gemma writes it."""
    named = _expect(_WORD, text, start, "a tool's name")
    body = text[named.end() :].partition(closer)[0]
    pieces = body.split(quote)
    pieces[1::2] = map(json.dumps, pieces[1::2])
    pieces[::2] = (re.sub(r"([\w.-]+)\s*:", r'"\1":', piece).replace(":None", ":null") for piece in pieces[::2])
    return {"name": named[1], "arguments": json.loads("".join(pieces))}, named.end() + len(body)


def _python_calls(closer: str, text: str, start: int) -> tuple[Any, int]:
    """`name(key=literal)`, in a list or one to a line."""
    body = text[start:].partition(closer)[0]
    calls = []
    for statement in ast.parse(body.strip()).body:
        value = statement.value if isinstance(statement, ast.Expr) else statement
        for call in value.elts if isinstance(value, ast.List) else [value]:
            if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)) or call.args:
                raise ValueError("expected name(key=value)")
            calls.append(
                {"name": call.func.id, "arguments": {each.arg: _literal(each.value) for each in call.keywords}}
            )
    return calls, start + len(body)


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(json.loads(node.id))


def _literal(node: ast.expr) -> Any:
    """It may have JSON's true, false and null."""
    try:
        return ast.literal_eval(_JsonWords().visit(node))
    except ValueError:
        raise ValueError("an argument is not a literal") from None  # the library's message has an address in it


def _typed(value: str, schema: Mapping[str, Any]) -> Any:
    kinds = schema.get("type", ())
    if kinds != "string" or (schema.get("nullable") and value in ("null", "None")):
        with suppress(*_UNREADABLE):
            return json.loads(value)
        with suppress(*_UNREADABLE):
            return _literal(ast.parse(value.strip(), mode="eval").body)
    return value


def _expect(pattern: re.Pattern[str], text: str, start: int, wanted: str) -> re.Match[str]:
    if found := pattern.match(text, start):
        return found
    raise ValueError(f"expected {wanted}")


def _first_tag(text: str) -> str:
    return _TAG.findall(text)[0]


def _loose(text: str) -> str:
    """A pattern for the text, with or without its line breaks."""
    return r"\n?".join(map(re.escape, text.split("\n")))
