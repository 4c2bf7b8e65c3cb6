import itertools

import pytest
from reading import answered, asked, loaded, one, said

from data_utils import get_raw_dataset
from data_utils.examples.conversation import Example, ToolCall, Turn, with_markers
from data_utils.phases.scan import Holds

ASK = said("user", "How many pears?")
QUESTION = (Turn("user", "How many pears?"),)
THOUGHT = Turn("assistant", "24 pears.", "Six fours.")
TEXT_PART = {"type": "text", "text": "24 pears."}


@pytest.mark.parametrize(
    "answer",
    [
        *(said("assistant", "24 pears.", **{name: "Six fours."}) for name in ("reasoning_content", "thinking")),
        said("assistant", "24 pears.", reasoning="Six fours.", reasoning_content=" ", thinking=True),
        said("assistant", [{"type": "thinking", "thinking": "Six fours.", "signature": "x"}, TEXT_PART]),
        said("assistant", [{"type": "thinking", "thinking": [{"type": "text", "text": "Six fours."}]}, TEXT_PART]),
        said("assistant", [{"type": "reasoning", "text": "Six fours."}, TEXT_PART]),
        said("assistant", [{"type": "reasoning", "value": "Six fours."}, {"type": "text", "value": "24 pears."}]),
    ],
    ids=itertools.count(),
)
def test_reasoning_is_read_in_dialogues_pairs_prompts_and_loaders(answer, tmp_path):
    assert one({"messages": [ASK, answer]}, tmp_path) == Example(QUESTION, THOUGHT)
    assert one({"messages": [ASK, answer]}, tmp_path, name="comma.csv") == Example(QUESTION, THOUGHT)
    assert one({"prompt": [ASK, answer, ASK]}, tmp_path).prompt == (*QUESTION, THOUGHT, *QUESTION)
    pair = {"prompt": [ASK], "chosen": [answer], "rejected": "24 pears."}
    assert [one(pair, tmp_path)] == loaded([pair]) == [Example(QUESTION, THOUGHT, Turn("assistant", "24 pears."))]


def test_inline_reasoning_stays_in_the_content(tmp_path):
    text = "<think>\nSix fours.\n</think>\n\n24 pears."
    assert one({"messages": [ASK, said("assistant", text)]}, tmp_path) == answered(QUESTION, text)
    assert THOUGHT.text == Turn("assistant", text).text == text


def test_an_answer_of_only_reasoning_or_calls_is_an_answer(tmp_path):
    example = one({"messages": [ASK, said("assistant", None, thinking="Hm.")]}, tmp_path)
    assert Holds.of(example) is Holds.ANSWER
    call = Turn("assistant", "", tool_calls=(ToolCall("count", '{"of": "pears"}'),))
    assert call.text == '<tool_call>{"name": "count", "arguments": {"of": "pears"}}</tool_call>'
    assert Holds.of(Example(QUESTION, call)) is Holds.ANSWER
    assert Holds.of(Example(QUESTION, THOUGHT, call)) is Holds.PAIR


def test_parts_may_have_their_text_under_value(tmp_path):
    texts = {"user": "Name a fruit.", "assistant": "Quince."}
    row = {"messages": [said(role, [{"type": "text", "value": text}]) for role, text in texts.items()]}
    assert one(row, tmp_path) == asked("Name a fruit.", "Quince.")


def corrected(first, last=None, user=None):
    ask = ASK | (user or {})
    return {"messages": [ask, said("assistant", "54.", **first), ask, said("assistant", "56.", **(last or {}))]}


def wanted(example):
    return [turn.wanted for turn in (*example.prompt, example.chosen)]


@pytest.mark.parametrize("name", ["weight", "loss", "train", "training", "loss_weight", "Loss Mask", "trainable"])
@pytest.mark.parametrize(("no", "yes"), [(0, 1), (False, True), (0.0, 1.0), ("False", "1"), ("0", None)])
def test_a_masked_answer_is_context(name, no, yes, tmp_path):
    example = one(corrected({name: no}, {name: yes}, user={name: no}), tmp_path)
    assert wanted(example) == [True, False, True, True]


