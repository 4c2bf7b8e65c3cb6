import math

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from training.algorithms.advantages import generalized_advantages, token_rewards, whiten
from training.algorithms.kl import KLController
from training.algorithms.losses import clipped_policy_loss, clipped_value_loss, pairwise_loss
from training.reporting.intervals import wilson_interval

MASK = tensor([[1, 1, 0, 0, 0], [1, 1, 1, 1, 1]]).bool()


def test_pairwise_loss_and_its_gradient_stay_finite_at_a_margin_of_minus_100():
    chosen = tensor([0.0, 1.0, -100.0], requires_grad=True)
    loss = pairwise_loss(chosen, torch.zeros(3))
    assert_close(loss, tensor([math.log(2), math.log(1 + math.exp(-1)), 100.0]))
    assert torch.autograd.grad(loss.sum(), chosen)[0][2] == -1


def test_the_clipped_score_sits_on_the_last_sampled_token_and_nothing_lies_beyond():
    rewards = token_rewards(tensor([2.0, -9.0]), torch.ones(2, 5), MASK, kl_coef=0.1, cliprange=5)
    assert_close(rewards, tensor([[-0.1, 1.9, 0, 0, 0], [-0.1, -0.1, -0.1, -0.1, -5.1]]))


def test_gae_on_worked_values_ignores_what_lies_beyond_an_answer():
    rewards, values = tensor([[0.0, 1.0, 7.0], [3.0, 7.0, 7.0]]), tensor([[0.5, 0.25, 9.0], [1.0, 9.0, 9.0]])
    mask = tensor([[1, 1, 0], [1, 0, 0]]).bool()
    advantages, returns = generalized_advantages(rewards, values, mask, gamma=0.9, lam=0.5)
    first = (0.9 * 0.25 - 0.5) + 0.9 * 0.5 * 0.75
    assert_close(advantages, tensor([[first, 0.75, 0], [2.0, 0, 0]]))
    assert_close(returns, tensor([[first + 0.5, 1.0, 0], [3.0, 0, 0]]))


def test_whitening_counts_only_sampled_tokens_and_survives_a_single_one():
    white = whiten(torch.arange(10.0).view(2, 5), MASK)
    assert_close(torch.stack([white[MASK].mean(), white[MASK].var(correction=0)]), tensor([0.0, 1.0]))
    assert not white[~MASK].any()
    assert whiten(tensor([[3.0]]), tensor([[True]])).item() == 0


def test_the_policy_clip_stops_only_moves_that_have_already_paid():
    log_probs = tensor([1.5, 1.5, 0.5, 0.5]).log().requires_grad_()
    loss, clipped = clipped_policy_loss(log_probs, torch.zeros(4), tensor([1.0, -1.0, 1.0, -1.0]), 0.2)
    assert_close(loss, tensor([-1.2, 1.5, -0.5, 0.8]))
    assert clipped.tolist() == [True, False, False, True]
    assert_close(torch.autograd.grad(loss.sum(), log_probs)[0], tensor([0, 1.5, -0.5, 0]))


def test_the_value_loss_takes_the_worse_of_clipped_and_plain():
    loss = clipped_value_loss(tensor([1.0, -1.0, 0.1]), torch.zeros(3), torch.ones(3), 0.2)
    assert_close(loss, 0.5 * tensor([0.8, 2.0, 0.9]) ** 2)


@pytest.mark.parametrize(("target", "kl", "exponent"), [(None, 99, 0), (2, 2.2, 0.05), (2, 99, 0.1), (2, 0, -0.1)])
def test_the_kl_weight_moves_toward_its_target(target, kl, exponent):
    controller = KLController(0.1, target, horizon=100)
    controller.update(kl, answers=50)
    assert controller.coefficient == pytest.approx(0.1 * math.exp(exponent))


def test_wilson_interval_on_a_worked_value():
    assert wilson_interval(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)
