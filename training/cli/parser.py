"""Command-line flags, generated from the typed configs."""

import argparse
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NoReturn, get_origin

from training.config.fields import choices_of, default_of, value_type
from training.config.files import nearest
from training.errors import UserError


class FlagParser(argparse.ArgumentParser):
    """Raises UserError where argparse would print its whole usage text."""

    def __init__(self, command: str, description: str | None, usage: str = "[flags]") -> None:
        prog = f"d3rlhf {command}"
        super().__init__(prog=prog, usage=f"{prog} {usage}", description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")

    def add_settings(self, kind: Any, positional: str | None = None) -> None:
        """A flag per setting. One that is not given stays out of the result, so that weaker sources show through."""
        for declared in fields(kind):
            default, declared_type = default_of(declared), value_type(declared)
            flag, text = f"--{declared.name}", declared.metadata["help"]
            if declared.name == positional:
                self.add_argument(positional, nargs="*", default=argparse.SUPPRESS, metavar="INPUT", help=text)
                continue
            if declared_type is bool:
                self.add_argument(flag, action="store_true", default=argparse.SUPPRESS, help=text)
                continue
            is_list = get_origin(declared_type) is list
            if default is not None:
                text += f" (default: {' '.join(default) if is_list else default})"
            metavar = "|".join(choices_of(declared)) or {int: "N", float: "X", list[float]: "X"}.get(
                declared_type, "TEXT"
            )
            # A list flag that is given twice adds to itself: keeping only the last would lose a source in silence.
            options: dict[str, Any] = {"nargs": "+", "action": "extend"} if is_list else {}
            self.add_argument(flag, default=argparse.SUPPRESS, metavar=metavar, help=text, **options)

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        parsed, unknown = self.parse_known_args(arguments)
        if unknown and unknown[0].startswith("-"):
            flag = unknown[0].partition("=")[0]
            known = [option[2:] for option in self._option_string_actions if option.startswith("--")]
            raise UserError(f"{self.prog} has no flag {flag}. {nearest(flag.lstrip('-'), known, '--')}")
        if unknown:
            self.error(f"{unknown[0]!r} belongs to no flag")
        return parsed