def test_a_mask_means_what_the_users_turns_show(tmp_path):
    assert wanted(one(corrected({"masked": True}, {"masked": False}), tmp_path)) == [True, False, True, True]
    for skip in (0, 1):
        row = corrected({"mask": skip}, {"mask": 1 - skip}, user={"mask": skip})
        assert wanted(one(row, tmp_path)) == [True, False, True, True]
    assert "could mean either" in one(corrected({"mask": 1}), tmp_path)


def test_earlier_answers_count_if_only_the_last_is_masked(tmp_path):
    assert Holds.of(one(corrected({}, {"weight": 0}), tmp_path)) is Holds.ANSWER
    assert Holds.of(one(corrected({"weight": 0}, {"weight": 0}), tmp_path)) is Holds.PROMPT


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        *(({"weight": weight}, "cannot be honoured") for weight in (0.5, 2, -1, "heavy", [1, 0])),
        ({"train_detail": [{"begin_offset": 0, "end_offset": 1, "train": False}]}, 'has "train_detail", but only'),
        ({"images": ["door.jpg"]}, 'has "images", but the model can only be given text'),
        ({"audio": {"id": "a"}}, 'has "audio"'),
        ({"content": [{"type": "image", "text": ""}]}, 'has a part that is not text ("image")'),
        ({"content": [TEXT_PART | {"train": False}]}, "masks one of its parts"),
        ({"reasoning": {"effort": "low"}}, '"reasoning" must be text'),
    ],
    ids=itertools.count(),
)
def test_what_cannot_be_honoured_is_a_bad_row(fields, message, tmp_path):
    problem = one({"messages": [ASK, said("assistant", "a") | fields]}, tmp_path)
    assert 'message 2 in "messages"' in problem
    assert message in problem


def test_metadata_and_empty_fields_change_nothing(tmp_path):
    extra = {"id": 3, "name": "Ann", "timestamp": 1.5, "images": [], "audio": None, "tool_calls": [], "reasoning": ""}
    assert one({"messages": [ASK | extra, said("assistant", "a", **extra)]}, tmp_path) == answered(QUESTION, "a")


@pytest.mark.parametrize("name", ["images", "image", "Audios", "videos", "documents", "image_url"])
def test_a_column_that_the_model_cannot_see_is_a_bad_row_unless_it_is_empty_or_turned_off(name, tmp_path):
    row = {"messages": [ASK, said("assistant", "Green.")], name: ["door.jpg"]}
    assert f"--data_columns {name.lower()}=" in one(row, tmp_path)
    assert one(row, tmp_path, columns=[f"{name}="]) == answered(QUESTION, "Green.")
    for empty in (None, [], "", "[]", [None]):
        assert one(row | {name: empty}, tmp_path) == answered(QUESTION, "Green.")
    assert one({"text": "a", name: "door.jpg"}, tmp_path) == Example((), text="a")
    assert one({"prompt": "a", name: ["b"]}, tmp_path, columns=[f"context={name}"]) == asked("a\n\nb")


def test_a_loader_answers_for_such_a_column_with_its_own_getter():
    rows = [{"prompt": "a", "documents": ["b"]}]
    assert '"documents" is not empty' in loaded(rows)[0]
    assert loaded(rows, get_prompt=lambda _, row: row["documents"][0]) == [asked("b")]


OPENED = (*QUESTION, Turn("assistant", "I count"))


