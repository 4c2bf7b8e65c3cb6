import math
from pathlib import Path

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from training.algorithms.kl import KLController
from training.algorithms.losses import PolicyInputs, clipped_policy_loss, clipped_value_loss
from training.algorithms.preferences import pairwise_loss
from training.algorithms.tables import POLICY_LOSSES


def test_pairwise_loss_and_its_gradient_stay_finite_at_a_margin_of_minus_100():
    chosen = tensor([0.0, 1.0, -100.0], requires_grad=True)
    loss = pairwise_loss(chosen, torch.zeros(3))
    assert_close(loss, tensor([math.log(2), math.log(1 + math.exp(-1)), 100.0]))
    assert torch.autograd.grad(loss.sum(), chosen)[0][2] == -1


def test_the_policy_clip_stops_only_moves_that_have_already_paid():
    log_probs = tensor([1.5, 1.5, 0.5, 0.5]).log().requires_grad_()
    inputs = PolicyInputs(log_probs, torch.zeros(4), tensor([1.0, -1.0, 1.0, -1.0]), torch.ones(4).bool(), 0.2, 0.2)
    loss, clipped = clipped_policy_loss(inputs)
    assert_close(loss, tensor([-1.2, 1.5, -0.5, 0.8]))
    assert clipped.tolist() == [True, False, False, True]
    assert_close(torch.autograd.grad(loss.sum(), log_probs)[0], tensor([0, 1.5, -0.5, 0]))


@pytest.mark.parametrize("name", POLICY_LOSSES)
def test_a_policy_loss_couples_no_more_tokens_than_its_entry_says(name):
    torch.manual_seed(0)
    mask = torch.rand(3, 6) < 0.7
    log_probs, old, advantages = (0.1 * torch.randn(3, 3, 6)).where(mask, 0)

    def slopes(log_probs):
        leaf = log_probs.clone().requires_grad_()
        losses = POLICY_LOSSES[name].function(PolicyInputs(leaf, old, advantages, mask, 0.2, 0.28))
        return torch.autograd.grad((losses.loss * mask).sum(), leaf)[0]

    for episode, token in mask.nonzero():
        moved = log_probs.clone()
        moved[episode, token] += 0.05
        changed = slopes(moved) != slopes(log_probs)
        changed[(episode, token) if POLICY_LOSSES[name].per_token else episode] = False
        assert not changed[mask].any()


def test_the_value_loss_takes_the_worse_of_clipped_and_plain():
    loss = clipped_value_loss(tensor([1.0, -1.0, 0.1]), torch.zeros(3), torch.ones(3), 0.2)
    assert_close(loss, 0.5 * tensor([0.8, 2.0, 0.9]) ** 2)


@pytest.mark.parametrize(("target", "kl", "exponent"), [(None, 99, 0), (2, 2.2, 0.05), (2, 99, 0.1), (2, 0, -0.1)])
def test_the_kl_weight_moves_toward_its_target(target, kl, exponent):
    controller = KLController(0.1, target, horizon=100)
    controller.update(kl, answers=50)
    assert controller.coefficient == pytest.approx(0.1 * math.exp(exponent))


def test_the_example_of_a_new_loss_has_the_policy_gradient_at_a_ratio_of_1():
    page = (Path(__file__).parents[3] / "docs/architecture.md").read_text()
    names = {}
    exec(page.partition("## Add a loss")[2].split("```")[1].removeprefix("python"), names)
    leaf, advantages = torch.zeros(1, 2, requires_grad=True), tensor([[2.0, -1.0]])
    losses = names["sapo_loss"](PolicyInputs(leaf, leaf.detach(), advantages, torch.ones(1, 2).bool(), 0.2, 0.2))
    assert_close(torch.autograd.grad(losses.loss.sum(), leaf)[0], -advantages)
