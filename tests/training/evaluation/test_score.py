import json
import sys
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from runs import run

from training.cli import main

FUNCTIONS = """
def characters(completions, **_):
    print("noise")
    return [len(each) for each in completions]
def matches(completions, reference, **_): return [a == b for a, b in zip(completions, reference)]
def tokens(completion_ids, **_): return [len(each) for each in completion_ids]
def fails_late(completions, **_): return [1 / (each != "last") for each in completions]
"""
BY_LENGTH = ["--reward_function", "rewards.py:characters"]


@pytest.fixture
def score(capsys):
    Path("rewards.py").write_text(FUNCTIONS)

    def call(rows, *arguments):
        name = rows if isinstance(rows, str) else tiny.write_rows(Path("in.jsonl"), rows)
        capsys.readouterr()
        assert main(["score", name, *arguments]) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return call


def test_scores_equal_plain_transformers_and_rows_keep_their_columns_and_order(score, model_folder):
    folder = model_folder("qwen2", True)
    rows = [{"id": at, "prompt": f"red {at}", "chosen": "cat " * at + "good", "rejected": "bad"} for at in range(5)]
    scored = score(rows + rows[:1], "--reward_model_name_or_path", folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for row, line in zip(rows + rows[:1], scored, strict=True):
        for side in ("chosen", "rejected"):
            chat = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[side]}]
            text = tokenizer.apply_chat_template(chat, tokenize=False)
            with torch.no_grad():
                expected = model(**tokenizer(text, return_tensors="pt")).logits.item()
            assert line.pop(f"{side}_reward") == pytest.approx(expected, abs=1e-5)
        assert line == row


@pytest.mark.parametrize(
    ("row", "added"),
    [
        ({"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "abc"}]}, {"reward": 1}),
        ({"question": "q", "answer": "abc"}, {"reward": 3}),
        ({"prompt": "q", "completion": ""}, {"reward": 0}),
        ({"prompt": "q", "completion": "abc", "label": False}, {"reward": 3}),
        ({"text": "abcd"}, {"reward": 4}),
        (
            {"prompt": "q", "chosen": "ab", "rejected": "c", "score_chosen": 1, "score_rejected": 1},
            {"chosen_reward": 2, "rejected_reward": 1},
        ),
        (
            {"chosen": "\n\nHuman: q\n\nAssistant: ab", "rejected": "\n\nHuman: q\n\nAssistant: c"},
            {"chosen_reward": 2, "rejected_reward": 1},
        ),
    ],
)
def test_every_shape_is_scored_also_where_training_would_drop_it(row, added, score):
    assert score([row], *BY_LENGTH) == [row | added]


def test_a_folder_gives_the_rows_of_all_its_splits(score):
    Path("set").mkdir()
    for name in ("test", "train", "validation"):
        Path(f"set/{name}.csv").write_text(f"prompt;response\nq;{name}\n")
    assert [row["reward"] for row in score("set", *BY_LENGTH)] == [4, 5, 10]


def test_bad_rows_and_rows_without_an_answer_keep_their_place(score):
    Path("in.jsonl").write_text('{"prompt": "a"}\n{oops\n{"prompt": "b", "completion": "xy"}\n')
    rows = score("in.jsonl", *BY_LENGTH, "--skip_bad_rows")
    assert [row["reward"] for row in rows] == [None, None, 2]
    assert "line 2" in rows[1]["reward_error"]


def test_functions_get_columns_and_tokens_and_are_weighted(score, model_folder, tokenizer_of):
    rows = [{"prompt": "q", "completion": "red cat", "reference": each} for each in ("red cat", "dog")]
    functions = ["--reward_function", "rewards.py:matches", "rewards.py:tokens", "--reward_function_weights", "10", "2"]
    scored = score(rows, *functions, "--tokenizer_name_or_path", model_folder("gpt2"), "--length_penalty", "0.5")
    length = len(tokenizer_of("gpt2").encode("red cat")) + 1
    assert [row["reward"] for row in scored] == [10 + 1.5 * length, 1.5 * length]
    assert scored[0]["reward_parts"] == {"matches": 1, "tokens": length, "length": length}


def test_control_characters_are_written_as_escapes(score):
    row = {"prompt": "\x1b[2J\x9b\u2028", "completion": "é"}
    assert main(["score", tiny.write_rows(Path("in.jsonl"), [row]), *BY_LENGTH, "--output", "out.jsonl"]) == 0
    text = Path("out.jsonl").read_text()
    assert text.rstrip("\n").isprintable()
    assert json.loads(text) == row | {"reward": 1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in.jsonl --output kept.jsonl", "pass --overwrite"),
        ("in.jsonl --output in.jsonl --overwrite", "would replace an input"),
        ("in.jsonl --output out.csv", "must end in .jsonl"),
        ("in.jsonl --output kept.jsonl --overwrite --reward_function rewards.py:fails_late", "ZeroDivisionError"),
        ("in.jsonl --score_column id", 'has a column "id" already'),
        ("in.jsonl --length_penalty 1", "--tokenizer_name_or_path"),
        ("in.jsonl --reward_function rewards.py:tokens", "takes completion_ids"),
        ("in.jsonl --missing_eos_penalty 1", "has no effect"),
        ("in.jsonl --reward_model_weight 2", "has no effect"),
        ("in.jsonl --json", "Add --output or --audit"),
        ("in.jsonl --audit", "--audit needs pairs"),
        ("in.jsonl --data_columns chosen=", "No row has an answer"),
        ("kept.jsonl", "--skip_bad_rows"),
        ("", "Name the file to score"),
    ],
)
def test_a_mistake_gives_one_message_and_loses_nothing(arguments, message, score, capsys):
    rows = [{"id": at, "prompt": "q", "completion": "a" if at < 299 else "last"} for at in range(300)]
    tiny.write_rows(Path("in.jsonl"), rows)
    Path("kept.jsonl").write_text('{"prompt": "a"}\n{oops\n')
    before = {path: path.read_bytes() for path in Path().glob("*.jsonl*")}
    assert main(["score", *arguments.split(), *BY_LENGTH]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert {path: path.read_bytes() for path in Path().glob("*.jsonl*")} == before


def test_bad_arguments_are_refused_before_a_heavy_library_is_imported(tmp_path):
    program = (
        "import sys; from training.cli import main; "
        "print([main([each]) for each in ('eval', 'score')], main(['chat', '--top_p', '2']), "
        "{'torch', 'numpy'} & set(sys.modules))"
    )
    assert run([sys.executable, "-c", program], tmp_path)[0] == "[2, 2] 2 set()\n"
