from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_UNSET = object()


@contextmanager
def overriding(target: Any, name: str, value: Any) -> Iterator[None]:
    """Another value for an attribute, for a while. For the places where a library offers no hook."""
    original = vars(target).get(name, _UNSET)
    setattr(target, name, value)
    try:
        yield
    finally:
        if original is _UNSET:
            delattr(target, name)
        else:
            setattr(target, name, original)


@contextmanager
def shadowing(module: Any, name: str, value: Any) -> Iterator[None]:
    """The same for a module's parameter or buffer, which stays registered as it is."""
    attributes = vars(module)
    original = attributes.get(name, _UNSET)
    attributes[name] = value
    try:
        yield
    finally:
        if original is _UNSET:
            del attributes[name]
        else:
            attributes[name] = original
