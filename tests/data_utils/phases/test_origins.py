"""Each cached row leads back to the place that a message about a bad row would name."""

import json
from pathlib import Path

import datasets
import openpyxl
import pyarrow as pa
import pytest
import tiny
from pyarrow import parquet

from data_utils import create_prompt_dataset
from data_utils.sources.hub import HubSource
from data_utils.sources.registry import PromptRawDataset, register_dataset

ROWS = [{"prompt": f"red {word}", "chosen": "cat"} for word in ("dog", "bird", "tree")]


@pytest.fixture
def located(tokenizer_of):
    tokenizer = tokenizer_of("gpt2")

    def locate(sources, max_length=64, **options):
        options = {"eval_fraction": 0} | options
        train, _ = create_prompt_dataset(-1, sources, "1,0,0", None, 1, 1, tokenizer, max_length, **options)
        return train, [tokenizer.decode(row["input_ids"]) for row in train], train.origins(range(len(train)))

    return locate


def test_the_files_of_a_folder_count_as_an_editor_does_and_may_move(located):
    folder = Path("data")
    folder.mkdir()
    first, second, third = map(json.dumps, ROWS)
    (folder / "a.jsonl").write_text(f"{first}\n\nnot JSON\n{second}\n")
    (folder / "b.csv").write_text('A title\nprompt,chosen\n"two\nlines",cat\nred stone,cat\n')
    (folder / "c.json").write_text(f"[{first}, {third}]")
    parquet.write_table(pa.Table.from_pylist(ROWS[:1]), folder / "d.parquet")
    book = openpyxl.Workbook()
    for row in (["prompt", "chosen"], ["red river", "cat"]):
        book.active.append(row)
    book.save(folder / "e.xlsx")
    train, _, origins = located(["data"], skip_bad_rows=True)
    assert origins == [
        ("data/a.jsonl", None, "line", 1, None, 0),
        ("data/a.jsonl", None, "line", 4, None, 2),
        ("data/b.csv", None, "line", 3, None, 3),
        ("data/b.csv", None, "line", 5, None, 4),
        ("data/c.json", None, "line", 1, 2, 5),
        ("data/c.json", None, "line", 1, len(first) + 4, 6),
        ("data/d.parquet", None, "row", 1, None, 7),
        ("data/e.xlsx", "Sheet", "row", 2, None, 8),
    ]
    assert next(train.report.bad_rows()).startswith("data/a.jsonl, line 3")

    located([tiny.write_rows(Path("here.jsonl"), ROWS)])
    train, _, origins = located([str(Path("here.jsonl").rename("there.jsonl"))])
    assert (train.report.was_cached, {origin.source for origin in origins}) == (True, {"there.jsonl"})


def test_hub_sets_and_classes_count_their_rows_from_one(located, monkeypatch):
    monkeypatch.setattr(HubSource, "_load", lambda _: {"train": datasets.Dataset.from_list(ROWS[:2])})

    @register_dataset("mine")
    class Mine(PromptRawDataset):
        def get_train_data(self):
            return ROWS[2:]

    found = [(each.source, each.unit, each.row) for each in located(["some/set", "mine"])[2]]
    assert found == [("some/set", "row", 1), ("some/set", "row", 2), ("mine", "row", 1)]


def test_a_row_keeps_its_place_through_the_split_the_blend_and_the_division_of_a_text(located):
    answered = [{"prompt": f"red {number} blue", "chosen": "cat" * (number % 7 > 0)} for number in range(40)]
    texts = [{"text": f"{word} " * 100} for word in ("dog", "bird", "tree", "stone")]
    files = {"a.jsonl": answered, "b.jsonl": texts}
    sources = [tiny.write_rows(Path(name), rows) for name, rows in files.items()]
    train, shown, origins = located(sources, 32, eval_fraction=0.3, data_weights=[1, 3])
    assert {origin.source for origin in origins} == set(files)
    for text, origin in zip(shown, origins, strict=True):
        row = files[origin.source][origin.row - 1]
        assert row["prompt"] in text if "prompt" in row else text.removesuffix("<|endoftext|>") in row["text"]
    records = train.records().tolist()
    assert len(set(records)) == len(set(origins)) == len(set(zip(records, origins, strict=True))) < len(train) / 2
