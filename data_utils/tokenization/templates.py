"""Chooses a model's chat template, writes the user's defaults into it, and runs it.

The defaults become part of the template's own text, so they are saved with the model and Transformers applies them.
"""

import ast
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import _compile_jinja_template

from data_utils.errors import DataError, did_you_mean, quoted, summary_of
from data_utils.tokenization.template_file import read_template
from data_utils.tokenization.tool_template import with_tools

Message = dict[str, Any]

_MARKER_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message['role'] == 'user' %}{{ '\\n\\nHuman: ' }}"
    "{% elif message['role'] == 'assistant' %}{{ '\\n\\nAssistant: ' }}"
    "{% elif not loop.first %}{{ '\\n\\n' }}{% endif %}"
    "{{ message['content'] }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '\\n\\nAssistant:' }}"
    "{% elif messages[-1]['role'] == 'assistant' %}{{ STOP }}{% endif %}"
)
_MARKERS = {"user": "\n\nHuman: ", "assistant": "\n\nAssistant: "}
_BOS = "{{ bos_token }}"
_HAS_MARKERS = re.compile(f"({re.escape(_BOS)})?" + re.escape(_MARKER_TEMPLATE).replace("STOP", '(eos_token|".*")'))
_DEFAULTS_START = "{%- set d3rlhf_defaults = "
_DEFAULTS_END = "{#- end of the defaults #}\n"
_SYSTEM_DEFAULT = (
    "{%- if not messages or messages[0]['role'] not in ['system', 'developer'] %}"
    "{%- set messages = [{'role': 'system', 'content': d3rlhf_defaults['system_prompt']}] + messages %}{%- endif %}\n"
)
_NO_VARIABLES = ("messages", "tools", "documents", "add_generation_prompt")


class UnrenderableError(Exception):
    """The template refuses this dialogue, or loses one of its turns."""


class NoPlaceError(UnrenderableError):
    """The template cannot express a whole kind of data. The message names the way out."""


@dataclass(frozen=True)
class TemplateOptions:
    """The flags of these names. What is None stays as the model has it."""

    prompt_format: str = "auto"
    chat_template: str | os.PathLike[str] | None = None  # a file
    chat_template_kwargs: str | Mapping[str, Any] | None = None
    system_prompt: str | None = None


class Defaults(NamedTuple):
    """What a template assumes where its caller says nothing."""

    variables: Mapping[str, Any] = {}
    system_prompt: str = ""


class Template:
    """A chat template, ready to run. The `Human:`/`Assistant:` markers are one too, so a saved model carries either."""

    def __init__(self, tokenizer: Any, options: TemplateOptions, stop_token: str | None) -> None:
        own = _own_templates(tokenizer)
        saved, own_bare = split_defaults(own.get("default", ""))
        chosen, self.bare = split_defaults(_chosen_source(tokenizer, own.get("default"), options, stop_token))
        self.defaults = _merged_defaults(chosen if any(chosen) else saved, options, self.bare)
        self.source = _with_defaults(self.bare, self.defaults)
        # Transformers turns to a template of this name whenever there are tools.
        for_tools = own.get("tool_use") if self.bare == own_bare else None
        self.tool_source = _with_defaults(split_defaults(for_tools)[1], self.defaults) if for_tools else self.source
        self.has_markers = bool(_HAS_MARKERS.fullmatch(self.bare))
        self.prints_date = "strftime_now" in self.source + self.tool_source
        self.now = datetime.now().replace(microsecond=0)
        self._tokens = dict(tokenizer.special_tokens_map)
        self._opening = self._tokens.get("bos_token", "") if self.bare.startswith(_BOS) else ""
        try:
            # `apply_chat_template` takes no clock, and costs more than a small template itself.
            self._compiled = [_compile_jinja_template(source) for source in (self.source, self.tool_source)]
        except (TemplateError, RecursionError) as error:
            name = f"--chat_template {options.chat_template}" if options.chat_template else "The model's chat template"
            raise DataError(f"{name} is not valid Jinja ({summary_of(error)}).") from None

    @property
    def saved(self) -> str | dict[str, str]:
        """As a tokenizer's `chat_template`."""
        return (
            self.source if self.tool_source == self.source else {"default": self.source, "tool_use": self.tool_source}
        )

    def add_tools(self, has_system: bool, stop_token: str) -> None:
        """For one that has no place for tools. Only dialogues that come with some are written otherwise."""
        # The marker format ends only its last answer, but a call was sampled with its stop token.
        bare = with_tools(self.bare, has_system, stop_token if self.has_markers else "")
        self.tool_source = _with_defaults(bare, self.defaults)
        self._compiled[1] = _compile_jinja_template(self.tool_source)

    def render(self, messages: list[Message], cue: bool, tools: Sequence[Any] = (), **variables: Any) -> str:
        """What `apply_chat_template` gives, with `cue` for its `add_generation_prompt`."""
        if self.has_markers and cue and not (tools or self.defaults.system_prompt):
            return self._with_markers(messages)
        given = {"messages": messages, "tools": list(tools) or None, "documents": None, "add_generation_prompt": cue}
        try:
            return self._compiled[bool(tools)].render(
                self._tokens, **{"strftime_now": self.now.strftime} | variables | given
            )
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and trips as any other does
            raise UnrenderableError(str(error)) from None

    def _with_markers(self, messages: list[Message]) -> str:
        """The same as the template gives, without the cost of running it."""
        turns = [
            _MARKERS.get(message["role"], "\n\n" if place else "") + message["content"]
            for place, message in enumerate(messages)
        ]
        return "".join([self._opening, *turns, "\n\nAssistant:"])


