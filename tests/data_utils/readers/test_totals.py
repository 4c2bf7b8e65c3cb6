import pytest
from reading import asked, read, read_bytes, source_of, write_workbook

TABLE = "prompt;completion;score;words\nred;cat;4,5;2\nblue;dog;1,25;3\n"
ROWS = [asked("red", "cat"), asked("blue", "dog")]


@pytest.mark.parametrize(
    "last", ["Total;;5,75;5", "TOTAL:;;;5", "Grand Total;2;5,8;2,5", ";Summe;5,75;", "Total;;5,75", "Total;-;;5\n;;;\n"]
)
def test_a_last_row_of_sums_is_left_out_with_a_note(last):
    assert read_bytes("a.csv", TABLE + last) == ROWS
    source = source_of("a.csv")
    list(source.examples(False))
    assert "1 row is left out: line 4 is the total of those above it" in source.notes()


@pytest.mark.parametrize("last", ["Total;;;", "Total;An oil firm;5,75;5", "Total;;3;5", "Total;2;;", "Total cost?;;;5"])
def test_a_real_prompt_stays(last):
    assert read_bytes("a.csv", TABLE + last) == [*ROWS, asked(*last.split(";")[:2])]


def test_only_the_last_row_can_be_the_total():
    assert len(read_bytes("a.csv", TABLE + "Total;;5,75;5\ngreen;owl;1;1\n")) == 4


@pytest.mark.parametrize("total", [5.75, "=SUM(C2:C3)"])
def test_a_workbooks_total_may_be_a_formula(total):
    rows = [["prompt", "completion", "score"], ["red", "cat", 4.5], ["blue", "dog", 1.25], ["Total", None, total]]
    write_workbook("a.xlsx", one=rows)
    assert read("a.xlsx") == ROWS
