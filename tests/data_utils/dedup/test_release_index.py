"""An index of release 0.1.0 holds folded tokens alone. Its first run has a row of each fault, and another follows."""

import shutil
from pathlib import Path

import pytest
from texts import prose, read, run

from data_utils.dedup.store import ArrayFile
from data_utils.errors import DataError

FAULTS = sorted(Path(__file__).with_name("faults").iterdir())


@pytest.fixture(autouse=True)
def _index():
    shutil.unpack_archive(Path(__file__).parents[2] / "formats" / "dedup-index-1-tasks.tar.gz", filter="data")


@pytest.mark.parametrize("path", FAULTS, ids=lambda path: path.stem)
def test_no_row_goes_for_one_that_may_differ(path):
    indexed = read("rows.jsonl")
    rows = [row for row in read(path) if row not in indexed]
    result = run(rows, index="index")
    assert rows
    assert result.rows == rows
    assert "Repeating such a run adds them" in result.summary["notes"][-1]


def test_prose_and_dialogues_are_still_found():
    rows = [
        {"text": f"{prose('page', 12)} More"},
        {"prompt": "describe the mill", "chosen": prose("mill", 9)},
        {"text": f"{prose('own', 9)} {prose('later', 12)}"},
    ]
    result = run(rows, index="index")
    assert [(line["action"], line["index"]) for line in result.log] == [
        ("removed", "rows.jsonl"),
        ("removed", "rows.jsonl"),
        ("cut", "later.jsonl"),
    ]


@pytest.mark.parametrize(
    ("ending", "goes"), [("In 2019 NASA came.", True), ("It gave 5 MW.", False), ("x_n = 2", False)]
)
def test_a_copy_of_a_long_page_goes_unless_its_case_could_matter(ending, goes, monkeypatch):
    page = f"{prose('long', 12)} {ending}"
    run([page], index="own", output="first.jsonl")
    monkeypatch.setattr(ArrayFile, "__contains__", lambda file, name: "/own/" not in file._url)  # as 0.1.0 stored it
    assert bool(run([prose("other", 9), page], index="own").gone) == goes


def test_repeating_a_run_brings_back_its_rows_and_completes_the_index():
    rows = read("rows.jsonl")
    assert len(read("rows.out.jsonl")) == len(rows) - 1
    assert run(None, "rows.jsonl", output="rows.out.jsonl", index="index", overwrite=True).rows == rows
    assert run([*rows, *read("later.jsonl")], index="index").rows == []
    with pytest.raises(DataError, match="later runs were checked against those"):
        run(None, "rows.jsonl", output="rows.out.jsonl", index="index", against="rows.jsonl")
