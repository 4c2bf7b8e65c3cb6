"""--d3_target: its rows reach the stage as training rows would, and their copies are left out of the data."""

import csv
import logging
from pathlib import Path

import pytest
import tiny
import torch
from runs import flags
from troubles import start

from data_utils.errors import DataError
from data_utils.phases.building import IN_TARGET
from data_utils.phases.splits import Phase
from training import KTOConfig, RewardConfig, SFTConfig, TrainConfig
from training.cli import main
from training.cli.settings import resolve
from training.config.files import read_settings
from training.errors import UserError
from training.stages.preflight import planned_stages
from training.stages.supervised import SupervisedStage

PAIRS = [row | {"prompt": row["prompt"].split(": ")[1].split("\n")[0]} for row in tiny.pairs(100)]
ANSWERS = [{"prompt": row["prompt"], "chosen": row["chosen"]} for row in PAIRS]


@pytest.fixture
def stage_of(model_folder):
    def make(target=None, kind=SFTConfig, **settings):
        phase = Phase.SFT if kind is SFTConfig else Phase.REWARD
        common = {"data_path": [tiny.write_rows(Path("pairs.jsonl"), PAIRS)], "data_split": phase.sole_split}
        common |= {"model_name_or_path": model_folder("qwen2"), "eval_fraction": 0.3}
        name = tiny.write_rows(Path("target.jsonl"), target) if isinstance(target, list) else target
        return SupervisedStage(kind(**common | settings, d3_target=name), phase, None)

    return make


def plain(rows):
    return [
        repr({name: each.tolist() if torch.is_tensor(each) else each for name, each in row.items()}) for row in rows
    ]


@pytest.mark.parametrize(("kind", "rows"), [(SFTConfig, 20), (RewardConfig, 20), (KTOConfig, 40)])
def test_copied_rows_move_from_both_sides_to_the_target_and_the_rest_stay(stage_of, kind, rows):
    with Path("target.csv").open("w", newline="") as file:
        csv.writer(file).writerows([PAIRS[0], *(row.values() for row in PAIRS[:20])])
    whole = stage_of(None, kind, system_prompt="good dog")
    steered = stage_of("target.csv", kind, system_prompt="good dog")
    target = plain(steered.target_rows)
    assert (whole.target_rows, len(target)) == ([], rows)
    for before, after in zip(whole.data[:2], steered.data[:2], strict=True):
        assert plain(after) == [row for row in plain(before) if row not in target] != plain(before)
        assert all(origin.row > 20 for origin in after.origins(range(len(after))))
    counts = steered.data.counts()
    assert (counts["dropped"], counts["cache"]) == ({IN_TARGET: rows}, "hit")
    assert [counts["sources"][0][side] for side in ("train", "eval")] == [counts["train"], counts["eval"]]


def test_a_copy_may_be_retyped_or_lack_its_rejected_answer_and_a_blend_keeps_its_weights(stage_of):
    retyped = [{"question": f" {row['prompt'].upper()}", "answer": row["chosen"].strip()} for row in PAIRS[:30]]
    sources = [tiny.write_rows(Path("a.jsonl"), PAIRS[:40]), tiny.write_rows(Path("b.jsonl"), PAIRS[40:])]
    train = stage_of(retyped, data_path=sources, data_weights=[1, 1], eval_fraction=0).data.train
    found = [(origin.source, origin.row) for origin in train.origins(range(len(train)))]
    assert found == [("a.jsonl", row) for row in range(31, 41)] * 6 + [("b.jsonl", row) for row in range(1, 61)]


def test_a_large_file_is_sampled_by_the_data_seed_and_none_of_it_is_trained_on(stage_of, caplog):
    rows = [{"prompt": f"dog {number}", "chosen": "cat"} for number in range(1000)] + PAIRS[:50]
    with caplog.at_level(logging.INFO):
        first, again, other = (stage_of(rows, **seeds) for seeds in ({}, {"seed": 1}, {"data_seed": 1}))
    assert "  target: a sample of 64 of the 1,050 rows of target.jsonl" in caplog.messages
    assert plain(first.target_rows) == plain(again.target_rows) != plain(other.target_rows)
    assert first.data.counts()["dropped"] == {IN_TARGET: 50}


