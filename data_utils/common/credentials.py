"""Keeps the passwords and tokens of URLs out of whatever is shown or stored."""

import re
from urllib.parse import quote, unquote

MASK = "***"
_URL = re.compile(r"(?:\w+::)*[A-Za-z][A-Za-z0-9+.-]*://")
# `Path` leaves one of the two slashes. A password may hold "/" or "@", but digits before a slash are a port.
_PASSWORD = re.compile(r"(?<=\w)(://?[^\s/:@]*:)(?!\d+/)[^\s]{1,2048}@")
_LONE_TOKEN = re.compile(r"(?<=\w)(://)[^\s/:@]+@(?![^\s/]*:\*\*\*@)")
_SECRET_PARAMETER = re.compile(
    r"([?&;#][\w.-]{0,40}(?:token|key|sig|pass|pwd|secret|auth|credential|sas|code)[\w.-]{0,40}=)[^\s&\"']+", re.I
)
_declared: dict[str, str] = {}  # a part of a URL that this process was given, and what is shown for it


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


def without_secrets_of(url: str, text: str) -> str:
    """For the words of a library or a server, which may quote a password alone, decoded, or only up to a "/" in it."""
    login, query = _login_and_query(url)
    secrets = [login.split(":", 1)[-1], *(item.partition("=")[2] for item in query.split("&"))]
    forms = {form for secret in secrets for form in (secret, unquote(secret), quote(secret, safe=""))}
    forms |= {piece for form in forms for piece in re.split(r"[/?#@:\[\]]", form)}
    for form in sorted(filter(None, forms), key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(form)}(?![^\W_])", MASK, text)
    return text


def _login_and_query(url: str) -> tuple[str, str]:
    login, _, place = url.partition("://")[2].rpartition("@")
    if "/" in login.partition(":")[0]:  # the "@" is in the path or the query
        return "", url.partition("?")[2]
    return login, place.partition("?")[2]
