import json
import logging
import shlex
from pathlib import Path

import pytest
import tiny
import torch
from reading import WRITERS, said
from runs import assert_equal_but_for_rounding, assert_identical, flags, launch, metrics, steps
from troubles import start

from data_utils.phases.splits import Phase
from training import KTOConfig, SFTConfig
from training.algorithms.preferences import KTOWeights
from training.cli import main
from training.stages.supervised import SupervisedStage
from training.trainer.kto import partners


def labelled(count, yes=True, no=False):
    return [
        {"prompt": pair["prompt"], "completion": pair[side], "label": label}
        for pair in tiny.pairs(count)
        for side, label in (("chosen", yes), ("rejected", no))
    ]


@pytest.fixture
def data_of(model_folder):
    def opened(rows, name="lines.jsonl", kind=KTOConfig, **settings):
        WRITERS[name](Path(name), rows)
        config = kind(model_name_or_path=model_folder("qwen2"), data_path=[name], **{"eval_fraction": 0} | settings)
        stage = (Phase.REWARD, None, "kto") if kind is KTOConfig else (Phase.SFT, None)
        return SupervisedStage(config, *stage).data

    return opened


def listed(rows):
    return [(tuple(row["prompt"].tolist()), tuple(row["answer"].tolist()), row["label"]) for row in rows]


def test_every_form_of_the_same_answers_gives_the_same_rows(data_of):
    expected = listed(data_of(labelled(4)).train)
    assert [label for *_, label in expected] == [True, False] * 4
    asked = [(row["prompt"].split(": ")[1].split("\n")[0], row["completion"][1:], row["label"]) for row in labelled(4)]
    chats = [([said("user", question)], [said("assistant", answer)], label) for question, answer, label in asked]
    for rows, options in [
        (tiny.pairs(4), {}),
        ([{"prompt": prompt, "completion": answer, "label": label} for prompt, answer, label in chats], {}),
        ([{"messages": prompt + answer, "kto_tag": label} for prompt, answer, label in chats], {}),
        ([{"Q": q, "A": a, "Vote": v} for q, a, v in asked], {"data_columns": ["prompt=Q", "answer=A", "label=Vote"]}),
        (labelled(4, "TRUE ", "False"), {"name": "semicolon.csv"}),
        (labelled(4, "Good", "bad"), {"name": "comma.csv"}),
        (labelled(4, 1, 0), {"name": "book.xlsx"}),
        (labelled(4), {"name": "book.xlsx"}),
    ]:
        assert listed(data_of(rows, **options).train) == expected


def test_what_cannot_be_used_is_counted_and_a_cut_answer_has_no_stop_token(data_of, tokenizer_of):
    pair = {"prompt": "cat", "response_a": "red", "response_b": "blue"}
    rows = [{"prompt": "dog", "completion": "red " * 50, "label": False}, pair | {"winner": "tie (bothbad)"}]
    rows += [pair | {"winner": "tie"}, {"prompt": "bird", "completion": "red"}, {"prompt": "tree", "chosen": "red"}]
    rows += [rows[0] | change for change in ({"label": ""}, {"completion": " "}, {"weight": 0}, {"prompt": "a " * 50})]
    train = data_of(rows, max_seq_len=32).train
    assert [row["label"] for row in train] == [False] * 3
    assert train.report.dropped == {
        "the scores are tied": 1,
        "no label": 3,
        "no answer": 1,
        "the answer is marked as unwanted": 1,
        "no room for the answer within --max_seq_len": 1,
    }
    stop = tokenizer_of("qwen2").convert_tokens_to_ids("<|im_end|>")
    assert [stop in row["answer"] for row in train] == [False, True, True]


@pytest.mark.slow
def test_all_answers_to_a_prompt_survive_deduplication_on_one_side_and_sft_learns_only_the_good(data_of):
    story = " ".join(tiny.WORDS * 3)
    answers = [("It is red.", True), ("It is red.", False), ("It is blue.", True), ("No idea.", False)]
    rows = [
        {
            "prompt": f"{story} {pair['prompt'].split(': ')[1][:-12]}: what is {number}?",
            "completion": answer,
            "label": label,
        }
        for number, pair in enumerate(tiny.pairs(10))
        for answer, label in answers
    ]
    data = data_of(rows + rows[:1], dedup=True, eval_fraction=0.3)
    train, held_out = map(listed, data[:2])
    assert len({*train, *held_out}) == len(train + held_out) == 40
    assert held_out
    assert not {row[0] for row in train} & {row[0] for row in held_out}
    assert sum(data.train.report.dropped.values()) == 1
    taught = data_of(rows, kind=SFTConfig).train
    assert (len(taught), taught.report.dropped) == (20, {"the answer is marked as unwanted": 20})


@pytest.mark.parametrize(
    ("command", "rows", "message"),
    [
        ("kto", labelled(3, "yes", "maybe"), 'line 2: "label" should say whether the answer is desirable'),
        ("kto", labelled(3, None, None), "no label and no rejected answer"),
        ("dpo", labelled(3), "which d3rlhf kto trains on"),
        ("kto --undesirable_weight 2", labelled(3, 1, 1), "--undesirable_weight has no effect"),
    ],
)
def test_data_that_does_not_fit_is_refused(command, rows, message, model_folder, capsys):
    given = flags(model_name_or_path=model_folder("gpt2"), data_path=tiny.write_rows(Path("rows.jsonl"), rows))
    assert main([*command.split(), *given]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rows", "expected"), [((50, 50), (1, 1)), ((60, 50), (1, 1)), ((10, 90), (9, 1)), ((80, 20), (1, 3))]
)
def test_the_rarer_label_is_weighted_into_the_papers_range(rows, expected):
    assert KTOWeights.balancing(*rows) == pytest.approx(expected)
    assert KTOWeights().balance(*rows) == (expected == (1, 1))


