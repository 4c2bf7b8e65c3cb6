"""The records preset: citations, addresses and products."""

import random

from texts import edited, run, text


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
