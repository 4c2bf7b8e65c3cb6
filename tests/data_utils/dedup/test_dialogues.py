"""Rows that differ in more than their text."""

import itertools

import pytest
from reading import asked, said
from texts import run, text

from data_utils.dedup.kernels.codes import PAIR
from data_utils.dedup.rows.fields import Fields, fields_of


def row(city="Oslo", result="cold", tool="weather", thought="Look it up.", call_id="1", weight=1, label=True):
    call = {"id": call_id, "name": "weather", "arguments": {"city": city}}
    messages = [
        said("system", text(0)),
        said("user", text(1)),
        said("assistant", None, tool_calls=[call], weight=weight),
        said("tool", result, tool_call_id=call_id),
        said("assistant", text(2), reasoning_content=thought),
    ]
    return {"messages": messages, "tools": [{"name": tool}], "kto_tag": label}


@pytest.mark.parametrize("preset", ["general", "records"])
def test_rows_that_differ_in_one_detail_stay_and_copies_go(preset):
    changes = {"city": "Rome", "result": "hot", "tool": "climate", "thought": "", "weight": 0, "label": False}
    rows = [row(), row(call_id="2"), *(row(**{name: value}) for name, value in changes.items())]
    assert run(rows, preset=preset).gone == {1: 0}


def test_rows_that_differ_in_their_label_or_their_unwanted_answer_stay():
    labelled = itertools.product((text(1), text(2)), (1, 0))
    rows = [{"prompt": text(0), "completion": answer, "label": label} for answer, label in labelled]
    assert run([*rows, rows[1]]).gone == {4: 1}


def test_a_plain_row_has_the_fields_that_indexes_hold():
    assert fields_of(asked("a", "b", "c")) == Fields("", "a", "b", "c", PAIR)


def test_message_trees_are_compared_as_dialogues():
    rows = [
        message
        for root in "xy"
        for message in (
            {"message_id": root, "parent_id": None, "role": "prompter", "text": "Name a fruit."},
            {"message_id": f"{root}1", "parent_id": root, "role": "assistant", "text": "Quince."},
        )
    ]
    assert run(rows).gone == {1: 0}
    assert run(rows, text_column=["text"]).gone == {2: 0, 3: 1}