def test_weights_balance_the_labels_unless_one_is_given(stage_settings, caplog):
    rows = [row for at, row in enumerate(labelled(8)) if at < 4 or not row["label"]]
    settings = stage_settings("kto") | {"data_path": tiny.write_rows(Path("rows.jsonl"), rows), "data_split": None}
    settings |= {"eval_fraction": 0, "per_device_train_batch_size": 10}
    summary = start(**settings, output_dir="run")
    assert (summary["desirable_rows"], summary["desirable_weight"], summary["undesirable_weight"]) == (2, 4, 1)
    assert steps("run")[0]["loss"] == pytest.approx((2 * 4 + 8) / 10 / 2)
    with caplog.at_level(logging.WARNING):
        assert start(**settings, output_dir="given", undesirable_weight=2)["desirable_weight"] == 1
    assert "they would be 4 and 1" in caplog.text


def test_a_row_keeps_its_first_partner_and_a_lone_row_is_not_its_own():
    assert partners([[2, 0, 3], [1], [0, 1, 2]], 5, 2, 0) == [2, 3, 3, 0, -1, 6, 5]


@pytest.fixture
def settings(stage_settings):
    """With this weight all answers gain, so that the KL is above 0."""
    return stage_settings("kto") | {"desirable_weight": 10, "num_train_epochs": 2, "eval_fraction": 0.3}


@pytest.mark.slow
def test_it_learns_and_no_loss_depends_on_passes_or_ranks(settings, stage_settings, tmp_path):
    runs = {name: stage_settings("dpo") | {"loss_type": name, "max_steps": 3} for name in ("ipo", "simpo", "orpo")}
    runs["kto"] = settings | {
        "per_device_train_batch_size": 6,
        "data_order": "d3",
        "d3_window": 3,
    }  # the last has 2 rows
    jobs = []
    for name, run in runs.items():
        summary = start(**run, output_dir=name)
        cut = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": run["per_device_train_batch_size"] // 2}
        cut |= {"zero_stage": 3, "per_device_eval_batch_size": 1, "data_output_path": "cache"}
        jobs.append(run | cut | {"output_dir": f"{name}-cut"})
    launch(tmp_path, {"runs": jobs, "logits_per_chunk": 1000})
    for name in runs:
        assert_equal_but_for_rounding(f"{name}-cut", name)
    assert max(line["kl"] for line in steps("kto")) > 0.1
    assert (summary["before"]["eval_accuracy"], summary["before"]["eval_pair_accuracy"]) == (0.5, 0.5)
    assert summary["after"]["eval_pair_accuracy"] > 0.8


@pytest.mark.slow
def test_a_resumed_run_is_the_unbroken_one_without_its_cache(settings):
    settings |= {"d3_solver": "balanced", "d3_window": 3, "dtype": "bf16", "lora_dim": 2, "max_steps": 6}
    start(**settings, output_dir="unbroken")
    start(**settings, output_dir="run", troubles={"signalled": ("SIGTERM", "pause", 3)}, may_stop=True)
    assert "step-000002" in Path("run.stopped0").read_text()
    start(**settings | {"data_output_path": "empty"}, output_dir="run", resume=True)
    assert_identical("run", "unbroken")


def test_in_bf16_a_model_that_has_not_moved_is_level_with_its_reference(settings):
    start(**settings | {"learning_rate": 0, "max_steps": 3}, dtype="bf16", output_dir="run")
    assert {value for line in metrics("run") for key, value in line.items() if key.endswith(("reward", "kl"))} == {0}


def test_a_mismatched_row_keeps_within_the_models_positions(model_folder):
    rows = [{"prompt": "cat " * 220, "completion": "red", "label": 1}, {"prompt": "a", "completion": "red " * 220}]
    path = tiny.write_rows(Path("rows.jsonl"), [rows[0], rows[1] | {"label": 0}])
    summary = start("kto", model_name_or_path=model_folder("gpt2"), data_path=path, eval_fraction=0, max_seq_len=999)
    assert summary["data"]["train"] == 2
    assert torch.tensor(steps("output/kto")[0]["kl"]).isfinite()


@pytest.mark.slow
def test_the_command_follows_on_from_sft_and_the_others_follow_it(model_folder, capsys):
    path = tiny.write_rows(Path("rows.jsonl"), labelled(30))
    assert main(["sft", *flags(model_name_or_path=model_folder("gpt2"), data_path=path, max_steps=1)]) == 0
    assert main(["kto", "--max_steps", "2", "--lora_dim", "2", "--only_optimize_lora"]) == 0
    assert shlex.split(capsys.readouterr().out.rpartition("Next: ")[2])[1::2] == ["chat", "output/kto"]
    summary = json.loads(Path("output/kto/summary.json").read_text())
    assert (summary["stage"], summary["data"]["train"], summary["data"]["eval"]) == ("kto", 54, 6)
    assert "held-out accuracy" in Path("output/kto/report.html").read_text()
    assert main(["export", "output/kto", "--output", "merged"]) == 0
    assert "## Stage 2: KTO" in Path("merged/README.md").read_text()
    Path("judge.py").write_text("def short(completions, **_):\n    return [-len(text) for text in completions]\n")
    assert main(["eval", "output/kto", "--reward_function", "judge.py:short", "--max_answer_seq_len", "2"]) == 0
    assert "3 held-out prompts" in capsys.readouterr().out
