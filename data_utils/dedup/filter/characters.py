"""From cuts in tokens to cuts in characters."""

import re
from itertools import pairwise

import numpy as np

from data_utils.dedup.kernels.hashing import Array
from data_utils.dedup.kernels.tokens import tokenise, utf8_of

# Between two sentences' tokens lie the last marks of one, some blanks, and the first marks of the other.
_GAP = re.compile("[^\\s(\\[\u201c\u2018\u300c\u300e\uff08\u300a]*(\\s*)")
_LINE_BREAK = re.compile(r"(?<!\s)\s*\n\s*")
Range = tuple[int, int]


def character_ranges(texts: list[str], cuts: Array) -> list[list[Range]]:
    """Each cut with its own punctuation. Of the gaps beside it, the one with more line breaks stays.

    `texts` are those of the cuts' rows, and each gets a list.
    """
    found = tokenise(*utf8_of(texts), with_bytes=True)
    firsts = np.flatnonzero(np.diff(cuts["row"], prepend=-1, append=-1)).tolist()
    starts = cuts["start"].tolist()
    ends = cuts["end"].tolist()
    result = []
    for number, (text, (first, after)) in enumerate(zip(texts, pairwise(firsts), strict=True)):
        places = found.byte_ranges[found.bounds[number] : found.bounds[number + 1]]
        if not text.isascii():
            inside = np.flatnonzero(np.frombuffer(text.encode(), np.uint8) & 0xC0 == 0x80)  # they start no character
            places = places - inside.searchsorted(places)
        ranges: list[Range] = []
        run = [starts[first]]  # the edges of cuts that touch
        for cut in range(first, after):
            run.append(ends[cut])
            if cut + 1 == after or starts[cut + 1] != ends[cut]:
                ranges += pairwise(_edges(text, [_gap(text, places, token) for token in run]))
                run = starts[cut + 1 : cut + 2]
        result.append(ranges)
    return result


def _gap(text: str, places: Array, token: int) -> Range:
    """The blanks ahead of the sentence that opens with this token."""
    if token in (0, len(places)):
        return (len(text), len(text)) if token else (0, 0)
    between = int(places[token - 1, 1]), int(places[token, 0])
    line_break = _LINE_BREAK.search(text, *between)
    return line_break.span() if line_break else next(_GAP.finditer(text, *between)).span(1)


def _edges(text: str, gaps: list[Range]) -> list[int]:
    first, last = ((text.count("\n", *gap), gap[1] > gap[0]) for gap in (gaps[0], gaps[-1]))
    at_an_edge = gaps[0][1] == 0 or gaps[-1][0] == len(text)
    start = gaps[0][0] if at_an_edge or first < last else gaps[0][1]
    end = gaps[-1][1] if at_an_edge or first >= last else gaps[-1][0]
    return [start, *(gap[1] for gap in gaps[1:-1]), end]
