import itertools

import pytest
import tiny
from reading import answered, asked, one, read

from data_utils import create_prompt_dataset, get_raw_dataset
from data_utils.errors import DataError
from data_utils.examples.conversation import Example, Turn


def messages(*contents, roles=("user", "assistant"), keys=("role", "content")):
    return [dict(zip(keys, pair, strict=True)) for pair in zip(itertools.cycle(roles), contents)]


def sharegpt(*contents):
    return messages(*contents, roles=("human", "gpt"), keys=("from", "value"))


def reply(text):
    return messages(text, roles=["assistant"])


MARKED = "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:"
TURNS = (Turn("user", "a"), Turn("assistant", "b"), Turn("user", "c"))
PAIR, ANSWERED = answered(TURNS, "yes", "no"), answered(TURNS, "yes")
UNWANTED = Turn("assistant", "b", wanted=False)
SHAPES = [
    ({"prompt": MARKED, "chosen": " yes", "rejected": " no"}, PAIR),
    ({"chosen": MARKED + " yes", "rejected": MARKED + " no"}, PAIR),
    ({"prompt": MARKED, "chosen": MARKED + " yes", "rejected": MARKED + " no"}, PAIR),
    (
        {"chosen": MARKED + " yes", "rejected": MARKED + " no\n\nAssistant: x"},
        answered(TURNS, "yes", "no\n\nAssistant: x"),
    ),
    ({"prompt": messages(*"abc"), "chosen": reply("yes"), "rejected": reply("no")}, PAIR),
    ({"chosen": messages(*"abc", "yes"), "rejected": messages(*"abc", "no")}, PAIR),
    ({"prompt": "a", "chosen": messages(*"abc", "yes"), "rejected": messages(*"abc", "no")}, PAIR),
    (
        {"messages": messages(*"abc", "yes"), "chosen": messages(*"abc", "yes"), "rejected": messages(*"abc", "no")},
        PAIR,
    ),
    ({"messages": messages(*"abc"), "chosen": "yes", "rejected": "no"}, PAIR),
    ({"conversations": sharegpt(*"abc"), "chosen": sharegpt("", "yes")[1], "rejected": sharegpt("", "no")[1]}, PAIR),
    (
        {
            "input": {"messages": messages(*"abc")},
            "preferred_output": reply("yes"),
            "non_preferred_output": reply("no"),
        },
        PAIR,
    ),
    ({"messages": messages(*"abc", "yes"), "prompt": "a", "answer": 7}, ANSWERED),
    ({"Messages ": messages(*"abc", "yes", roles=(" User", "ASSISTANT "), keys=("Role", " content"))}, ANSWERED),
    ({"messages": messages("a", "b", [{"type": "text", "text": "c"}], "yes")}, ANSWERED),
    ({"conversations": sharegpt(*"abc", "yes")}, ANSWERED),
    ({"prompt": messages(*"abc"), "completion": reply("yes")}, ANSWERED),
    ({"instruction": "c", "input": "", "output": "yes", "history": [["a", "b"]]}, ANSWERED),
    ({"messages": messages(*"abc")}, Example(TURNS, unanswered=True)),
    ({"messages": messages(*"abc", "old"), "chosen": "yes"}, ANSWERED),
    ({"prompt": "User: a\nAssistant: b\nUser: c\nAssistant:", "completion": " yes"}, ANSWERED),
    ({"prompt": "a", "completion": "b", "label": False}, asked("a")._replace(chosen=UNWANTED, label=False)),
    ({"prompt": "a", "completion": [1], "label": False}, asked("a")._replace(label=False)),
    ({"prompt": "a", "completion": '{"value": 1}', "label": True}, asked("a", '{"value": 1}')._replace(label=True)),
    ({"prompt": "a c", "instruction": "a", "input": "c", "output": "b"}, asked("a c", "b")),
    ({"question": "a", "context": ["c", "d"], "answer": "b"}, asked("a\n\nc\n\nd", "b")),
    ({"prompt": "a", "completion": " b", "answer": "c"}, asked("a", "b")),
    ({" Question": "a", "ANSWER": "b"}, asked("a", "b")),
    ({"input": "a", "output": "b"}, asked("a", "b")),
    ({"instruction": "a", "input": "c", "output": "b", "text": "all of it"}, asked("a\n\nc", "b")),
    ({"instruction": "a", "context": "c", "response": "b", "category": "qa"}, asked("a\n\nc", "b")),
    ({"system": "s", "question": "a", "response": "b"}, answered((Turn("system", "s"), Turn("user", "a")), "b")),
    ({"prompt": "a"}, asked("a")),
    ({"text": "a", "url": "b"}, Example((), text="a")),
    ({"question": "a", "answer_0": "b", "answer_1": "c", "score_0": -1, "score_1": "0.5"}, asked("a", "c", "b")),
]


