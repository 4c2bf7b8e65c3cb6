import pytest
import torch
from plain_rl import advantage_inputs, plain_gae, plain_whitened
from torch import tensor
from torch.testing import assert_close

from training.algorithms.advantages import gae, gae_advantages, grpo_advantages, rloo_advantages, token_rewards, whiten
from training.algorithms.tables import ADVANTAGE_ESTIMATORS

MASK = tensor([[1, 1, 0, 0, 0], [1, 1, 1, 1, 1]]).bool()


def with_holes(seed):
    """Masks that start late, end early and have gaps, with NaN wherever they are off."""
    torch.manual_seed(seed)
    mask = torch.rand(6, 37) < torch.rand(6, 1)
    mask[torch.arange(6), torch.randint(37, (6,))] = True
    log_ratios, values = torch.randn(2, 6, 37).where(mask, torch.nan)
    settings = {"reward_baseline": 0.5, "kl_coef": 0.2, "gamma": 0.97, "lam": 0.9, "group_size": 3}
    return advantage_inputs(torch.randn(6), mask, log_ratios=log_ratios, values=values, **settings)


def test_the_clipped_score_sits_on_the_last_action_and_nothing_lies_beyond():
    mask = torch.cat([MASK, tensor([[0, 1, 0, 1, 0]]).bool()])
    inputs = advantage_inputs([2.0, -9.0, 1.0], mask, log_ratios=torch.ones(3, 5), kl_coef=0.1, cliprange_reward=5)
    expected = [[-0.1, 1.9, 0, 0, 0], [-0.1, -0.1, -0.1, -0.1, -5.1], [0, -0.1, 0, 0.9, 0]]
    assert_close(token_rewards(inputs), tensor(expected))


def test_gae_on_worked_values_ignores_what_lies_beyond_an_answer():
    values = tensor([[0.5, 0.25, 9.0], [1.0, 9.0, 9.0]])
    mask = tensor([[1, 1, 0], [1, 0, 0]]).bool()
    advantages, returns = gae(advantage_inputs([1.0, 3.0], mask, values=values, gamma=0.9, lam=0.5))
    first = (0.9 * 0.25 - 0.5) + 0.9 * 0.5 * 0.75
    assert_close(advantages, tensor([[first, 0.75, 0], [2.0, 0, 0]]))
    assert_close(returns, tensor([[first + 0.5, 1.0, 0], [3.0, 0, 0]]))


@pytest.mark.parametrize("seed", range(5))
def test_gae_steps_over_the_holes_of_a_mask(seed):
    inputs = with_holes(seed)
    rows = zip(inputs.scores, inputs.log_ratios, inputs.values, inputs.mask, strict=True)
    expected = torch.cat([plain_gae(score - 0.5, kl[on], values[on], 0.2, 0.97, 0.9) for score, kl, values, on in rows])
    assert_close(gae(inputs).advantages[inputs.mask], expected)
    assert_close(gae(inputs).returns[inputs.mask], expected + inputs.values[inputs.mask])
    assert_close(gae_advantages(inputs)[inputs.mask], plain_whitened(expected))


@pytest.mark.parametrize("name", ADVANTAGE_ESTIMATORS)
def test_no_estimator_depends_on_where_the_mask_is_on(name):
    inputs = with_holes(0)
    order = inputs.mask.byte().argsort(dim=1, descending=True, stable=True)
    closed = inputs._replace(**{key: getattr(inputs, key).gather(1, order) for key in ("mask", "log_ratios", "values")})
    estimate = ADVANTAGE_ESTIMATORS[name].function
    assert_close(estimate(inputs)[inputs.mask], estimate(closed)[closed.mask])
    assert not estimate(inputs)[~inputs.mask].any()


def test_whitening_counts_only_actions_and_survives_a_single_one():
    white = whiten(torch.arange(10.0).view(2, 5), MASK)
    assert_close(torch.stack([white[MASK].mean(), white[MASK].var(correction=0)]), tensor([0.0, 1.0]))
    assert not white[~MASK].any()
    assert whiten(tensor([[3.0]]), tensor([[True]])).item() == 0


def test_the_group_estimators_have_their_worked_values():
    rewards = [1.0, 2.0, 6.0, 0.1, 0.1, 0.1]  # the first group has a mean of 3 and a variance of 7
    inputs = advantage_inputs(rewards, torch.ones(6, 1).bool(), group_size=3)
    assert_close(grpo_advantages(inputs)[:, 0], tensor([-2, -1, 3, 0, 0, 0]) / (7**0.5 + 1e-4), atol=1e-6, rtol=0)
    assert_close(rloo_advantages(inputs)[:, 0], tensor([-3, -1.5, 4.5, 0, 0, 0]))
