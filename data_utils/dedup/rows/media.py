"""Takes images, sounds and files out of a row's messages, so that its text can be read and the rest compared."""

from collections.abc import Mapping
from typing import Any

from data_utils.examples.cells import WRITTEN_MESSAGES, is_list, plain, written_value
from data_utils.examples.messages import MEDIA_PART, UNSUPPORTED_INPUTS, is_message


def without_media(row: Mapping[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """The row with a marker for each part that is not text, and what was taken out, with its place."""
    media: list[Any] = []
    cells = dict(row)
    for name in sorted(row, key=str):
        value = row[name]
        if isinstance(value, str) and WRITTEN_MESSAGES.match(value):
            value = written_value(value)
        if is_list(value) and all(isinstance(each, Mapping) and is_message(each) for each in value):
            cells[name] = [_text_only(message, number, media) for number, message in enumerate(value)]
    return cells, media


def _text_only(message: Mapping[str, Any], number: int, media: list[Any]) -> dict[str, Any]:
    kept = {}
    for key in sorted(message, key=str):
        value = message[key]
        if plain(str(key)) in (*UNSUPPORTED_INPUTS, "attachments"):
            media += [] if value is None else [[number, key, value]]
        elif key == "content" and is_list(value):
            media += [[number, part] for part in value if _is_media(part)]
            kept[key] = [{"type": "text", "text": "<media>"} if _is_media(part) else part for part in value]
        else:
            kept[key] = value
    return kept


def _is_media(part: Any) -> bool:
    if not isinstance(part, Mapping):
        return False
    return bool(MEDIA_PART.search(str(part.get("type") or [key for key in part if part[key] is not None]).lower()))
