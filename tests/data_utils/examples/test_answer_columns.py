import json

import pytest
from reading import asked, one, read_rows, said, source_of

from data_utils.dedup.rows.fields import Layout
from data_utils.examples.conversation import ToolCall, Turn

PLAIN = {"prompt": "q", "response": "a"}
DIALOGUE = {"messages": [said("user", "q"), said("assistant", "a")]}
THOUGHT = Turn("assistant", "a", "Hm.")
CALL = {"name": "w", "arguments": {"city": "Oslo"}}
CALLED = (ToolCall("w", '{"city": "Oslo"}'),)


@pytest.mark.parametrize("row", [PLAIN, DIALOGUE])
@pytest.mark.parametrize("column", ["reasoning_content", "reasoning", "thinking", "Complex_CoT"])
def test_a_reasoning_column_fills_a_lone_answer_and_stays_for_rewards(row, column, tmp_path):
    assert one(row | {column: "Hm."}, tmp_path, name="comma.csv") == asked("q")._replace(chosen=THOUGHT)
    assert next(source_of(tmp_path / "comma.csv").examples(False))[1].columns[column] == "Hm."
    assert one(row | {column: "Hm."}, tmp_path, columns=["reasoning="]) == asked("q", "a")
    assert one(row | {"why": "<think>\nHm.\n</think>"}, tmp_path, columns=["reasoning=why"]).chosen == THOUGHT


@pytest.mark.parametrize("value", ["on", "off", "high", True, 4, "", None, {"effort": "low"}])
def test_a_setting_is_no_reasoning(value, tmp_path):
    assert one(PLAIN | {"reasoning": value}, tmp_path) == asked("q", "a")


@pytest.mark.parametrize("columns", [[], ["reasoning=reasoning"]])
@pytest.mark.parametrize(
    ("row", "answers"),
    [
        ({"chosen": "a", "rejected": "b"}, ("a", "b")),
        ({"response_a": "a", "response_b": "b", "winner": "A"}, ("a", "b")),
        ({"response": "<think>Own.</think>a"}, ("<think>Own.</think>a",)),
        ({}, ()),
    ],
)
def test_it_is_not_used_beside_a_pair_a_bare_prompt_or_the_answers_own(row, answers, columns, tmp_path):
    assert one({"prompt": "q", "reasoning": "Hm."} | row, tmp_path, columns=columns) == asked("q", *answers)


def test_s1ks_reasoning_goes_with_its_attempt(tmp_path):
    row = {"question": "q", "solution": "128", "thinking_trajectories": ["Hm."], "attempt": "a"}
    for columns in ([], ["chosen=attempt"], ["reasoning=thinking_trajectories"]):
        assert one(row, tmp_path, columns=columns).chosen == THOUGHT
    for columns in (["chosen=solution"], ["reasoning="]):
        assert one(row, tmp_path, columns=columns) == asked("q", "128")


def test_a_column_of_calls_fills_the_answer(tmp_path):
    assert one(PLAIN | {"tool_calls": [CALL]}, tmp_path).chosen == Turn("assistant", "a", tool_calls=CALLED)
    xlam = {"query": "q", "answers": json.dumps([CALL]), "tools": [{"name": "w"}]}
    for row in (xlam, {"messages": [said("user", "q")], "tool_calls": [CALL]}):
        assert one(row, tmp_path).chosen == Turn("assistant", "", tool_calls=CALLED)
    assert one(xlam | {"answers": ["Oslo"]}, tmp_path).chosen is None
    assert one(PLAIN | {"tool_calls": 2}, tmp_path) == asked("q", "a")
    assert "--data_columns tool_calls=" in one(PLAIN | {"tool_calls": ["w"]}, tmp_path)


def test_a_list_of_a_trajectorys_calls_is_not_added_to_its_last_answer(tmp_path):
    turns = [said("user", "q"), said("assistant", "", tool_calls=[CALL]), said("tool", "3"), said("assistant", "a")]
    assert one({"messages": turns, "tool_calls": [CALL]}, tmp_path).chosen == Turn("assistant", "a")


@pytest.mark.parametrize("row", [PLAIN, DIALOGUE])
@pytest.mark.parametrize("column", ["weight", "is_correct"])
@pytest.mark.parametrize("name", ["lines.jsonl", "comma.csv"])
def test_only_a_zero_or_false_leaves_an_answer_out(row, column, name, tmp_path):
    rows = [row | {column: value} for value in (0, 0.0, False, 1, 0.5, -1, "70 kg", None)]
    assert [each.chosen.wanted for each in read_rows(rows, tmp_path, name)] == [False] * 3 + [True] * 5
    assert all(each.chosen.wanted for each in read_rows(rows, tmp_path, name, columns=[f"{column}="]))
    source = source_of(tmp_path / name)
    list(source.examples(False))
    assert f'whose "{column}" is 0 or false is left out' in source.notes()[0]


@pytest.mark.parametrize("name", ["lines.jsonl", "comma.csv"])
@pytest.mark.parametrize(
    ("column", "value", "harmless"),
    [
        ("loss_mask", [False, False], [1, 1]),
        ("loss_mask", [0, 1], []),
        ("chat_template_kwargs", {"enable_thinking": False}, {"enable_thinking": None}),
        ("enable_thinking", False, None),
        ("choices", ["red", "blue"], ["cat", "dog"]),
        ("options", {"A": "red", "B": "blue"}, ["1", "2"]),
    ],
)
def test_a_column_that_cannot_be_honoured_is_a_bad_row(column, value, harmless, name, tmp_path):
    row = {"question": "A cat or a dog?", "answer": 1}
    expected = asked(row["question"], "1")
    assert f"--data_columns {column}=" in one(row | {column: value}, tmp_path, name=name)
    assert one(row | {column: value}, tmp_path, name=name, columns=[f"{column}="]) == expected
    assert one(row | {column: harmless}, tmp_path, name=name) == expected


def test_options_beside_an_answer_in_words_change_nothing(tmp_path):
    assert one({"question": "q", "choices": ["red", "blue"], "answer": "red"}, tmp_path) == asked("q", "red")


def test_such_rows_can_still_be_compared():
    assert Layout().read({"question": "q", "choices": ["red", "blue"], "answer": 1}).prompt == "q"
