import itertools
import random

import datasets
import pytest
from reading import answered, asked, read, read_rows, source_of

from data_utils.examples.conversation import Example, Turn


def message(name, parent, text, rank=None, **more):
    role = "assistant" if len(name) % 2 == 0 else "prompter"
    return {"message_id": name, "parent_id": parent, "role": role, "text": text, "rank": rank, "deleted": False} | more


FLAT = [
    message("a", None, "Name a fruit."),
    message("ab", "a", "Quince.", 0),
    message("ac", "a", "A nut.", 1),
    message("ad", "a", "Brick.", 2),
    message("ae", "a", "Spam.", deleted=True),
    message("aea", "ae", "What?"),
    message("ada", "ad", "Really?"),
    message("adab", "ada", "No: pear."),
    message("b", None, "Name a tree."),
]
EXAMPLES = [
    asked("Name a fruit.", "Quince.", "Brick."),
    answered(
        (Turn("user", "Name a fruit."), Turn("assistant", "Brick.", wanted=False), Turn("user", "Really?")), "No: pear."
    ),
    asked("Name a tree."),
]


@pytest.mark.parametrize("name", ["lines.jsonl", "array.json", "comma.csv", "rows.parquet", "book.xlsx"])
def test_messages_in_any_order_become_dialogues_and_pairs(name, tmp_path):
    for seed in range(3):
        assert read_rows(random.Random(seed).sample(FLAT, len(FLAT)), tmp_path, name) == EXAMPLES


def test_nested_trees_and_hub_sets_give_the_same(tmp_path, monkeypatch):
    def nested(row):
        return row | {"replies": [nested(each) for each in FLAT if each["parent_id"] == row["message_id"]]}

    trees = [{"message_tree_id": row["message_id"], "prompt": nested(row)} for row in FLAT if not row["parent_id"]]
    assert read_rows(trees, tmp_path) == EXAMPLES
    assert read_rows(trees[:1], tmp_path) == EXAMPLES[:2]
    monkeypatch.setattr(datasets, "load_dataset", lambda *_: {"train": datasets.Dataset.from_list(FLAT)})
    assert read("someone/trees") == EXAMPLES


def test_a_second_pass_selects_among_the_joined_rows_and_removals_are_counted(tmp_path):
    read_rows(FLAT, tmp_path)
    source = source_of(tmp_path / "lines.jsonl")
    for _ in range(2):
        (row,) = source.select(False, iter([0, 1, 0]))
        assert source.example(row).chosen_text == "No: pear."
    assert any(note.endswith("below such a message: 2") for note in source.notes())


def test_the_second_best_is_no_target_when_the_best_is_deleted(tmp_path):
    (example,) = read_rows([FLAT[0], FLAT[1] | {"review_result": False}, FLAT[2]], tmp_path)
    assert example.chosen == Turn("assistant", "A nut.", wanted=False)
    without_best = [FLAT[0], FLAT[2], FLAT[-1], message("bc", "b", "Alder.", 0)]
    assert [each.chosen_text for each in read_rows(without_best, tmp_path)] == [None, "Alder."]


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        (message("xy", "x", "Lost."), 'its "parent_id" "x" leads to no first message'),
        (message("xy", "xy", "Round."), "leads to no first message"),
        (FLAT[0], "comes twice"),
        (message("ab", "a", "Quince.", "best"), '"rank" must be a number'),
        ({"text": "Alone."}, 'needs a "message_id"'),
    ],
    ids=itertools.count(),
)
def test_a_message_that_fits_no_tree_is_a_bad_row(row, problem, tmp_path):
    (bad,) = [each for each in read_rows([FLAT[0], row], tmp_path) if isinstance(each, str)]
    assert "line 2" in bad
    assert problem in bad


def test_a_mapping_reads_the_messages_as_they_stand(tmp_path):
    assert read_rows(FLAT, tmp_path, columns=["text=text"]) == [Example((), text=row["text"]) for row in FLAT]
