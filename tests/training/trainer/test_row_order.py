"""--data_order d3 on rows, under DeepSpeed."""

import json
import random
from collections import Counter
from pathlib import Path

import architectures
import pytest
import tiny
import torch
from runs import assert_equal_but_for_rounding, assert_identical, launch, steps, weights
from torch.testing import assert_close
from troubles import start

from training.errors import UserError
from training.trainer.ordering import rows as ordering
from training.trainer.ordering.taps import PLACE

ROWS = 480
LORA = {"lora_dim": 4, "only_optimize_lora": True}


def pair(draw, number, words=tiny.WORDS[:10]):
    chosen, rejected = (" ".join(draw.choices(words, k=3)) for _ in range(2))
    return {"prompt": f"{draw.choice(words)} {number}", "chosen": f"{chosen} good", "rejected": f"{rejected} bad"}


def flipped(row):
    return row | {"chosen": row["rejected"], "rejected": row["chosen"]}


def digits(draw, number):
    return {
        "prompt": f"{number}",
        "chosen": "".join(draw.choices("01234", k=draw.randint(8, 12))),
        "rejected": "".join(draw.choices("56789", k=10)),
    }


def suspects(folder):
    return [json.loads(line) for line in Path(folder, "suspect_rows.jsonl").read_text().splitlines()]


def put_off(folder):
    return {line["row"] for line in suspects(folder) if line["deferred"]}


@pytest.fixture
def settings(model_folder, tmp_path):
    """Every fourth line of `noisy` is flipped, and only those of `blend` are like the target."""
    draw = random.Random(0)
    pairs = [pair(draw, number) for number in range(1, ROWS + 1)]
    files = {
        "noisy": [flipped(row) if line % 4 == 0 else row for line, row in enumerate(pairs, start=1)],
        "blend": [digits(draw, line) if line % 4 == 0 else row for line, row in enumerate(pairs[:240], start=1)],
        "target": [digits(draw, 1000 + number) for number in range(9)],
    }
    paths = {name: tiny.write_rows(tmp_path / f"{name}.jsonl", rows) for name, rows in files.items()}

    def made(stage, layout="qwen2", **changes):
        own = {"data_path": [paths["blend"]], "d3_target": paths["target"]}
        own = {"data_path": [paths["noisy"]], "data_order": "d3"} if stage == "reward" else own
        common = {"stage": stage, "model_name_or_path": model_folder(layout), "output_dir": "run", "eval_fraction": 0}
        common |= {"data_split": "1,0,0" if stage == "sft" else "0,1,0", "data_output_path": str(tmp_path / "cache")}
        return common | {"per_device_train_batch_size": 16, "learning_rate": 2e-3} | own | changes

    return made


@pytest.fixture
def trained_rows(monkeypatch):
    """For each step, the rows whose gradient it used."""
    found, step = [], ordering.RowOrder.step

    def recording(order, *arguments):
        waiting = len(order._schedule._waiting)
        metrics = step(order, *arguments)
        found.append([row for row in order._current.rows if row not in order._schedule._waiting[waiting:]])
        return metrics

    monkeypatch.setattr(ordering.RowOrder, "step", recording)
    return found


