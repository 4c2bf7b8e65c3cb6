import difflib
import json
from collections.abc import Iterable


class DataError(ValueError):
    """A fault in the user's data or data settings. The message names the cause and the fix."""


def quoted(value: object, limit: int = 60) -> str:
    """A user's text for a message: short, on one line, and with nothing that a terminal would act on."""
    text = str(value)
    return printable(json.dumps(text[:limit] + ("..." if len(text) > limit else ""), ensure_ascii=False))


def listed(names: Iterable[object], limit: int = 12) -> str:
    shown = list(names)
    return ", ".join(map(quoted, shown[:limit])) + (f" and {len(shown) - limit} more" if len(shown) > limit else "")


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence with a space in front, or nothing."""
    matches = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {quoted(matches[0])}?" if matches else ""


def summary_of(error: BaseException) -> str:
    """A library's error, on one line."""
    return printable(" ".join(str(error).split())[:300].rstrip(".")) or type(error).__name__
