"""The library in a plain PyTorch loop."""

import json
import re
import weakref
from itertools import islice
from typing import get_args

import peft
import pytest
import tiny
import torch
import transformers
from runs import ROOT
from torch import nn

from d3 import D3Config, D3Scheduler
from d3.config import Estimator
from d3.influence import hutchinson_diagonal
from d3.probe import Probe
from d3.sketch import signs

BALANCED = {"estimator": "layer_fisher", "solver": "balanced"}
estimators = pytest.mark.parametrize("estimator", get_args(Estimator))


class Loop:
    """Dropout and batch norm make any trace of a probe show."""

    def __init__(self, **settings):
        torch.manual_seed(0)
        self.data = torch.randn(11, 6, 3)
        self.model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Tanh(), nn.Linear(8, 1))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.05)
        self.windows = []
        config = D3Config(window=4, gamma=0.01, **settings)
        self.scheduler = D3Scheduler(
            self.model,
            self.in_parts if "fisher" in settings.values() else self.loss,
            config,
            on_window=self.windows.append,
        )

    def loss(self, index):
        batch = self.data[index]
        return (self.model(batch + 0.01 * torch.rand(1))[:, 0] - batch[:, 0]).square().mean()

    def in_parts(self, index):
        return [(self.loss(index), 1)]

    def train(self, indexes):
        seen = []
        for index in indexes:
            self.loss(index).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            seen.append(index)
        return seen