@pytest.mark.parametrize(
    ("layout", "changes"),
    [
        ("qwen2", {"num_train_epochs": 2}),
        ("gpt2", LORA | {"zero_stage": 3, "dtype": "bf16", "gradient_checkpointing": True}),
        ("bloom", {"zero_stage": 1, "reward_loss": "pairwise", "lr_scheduler_type": "constant"}),
    ],
    ids=str,
)
def test_flipped_labels_are_listed_first_and_put_off_yet_trained_once_an_epoch(layout, changes, settings, trained_rows):
    start(**settings("reward", layout, **changes))
    listed = suspects("run")
    assert sorted(line["row"] for line in listed) == list(range(1, ROWS + 1))
    assert sum(line["row"] % 4 == 0 for line in listed[: ROWS // 10]) >= 0.9 * ROWS // 10
    assert sum(row % 4 == 0 for row in put_off("run")) > 0.85 * len(put_off("run")) > 20
    for first in range(0, len(trained_rows), ROWS // 16):
        assert sorted(row for rows in trained_rows[first : first + ROWS // 16] for row in rows) == list(range(ROWS))
    totals = sum(map(Counter, steps("run")), Counter())
    assert totals["deferred"] == totals["late_rows"]


def test_a_veto_keeps_a_row_out_of_the_gradient_and_no_other(settings, monkeypatch):
    """With some rows vetoed, and then with the others, the gradients add up to the whole step's."""
    gradients = []
    adam = torch.optim.AdamW.step

    def recording(optimizer, *arguments, **options):
        gradients.append(
            torch.cat([each.grad.flatten() for group in optimizer.param_groups for each in group["params"]])
        )
        return adam(optimizer, *arguments, **options)

    monkeypatch.setattr(torch.optim.AdamW, "step", recording)
    found = []
    for places in (range(0), range(5), range(5, 16)):
        veto = lambda rows, _, places=places: torch.tensor([row[PLACE] in places for row in rows])  # noqa: E731
        monkeypatch.setattr(ordering.Vetoes, "rule", lambda *_, veto=veto: veto)
        gradients.clear()
        start(**settings("reward", max_steps=6, max_grad_norm=0, overwrite=True))
        found.append(gradients[4])  # the first step that has a rule
    assert_close(found[1] + found[2], found[0], atol=1e-5, rtol=1e-4)
    assert min(each.norm() for each in found) > 0.1 * found[0].norm()


def test_a_kind_of_row_with_a_taste_of_its_own_is_not_put_off(settings, tmp_path):
    draw = random.Random(1)
    rows = [flipped(pair(draw, at, tiny.WORDS[12:])) if at % 5 == 0 else pair(draw, at) for at in range(1, ROWS + 1)]
    start(**settings("reward", data_path=[tiny.write_rows(tmp_path / "two.jsonl", rows)]))
    assert sum(row % 5 == 0 for row in put_off("run")) < 5


def test_a_model_that_was_spared_wrong_labels_is_no_surer_than_they_allow(settings):
    summary = start(**settings("reward", eval_fraction=0.3, num_train_epochs=3, learning_rate=3e-3))
    assert put_off("run")
    assert summary["after"]["eval_loss"] < 0.65  # a quarter of flips allow 0.56, and full confidence costs over 1


@pytest.mark.parametrize(
    ("stage", "layout", "changes"),
    [
        ("sft", "qwen2", {}),
        ("sft", "bloom", {"zero_stage": 2, "dtype": "bf16"}),
        ("sft", "gpt2", LORA | {"zero_stage": 3, "gradient_checkpointing": True}),
        ("dpo", "llama", {}),
    ],
    ids=str,
)
def test_rows_unlike_the_target_are_put_off_at_no_second_pass(stage, layout, changes, settings, trained_rows):
    common = settings(stage, layout, per_device_train_batch_size=8, **changes)
    summary = start(**common)
    assert sum(row % 4 != 0 for row in put_off("run")) > 0.9 * len(put_off("run")) > 60
    assert sorted(row for rows in trained_rows for row in rows) == list(range(240))
    assert all(line["row"] % 4 == 0 for line in suspects("run")[-24:])
    assert summary["tokens"] == start(**common | {"d3_target": None, "output_dir": "plain"})["tokens"]


@pytest.mark.parametrize(
    ("stage", "layout", "changes"),
    [
        ("sft", "qwen2", {"dropout": 0.1}),
        ("sft", "qwen3_moe", {"zero_stage": 3, "dtype": "bf16"}),
        ("sft", "bloom", {}),
        ("kto", "opt", LORA | {"zero_stage": 2}),
        ("reward", "gpt2", {"zero_stage": 1}),
    ],
    ids=str,
)
def test_watching_the_passes_and_the_target_changes_no_weight(stage, layout, changes, settings, monkeypatch):
    common = settings(stage, "qwen2" if layout == "qwen3_moe" else layout, max_steps=6, **changes)
    if layout == "qwen3_moe":
        common["model_name_or_path"] = architectures.save_model(layout, "base")
    if layout == "bloom":
        monkeypatch.setattr("training.models.self_check._has_usual_head", lambda _: False)
    monkeypatch.setattr(ordering, "excess_conflict", lambda _, upcoming, *__: torch.zeros(len(upcoming)))
    monkeypatch.setattr(ordering.Vetoes, "rule", lambda *_: None)
    start(**common)
    start(**common | {"d3_target": None, "data_order": "random", "output_dir": "plain"})
    assert_close(weights("run"), weights("plain"), atol=0, rtol=0)
    assert len({line["score"] for line in suspects("run")}) > 40


def test_without_a_target_sft_moves_nothing_and_lists_loops_first(settings, tmp_path):
    draw = random.Random(2)
    rows = [{"prompt": f"{at}", "chosen": " ".join(draw.sample(tiny.WORDS, 12))} for at in range(100)]
    rows[39]["chosen"] = "cat dog " * 8
    start(
        **settings("sft", data_path=[tiny.write_rows(tmp_path / "loop.jsonl", rows)], d3_target=None, data_order="d3")
    )
    assert (suspects("run")[0]["row"], put_off("run")) == (40, set())


def test_a_target_of_good_answers_does_not_put_off_all_of_the_bad_ones(settings, tmp_path, monkeypatch):
    rows = [digits(random.Random(at), at) for at in range(1000, 1009)]
    good = [{"prompt": row["prompt"], "completion": row["chosen"], "label": True} for row in rows]
    labels, step = [], ordering.RowOrder.step

    def recording(order, own, take_step):
        labels.append([row["label"] for row in own])
        return step(order, own, take_step)

    monkeypatch.setattr(ordering.RowOrder, "step", recording)
    start(**settings("kto", d3_target=tiny.write_rows(tmp_path / "good.jsonl", good)))
    early = [label for own in labels[4:-4] for label in own]
    assert 0.4 < sum(early) / len(early) < 0.6


def test_a_target_decides_between_two_tastes_that_no_majority_could(settings, tmp_path):
    draw = random.Random(3)
    rows = [flipped(pair(draw, at)) if at % 2 else pair(draw, at) for at in range(1, ROWS + 1)]
    target = tiny.write_rows(tmp_path / "wanted.jsonl", [pair(draw, 1000 + at) for at in range(12)])
    data = [tiny.write_rows(tmp_path / "even.jsonl", rows)]
    start(**settings("reward", data_path=data, d3_target=target, dtype="fp16"), troubles={"fp16_on_any_cpu": ()})
    unwanted = sum(row % 2 for row in put_off("run"))
    assert unwanted > max(ROWS / 4, 3 * (len(put_off("run")) - unwanted))


def test_a_target_of_pairs_steers_kto(settings):
    start(**settings("kto"))
    assert sum(row % 4 != 0 for row in put_off("run")) > 0.9 * len(put_off("run")) > 40


def test_a_target_that_could_move_nothing_is_refused(settings, tmp_path):
    with pytest.raises(UserError, match="cannot move a step's only row"):
        start(**settings("sft", per_device_train_batch_size=1))
    with pytest.raises(ValueError, match="has one row for this stage"):
        start(**settings("sft", d3_target=tiny.write_rows(tmp_path / "one.jsonl", [digits(random.Random(0), 999)])))


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["sft", "reward"])
def test_a_resumed_run_is_the_unbroken_one(stage, settings):
    common = settings(stage, per_device_train_batch_size=8 if stage == "sft" else 16, eval_fraction=0.05)
    start(**common | {"output_dir": "unbroken"})
    # At the start, inside a stretch, on its edge, and among the late rows.
    for at in (1, 10, 3, 16):
        start(**common, resume=True, troubles={"signalled": ("SIGTERM", "pause", at)}, may_stop=True)
        assert not Path("run/summary.json").exists()
    start(**{name: value for name, value in common.items() if name != "data_order"}, resume=True)  # it keeps its order
    assert_identical("run", "unbroken")
    assert put_off("run")
    finished = Path("run/model.safetensors").stat().st_mtime_ns
    start(**{name: value for name, value in common.items() if name != "data_order"}, resume=True, overwrite=True)
    assert Path("run/model.safetensors").stat().st_mtime_ns == finished


@pytest.mark.slow
def test_the_order_depends_on_no_rank_pass_or_zero_stage(settings, tmp_path):
    cuts = {
        "sft": [{"zero_stage": 3, "troubles": {"no_room": []}}, {"zero_stage": 1}],
        "reward": [{"zero_stage": 2}, {"tensor_parallel_size": 2, "gradient_accumulation_steps": 4}],
    }
    runs = []
    for stage, own in cuts.items():
        common = settings(stage, max_steps=14, learning_rate=1e-3)
        start(**common | {"output_dir": stage})
        halved = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
        runs += [common | halved | cut | {"output_dir": f"{stage}{at}"} for at, cut in enumerate(own)]
    launch(tmp_path, {"runs": runs})
    for run in runs:
        assert put_off(run["output_dir"]) == put_off(run["stage"]) != set()
        assert_equal_but_for_rounding(run["output_dir"], run["stage"])