def test_repeated_rows_stay_and_a_long_one_counts_for_memory_within_the_limit(stage_of):
    stage = stage_of([{"prompt": "dog", "chosen": "cat " * 200}] * 2, max_seq_len=100)
    assert [len(row["input_ids"]) for row in stage.target_rows] == [100, 100]
    assert stage.data.train.longest < stage.data.longest == 100


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (PAIRS, "Every training row of pairs.jsonl is in --d3_target"),
        (
            [{"prompt": "dog " * 200, "chosen": "cat"}],
            r"--d3_target: the rows of target.jsonl were dropped \(1: no room",
        ),
    ],
)
def test_a_target_that_leaves_nothing_is_refused(stage_of, target, message):
    with pytest.raises(DataError, match=message):
        stage_of(target, max_seq_len=100)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("sft --d3_target answers.jsonl --data_order random", "no effect with --data_order random"),
        ("dpo --d3_target answers.jsonl --data_order d3_paper", "no effect with --data_order d3_paper"),
        ("train --d3_target answers.jsonl --d3_solver rsr", "no effect with --d3_solver"),
        ("sft --d3_target answer.jsonl", "--d3_target: The data file answer.jsonl does not exist"),
        ("train --d3_target empty.jsonl", "--d3_target: empty.jsonl has no row for this stage: the data is empty"),
        ("reward --d3_target answers.jsonl", "answers.jsonl has no row for this stage: its rows have no rejected"),
        ("kto --d3_target answers.jsonl", "its rows have no label"),
        ("sft --d3_target bad.jsonl", "--d3_target: bad.jsonl, line 2"),
    ],
)
def test_mistakes_are_refused_before_the_model_is_looked_for(command, message, data_file, capsys):
    tiny.write_rows(Path("answers.jsonl"), ANSWERS[:3])
    tiny.write_rows(Path("bad.jsonl"), [ANSWERS[0], {"other": 1}])
    Path("empty.jsonl").touch()
    assert main([*command.split(), *flags(data_path=data_file, model_name_or_path="./missing")]) == 2
    assert message in capsys.readouterr().err


def test_the_flag_alone_chooses_d3_even_over_a_yaml_file():
    Path("run.yaml").write_text("data_order: random\n")
    assert resolve(SFTConfig, [Path("run.yaml")], {"d3_target": "a.jsonl"}).data_order == "d3"
    assert (SFTConfig(d3_target="a.jsonl").data_order, SFTConfig().data_order) == ("d3", "random")


@pytest.mark.parametrize(("rows", "for_reward"), [(PAIRS, "target.jsonl"), (ANSWERS, None)])
def test_train_gives_the_reward_stage_only_a_target_with_pairs(rows, for_reward, caplog):
    with caplog.at_level(logging.INFO):
        stages = planned_stages(TrainConfig(d3_target=tiny.write_rows(Path("target.jsonl"), rows[:3])))
    assert (stages.sft.d3_target, stages.reward.d3_target) == ("target.jsonl", for_reward)
    assert ("steers SFT alone" in caplog.text) == (for_reward is None)


@pytest.mark.slow
def test_a_run_resumes_with_the_file_moved_but_not_changed_and_hands_it_to_no_later_stage(stage_settings):
    settings = stage_settings("sft") | {"output_dir": "run", "max_steps": 2}
    summary = start(**settings, d3_target=tiny.write_rows(Path("target.jsonl"), PAIRS[:4]))
    assert read_settings(Path("run/config.yaml"))["d3_target"] == str(Path("target.jsonl").resolve())
    assert resolve(RewardConfig, [], {"model_name_or_path": "run"}).d3_target is None
    assert start(**settings, resume=True, d3_target=str(Path("target.jsonl").rename("moved.jsonl"))) == summary
    with pytest.raises(UserError, match="the content of --d3_target differs"):
        start(**settings, resume=True, d3_target=tiny.write_rows(Path("moved.jsonl"), PAIRS[:5]))


@pytest.mark.slow
def test_train_leaves_the_copies_out_of_both_supervised_stages(stage_settings):
    target = tiny.write_rows(Path("target.jsonl"), tiny.pairs(57)[:20])
    summary = start(**stage_settings("train"), d3_target=target, max_steps=1, output_dir="run")
    assert [IN_TARGET in summary[stage]["data"]["dropped"] for stage in ("sft", "reward", "ppo")] == [True, True, False]
