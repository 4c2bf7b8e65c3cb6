"""Reads the file that --chat_template names."""

import json
import os
from pathlib import Path

from data_utils.errors import DataError, quoted

_MAX_TEMPLATE_BYTES = 1_000_000


def read_template(name: str | os.PathLike[str]) -> str:
    """A Jinja file, or the JSON in which a model's folder may keep one."""
    path = Path(os.path.expanduser(name))
    flag = f"--chat_template {quoted(name, 200)}"
    try:
        if path.stat().st_size > _MAX_TEMPLATE_BYTES and path.suffix != ".json":
            raise DataError(f"{flag} is over the limit of {_MAX_TEMPLATE_BYTES:,} bytes. Name a Jinja file.")
        text = path.read_text(encoding="utf-8-sig")
        source = json.loads(text)["chat_template"] if path.suffix == ".json" else text
    except OSError as error:
        raise DataError(f"{flag} cannot be read ({error.strerror}). It takes the path of a Jinja file.") from None
    except UnicodeError:
        raise DataError(f"{flag} is not UTF-8 text. Save it so.") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        source = None
    if not isinstance(source, str):
        raise DataError(f'{flag} is no JSON object with a text under "chat_template". Name a Jinja file.')
    return source
