"""A mixture of experts: its load-balancing loss is Transformers' own on the whole step, however that is cut."""

import json
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import architectures
import pytest
import tiny
import torch
import transformers
from runs import assert_equal_but_for_rounding, assert_identical, launch, steps, weights
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from troubles import start

from training.models import self_check
from training.models.router import Routers
from training.trainer import step

WITH_A_LOSS = ["qwen3_moe", "mixtral", "gpt_oss", "qwen3_5_moe"]
COEFFICIENT = 10.0


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """Of one step of six rows in one pass. Other keywords are the config's."""
    folder = tmp_path_factory.mktemp("experts")
    rows = [row | {"chosen": " cat" * (1 + index % 5)} for index, row in enumerate(tiny.pairs(13))]
    common = {"data_path": [tiny.write_rows(folder / "pairs.jsonl", rows)], "data_output_path": str(folder / "cache")}
    common |= {"max_steps": 1, "eval_fraction": 0, "max_grad_norm": 0}

    @cache
    def model(family, **config):
        return architectures.save_model(family, tmp_path_factory.mktemp(family), **config)

    def of(stage, family="qwen3_moe", **config):
        path = model(family, **({"router_aux_loss_coef": COEFFICIENT} | config))
        own = {"model_name_or_path": path, "learning_rate": 1e-3, "per_device_train_batch_size": 6}
        if stage == "ppo":
            own = {"actor_model_name_or_path": path, "max_answer_seq_len": 5}
            own |= {"per_device_generation_batch_size": 6, "per_device_training_batch_size": 6}
            own |= {"reward_function": [f"{folder / 'reward.py'}:reward"]}
        split = {"sft": "1,0,0", "ppo": "0,0,1"}.get(stage, "0,1,0")
        return {"stage": stage, "data_split": split, "output_dir": "run"} | common | own

    (folder / "reward.py").write_text("def reward(completions, **_):\n    return [len(each) for each in completions]\n")
    return of


def cut(size, passes):
    return {"per_device_train_batch_size": size, "gradient_accumulation_steps": passes}


def loads(folder):
    return [json.loads(line) for line in Path(folder, "expert_load.jsonl").read_text().splitlines()]


def padded():
    return mock.patch.object(self_check, "_obstacle", return_value="the test says so")


@contextmanager
def watching():
    """By trained model: the sequences of its step, and the part of its gradient that the routers' loss adds."""
    seen = {}
    with_routers = step._accumulate_with_routers

    def gradient(model):
        parameters = model.model.transformer.named_parameters()
        return {name: each.grad.clone() for name, each in parameters if each.requires_grad}

    def both_ways(model, routers, objective, rows, size, observer):
        means = with_routers(model, routers, objective, rows, size, observer)
        step.accumulate_alone(model, objective, rows, size, coefficient=-1)
        sequences = [ids for row in rows for ids in objective.sequences(row)]
        seen[model.name] = sequences, gradient(model)
        return means

    with mock.patch.object(step, "_accumulate_with_routers", both_ways):
        yield seen


def plain_pass(family, folder, sequences):
    """Transformers' own, padded. Returns the model, its output, and the load of its experts modules."""
    model = architectures.load_plain(family, folder)
    mask = pad_sequence([torch.ones_like(ids) for ids in sequences], batch_first=True)
    load = []

    def count(experts, inputs):
        load.append(inputs[1][mask.flatten() == 1].flatten().bincount(minlength=experts.num_experts).tolist())

    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(count)
    output = model(input_ids=pad_sequence(sequences, batch_first=True), attention_mask=mask, output_router_logits=True)
    return model, output, load


def assert_as_in_transformers(family, folder, sequences, gradient, loss, load):
    model, output, expected_load = plain_pass(family, folder, sequences)
    (COEFFICIENT * output.aux_loss).backward()
    assert loss == pytest.approx(output.aux_loss.item(), rel=1e-5)
    assert load["load"] == expected_load
    expected = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    assert max(each.abs().max() for each in expected.values()) > 0.01
    assert_close({name: gradient[name] for name in expected}, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "family", "more"),
    [
        *(("dpo", family, cut(2, 3)) for family in WITH_A_LOSS),
        ("sft", "qwen3_moe", {}),
        ("sft", "gpt_oss", cut(1, 6) | {"gradient_checkpointing": True}),
        ("reward", "mixtral", cut(3, 2)),
    ],
)
def test_the_loss_and_its_gradient_are_those_of_transformers_on_the_whole_step(stage, family, more, settings):
    given = settings(stage, family) | more
    with watching() as seen:
        start(**given)
    ((sequences, gradient),) = seen.values()
    (line,) = steps("run")
    assert_as_in_transformers(
        family, given["model_name_or_path"], sequences, gradient, line["router_aux_loss"], *loads("run")
    )


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"advantage": "grpo", "samples_per_prompt": 3}])
def test_so_are_the_actors_and_the_critics(more, settings):
    given = settings("ppo") | {"per_device_training_batch_size": 2, "gradient_accumulation_steps": 3} | more
    with watching() as seen:
        start(**given)
    (line,) = steps("run")
    assert {load["model"] for load in loads("run")} == {"actor", *([] if more else ["critic"])}
    for load in loads("run"):
        loss = line["critic_router_aux_loss" if load["model"] == "critic" else "router_aux_loss"]
        assert_as_in_transformers("qwen3_moe", given["actor_model_name_or_path"], *seen[load["model"]], loss, load)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v3", "gemma4_moe"])
