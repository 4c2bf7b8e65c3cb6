"""Marks each token of a record with its field and its word, which tokens by character do not show."""

import re
import unicodedata
import zlib
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from data_utils.dedup.kernels import codes
from data_utils.dedup.kernels import record_fields as fields
from data_utils.dedup.kernels.hashing import Array
from data_utils.dedup.kernels.record_fields import CLAUSE, FILLER, NOTICE, START, TRANSLATED, VALUE_SHIFT, VALUED
from data_utils.dedup.kernels.row_tokens import FIELDS, PROMPT
from data_utils.dedup.kernels.tokens import Tokenised, tokenise
from data_utils.dedup.rows.blocks import Parsed
from data_utils.dedup.rows.column_names import word_set

Mark = tuple[int, int]  # the character at which a word starts, and its form

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
# A question mark within a word is a letter that an export lost.
_WORD = re.compile(rf"\d+(?:\.\d+|,\d{{3}})*|[{_UNSPACED}]|(?:[^\W\d_{_UNSPACED}]|[\u0300-\u036f]|\?(?=[a-z]))+")
_CLAUSE_GAP = re.compile(r"[:;=(\[\]/\n\u2013\u2014\uff1a]|[.?!-]\s|\s-")
_VENUE_GAP = re.compile(r"[:;=(\[/\n\u2013\u2014]|\s-")
_SIGN = re.compile(r"[+#]{1,2}(?![\w+#])")
# What ends a journal's first name: its own initials, or a full stop that marks no abbreviation.
_SECOND_NAME = re.compile(r"^[A-Z]{3,} (?=Journal)|\. (?=Conference)|^[^.]*\w{4}\. (?=[^.]*$)")
_REMARK = re.compile(r"(?<=[^\s\"'\[])[\s.]{1,3}(\[[^\[\]]*(\[.*)?\]?[\s.\"]*|(LA:|TO:|<ORIGINAL>) .*)$")
_PART_OR_NOTICE = re.compile(
    r"(?i)\[(part|pt|[ivx\d]+\]|(erratum|corrigendum|correction|reply|retraction)(?! (appears|in)\b))"
)
_NOT_ENGLISH = re.compile(  # words for a journal
    r"(?i)\b(za ?zhi|xue ?bao|tsa chih|zasshi|gakkai|hakhoe|revista|revue|rivista|giornale|jornal|annales|archivos"
    r"|zeitschrift|wochenschrift|rundschau|tijdschrift|tids?skrift|zhurnal|vestnik|casopis|dergisi)\b"
)
_SPREADSHEET_DATE = re.compile(r"(?i)\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)\b")
_SINGLE_VALUES = {
    codes.YEAR: re.compile(r"(?<!\d)(1[5-9]|20)\d\d|^\d{4}$"),
    codes.VOLUME: re.compile(r"\d+"),
    codes.ISSUE: re.compile(r"\d+"),
    codes.DOI: re.compile(r"10\.\d+/\S*[^\s.]"),
}
_ABSENT = frozenset({"na", "n/a", "nan", "null", "none", "unknown", "anonymous", "anon", "[no authors listed]"})
_FILLERS = word_set(
    """a an the of and in on for to de la le les du des der die das und fur et d l s y e di del da do"""
)
_FILLERS_BY_FIELD = {
    codes.TITLE: word_set("a an the of and s"),
    codes.AUTHORS: _FILLERS | {"al", "others", "van", "von", "jr", "md", "phd"},
    codes.VENUE: _FILLERS | {"proceedings", "proc", "part", "th", "st", "nd", "rd"},
}
_OTHER_FILLERS = word_set("the of and inc ltd llc co corp gmbh")
_NOTICES = word_set(
    """erratum errata corrigendum correction retraction addendum reply response rejoinder comment comments commentary
    editorial re letter update updated protocol revisited supplement follow non not no without"""
)
_NUMERALS = {
    name: number
    for names in (
        "i ii iii iv v vi vii viii ix x xi xii",
        "one two three four five six seven eight nine ten eleven twelve",
        "first second third fourth fifth sixth seventh eighth ninth tenth",
    )
    for number, name in enumerate(names.split(), start=1)
}


def record_forms(parsed: Parsed, found: Tokenised) -> Array:
    """The forms of a block's tokens under the records preset; 0 for a record that is a single text."""
    if not any(parsed.parts):
        return np.zeros_like(found.tokens)
    marks = np.array([mark for row, parts in enumerate(parsed.parts) for mark in _row_marks(parsed, row, parts or ())])
    starts = tokenise(parsed.data, parsed.bounds, by_character=True, with_bytes=True).byte_ranges[:, 0]
    starts = starts + np.repeat(parsed.bounds[:-1], np.diff(found.bounds))
    owners = marks[:, 0].searchsorted(starts, "right") - 1
    forms = marks[owners, 1]
    return np.where(forms > 0, forms | (np.diff(owners, prepend=-1) > 0) * START, 0).astype(np.uint32)


