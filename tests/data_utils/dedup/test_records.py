"""The records preset: citations, addresses and products."""

import csv
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from texts import edited, run, text

from data_utils.dedup import signature

FOUR = ["title", "author", "year", "journal"]
TITLE = "Early drainage of pleural effusions in older men with chronic heart failure"
PAPER = {
    "title": TITLE,
    "author": "Okafor, Ngozi and Lindqvist, Per and M\u00fcller, Anna and Tanaka, Ken",
    "year": 2011,
    "journal": "Journal of Thoracic and Cardiovascular Surgery",
}
PLACE = {"volume": 141, "number": 3, "pages": "612-618"}
SAME = [
    {"title": TITLE.upper() + "."},
    {"title": TITLE.replace("effusions", "efusions").replace("heart f", "heart-f")},
    {"title": f"{TITLE} [Abstract]"},
    {"title": f"{TITLE}.[Erratum appears in J Thorac Surg. 2012;14(2):24]"},
    {"title": f"{TITLE} (CHF): a randomised trial"},
    {"author": "Okafor N, Lindqvist P, Muller A, et al."},
    {"author": None},
    {"year": None},
    {"year": "2011 Mar 4"},
    {"journal": "J Thorac Cardiovasc Surg"},
    {"journal": "The Journal of thoracic & cardiovascular surgery : official organ of the Association"},
    {"journal": "JTCS"},
    {"journal": ""},
]
OTHER = [
    {"title": TITLE.replace("men", "women")},
    {"title": TITLE.replace("Early", "Late")},
    {"title": TITLE.replace("with", "without")},
    {"title": TITLE.replace("chronic", "non-chronic")},
    {"title": f"{TITLE} in Japan"},
    {"title": f"{TITLE}: Part II"},
    {"title": f"{TITLE} [Part 2]"},
    {"title": f"{TITLE}: a follow-up study"},
    {"title": f"Erratum: {TITLE}"},
    {"title": f"Correction to: {TITLE}"},
    {"title": f"{TITLE} [Erratum]"},
    {"title": f"{TITLE}. Reply"},
    {"title": "Costs of a weekend service for outpatients"},
    {"author": "Brown, Tom and Silva, Ana"},
    {"year": 2012},
    {"journal": "European Heart Journal"},
    {"journal": "Journal of Thoracic and Cardiovascular Surgery Open"},
]


def crowd(record):
    """Others of its kind, which set the weights of character grams as those of a real file do."""
    return [{name: text(f"{name}{row}", 3) for name in record} for row in range(40)]


def are_merged(first, second, **settings):
    """In either order."""
    [found] = {
        run([*rows, *crowd(first)], preset="records", **settings).gone.get(1)
        for rows in ((first, second), (second, first))
    }
    return found == 0


def test_records_match_despite_abbreviations_but_not_across_years():
    rng = random.Random(0)
    rows = [{"title": text(row, 9), "author": text(-row - 1, 3), "year": 1990 + row % 20} for row in range(200)]
    misspelt = "".join(edited(rows[5]["title"], 3, rng, "aeiou"))
    rows += [
        rows[5] | {"title": misspelt.upper(), "author": rows[5]["author"][:8]},
        rows[6] | {"year": 1066},
        rows[7] | {"year": None},
    ]
    assert run(rows, preset="records", text_column=["title", "author", "year"]).gone == {200: 5, 202: 7}


@pytest.mark.parametrize("change", SAME, ids=str)
def test_one_paper_is_found_however_it_is_cited(change):
    assert are_merged(PAPER, PAPER | change, text_column=FOUR)
    assert are_merged(PAPER | PLACE, PAPER | change)


@pytest.mark.parametrize("change", OTHER, ids=str)
def test_another_paper_stays(change):
    assert not are_merged(PAPER, PAPER | change, text_column=FOUR)
    assert not are_merged(PAPER | PLACE, PAPER | change)