@estimators
def test_with_the_order_kept_training_equals_a_plain_run(estimator):
    plain = Loop()
    plain.train(range(11))
    probed = Loop(estimator=estimator, solver="keep")
    probed.train(probed.scheduler.reorder(range(11)))
    assert len(probed.windows) == 3
    torch.testing.assert_close(probed.model.state_dict(), plain.model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("settings", [{}, BALANCED], ids=["paper", "balanced"])
@pytest.mark.parametrize("count", [0, 1, 8, 9, 11])
def test_every_batch_comes_once_and_stays_in_its_window(settings, count):
    loop = Loop(**settings)
    for _ in range(2):
        seen = loop.train(loop.scheduler.reorder(iter(range(count))))
        assert sorted(seen) == list(range(count))
        assert [index // 4 for index in seen] == [index // 4 for index in range(count)]
    assert seen != sorted(seen) or count < 2


def test_each_window_is_probed_at_the_weights_of_its_time():
    loop = Loop(estimator="oracle")
    stream, fresh = loop.scheduler.reorder([0, 1, 2, 3] * 2), D3Scheduler(loop.model, loop.loss, loop.scheduler.config)
    loop.train(islice(stream, 4))
    assert len(loop.windows) == 1
    next(stream)
    assert (loop.windows[1].advantage == fresh.solve(range(4)).advantage).all()
    assert loop.windows[1].advantage != pytest.approx(loop.windows[0].advantage, rel=0.1)


def test_the_difference_of_gradients_is_the_hessian_product_in_a_transformer_with_dropout(model_folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder("gpt2"), attn_implementation="eager").train()
    ids = tiny.random_ids(20, 0)[None]
    probe = Probe(model, lambda ids: model(ids, labels=ids).loss)
    found = hutchinson_diagonal(probe, ids, probe.gradient(ids)[0], seed=3)
    generator = torch.Generator().manual_seed(3)
    vector = [signs(each.shape, generator) for each in probe.parameters]
    gradient = torch.autograd.grad(model(ids, labels=ids).loss, probe.parameters, create_graph=True)
    exact = [
        z * product for z, product in zip(vector, torch.autograd.grad(gradient, probe.parameters, vector), strict=True)
    ]
    found, exact = (torch.cat([each.flatten() for each in parts]) for parts in (found, exact))
    assert (found - exact).norm() < 0.01 * exact.norm()


def test_what_would_give_noise_is_refused():
    layer, batches = nn.Linear(3, 1), torch.randn(2, 4, 3)
    with pytest.raises(ValueError, match="per example"):
        D3Scheduler(layer, lambda batch: layer(batch).mean(), D3Config(estimator="fisher")).solve(batches)
    with pytest.raises(ValueError, match="Probe in float32"):
        D3Scheduler(layer, torch.autocast("cpu")(lambda batch: layer(batch).mean())).solve(batches)
    with pytest.raises(ValueError, match="Probe in float32"):
        D3Scheduler(layer.bfloat16(), lambda batch: layer(batch).mean()).solve(batches.bfloat16())


@pytest.mark.parametrize("settings", [{}, BALANCED, {"estimator": "oracle"}], ids=["paper", "balanced", "oracle"])
def test_a_probe_that_is_not_finite_keeps_that_windows_order(settings, caplog):
    loop = Loop(**settings)
    loop.data[5, 0, 0] = float("nan")
    seen = list(loop.scheduler.reorder(range(11)))
    assert seen[4:8] == [4, 5, 6, 7]
    assert [window.finite for window in loop.windows] == [True, False, True]
    assert caplog.text.count("not finite") == 1
    assert all(parameter.isfinite().all() for parameter in loop.model.parameters())


@pytest.mark.parametrize("stop", [0, 2, 4, 9, 11])
def test_a_restored_scheduler_finishes_the_window_and_goes_on_the_same(stop):
    unbroken = Loop()
    expected = unbroken.train(unbroken.scheduler.reorder(range(11)))
    loop = Loop()
    seen = loop.train(islice(loop.scheduler.reorder(range(11)), stop))
    restored = D3Scheduler(loop.model, loop.loss, loop.scheduler.config, on_window=loop.windows.append)
    restored.load_state_dict(json.loads(json.dumps(loop.scheduler.state_dict())))
    assert seen + loop.train(restored.reorder(range(11))) == expected
    assert [window.cost_after for window in loop.windows] == [window.cost_after for window in unbroken.windows]


def test_a_state_that_does_not_fit_is_refused():
    loop = Loop()
    next(loop.scheduler.reorder(range(11)))
    state = loop.scheduler.state_dict()
    with pytest.raises(ValueError, match="saved with sketch_dim=3500, not 7"):
        Loop(sketch_dim=7).scheduler.load_state_dict(state)
    with pytest.raises(ValueError, match="format version 2"):
        loop.scheduler.load_state_dict(state | {"format_version": 2})
    with pytest.raises(ValueError, match="had 4 batches, and now has 3"):
        next(loop.scheduler.reorder(range(3)))


@pytest.mark.parametrize("settings", [{"window": 1}, {"solver": "best"}, {"gamma": 0}, {"sketch_dim": 2.5}])
def test_a_bad_setting_is_named(settings):
    with pytest.raises(ValueError, match=f"{next(iter(settings))} must be"):
        D3Config(**settings)


@estimators
def test_no_more_than_a_few_gradients_are_alive(estimator, monkeypatch):
    loop, made, most = Loop(estimator=estimator, solver="balanced"), [], []
    gradient = Probe.gradient

    def watched(*arguments):
        result = gradient(*arguments)
        made.append(weakref.ref(result[0][0]))
        most.append(sum(each() is not None for each in made))
        return result

    monkeypatch.setattr(Probe, "gradient", watched)
    loop.scheduler.solve(range(11))
    assert len(made) >= 11
    assert max(most) <= 2


@pytest.mark.parametrize("settings", [{}, BALANCED], ids=["paper", "balanced"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_under_gradient_checkpointing_gives_the_same_matrix(settings, reentrant, model_folder):
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(model_folder("llama"))
    lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, lora_dropout=0.5)
    model, batches = peft.get_peft_model(base, lora).train(), [tiny.random_ids(12, seed)[None] for seed in range(4)]
    first, scheduler = (
        D3Scheduler(model, lambda ids: model(ids, labels=ids, use_cache=False).loss, D3Config(**settings)) for _ in "12"
    )
    plain = first.solve(batches).advantage
    base.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert abs(plain).max() > 0
    if reentrant:
        with pytest.raises(ValueError, match="use_reentrant=False"):
            scheduler.solve(batches)
    else:
        assert scheduler.solve(batches).advantage == pytest.approx(plain, rel=1e-4, abs=0)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_the_example_in_the_docs_trains():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/d3.md").read_text(), re.DOTALL)
    names = {}
    exec(example, names)
    assert names["loss"](names["batches"][0]) < 0.1