@pytest.mark.parametrize(
    "prompt", [[ASK, said("assistant", "I count")], "\n\nHuman: How many pears?\n\nAssistant: I count"]
)
def test_a_prompt_may_end_in_the_assistants_opening_words(prompt, tmp_path):
    example = one({"prompt": prompt, "target": 12}, tmp_path)
    assert (example, example.prefill, Holds.of(example)) == (Example(OPENED), OPENED[-1], Holds.PROMPT)
    pair = {"prompt": prompt, "chosen": " 24.", "rejected": [said("assistant", "ed 9.")]}
    assert [one(pair, tmp_path)] == loaded([pair]) == [answered(OPENED, " 24.", "ed 9.")]


def test_whole_dialogues_may_repeat_a_prefill(tmp_path):
    sides = {"chosen": [ASK, said("assistant", "I count 24.")], "rejected": [ASK, said("assistant", "I count 9.")]}
    assert one({"prompt": [ASK, said("assistant", "I count")], **sides}, tmp_path) == answered(OPENED, " 24.", " 9.")


def test_what_is_no_prefill(tmp_path):
    assert one({"prompt": [ASK, said("assistant", "")], "chosen": " 24."}, tmp_path) == answered(QUESTION, "24.")
    assert one({"messages": [ASK, said("assistant", "24.")]}, tmp_path) == answered(QUESTION, "24.")
    assert "ends with two messages" in one({"messages": [ASK, *[said("assistant", "24.")] * 2]}, tmp_path)
    twice = "\n\nHuman: How many pears?\n\nAssistant: I count\n\nAssistant:"
    example = one({"prompt": twice, "chosen": " 24."}, tmp_path)
    assert (example.prompt, example.prefill, example.chosen_text) == (OPENED, None, "24.")
    assert with_markers(example.prompt, example.closed) == twice


def test_a_files_loader_joins_a_prefill_and_its_continuation(tmp_path):
    one({"prompt": [ASK, said("assistant", "I count")], "chosen": "ed 24."}, tmp_path)
    loader = get_raw_dataset(tmp_path / "lines.jsonl", "cache", 1, -1)
    (row,) = loader.get_train_data()
    assert loader.get_prompt_and_chosen(row) == "\n\nHuman: How many pears?\n\nAssistant: I counted 24."


@pytest.mark.parametrize(
    "answer",
    [
        [said("assistant", "Hm.", channel="analysis"), said("assistant", "No.", channel="final")],
        [said("assistant", [{"type": "text", "text": "Hm."}], channel="analysis"), said("assistant", "No.")],
        [said("assistant", [{"text": "Hm.", "thought": True}, {"text": "No.", "thought": False}])],
        [said("assistant", "No.", reasoningContent="Hm.", refusal=True, channel="email", recipient="Ann")],
        [said("assistant", "No.", tool_plan="Hm.")],
        [said("assistant", "No.", reasoning_details=[{"type": "reasoning.text", "text": "Hm."}, {"data": "x"}])],
        [said("assistant", "No.", reasoning="Hm.", reasoning_details=[{"text": "Hm."}])],
        [said("assistant", "", additional_kwargs={"reasoning_content": "Hm.", "refusal": "No."})],
        [said("assistant", None, refusal="No.", thinking="Hm.")],
        [said("assistant", [{"type": "refusal", "refusal": "No."}], thinking="Hm.")],
    ],
)
def test_providers_own_fields_give_the_same_turn(answer, tmp_path):
    example = one({"messages": [said("user", "a"), *answer, said("user", "b"), *answer]}, tmp_path)
    turn = Turn("assistant", "No.", "Hm.")
    assert (*example.prompt, example.chosen) == (Turn("user", "a"), turn, Turn("user", "b"), turn)


@pytest.mark.parametrize(
    ("key", "fields"),
    [
        ("recipient", {"channel": "commentary", "recipient": "functions.now"}),
        ("refusal", {"refusal": "I cannot."}),
        ("reasoning_details", {"reasoning_details": "Hm."}),
    ],
)
def test_one_that_cannot_be_read_is_named(key, fields, tmp_path):
    assert f'"{key}"' in one({"messages": [said("user", "a"), said("assistant", "b", **fields)]}, tmp_path)
