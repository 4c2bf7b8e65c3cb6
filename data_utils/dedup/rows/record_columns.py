"""Which field of a record each column is, by its name in BibTeX, RIS, EndNote, PubMed and other exports."""

import re
import unicodedata
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

from data_utils.dedup.kernels.codes import (
    AUTHORS,
    DOI,
    FIELD_CODES,
    FIRST_OTHER,
    ISSUE,
    PAGES,
    TITLE,
    VENUE,
    VOLUME,
    YEAR,
)
from data_utils.dedup.rows.column_names import Use, is_provenance, use_of, word_set, words_in
from data_utils.dedup.rows.tasks import KNOWN_TASK, canonical

# Of two names for one field, the earlier is the better.
_NAMES = {
    TITLE: "title articletitle documenttitle papertitle primarytitle itemtitle ti t1 %t",
    AUTHORS: "author authors authornames authorlist authorfullnames creator creators au a1 fau af %a firstauthor",
    YEAR: "year publicationyear pubyear yearpublished py y1 yr %d dp publicationdate pubdate issued published date da",
    VENUE: """journal journaltitle journalname venue sourcetitle publicationtitle containertitle journalbook periodical
        booktitle secondarytitle publication conference conferencename proceedings jf jo jt t2 so ja j2 ta %j %b""",
    VOLUME: "volume vol vl vi %v",
    ISSUE: "issue number issuenumber no is ip %n",
    PAGES: """pages page pagination pagerange pp pg %p startpage firstpage pagestart beginningpage sp bp
        endpage lastpage pageend endingpage ep""",
    DOI: "doi do di %r",
}
_FIELDS = {name: (code, rank) for code, names in _NAMES.items() for rank, name in enumerate(names.split())}
# Each database words these in its own way. So it does with the tags, of two characters or of up to four capitals.
_EXPORT_WORDS = word_set(
    """abstract keyword keywords mesh type entrytype key citekey citation citations cited issn isbn pmcid nihms
    database publisher address addresses affiliation affiliations editor editors month accession access accessed
    abbreviation abbreviated short alternate translated original references funding copyright rights status stage
    attachments place country email series library catalog archive eprint provider terms record extra author
    authors journal article publication num"""
)
_ACCENTS = re.compile("(?<=[A-Za-z])[\u0300-\u036f]+")  # of Latin letters, which are often typed without them
_SURNAME_FIRST = re.compile(
    r"((?:\w+ ){0,2}[\w'-]+), ?(?!(?i:jr|sr|i+|iv|md|phd)\b)([^\W\d][\w.-]*(?: [^\W\d][\w.]*)?)"
)
_TAG = re.compile(r"%.|[A-Za-z][A-Za-z0-9]|[A-Z]{3,4}")


def _key(name: str) -> str:
    return name.strip().lower() if name.strip().startswith("%") else "".join(words_in(name))


def is_citation_name(name: str) -> bool:
    """Whether it marks the header of a table of citations. A tag could as well be a value."""
    return len(name) > 2 and _key(name) in _FIELDS


def are_citations(names: Iterable[str]) -> bool:
    codes = {_FIELDS[key][0] for key in map(_key, names) if key in _FIELDS}
    return TITLE in codes and not codes.isdisjoint((AUTHORS, VENUE, DOI))


def field_code(name: str, is_citation: bool) -> int:
    """A field with no rule of its own is known by a hash of its name."""
    if is_citation and _key(name) in _FIELDS:
        return _FIELDS[_key(name)][0]
    return FIRST_OTHER + zlib.crc32(ascii(_key(name)).encode()) % (FIELD_CODES - FIRST_OTHER)


def _codes(names: str) -> set[int]:
    return {field_code(name, is_citation=False) for name in names.split()}


_PERSONS = _codes("name fullname customer customername contact contactname person client clientname patient employee")
_CONTACTS = _codes("address address1 street streetaddress email emailaddress phone phonenumber telephone dob birthdate")


def record_columns(names: Sequence[str], is_citation: bool) -> list[str]:
    """Those that describe the thing itself, in an order that does not depend on the file's."""
    names = [name for name in names if not KNOWN_TASK.fullmatch(name)]
    if not is_citation:
        return sorted((name for name in names if not is_provenance(name)), key=_key)
    known = sorted((name for name in names if _key(name) in _FIELDS), key=lambda name: _FIELDS[_key(name)])
    others = [name for name in names if name not in known and use_of(name) == Use.TASK and not _is_exported(name)]
    return known + sorted(others, key=_key)


def record_texts(values: Sequence[Any], codes: Sequence[int]) -> list[str]:
    """Of the columns that `record_columns` gives. Of two for one field the first counts, but for venues and pages."""
    texts = []
    filled = set()
    is_person = not _CONTACTS.isdisjoint(codes)  # a product's name may have a comma too
    for value, code in zip(values, codes, strict=True):
        texts.append("" if code in filled else "\n".join(_leaves(canonical(value))))
        if code >= FIRST_OTHER and not texts[-1].isascii():
            texts[-1] = unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFD", texts[-1])))
        if is_person and code in _PERSONS and (name := _SURNAME_FIRST.fullmatch(texts[-1])):
            texts[-1] = f"{name[2]} {name[1]}"
        if texts[-1] and code < FIRST_OTHER and code not in (VENUE, PAGES):
            filled.add(code)
    return texts


def _leaves(value: Any) -> list[str]:
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list):
        return [leaf for item in value for leaf in _leaves(item)]
    return [value] if value else []


def _is_exported(name: str) -> bool:
    return bool(_TAG.fullmatch(name.strip())) or not _EXPORT_WORDS.isdisjoint(words_in(name))
