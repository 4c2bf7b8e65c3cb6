"""`--dedup` on the training commands, and its schedule."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from texts import WORDS, prose, read, text, write

from data_utils import create_prompt_dataset
from data_utils.phases.dedup_schedule import DedupSchedule
from training.cli import main
from training.cli.settings import resolve
from training.config.commands import RewardConfig


@pytest.fixture
def phase(tokenizer_of):
    tokenizer = tokenizer_of("llama")

    def build(path, number, split="1,1,1", **options):
        sides = create_prompt_dataset(-1, path, split, None, number, 1, tokenizer, 4000, eval_fraction=0.3, **options)
        key = ("input_ids", "chosen", "prompt")[number - 1]
        return [[tokenizer.decode(row[key], skip_special_tokens=True) for row in side] for side in sides], sides[
            0
        ].report

    return build


def row(topic, answer, ending=""):
    return {
        "prompt": f"{text(topic, 30)} {ending}",
        "chosen": text(f"good{answer}", 9),
        "rejected": text(f"bad{answer}", 9),
    }


def topics_of(texts):
    return {topic for topic in range(60) if any(text(topic, 30) in each for each in texts)}


def test_near_copies_of_a_prompt_stay_on_one_side_of_one_phase(phase):
    path = write("in.jsonl", [row(topic, f"{topic}/{at}", WORDS[at]) for topic in range(30) for at in range(3)])
    for dedup in (False, True):
        sides = [side for number in (1, 2, 3) for side in phase(path, number, dedup=dedup)[0]]
        assert sum(map(len, sides)) == 90
        assert (sum(len(topics_of(side)) for side in sides) == 30) == dedup


def test_duplicates_go_before_the_split_and_are_part_of_the_cache_key(phase):
    path = write("in.jsonl", [row(topic, topic, ending) for ending in ("", "", "too") for topic in range(20)])
    settings = [{}, {"dedup": True}, {"dedup": True, "dedup_layers": "url"}, {"dedup": True}]
    results = [phase(path, 1, "1,0,0", **each) for each in settings]
    assert [(sum(map(len, sides)), report.was_cached) for sides, report in results] == [
        (60, False),
        (20, False),
        (40, False),
        (20, True),
    ]
    assert results[1][1].dropped == {"duplicate (url layer)": 20, "duplicate (document layer)": 20}


def test_near_copies_of_an_eval_split_leave_training(phase):
    Path("set").mkdir()
    write("set/train.jsonl", [row(topic, topic, "too") for topic in range(10)])
    write("set/test.jsonl", [row(topic, "other") for topic in range(3)])
    (train, held_out), _ = phase("set", 1, "1,0,0", dedup=True)
    assert (topics_of(train), topics_of(held_out)) == (set(range(3, 10)), {0, 1, 2})


def test_an_sft_only_source_moves_no_other_prompt(phase):
    path = write("in.jsonl", [row(topic, topic) for topic in range(30)])
    extra = write("extra.jsonl", [row(topic, "other", "too") for topic in range(40)])
    alone, together = (phase(path, 1, dedup=True, **options)[0] for options in ({}, {"sft_only_data_path": extra}))
    assert [topics_of(side) - set(range(30, 40)) for side in together] == list(map(topics_of, alone))
    assert topics_of(together[0] + together[1]) >= set(range(30, 40))


def test_plain_text_is_trained_on_without_its_repeated_passages(phase):
    path = write("in.jsonl", [f"{prose(number, 9)} {prose('shared', 6)}" for number in range(5)])
    (train, held_out), report = phase(path, 1, "1,0,0", dedup=True)
    assert sum(prose("shared", 6) in each for each in train + held_out) == 1
    assert report.cut == {"repeated passages removed (--dedup)": 4}


def test_the_schedule_spends_its_budget_on_duplicates_alone():
    # 200 rows with two duplicates each, then 100 with none. The last of a cluster is its best.
    clusters = np.concatenate([np.tile(np.arange(200), 3), np.arange(600, 700)])
    scores = np.concatenate([np.zeros(200), np.full(200, 1.0), np.linspace(0.8, 0.9, 200), np.zeros(100)])
    schedule = DedupSchedule(
        {"sample": np.arange(700), "cluster": clusters, "quality": np.arange(700), "score": scores}, 0
    )
    early, middle, late = map(schedule.allowed, (0.05, 0.5, 0.9))
    assert [(~each[scores > 0]).mean() for each in (early, middle)] == [0.525, 0.675]
    assert early[scores == 0].all() & middle[scores == 0].all() & (not early[scores == 1].any())
    assert np.flatnonzero(late).tolist() == list(range(400, 700))

    seen = Counter(index for batch in schedule.batches(8, 2, None) for index in batch)
    assert {seen[index] for index in range(600, 700)} == {2}
    steps = list(schedule.batches(8, None, 200))
    assert len(steps) == 200
    assert late[np.concatenate(steps[160:])].all()
    assert not late[np.concatenate(steps[:160])].all()


@pytest.mark.slow
def test_sft_trains_on_the_schedule_and_the_next_stage_follows_on(model_folder, capsys):
    path = write("in.jsonl", [row(topic, topic) for _ in range(4) for topic in range(20)])
    flags = [
        "--data_path",
        path,
        "--model_name_or_path",
        str(model_folder("llama")),
        "--data_split",
        "3,1,0",
        "--dedup",
    ]
    steps = []
    for name, more in (("strict", []), ("scheduled", ["--dedup_schedule"])):
        assert main(["sft", *flags, "--per_device_train_batch_size", "1", "--output_dir", name, *more]) == 0
        summary = json.loads(Path(name, "summary.json").read_text())
        steps.append(sum("loss" in line for line in read(f"{name}/metrics.jsonl")))
    assert steps[0] < steps[1] == summary["steps"] < summary["data"]["train"] == 4 * steps[0]
    assert "Duplicates among 80 rows, by layer: url 60" in capsys.readouterr().out
    assert resolve(RewardConfig, [], {"model_name_or_path": "scheduled"}).dedup
    assert main(["prepare", "--clear_caches"]) == 0
    assert "Removed 4 caches" in capsys.readouterr().out  # the scan, the verdicts and two phases


@pytest.mark.parametrize(
    "flags", [["--dedup_schedule"], ["--dedup_layers", "url"], ["--dedup", "--dedup_encoder", "x"]]
)
def test_a_setting_without_effect_is_refused(flags, capsys):
    assert main(["sft", *flags]) == 2
    assert "has no effect" in capsys.readouterr().err
