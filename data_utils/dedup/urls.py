"""One spelling for every address of the same page."""

import re
from urllib.parse import urlsplit

_DEFAULT_PORTS = {"http": 80, "https": 443}
_TRACKING = re.compile(
    r"(utm_\w+|fbclid|gclid|dclid|msclkid|yclid|igshid|mc_cid|mc_eid|_ga|_hsenc|_hsmi|spm)(=|$)", re.I
)
_ESCAPE = re.compile(r"%([0-9a-fA-F]{2})")
_UNRESERVED = re.compile(r"[A-Za-z0-9._~-]")


def canonical_url(url: str) -> tuple[str, str]:
    """The address without its scheme, and its domain. Both are empty for what is no address."""
    url = url.strip()
    try:
        parts = urlsplit(url if "//" in url[:16] else f"//{url}")
        host, port = parts.hostname or "", parts.port
    except ValueError:
        return "", ""
    if "." not in host and ":" not in host:
        return "", ""
    domain = host.removeprefix("www.").rstrip(".")
    place = domain if port in (None, _DEFAULT_PORTS.get(parts.scheme or "http")) else f"{domain}:{port}"
    query = "&".join(sorted(item for item in parts.query.split("&") if item and not _TRACKING.match(item)))
    return _ESCAPE.sub(_plainest, place + parts.path.rstrip("/") + (f"?{query}" if query else "")), domain


def _plainest(escape: re.Match[str]) -> str:
    char = chr(int(escape[1], 16))
    return char if _UNRESERVED.match(char) else escape[0].upper()
