"""Parses config files within limits, so that no later step can run out of stack or memory on their values."""

import json
from typing import Any

import yaml

from data_utils.readers.records import MAX_NESTING, nested_too_deeply

_MAX_EXPANDED_CHARACTERS = 1_000_000
_TOO_DEEP = f"is nested too deeply, over the limit of {MAX_NESTING} levels"


class BeyondLimitsError(ValueError):
    """The message follows the file's name."""


def load_json(content: bytes) -> Any:
    """Raises ValueError for what is no JSON."""
    try:
        values = json.loads(content)
    except RecursionError:
        raise BeyondLimitsError(_TOO_DEEP) from None
    if nested_too_deeply([values]):
        raise BeyondLimitsError(_TOO_DEEP)
    return values


def load_yaml(content: bytes) -> Any:
    """Raises YAMLError for what is no YAML."""
    try:
        root = yaml.compose(content, yaml.SafeLoader)
    except RecursionError:
        raise BeyondLimitsError(_TOO_DEEP) from None
    _check_expansion(root, len(content) + _MAX_EXPANDED_CHARACTERS)
    try:
        return yaml.safe_load(content)
    except (ValueError, LookupError, AttributeError, OverflowError) as error:
        # PyYAML lets these out for a value that does not fit its type, such as the date 2024-13-45.
        raise yaml.YAMLError(f"a value does not fit its type ({error}). Put it in quotes.") from None


def _check_expansion(root: yaml.Node | None, budget: int) -> None:
    """An alias is its anchor's node, so this walk meets a value as often as the aliases repeat it."""
    pending = [(root, 0)] if root else []
    while pending:
        node, depth = pending.pop()
        budget -= len(node.value)
        if depth > MAX_NESTING:
            raise BeyondLimitsError(_TOO_DEEP)
        if budget < 0:
            raise BeyondLimitsError(f"has aliases that expand to over {_MAX_EXPANDED_CHARACTERS:,} characters")
        if isinstance(node, yaml.SequenceNode):
            pending += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            pending += [(item, depth + 1) for pair in node.value for item in pair]
