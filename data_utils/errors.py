"""The error of the data layer, and users' text made fit for a message: short, harmless and without passwords."""

import difflib
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from urllib.parse import quote, unquote

# Not all that `printable` escapes: joiners and unusual spaces are part of ordinary writing.
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
MASK = "***"
_URL = re.compile(r"(?:\w+::)*[A-Za-z][A-Za-z0-9+.-]*://")
# `Path` leaves one of the two slashes. A password may hold "/" or "@", but digits before a slash are a port.
_PASSWORD = re.compile(r"(?<=\w)(://?[^\s/:@]*:)(?!\d+/)[^\s]{1,2048}@")
_LONE_TOKEN = re.compile(r"(?<=\w)(://)[^\s/:@]+@(?![^\s/]*:\*\*\*@)")
_SECRET_PARAMETER = re.compile(
    r"([?&;#][\w.-]{0,40}(?:token|key|sig|pass|pwd|secret|auth|credential|sas|code)[\w.-]{0,40}=)[^\s&\"']+", re.I
)
_declared: dict[str, str] = {}  # a part of a URL that this process was given, and what is shown for it


class DataError(ValueError):
    """A fault in the user's data or data settings. The message names the cause and the fix."""

    def __init__(self, message: str) -> None:
        super().__init__(safe_line(message))


@contextmanager
def naming_the_flag(flag: str) -> Iterator[None]:
    """Around the reading of another flag's source, whose errors would point to --data_path."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{flag}: {str(error).replace('--data_path', flag)}") from None


def harmless(text: str) -> str:
    """Control characters become visible escapes. Line breaks and tabs stay."""
    return CONTROLS.sub(lambda found: printable(found[0]), text)


def on_one_line(text: str) -> str:
    return text.replace("\n", "\\n").replace("\t", "\\t")


def safe_line(text: str) -> str:
    """One line with no password, and with nothing that a terminal would act on."""
    return on_one_line(harmless(masked(text)))


def by_its_ends(text: str, shown: int) -> str:
    """A long text as so many characters at each end, and a count of the others."""
    if len(text) <= 3 * shown:
        return text
    return f"{text[:shown]} [{len(text) - 2 * shown:,} more characters] {text[-shown:]}"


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
    # A library or a server may quote a password alone, decoded, or only up to a "/" in it.
    login, query = _login_and_query(url)
    secrets = [login.split(":", 1)[-1], *(item.partition("=")[2] for item in query.split("&"))]
    forms = {form for secret in secrets for form in (secret, unquote(secret), quote(secret, safe=""))}
    forms |= {piece for form in forms for piece in re.split(r"[/?#@:\[\]]", form)}
    text = masked(str(error))
    for form in sorted(filter(None, forms), key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(form)}(?![^\W_])", MASK, text)
    return printable(" ".join(text.split())[:300].rstrip(".")) or type(error).__name__


def is_url(name: str) -> bool:
    return bool(_URL.match(name))


def declare_url(url: str) -> None:
    """From now on its secrets are masked exactly, also those that no pattern could tell, such as one with a space."""
    login, query = _login_and_query(url)
    user, colon, _ = login.partition(":")
    if login:
        _declared[f"/{login}@"] = f"/{user}:{MASK}@" if colon else f"/{MASK}@"
    if query:
        _declared[f"?{query}"] = f"?{MASK}"


def masked(text: str) -> str:
    """The text without the passwords and tokens of its URLs."""
    for secret in sorted(_declared, key=len, reverse=True):
        text = text.replace(secret, _declared[secret])
    if ":/" not in text:
        return text
    text = _PASSWORD.sub(rf"\1{MASK}@", text)
    text = _LONE_TOKEN.sub(rf"\1{MASK}@", text)
    return _SECRET_PARAMETER.sub(rf"\1{MASK}", text)


def _login_and_query(url: str) -> tuple[str, str]:
    login, _, place = url.partition("://")[2].rpartition("@")
    if "/" in login.partition(":")[0]:  # the "@" is in the path or the query
        return "", url.partition("?")[2]
    return login, place.partition("?")[2]
