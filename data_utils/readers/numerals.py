"""Numbers as people write them in a table."""

import re

# By the decimal mark. The other mark, a space or an apostrophe may part the thousands.
_WRITTEN_NUMBERS = {
    mark: re.compile(rf"[+-]?(\d+|[1-9]\d{{0,2}}([{other}\s'\u2019]\d{{3}})+)([{mark}]\d+)?")
    for mark, other in (",.", ".,")
}


def numbers_in(text: str) -> list[float]:
    """What a cell may mean as a number, with a decimal comma or point: two values for 1,234, and none for words."""
    text = text.strip().replace("\u2212", "-")
    readings = [
        float(re.sub(rf"[^\d{mark}-]", "", text).replace(mark, "."))
        for mark, pattern in _WRITTEN_NUMBERS.items()
        if pattern.fullmatch(text)
    ]
    return sorted(set(readings), key=abs)
