import itertools
import json

import pytest
from reading import asked, one, read_bytes, said, source_of

FIRST = asked("Hi?", "Hello there", "Go away")
SECOND = asked("Hi?", "Go away", "Hello there")
TIED = FIRST._replace(tied=True)
ASK = said("user", "Hi?")
HELLO = said("assistant", "Hello there")
AWAY = said("assistant", "Go away")


@pytest.mark.parametrize(
    ("header", "cells", "example"),
    [
        ("response_a,response_b,chosen", "A", FIRST),
        ("Response A,Response B,Winner", " b", SECOND),
        ("response_a,response_b,winner", "model_b", SECOND),
        ("answer_a,answer_b,preferred", "Answer A", FIRST),
        ("response_a,response_b,chosen", "Go away", SECOND),
        ("response_a,response_b,label", "Tie", TIED),
        ("response_0,response_1,better_response_id", "1", SECOND),
        ("response_1,response_2,winner", "1.0", FIRST),
        ("response1,response2,overall_preference", "-2", FIRST),
        ("response1,response2,overall_preference", "1", SECOND),
        ("response1,response2,overall_preference", "0", TIED),
        ("response_1,response_2,score_1,score_2", "3,4", SECOND),
        ("response_a,response_b,winner_model_a,winner_model_b,winner_tie", "0,1,0", SECOND),
        ("response_a,response_b,winner_model_a,winner_model_b,winner_tie", "0,0,1", TIED),
        ("response_a,response_b,note", "A", asked("Hi?")),
    ],
)
def test_two_answers_and_a_verdict_are_a_pair(header, cells, example):
    assert read_bytes("a.csv", f"prompt,{header}\nHi?,Hello there,Go away,{cells}\n") == [example]


@pytest.mark.parametrize("winner", ["1", "C", ""])
def test_an_unclear_winner_is_a_bad_row(winner, tmp_path):
    row = {"prompt": "Hi?", "response_a": "a", "response_b": "b", "winner": winner}
    assert '"winner" must name the better of "response_a" and "response_b"' in one(row, tmp_path)
    assert one(row, tmp_path, columns=["winner="]) == asked("Hi?")


def test_neither_of_two_bad_answers_is_trained_on(tmp_path):
    example = one({"conversation_a": [ASK, HELLO], "conversation_b": [ASK, AWAY], "winner": "tie (bothbad)"}, tmp_path)
    assert (example.tied, example.chosen_text) == (True, None)


def scored(key, *scores):
    texts = ["Hm", "Hello there", "Go away"]
    return [{"model": "m", "response": text, key: score} for text, score in zip(texts, scores, strict=True)]


ARENA = {"prompt": '["Hi?"]', "response_a": '["Hello there"]', "response_b": '["Go away"]'}
ARENA |= {"winner_model_a": 1, "winner_model_b": 0}
OPTIONS = {"answer_a": "x", "answer_b": "y", "answer_c": "z"}


@pytest.mark.parametrize(
    ("row", "example"),
    [
        ({"context": [ASK], "response1": "Hello there", "response2": "Go away", "overall_preference": 3}, SECOND),
        ({"conversation_a": [ASK, HELLO], "conversation_b": [ASK, AWAY], "winner": "model_b"}, SECOND),
        (ARENA, FIRST),
        ({"instruction": "Hi?", "completions": scored("overall_score", 5, 9.5, 2)}, FIRST),
        ({"instruction": "Hi?", "completions": json.dumps(scored("fine-grained_score", None, 1, "4.5"))}, SECOND),
        ({"instruction": "Hi?", "completions": scored("overall_score", None, 3, 3)}, TIED),
        ({"instruction": "Hi?", "completions": []}, asked("Hi?")),
        ({"prompt": "Hi?", "completions": ["a step", "another"], "labels": [True, False]}, asked("Hi?")),
        ({"messages": [ASK, HELLO], "rejected_response": "Go away"}, FIRST),
        ({"messages": [ASK, HELLO], "rejected_messages": [ASK, AWAY]}, FIRST),
        ({"messages": [ASK, HELLO], "rejected_response": None}, asked("Hi?", "Hello there")),
        ({"prompt": "Hi?", "chosen": "Hello there", "rejected": "Go away", "response_a": 1, "response_b": 2}, FIRST),
        ({"question": "Hi?", **OPTIONS, "label": "B"}, asked("Hi?")),
    ],
    ids=itertools.count(),
)
def test_the_shapes_of_public_preference_sets(row, example, tmp_path):
    assert one(row, tmp_path) == example


def test_two_whole_conversations_are_no_pair(tmp_path):
    longer = dict.fromkeys(("prompt", "response_a", "response_b"), '["a", "b"]')
    assert "differ before their last turns" in one(ARENA | longer, tmp_path)


def test_a_mapping_names_the_winner(tmp_path):
    row = {"prompt": "Hi?", "x": "Hello there", "y": "Go away", "pick": "y"}
    assert one(row, tmp_path, columns=["answer_a=x", "answer_b=y", "winner=pick"]) == SECOND
    assert "answer_a needs an answer_b" in one(row, tmp_path, columns=["answer_a=x", "answer_b=y"])


@pytest.mark.parametrize(("written", "number"), [("4,5", 4.5), ("-0,125", -0.125), ("1.234,5", 1234.5)])
def test_a_score_may_have_a_decimal_comma(written, number):
    table = f"prompt;chosen;rejected;score_chosen;score_rejected\nHi?;Hello there;Go away;{written};"
    assert read_bytes("a.csv", f"{table}2\n") == [FIRST]
    assert read_bytes("a.csv", f"{table}{number}\n") == [TIED]
    assert "could be 1.234 or 1234" in read_bytes("a.csv", f"{table}1,234\n")[0]


@pytest.mark.parametrize(
    ("others", "answer"),
    [
        ({"solution": "6 times 4 is 24.", "answer": "24"}, "6 times 4 is 24."),
        ({"answer": "24", "response": "It is 24."}, "It is 24."),
        ({"answer": ["8", "eight"]}, None),
        ({"answer": {"value": "8", "aliases": ["eight"]}}, None),
    ],
)
def test_references_stay_columns_for_the_reward(others, answer, tmp_path):
    assert one({"problem": "How many?", **others}, tmp_path) == asked("How many?", answer)
    ((_, example),) = source_of(tmp_path / "lines.jsonl").examples(False)
    assert example.columns == others