def adds_bos(tokenizer: Any) -> bool:
    """Whether the tokenizer starts a plain text with its BOS token."""
    return bool(tokenizer.encode("a")[0] == tokenizer.bos_token_id)


def split_defaults(source: str) -> tuple[Defaults, str]:
    """The defaults that were written into a template, and the template without them."""
    header, end, bare = source.partition(_DEFAULTS_END)
    if not (end and header.startswith(_DEFAULTS_START)):
        return Defaults(), source
    try:
        stored = ast.literal_eval(header.removeprefix(_DEFAULTS_START).partition(" %}\n")[0])
        return Defaults(dict(stored["variables"]), str(stored["system_prompt"])), bare
    except (ValueError, SyntaxError, TypeError, KeyError, RecursionError):
        return Defaults(), source  # it was edited by hand, and is a template like any other


def _with_defaults(bare: str, defaults: Defaults) -> str:
    if not any(defaults):
        return bare
    # Python's notation for JSON values is Jinja's too, and keeps the user's text inside its quotes.
    lines = [f"{_DEFAULTS_START}{defaults._asdict()!r} %}}\n"]
    for name in defaults.variables:
        value = f"d3rlhf_defaults['variables']['{name}']"
        lines.append(f"{{%- if {name} is not defined %}}{{%- set {name} = {value} %}}{{%- endif %}}\n")
    if defaults.system_prompt:
        lines.append(_SYSTEM_DEFAULT)
    return "".join([*lines, _DEFAULTS_END, bare])


def _own_templates(tokenizer: Any) -> dict[str, str]:
    own = tokenizer.chat_template
    return dict(own) if isinstance(own, Mapping) else {"default": own} if own else {}


def _chosen_source(tokenizer: Any, own: str | None, options: TemplateOptions, stop_token: str | None) -> str:
    prompt_format = options.prompt_format
    if prompt_format not in ("auto", "human_assistant", "chat_template"):
        raise DataError(f"--prompt_format is auto, human_assistant or chat_template, not {prompt_format}.")
    if options.chat_template:
        if prompt_format == "human_assistant":
            raise DataError("--chat_template has no effect with --prompt_format human_assistant. Leave one out.")
        return read_template(options.chat_template)
    if prompt_format != "human_assistant" and own:
        return own
    if prompt_format == "chat_template":
        raise DataError("This tokenizer has no chat template. Give --chat_template FILE, or use --prompt_format auto.")
    if stop_token is not None and stop_token not in tokenizer.get_added_vocab():
        raise DataError(f"{stop_token} is not a special token of this tokenizer, so it cannot end an answer.")
    stop = "eos_token" if stop_token in (None, tokenizer.eos_token) else json.dumps(stop_token)
    return (_BOS if adds_bos(tokenizer) else "") + _MARKER_TEMPLATE.replace("STOP", stop)


def _merged_defaults(saved: Defaults, options: TemplateOptions, bare: str) -> Defaults:
    """The flags over what the model was saved with. A null or an empty text takes a default away."""
    names = set(re.findall(r"[A-Za-z_][A-Za-z0-9_]*", bare)) - set(_NO_VARIABLES)
    given = _parsed_variables(options.chat_template_kwargs)
    for name in given:
        if name not in names:
            raise DataError(
                f"--chat_template_kwargs sets {quoted(name)}, which is no variable of the chat template, "
                f"and so would have no effect.{did_you_mean(name, names)}"
            )
    merged = sorted({**saved.variables, **given}.items())
    variables = {name: value for name, value in merged if name in names and value is not None}
    system_prompt = saved.system_prompt if options.system_prompt is None else options.system_prompt
    return Defaults(variables, system_prompt.encode(errors="replace").decode())


def _parsed_variables(given: str | Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        parsed = json.loads(given) if isinstance(given, str) else given or {}
        variables = json.loads(json.dumps(parsed, allow_nan=False))
    except (ValueError, TypeError, RecursionError):
        variables = None
    if not isinstance(variables, dict):
        example = """'{"enable_thinking": false}'"""
        raise DataError(f"--chat_template_kwargs takes a JSON object such as {example}, not {quoted(given)}.")
    return variables