@pytest.mark.parametrize(
    ("column", "first", "second"),
    [
        ("title", f"{TITLE}. Part I", f"{TITLE}. Part II"),
        ("title", f"Five-year results of {TITLE}", f"Six-year results of {TITLE}"),
        ("title", f"{TITLE} and hepatitis B", f"{TITLE} and hepatitis C"),
        ("title", f"{TITLE} and hypotension", f"{TITLE} and hypertension"),
        ("title", f"CD4+ cells and {TITLE}", f"CD4 cells and {TITLE}"),
        (
            "title",
            "\u8001\u5e74\u9ad8\u8840\u538b\u7684\u6cbb\u7597",
            "\u8001\u5e74\u4f4e\u8840\u538b\u7684\u6cbb\u7597",
        ),
        ("journal", "Cancer", "Cancer Research"),
        ("journal", "Cancer", "Lung Cancer"),
        ("journal", "J Neurol", "J Neurol Sci"),
        ("journal", "Lancet (London, England)", "Thorax (London, England)"),
        ("volume", 12, 13),
        ("pages", "12-19", "S120"),
        ("doi", "10.1000/a1", "10.1000/a2"),
        ("edition", "2nd", "3rd"),
        ("label", "included", "excluded"),
    ],
)
def test_one_field_keeps_two_citations_apart(column, first, second):
    assert not are_merged(PAPER | {column: first}, PAPER | {column: second})


def test_volume_and_pages_or_a_doi_outweigh_another_name_and_an_earlier_year_online():
    other = {"journal": "Kyobu Geka", "year": 2010}
    assert are_merged(PAPER | PLACE, PAPER | PLACE | other | {"pages": "612-8", "number": 9})
    assert are_merged(PAPER | {"doi": "10.1000/A1"}, PAPER | other | {"doi": "https://doi.org/10.1000/a1"})
    assert not are_merged(PAPER | PLACE, PAPER | other)


def test_a_reworded_title_is_one_article_but_two_abstracts_on_a_page():
    reworded = {"title": "Pleural effusions in chronic heart failure: should older men be drained early?"}
    assert are_merged(PAPER | PLACE, PAPER | PLACE | reworded)
    page = {"volume": 141, "pages": "S61", "doi": "10.1000/supplement"}
    assert not are_merged(PAPER | page, PAPER | page | reworded)


def test_a_long_title_may_be_cut_within_a_word():
    long = f"{TITLE} {text(0, 12)} rehabilitation"
    assert are_merged(PAPER | {"title": long[:-8]}, PAPER | {"title": f"{long} at home"})
    assert not are_merged(PAPER | {"title": long}, PAPER | {"title": f"{long} at home"})


def test_rare_names_do_not_hide_a_title_of_common_words():
    titles = [" ".join(random.Random(row).sample(TITLE.split(), 12)) for row in range(60)]
    rows = [PAPER | {"title": title, "author": text(row, 400), "journal": None} for row, title in enumerate(titles)]
    assert run([*rows, rows[5] | {"author": rows[5]["author"].split()[0]}], preset="records").gone == {60: 5}


def test_a_column_that_recurs_is_told_apart_by_its_issue():
    column = PAPER | {"title": "Editorial", "volume": 3, "number": 1}
    assert not are_merged(column, column | {"number": 2})
    assert are_merged(column, column | {"author": "Okafor N"})