@pytest.mark.parametrize(("row", "example"), SHAPES, ids=itertools.count())
def test_shapes_are_recognised(row, example, tmp_path):
    assert one(row, tmp_path) == example


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"title": "a", "body": "b"}, 'no prompt was found among the columns "title", "body". Name it with --data_col'),
        ({"instruction": "a", "question": "b"}, "could each be the prompt. Choose with --data_columns prompt=COLUMN"),
        ({"title": "a", "chosen": "b", "rejected": "c"}, '"chosen" is not a whole dialogue. Name it with --data_col'),
        ({"prompt": "a", "Prompt": "b"}, "could each be the prompt"),
        ({"messages": "hello"}, '"messages" must be a list of messages'),
        ({"messages": messages("a", roles=["judge"])}, 'message 1 in "messages" has the role "judge"'),
        ({"messages": messages([{"type": "image_url"}])}, "has a part that is not text"),
        ({"chosen": messages(*"abcd"), "rejected": messages(*"axcd")}, "differ before their last turns"),
        (
            {"chosen": "Human: a\nAssistant: b", "rejected": "Human: x\nAssistant: b"},
            "differ before their first answers",
        ),
        ({"prompt": "x", "chosen": messages(*"ab")}, "does not hold the row's"),
        ({"prompt": "a", "chosen": "b", "rejected": "c", "score_chosen": "good"}, "must be a number"),
    ],
    ids=itertools.count(),
)
def test_what_is_unclear_is_named(row, message, tmp_path):
    assert message in one(row, tmp_path)


def test_data_columns_maps_nested_values_and_leaves_the_rest_to_usual_names(tmp_path):
    row = {"Ask": {"text": "a"}, "replies": ["b", "c"], "a.b": "d", "prompt": "e", "answer": "f"}
    assert one(row, tmp_path, columns=["prompt=ask.text", "chosen=replies[1]", "rejected=a.b"]) == asked("a", "c", "d")
    assert one(row, tmp_path, columns={"prompt": "replies.0", "chosen": "replies.5"}) == asked("b")
    assert one(row, tmp_path, columns=["prompt=a.b"]) == asked("d", "f")
    assert one(row, tmp_path, columns=["text=answer"]) == Example((), text="f")
    assert 'there is no "txt"' in one(row, tmp_path, columns=["prompt=Ask.txt"])
    with pytest.raises(DataError, match="The roles are"):
        one(row, tmp_path, columns=["promt=a"])


def test_a_mapping_holds_for_a_whole_file_and_can_turn_a_role_off(tmp_path):
    rows = [{"prompt": "a", "response": "wrong", "System": "SAP"}, {"prompt": "b", "response": "wrong", "fixed": "c"}]
    path = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    assert read(path, columns=["chosen=fixed", "system="]) == [asked("a"), asked("b", "c")]


def test_a_dialogue_that_ends_on_a_question_trains_its_answers_and_is_a_whole_ppo_prompt(tokenizer_of, encode):
    tokenizer, rows = tokenizer_of("gpt2"), [{"conversations": sharegpt(*"abc")}]
    sft = encode(rows, tokenizer, 1)
    assert tokenizer.decode(sft[0]["input_ids"][:-1]) == "\n\nHuman: a\n\nAssistant: b"
    assert sft.report.cut == {"unanswered last turn removed": 1}
    assert tokenizer.decode(encode(rows, tokenizer, 3)[0]["prompt"]) == MARKED