def test_a_family_without_the_loss_gets_none_and_shows_the_experts_really_chosen(family, settings):
    given = settings("dpo", family) | cut(3, 2)
    with watching() as seen:
        start(**given)
    ((sequences, gradient),) = seen.values()
    assert max(each.abs().max() for each in gradient.values()) < 1e-5
    *_, expected = plain_pass(family, given["model_name_or_path"], sequences)
    (line,) = steps("run")
    (load,) = loads("run")
    assert (load["load"], load["layers"]) == (expected, [1] if family == "deepseek_v3" else [0, 1])
    imbalances = [max(layer) * len(layer) / sum(layer) for layer in expected]
    assert line["expert_imbalance"] == pytest.approx(sum(imbalances) / len(imbalances))
    assert "router_aux_loss" not in line


@pytest.mark.slow
def test_the_coefficient_evens_the_load_out_and_stays_out_of_the_reported_loss(settings):
    for name, coefficient in (("off", 0.0), ("on", COEFFICIENT)):
        given = settings("sft", router_aux_loss_coef=coefficient) | cut(8, 2)  # every step has all the rows
        start(**given | {"max_steps": 12, "output_dir": name})
    off, on = steps("off"), steps("on")
    assert on[0] | {"seconds": 0} == off[0] | {"seconds": 0}
    assert on[-1]["router_aux_loss"] < off[-1]["router_aux_loss"]
    router = next(name for name in weights("on") if name.endswith("mlp.gate.weight"))
    assert (weights("on")[router] - weights("off")[router]).abs().max() > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["sft", "reward", "ppo"])
def test_output_router_logits_changes_nothing_on_either_path_and_is_saved(stage, settings):
    alike = {"negative_weight": 0} if stage == "reward" else {}  # the padded path makes fewer
    start(**settings(stage, "mixtral") | alike | {"output_dir": "without"})
    asking = settings(stage, "mixtral", output_router_logits=True) | alike
    start(**asking)
    assert_identical("run", "without")
    with padded():
        start(**asking | {"output_dir": "padded"})
    if stage != "ppo":  # the padded path samples otherwise
        assert_equal_but_for_rounding("padded", "run")
        assert loads("padded") == loads("run")
    saved = transformers.AutoConfig.from_pretrained("padded/actor" if stage == "ppo" else "padded")
    assert (saved.output_router_logits, saved.router_aux_loss_coef) == (True, COEFFICIENT)


@pytest.mark.parametrize(("coefficient", "passes", "previews"), [(COEFFICIENT, 3, 2), (COEFFICIENT, 1, 0), (0.0, 3, 0)])
def test_only_later_passes_are_previewed_and_with_their_own_dropout(coefficient, passes, previews, settings):
    routes = {False: [], True: []}
    take = Routers.take_routes

    def taking(routers):
        routes[torch.is_grad_enabled()].append(take(routers))
        return routes[torch.is_grad_enabled()][-1]

    with mock.patch.object(Routers, "take_routes", taking):
        start(**settings("sft", router_aux_loss_coef=coefficient) | cut(2, passes) | {"dropout": 0.5})
    assert (len(routes[False]), len(routes[True])) == (previews, passes)
    assert_close(routes[False], routes[True][1 : 1 + previews], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_adapters_learn_from_it_through_a_frozen_router(settings):
    lora = {"lora_dim": 4, "only_optimize_lora": True, "max_steps": 3}
    for name, coefficient, more in (("off", 0.0, {}), ("on", COEFFICIENT, {}), ("cut", COEFFICIENT, cut(2, 3))):
        given = settings("sft", router_aux_loss_coef=coefficient) | lora | more
        start(**given | {"output_dir": name, "gradient_checkpointing": bool(more)})
    assert steps("on")[-1]["router_aux_loss"] < steps("off")[-1]["router_aux_loss"]
    assert_equal_but_for_rounding("cut", "on")


@pytest.mark.slow
def test_two_ranks_agree_with_one_though_experts_and_a_rank_are_idle(settings):
    # Of the 13 rows the last step has one, so that a rank only fills in.
    given = settings("dpo", num_experts=64) | {"max_steps": 3}
    start(**given)
    assert any(0 in layer for line in loads("run") for layer in line["load"])
    cuts = {f"zero{stage}": cut(1, 3) | {"zero_stage": stage} for stage in range(4)}
    cuts["recomputed"] = cuts["zero3"] | {"gradient_checkpointing": True}
    launch(Path(), {"runs": [given | more | {"output_dir": name} for name, more in cuts.items()]})
    for name in cuts:
        assert_equal_but_for_rounding(name, "run")
        assert loads(name) == loads("run")


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "more"), [("sft", {"dropout": 0.1}), ("ppo", {"ppo_epochs": 2})])
def test_a_resumed_run_has_the_same_load(stage, more, settings):
    given = settings(stage) | {"max_steps": 11} | more
    start(**given | {"output_dir": "whole"})
    spans = [(line["first_step"], line["last_step"]) for line in loads("whole") if line["model"] != "critic"]
    assert spans == [(1, 2), (3, 4), (5, 6), (7, 8), (9, 10), (11, 11)]
    start(**given, troubles={"signalled": ("SIGTERM", "pause", 6)}, may_stop=True)
    assert Path("run.stopped0").exists()
    start(**given, resume=True)
    assert_identical("run", "whole")
    assert "Steps 1 to 2" in Path("run/report.html").read_text()


def test_a_dense_model_has_none_of_it(stage_settings):
    start(**stage_settings("sft"), max_steps=1, output_dir="run")
    assert set(steps("run")[0]) == {"step", "loss", "skipped", "tokens", "learning_rate", "seconds"}
    assert not Path("run/expert_load.jsonl").exists()
