import json

import pytest

from data_utils.examples.conversation import ToolCall, Turn
from data_utils.examples.prompts import make_example


@pytest.mark.parametrize(
    ("prompt", "turns"),
    [
        ("plain question", [("user", "plain question")]),
        (" Human: hi Assistant:", [("user", "hi")]),
        ("Human: hi\nAssistant: ", [("user", "hi")]),
        ("Human: hi", [("user", "hi")]),
        ("hi\n\nAssistant:", [("user", "hi")]),
        ("Be kind.\n\nHuman: hi\n\nAssistant:", [("system", "Be kind."), ("user", "hi")]),
        ("\n\nHuman: what does Human: mean?\n\nAssistant:", [("user", "what does Human: mean?")]),
        ("Human: a\nAssistant: b\nHuman: c", [("user", "a"), ("assistant", "b"), ("user", "c")]),
        ("User: hi\nAI Assistant:", [("user", "User: hi\nAI Assistant:")]),
        ("Who is the Assistant: a bot?", [("user", "Who is the Assistant: a bot?")]),
        (
            "Human: a\r\n\r\nAssistant: b\r\n\r\nHuman: c\r\n\r\nAssistant:",
            [("user", "a"), ("assistant", "b"), ("user", "c")],
        ),
    ],
)
def test_prompts_become_turns(prompt, turns):
    assert make_example(prompt, None, None).prompt == tuple(Turn(*turn) for turn in turns)


def test_indentation_of_an_answer_survives():
    pair = make_example("code?", "    return 1", " x")
    assert (pair.chosen_text, pair.rejected_text) == ("    return 1", "x")
    assert make_example("Human: code? Assistant:", "     return 1", None).chosen_text == "    return 1"


def test_a_turn_keeps_its_reasoning_calls_and_flag_as_an_answer_and_in_storage():
    turn = Turn("assistant", "b", "why", (ToolCall("add", '{"a": 1}'),), wanted=False)
    assert make_example("a", [turn], None).chosen == turn
    for each in (turn, Turn("user", "a")):
        assert Turn.from_stored(json.loads(json.dumps(each.stored()))) == each
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    assert turn.message() == {"role": "assistant", "content": "b", "reasoning_content": "why", "tool_calls": [call]}