def test_a_mapping_fits_some_sources_of_a_blend_but_must_fit_one(tmp_path, tokenizer_of):
    rows = {
        "code": {"text": "red", "code": "cat"},
        "qa": {"question": "blue", "answer": "dog"},
        "web": {"text": "tree"},
    }
    paths = [tiny.write_rows(tmp_path / f"{name}.jsonl", [row]) for name, row in rows.items()]
    tokenizer = tokenizer_of("gpt2")

    def build(*columns):
        return create_prompt_dataset(
            -1, paths, "1,0,0", None, 1, 1, tokenizer, 64, eval_fraction=0, data_columns=columns
        )

    texts = [tokenizer.decode(row["input_ids"][:-1]) for row in build("prompt=text", "chosen=code")[0]]
    assert texts == ["\n\nHuman: red\n\nAssistant: cat", "\n\nHuman: blue\n\nAssistant: dog", "tree"]
    with pytest.raises(DataError, match=r'names "cod", which is not among "text", "code"\. Did you mean "code"'):
        build("prompt=text", "chosen=cod")


@pytest.mark.parametrize(
    "names", [("chosen", "rejected", "score_chosen", "score_rejected"), ("answer_0", "answer_1", "score_0", "score_1")]
)
def test_tied_scores_make_no_pair(names, tokenizer_of, encode):
    rows = [{"prompt": str(score), **dict(zip(names, ("cat", "dog", score, 1.0), strict=True))} for score in (1, 2)]
    pairs = encode(rows, tokenizer_of("gpt2"), 2)
    assert (len(pairs), pairs.report.dropped) == (1, {"the scores are tied": 1})
    assert len(encode(rows, tokenizer_of("gpt2"), 1)) == 2


@pytest.mark.parametrize("layout", tiny.PACKED_LAYOUTS)
def test_plain_text_has_no_template_and_every_token_is_predicted_once(layout, tokenizer_of, encode):
    tokenizer, text = tokenizer_of(layout), " ".join(tiny.WORDS * 3)
    dataset = encode([{"text": text}, {"text": " "}], tokenizer, 1, 16)
    labels = [label for row in dataset for label in row["labels"].tolist() if label != -100]
    assert labels == [*tokenizer.encode(text), tokenizer.eos_token_id][1:]
    assert dataset.longest == 16
    assert dataset.report.dropped == {"empty text": 1}
    with pytest.raises(DataError, match="2: plain text has no prompt"):
        encode([{"text": text}, {"text": " "}], tokenizer, 3)


def test_special_tokens_in_plain_text_stay_text_but_for_its_own_stop_token(tokenizer_of, encode):
    tokenizer = tokenizer_of("gpt2")
    ids = encode([{"text": "<|endoftext|> red <|endoftext|> cat<|endoftext|>\n"}], tokenizer, 1)[0][
        "input_ids"
    ].tolist()
    assert ids.index(tokenizer.eos_token_id) == len(ids) - 1
    assert tokenizer.decode(ids[:-1]) == "<|endoftext|> red <|endoftext|> cat"


def test_extra_columns_travel_with_their_ppo_prompts(tokenizer_of, encode):
    tokenizer = tokenizer_of("gpt2")
    rows = [{"question": word, "answer": word * 2, "tests": [{"n": 1.5}], "id": None} for word in ("red", " ", "blue")]
    found = {tokenizer.decode(row["prompt"]).split()[1]: row["columns"] for row in encode(rows, tokenizer, 3)}
    assert found == {word: {"answer": word * 2, "tests": [{"n": 1.5}], "id": None} for word in ("red", "blue")}
    assert encode([tiny.pairs(1)[0] | {"topic": "a"}], tokenizer, 3)[0]["columns"] == {"topic": "a"}


def test_a_files_loader_answers_in_deepspeed_chats_form(tmp_path, tokenizer_of):
    path = tiny.write_rows(
        tmp_path / "rows.jsonl", [{"messages": messages(*"abc", answer)} for answer in ("yes", "no")]
    )
    loader = get_raw_dataset(path, "cache", 1, -1)
    rows = loader.get_train_data()
    assert (len(rows), loader.get_eval_data()) == (2, None)
    assert (loader.get_prompt_and_chosen(rows[0]), loader.get_prompt_and_rejected(rows[0])) == (MARKED + " yes", None)
    tokenizer = tokenizer_of("gpt2")
    assert len(create_prompt_dataset(loader, 1, tokenizer=tokenizer)[0]) == 2
    loader.raw_datasets["train"] = rows[1:]
    (row,) = create_prompt_dataset(loader, 1, tokenizer=tokenizer)[0]
    assert tokenizer.decode(row["input_ids"][:-1]) == MARKED + " no"
