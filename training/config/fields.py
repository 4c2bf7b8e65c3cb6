"""Typed settings. Flags, YAML keys and their checks all come from these declarations."""

import copy
import functools
import json
import math
import operator
import os
import types
from collections.abc import Callable, Collection, Mapping
from dataclasses import MISSING, Field, dataclass, field, fields
from typing import Any, ClassVar, Literal, Self, TypeVar, Union, get_args, get_origin

from training.errors import UserError

Values = dict[str, Any]  # settings by name
_BOUNDS = {"at least": operator.ge, "above": operator.gt, "at most": operator.le, "below": operator.lt}


class Default(float):
    """A number that nobody gave. A learning rate that was given, even the same, means more."""


class DefaultChoice(str):
    """A choice that nobody gave, so another setting or a resumed run may change it."""

    __slots__ = ()


def setting(
    default: Any,
    description: str,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    choices: Collection[str] = (),
    spellings: Mapping[str, str] | None = None,
    needs: str | None = None,
    is_free_text: bool = False,
    is_words: bool = False,
) -> Any:
    """Declares a field of a config: its default, its line in --help and the bounds of a number or a table of names.

    `needs` names the setting without which this one has no effect, and must keep its default.
    `spellings` gives the choices that other words stand for, and lets all of them come in any letter case.
    Free text may be empty, and a mapping stands for its JSON. Words may come as a list, and are joined by commas.
    """
    bounds = {"at least": at_least, "above": above, "at most": at_most, "below": below}
    metadata = {"help": description, "choices": choices, "needs": needs, "is_free_text": is_free_text, **bounds}
    metadata["is_words"] = is_words
    metadata["spellings"] = spellings
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def default_of(declared: Field[Any]) -> Any:
    """None if the field has none."""
    if declared.default_factory is not MISSING:
        return declared.default_factory()
    return None if declared.default is MISSING else declared.default


def value_type(declared: Field[Any]) -> Any:
    """The declared type, less its `| None`."""
    return get_args(declared.type)[0] if get_origin(declared.type) in (types.UnionType, Union) else declared.type


def choices_of(declared: Field[Any]) -> tuple[str, ...]:
    """Those of a `Literal` or of a table; else none."""
    kind = value_type(declared)
    return get_args(kind) if get_origin(kind) is Literal else tuple(declared.metadata.get("choices", ()))


@dataclass(kw_only=True)
class Settings:
    """Converts and checks every value, whether it came from a flag, a YAML file or Python."""

    spellings: ClassVar[Mapping[str, str]] = {}  # other names, with the setting that each stands for
    unlisted: ClassVar[Collection[str]] = ()  # inherited settings that --help leaves out

    def __post_init__(self) -> None:
        for declared in fields(self):
            value = getattr(self, declared.name)
            if value is not None or default_of(declared) is not None:
                setattr(self, declared.name, checked(declared, value))
        for declared in fields(self):
            needed = declared.metadata.get("needs")
            if needed and getattr(self, declared.name) != default_of(declared) and not getattr(self, needed):
                raise no_effect(declared.name, f"--{needed}")

    def changed(self, **values: object) -> Self:
        """A copy with values that we have derived, which need no second check."""
        changed = copy.copy(self)
        vars(changed).update(values)
        return changed


Kind = TypeVar("Kind", bound=type[Settings])


def also_spelled(spellings: Mapping[str, str]) -> Callable[[Kind], Kind]:
    """Gives a config other names for those settings that it has: as flags, as YAML keys and as keywords."""

    def decorate(kind: Any) -> Any:
        construct = kind.__init__

        @functools.wraps(construct)
        def with_spellings(self: Settings, **values: Any) -> None:
            construct(self, **under_own_names(kind, values))

        kind.__init__ = with_spellings
        own = {declared.name for declared in fields(kind)}
        kind.spellings = {other: name for other, name in spellings.items() if name in own}
        return kind

    return decorate


def under_own_names(kind: type, values: Values) -> Values:
    """`values`, with each of the config's other spellings replaced."""
    spellings = getattr(kind, "spellings", {})
    for other in values:
        if other in spellings and spellings[other] in values:
            raise UserError(f"{other} and {spellings[other]} stand for the same. Give one.")
    return {spellings.get(name, name): value for name, value in values.items()}


def checked(declared: Field[Any], value: Any) -> Any:
    """`value` in the field's type. Raises UserError if it does not fit."""
    kind = value_type(declared)
    if get_origin(kind) is not list:
        return _checked_item(declared, kind, value)
    if isinstance(value, Mapping):
        value = [f"{name}={item}" for name, item in value.items()]
    items = list(value) if isinstance(value, list | tuple) else [value]
    if get_args(kind)[0] is float:  # 3,1 as --data_split is written, or 3 1
        items = [part for item in items for part in str(item).split(",") if part]
    if not items and default_of(declared) is not None:
        raise UserError(f"--{declared.name} must not be empty.")
    return [_checked_item(declared, get_args(kind)[0], item) for item in items] or None


def _checked_item(declared: Field[Any], kind: Any, value: Any) -> Any:
    def refuse(expected: str) -> UserError:
        return UserError(f"--{declared.name} must be {expected}, not {value!r}.")

    if choices := choices_of(declared):
        if spellings := declared.metadata.get("spellings"):
            word = str(value).lower()
            value = spellings.get(word, word)
        if value not in choices:
            raise refuse(f"one of {', '.join(choices)}")
        return value
    if kind is bool:
        if not isinstance(value, bool):
            raise refuse("true or false")
        return value
    if declared.metadata.get("is_free_text") and isinstance(value, str | Mapping):
        return value if isinstance(value, str) else json.dumps(value, default=str, skipkeys=True)
    if declared.metadata.get("is_words"):
        items = value if isinstance(value, list | tuple) else [value]
        words = " ".join(items).replace(",", " ").split() if all(isinstance(item, str) for item in items) else []
        if not words:
            raise refuse("text")
        return ",".join(words)
    if isinstance(value, Default):
        return value
    if kind not in (int, float):
        if not (isinstance(value, str | os.PathLike) and str(value)):
            raise refuse("text")
        return os.fspath(value)

    try:
        number = kind(str(value))  # by way of text, so that 2.5 and True are not taken for whole numbers
    except ValueError:
        raise refuse("a whole number" if kind is int else "a number") from None
    if not -math.inf < number < math.inf:
        raise refuse("a finite number")
    for wording, holds in _BOUNDS.items():
        bound = declared.metadata.get(wording)
        if bound is not None and not holds(number, bound):
            raise refuse(f"{wording} {bound}")
    return number


def no_effect(name: str, needed: str) -> UserError:
    """A setting that cannot take effect is an error."""
    return UserError(f"--{name} has no effect without {needed}. Add that, or leave it out.")
