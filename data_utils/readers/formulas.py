"""Keeps a spreadsheet from running a CSV file's cells, in a way that our readers can undo.

An apostrophe alone could not be undone: users' own files have cells that start with one. So an invisible word joiner
follows it. Each cell has its own mark, which therefore outlives copying, splitting and joining the file.
"""

import re

_JOINER = "\u2060"
_MARK = "'" + _JOINER
_RETURN = "\u240d"  # the symbol for a carriage return; the character itself would be read back as a line feed
_NEEDS_MARK = re.compile(rf"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|{_MARK}")
_NUMBER = re.compile(r" *[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_ESCAPE = re.compile(f"{_JOINER}([{_JOINER}{_RETURN}])")


def as_text_cell(text: str) -> str:
    """What to write for a cell."""
    if not _NEEDS_MARK.match(text) or _NUMBER.fullmatch(text):
        return text
    return _MARK + text.replace(_JOINER, 2 * _JOINER).replace("\r", _JOINER + _RETURN)


def original_text(cell: str) -> str:
    """Undoes `as_text_cell`, and changes no other cell."""
    if not cell.startswith(_MARK):
        return cell
    text = _ESCAPE.sub(lambda found: "\r" if found[1] == _RETURN else _JOINER, cell.removeprefix(_MARK))
    return text if as_text_cell(text) == cell else cell