def _row_marks(parsed: Parsed, row: int, parts: list[int] | tuple[()]) -> Iterator[Mark]:
    """With bytes of the block in place of characters. `parts` has each field's code, then its length."""
    byte = int(parsed.bounds[row * FIELDS])
    yield byte, 0
    text = parsed.texts(row)[PROMPT]
    start = 0
    for code, length in zip(parts[::2], parts[1::2], strict=True):
        cell = text[start : start + length]
        last = 0
        for at, form in _marks(cell, code):
            byte += len(cell[last:at].encode())
            last = at
            yield byte, form
        byte += len(cell[last:].encode()) + 1
        start += length + 1


def _marks(text: str, code: int) -> list[Mark]:
    """The first is for whatever stands ahead of the words."""
    field = code << fields.FIELD_SHIFT
    marks = [(0, field | FILLER)]
    if text.strip().lower() in _ABSENT:
        return marks
    if code in _SINGLE_VALUES:
        value = _SINGLE_VALUES[code].search(text)
        return [(0, field | _valued(value[0].lower()))] if value else marks
    if code == codes.PAGES:  # a spreadsheet makes "01-Sep" of 1-9
        numbers = () if _SPREADSHEET_DATE.search(text) else re.finditer(r"\d+", text)
        return marks + [(number.start(), field | _valued(number[0])) for number in numbers]
    if code >= codes.FIRST_OTHER and (digits := _digits(text)):
        return [(0, field | _valued(digits))]
    remarks = []
    if code == codes.TITLE:
        while (remark := _REMARK.search(text, max(len(text) - fields.LONGEST, 0))) and not _PART_OR_NOTICE.match(
            remark[1]
        ):
            remarks = [(remark.start(), codes.REMARK << fields.FIELD_SHIFT | FILLER)]
            text = text[: remark.start()]
        field |= TRANSLATED if text.lstrip('" ').startswith("[") else 0
    if code == codes.VENUE and _NOT_ENGLISH.search(text):
        field |= TRANSLATED
    return [*marks, *((at, field | flags) for at, flags in _words(text, code)), *remarks]


def _digits(text: str) -> str:
    """Of a field that is only a number: a price, or a telephone's with any spacing."""
    if re.fullmatch(r"\W?-?\d+\.\d+", text := text.strip()):
        return text.rstrip("0").rstrip(".").lstrip("$\u20ac\u00a3")
    is_spaced = re.fullmatch(r"[\d\s()+.-]+", text) and sum(map(str.isdecimal, text)) > 8
    return re.sub(r"\D", "", text) if is_spaced else ""


def _words(text: str, code: int) -> Iterator[Mark]:
    gaps = _VENUE_GAP if code == codes.VENUE else _CLAUSE_GAP
    first_name = _SECOND_NAME.search(text) if code == codes.VENUE else None
    has_case = not text.isupper()
    end = 0
    for found in _WORD.finditer(text):
        start = found.start()
        flags = _flags(found[0], code, has_case)
        if sign := _SIGN.match(text, found.end()):  # which is no token: "C++", "CD4+"
            flags = _valued(found[0].lower() + sign[0])
        if not end or gaps.search(text, end, start) or (first_name and start == first_name.end()):
            flags |= CLAUSE
        end = found.end()
        is_aside = text[start - 1 : start] == "(" and text[end : end + 1] == ")"
        if code == codes.TITLE and is_aside and not flags & VALUED and found[0][:2].isupper() and len(found[0]) > 1:
            flags = FILLER  # an abbreviation that is introduced
        yield start, flags


@lru_cache(maxsize=2**16)
def _flags(written: str, code: int, has_case: bool) -> int:
    word = unicodedata.normalize("NFKC", written).lower()
    if word in _FILLERS_BY_FIELD.get(code, _OTHER_FILLERS):
        return FILLER
    is_number = word[0].isdecimal()
    if code == codes.AUTHORS:
        is_initial = written.isupper() and len(word) <= (3 if has_case else 1)
        return FILLER if is_number or is_initial else 0
    if code == codes.VENUE:
        return FILLER if is_number else 0
    if is_number:
        return _valued(word.replace(",", ""))
    if word in _NUMERALS and (code == codes.TITLE or len(word) > 1):
        return _valued(str(_NUMERALS[word]))
    return VALUED | NOTICE << VALUE_SHIFT if code == codes.TITLE and word in _NOTICES else 0


def _valued(text: str) -> int:
    """A small number is its own value, so that years can be subtracted."""
    value = int(text) if text.isdecimal() and len(text) < 5 else zlib.crc32(text.encode()) % NOTICE
    return VALUED | value << VALUE_SHIFT
