"""Reads from their source what users' loader classes are called. No code is run: a constructor may download data."""

import ast
import functools
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_NAME = "dataset_name"
_LARGEST_FILE = 2**20


def declared_names(loader: type) -> set[str]:
    """What a class sets as its `dataset_name`, or else its nearest base. Empty if the name is computed."""
    for place, each in enumerate(loader.__mro__):
        constructor = inspect.unwrap(vars(each).get("__init__", object.__init__))
        tree = _tree_of(constructor)
        bases = loader.__mro__[place + 1 :]
        inherited = next((vars(base)["__init__"] for base in bases if "__init__" in vars(base)), object.__init__)
        assigned = list(_assigned(tree))
        values = [_value(node, constructor, loader) for node in assigned or _passed_on(tree, inherited)]
        names = {name for name in (*values, vars(each).get(_NAME)) if isinstance(name, str) and name}
        if names or assigned:
            return names
    return set()


def classes_in_file(file: Path, name: str) -> list[str]:
    """The loader classes in a Python file that spell out `name`. Only good enough for a hint."""
    try:
        if not file.is_file() or file.stat().st_size > _LARGEST_FILE:
            return []
        source = file.read_bytes()
    except OSError:
        return []
    if b"PromptRawDataset" not in source:
        return []
    return [
        node.name
        for node in ast.walk(_parsed(source))
        if isinstance(node, ast.ClassDef)
        and node.bases
        and any(isinstance(part, ast.Constant) and part.value == name for part in ast.walk(node))
    ]


@functools.cache  # each stage asks again, and the file may be edited while they run
def _tree_of(function: Callable[..., Any]) -> ast.AST:
    try:
        source = inspect.getsource(function)
    except (OSError, TypeError):  # built in, generated, or typed at a prompt
        source = ""
    # Under an `if`, because a string or a comment at the margin would keep the method from being dedented.
    return _parsed(f"if True:\n{source}" if source[:1].isspace() else source)


def _parsed(source: str | bytes) -> ast.AST:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.parse("")


def _assigned(tree: ast.AST) -> Iterator[ast.expr]:
    """Each X of `self.dataset_name = X`."""
    for node in ast.walk(tree):
        if not isinstance(node, ast.Assign | ast.AnnAssign) or node.value is None:
            continue
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            pairs = [(target, node.value)]
            if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                pairs = list(zip(target.elts, node.value.elts, strict=False))
            yield from (value for left, value in pairs if ast.unparse(left) == f"self.{_NAME}")


def _passed_on(tree: ast.AST, inherited: Callable[..., Any]) -> Iterator[ast.expr]:
    """Each X of `super().__init__(..., X)` that the base's constructor takes as its `dataset_name`."""
    for node in ast.walk(tree):
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "__init__"):
            continue
        yield from (keyword.value for keyword in node.keywords if keyword.arg == _NAME)
        is_bound = isinstance(node.func.value, ast.Call)  # super(), and not a base by its name
        parameters = list(inspect.signature(inherited).parameters)[is_bound:]
        yield from (value for parameter, value in zip(parameters, node.args, strict=False) if parameter == _NAME)


def _value(node: ast.expr, constructor: Callable[..., Any], loader: type) -> object:
    """Of a literal, a class attribute, a parameter's default or a module's constant. Else None."""
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
        return getattr(loader, node.attr, None)
    if not isinstance(node, ast.Name):
        return None
    if parameter := inspect.signature(constructor).parameters.get(node.id):
        return parameter.default
    return None if node.id in constructor.__code__.co_varnames else constructor.__globals__.get(node.id)
