"""The error of the data layer, and users' text made fit for a message."""

import difflib
import json
import re
from collections.abc import Iterable

from data_utils.common.credentials import masked, without_secrets_of

# Not all that `printable` escapes: joiners and unusual spaces are part of ordinary writing.
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class DataError(ValueError):
    """A fault in the user's data or data settings. The message names the cause and the fix."""

    def __init__(self, message: str) -> None:
        super().__init__(safe_line(message))


def harmless(text: str) -> str:
    """Control characters become visible escapes. Line breaks and tabs stay."""
    return CONTROLS.sub(lambda found: printable(found[0]), text)


def on_one_line(text: str) -> str:
    return text.replace("\n", "\\n").replace("\t", "\\t")


def safe_line(text: str) -> str:
    """One line with no password, and with nothing that a terminal would act on."""
    return on_one_line(harmless(masked(text)))


def quoted(value: object, limit: int = 60) -> str:
    """A user's text for a message: short, on one line, and with nothing that a terminal would act on."""
    text = masked(str(value))  # first, as a URL that is cut short is no longer recognised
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


def summary_of(error: BaseException, url: str = "") -> str:
    """A library's error, on one line. `url` is the one that the library was given."""
    text = without_secrets_of(url, masked(str(error)))
    return printable(" ".join(text.split())[:300].rstrip(".")) or type(error).__name__
