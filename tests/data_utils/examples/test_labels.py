import pytest
from reading import loaded, one, read, read_rows, said, source_of

from data_utils.phases.scan import Holds

FORMS = {
    "completion": lambda question, answer: {"prompt": question, "completion": answer},
    "output": lambda question, answer: {"instruction": question, "input": "", "output": answer},
    "messages": lambda question, answer: {"messages": [said("user", question), said("assistant", answer)]},
}
SPELLINGS = [(True, False), (1, 0), (1, -1), ("1.0", "0.0"), ("Yes", " NO"), ("TRUE", "False"), ("good", "bad")]
SPELLINGS += [("desirable", "undesirable"), ("thumbs up", "Thumbs-Down"), ("👍", "👎"), (None, "0")]


def wanted(form, labelled, tmp_path, column="label", **options):
    rows = [FORMS[form](f"Question {n}?", answer) | {column: label} for n, (answer, label) in enumerate(labelled)]
    return [each if isinstance(each, str) else each.chosen.wanted for each in read_rows(rows, tmp_path, **options)]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("column", ["label", "kto_tag", "desirable"])
@pytest.mark.parametrize("name", ["lines.jsonl", "semicolon.csv"])
def test_a_label_in_any_usual_spelling_marks_the_answer(form, column, name, tmp_path):
    for yes, no in SPELLINGS:
        assert wanted(form, [("56.", yes), ("41.", no)], tmp_path, column, name=name) == [True, False]


def test_no_answer_of_an_unwanted_row_is_trained_on(tmp_path):
    turns = [said("user", "a"), said("assistant", "b"), said("user", "c"), said("assistant", "d")]
    with_history = {"instruction": "c", "output": "d", "history": [["a", "b"]]}
    for row in ({"messages": turns}, {"messages": turns[:3]}, with_history):
        example = one(row | {"label": False}, tmp_path)
        assert [turn.wanted for turn in example.prompt] == [True, False, True]
        assert Holds.of(example) is Holds.PROMPT


@pytest.mark.parametrize("form", ["output", "messages"])
@pytest.mark.parametrize(
    "labelled",
    [
        [("a", "maths"), ("b", "bad")],
        [("a", 0), ("b", 1), ("c", 4)],
        [("Yes.", "yes"), ("No.", "no")],
        [("yes", 1), ("no", 0)],
        [("positive", 1), ("negative", 0)] * 2,
    ],
    ids=["names", "grades", "the answer", "the answer as a number", "a class number"],
)
def test_a_label_that_is_something_else_changes_nothing(form, labelled, tmp_path):
    assert wanted(form, labelled, tmp_path) == [True] * len(labelled)


def test_an_unknown_value_where_a_verdict_is_expected_is_a_bad_row(tmp_path):
    for form, column, labelled in [
        ("completion", "label", [("a", 1), ("b", 3)]),
        ("output", "kto_tag", [("a", "maybe")]),
        ("output", "label", [(str(n), n % 2) for n in range(1000)] + [("b", 2)]),
        ("messages", "label", [(str(n), "no") for n in range(20)] + [("b", "yse")]),
    ]:
        assert "--data_columns desirable=" in wanted(form, labelled, tmp_path, column)[-1]
        assert set(wanted(form, labelled, tmp_path, column, columns=["desirable="])) == {True}


def test_a_mapped_label_is_a_verdict_whatever_the_answers(tmp_path):
    assert wanted("output", [("yes", 1), ("no", 0)], tmp_path, columns=["desirable=label"]) == [True, False]


def test_a_loaders_row_is_labelled_only_in_ktos_form():
    rows = [
        {"prompt": "a", "completion": "b", "label": 0},
        {"prompt": "a", "kto_tag": False},
        {"prompt": "a", "label": 0},
    ]
    assert [each.chosen.wanted for each in loaded(rows, get_chosen=lambda *_: "b")] == [False, False, True]


@pytest.mark.parametrize("form", ["output", "messages"])
@pytest.mark.parametrize("answers", [("good", "bad"), ("56.", "41.")])
@pytest.mark.parametrize("labels", [(True, False), (1, 0)])
def test_a_label_with_one_value_in_the_first_rows_is_a_verdict(form, answers, labels, tmp_path):
    good, bad = zip(answers, labels, strict=True)
    assert wanted(form, [good] * 1000 + [bad], tmp_path) == [True] * 1000 + [False]
    assert wanted(form, [bad] * 1000 + [good], tmp_path) == [False] * 1000 + [True]
    (folder := tmp_path / "folder").mkdir()
    wanted(form, [bad] * 4, folder, name="array.json")
    wanted(form, [good] * 4, folder)
    assert [each.chosen.wanted for each in read(folder)] == [False] * 4 + [True] * 4


def test_a_false_among_other_values_is_never_trained_on(tmp_path):
    first, second = wanted("output", [("a", False), ("b", "unsure")], tmp_path)
    assert first is False
    assert "--data_columns desirable=" in second


def test_the_log_says_when_a_zero_is_taken_for_a_class(tmp_path):
    wanted("output", [("positive", 1), ("negative", 0)] * 2, tmp_path)
    source = source_of(tmp_path / "lines.jsonl")
    list(source.examples(False))
    assert "are trained too (--data_columns desirable=label leaves them out)" in source.notes()[0]
