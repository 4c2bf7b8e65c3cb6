"""Figures and users' text, as the page shows them."""

import math
import re

_NO_FIGURE = "\u2013"
_SHOWN_AT_EACH_END = 600
# Controls, lone surrogates, and the marks that turn the direction of what follows them.
_UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def number(value: float | None) -> str:
    """Three significant digits, or a dash."""
    if value is None or not math.isfinite(value):
        return _NO_FIGURE
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:.3g}"


def percent(share: float | None) -> str:
    return _NO_FIGURE if share is None else f"{share:.1%}"


def duration(seconds: float) -> str:
    if not 59.95 <= seconds < math.inf:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def excerpt(text: str) -> str:
    """A long text by its two ends."""
    text = text.strip()
    if len(text) > 3 * _SHOWN_AT_EACH_END:
        left_out = len(text) - 2 * _SHOWN_AT_EACH_END
        text = f"{text[:_SHOWN_AT_EACH_END]} [{left_out:,} more characters] {text[-_SHOWN_AT_EACH_END:]}"
    return text


def visible(text: str) -> str:
    """Spells out the characters that would be unseen, or would mislead."""
    return _UNSEEN.sub(lambda match: match[0].encode("unicode_escape").decode(), text.replace("\r\n", "\n"))
