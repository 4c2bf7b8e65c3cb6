"""Refuses a URL where a path is meant."""

from collections.abc import Mapping

from data_utils.common.credentials import declare_url, is_url
from training.errors import UserError

_FREE_TEXT = ("--system",)


def refuse_urls(values: Mapping[str, object]) -> None:
    """By flag. Taken for a path, a URL would become a local folder that is named after its password."""
    for flag, value in values.items():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, str) and is_url(item) and flag not in _FREE_TEXT:
                declare_url(item)
                raise UserError(f"{flag} takes no URL, and {item} is one. Download or mount it, and give its path.")