@pytest.mark.parametrize(
    "names",
    [
        "TI,AU,PY,JO,VL,SP,AN,AB",
        "%T,%A,%D,%J,%V,%P,%M,%X",
        "Title,Authors,Publication Year,Journal/Book,Volume,Pages,Create Date,Citation",
        "articleTitle,AUTHOR,pub_year,booktitle,vol,start_page,ID,abstract",
    ],
)
def test_fields_are_known_by_the_names_of_any_export_and_in_any_format(names):
    changes = [{}, {"journal": "J Thorac Cardiovasc Surg", "pages": ""}, {"pages": "40"}, {"title": f"Re: {TITLE}"}]
    cells = [[*map(str, (PAPER | {"volume": 141, "pages": 612} | change).values())] for change in changes]
    rows = [dict(zip(names.split(","), [*row, str(at), text(at)], strict=True)) for at, row in enumerate(cells)]
    with Path("in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    parquet.write_table(pa.Table.from_pylist(rows), "in.parquet")
    assert run(rows, preset="records").gone == {1: 0}
    assert run(None, "in.csv", preset="records").gone == run(None, "in.parquet", preset="records").gone == {1: 0}


PERSON = {"id": 1, "name": "Maria Fernandez", "street": "12 Kingfisher Road", "city": "Leeds", "phone": "0113 496 0123"}
PRODUCT = {"id": 1, "name": "Acme Wireless Headphones Studio 3", "model": "WH-310", "colour": "black", "price": 59.9}


@pytest.mark.parametrize(
    ("record", "change", "merged"),
    [
        (PERSON, {"name": "Fernandez, Maria", "street": "12 Kingfisher Rd."}, True),
        (PERSON, {"name": "Maria J. Fernandes"}, False),
        (PERSON, {"name": "Maria J. Fernadez", "phone": "(0113) 4960123"}, True),
        (PERSON, {"name": "M. Fernandez", "city": None}, True),
        (PERSON, {"name": "Mario Fernandez"}, False),
        (PERSON, {"name": "Lucia Fernandez"}, False),
        (PERSON, {"street": "14 Kingfisher Road"}, False),
        (PERSON, {"street": "12 Kingfisher Road, Flat 2"}, False),
        (PERSON, {"name": None, "street": None, "phone": None}, False),
        (PRODUCT, {"name": "ACME wireless head-phones, Studio 3", "model": "WH310", "price": "59.90"}, True),
        (PRODUCT, {"name": "Acme Wireless Headphones Studio 3 Pro"}, False),
        (PRODUCT, {"model": "WH-320"}, False),
        (PRODUCT, {"colour": "white"}, False),
    ],
)
def test_other_records_are_compared_field_by_field(record, change, merged):
    assert are_merged(record, record | change | {"id": 2}) == merged


def test_a_single_text_is_compared_as_a_whole():
    texts = [" ".join(map(str, (PAPER | change).values())) for change in ({}, {"author": "Okafor N"}, {"year": 2012})]
    assert run(texts, preset="records").gone == {1: 0}


@pytest.mark.slow
@pytest.mark.parametrize("columns", [FOUR, None])
def test_an_index_without_fields_finds_copies_and_removes_no_other_paper(columns, monkeypatch):
    def found(indexed, row, number):
        settings = {"preset": "records", "index": f"index{number}"}
        with monkeypatch.context() as patch:
            patch.setattr(signature, "record_forms", lambda _, found: np.zeros_like(found.tokens))
            run([indexed, *crowd(PAPER)], output=f"old{number}.jsonl", text_column=FOUR, **settings)
        return bool(run([row], output=f"new{number}.jsonl", text_column=columns, **settings).gone)

    changes = [{"author": "Okafor N, Lindqvist P"}, {"journal": "J Thorac Cardiovasc Surg"}, *OTHER[:-1]]
    pairs = [pair for change in changes for pair in ((PAPER, PAPER | change), (PAPER | change, PAPER))]
    assert [pair for number, pair in enumerate(pairs) if found(*pair, number)] == pairs[:4]


def test_odd_fields_are_read_in_time():
    odd = ["[" * 50_000, "a [b] " * 20_000, "A. " * 50_000, "9" * 50_000, "\u0301", "?", "\ufdfa x", {"a": ["b", 1]}]
    rows = [dict.fromkeys([*FOUR, *PLACE, "doi", "shelf"], value) | {"id": copy} for value in odd for copy in (0, 1)]
    assert run(rows, preset="records").gone == {row + 1: row for row in range(0, len(rows), 2)}


@pytest.mark.parametrize(
    ("first", "second", "merged"),
    [
        ("Jos\u00e9 Garc\u00eda", "Jose Garcia", True),
        ("John Smith", "Smith, John", True),
        ("Ann van Dyke", "van Dyke, Ann", True),
        ("John Smith Jr", "John Smith, Jr", True),
        ("John Smith", "Smith, Mary", False),
    ],
)
def test_a_name_may_lack_its_accents_or_have_the_surname_first(first, second, merged):
    rows = [{"name": name, "address": "12 Main St", "city": "Reno"} for name in (first, second)]
    assert run(rows, preset="records").gone == ({1: 0} if merged else {})
