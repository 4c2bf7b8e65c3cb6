"""Top-p, from the sampler's draw to the gradient."""

import pytest
import torch
from plain_rl import plain_nucleus
from torch.testing import assert_close

from training.algorithms.nucleus import KnownNuclei, NucleusFinder, as_nuclei, as_words, in_nucleus
from training.errors import UserError
from training.models import heads
from training.rollout.protocol import Request, Sampling
from training.rollout.sampler import Answer, extend

LOGITS = torch.tensor([2.0, -1.0, 1.5, 0.0, 1.0, -3.0, 0.5])
REWARDS = torch.tensor([1.0, 9.0, 3.0, -9.0, 0.0, 9.0, -9.0])


def drawn(logits, count, temperature, top_p):
    answers = [
        Answer(Request(torch.zeros(1), (row,)), Sampling(1, [], temperature, top_p=top_p)) for row in range(count)
    ]
    extend(answers, logits.expand(count, -1), temperature)
    return [answer.completion() for answer in answers]


@pytest.mark.parametrize("vocabulary", [5, 64, 65, 1031, 20_000])
@pytest.mark.parametrize("top_p", [1e-9, 0.5, 0.95])
def test_a_nucleus_of_any_width_is_the_plain_one_and_survives_storage(vocabulary, top_p):
    torch.manual_seed(0)
    logits = torch.randn(4, vocabulary, dtype=torch.float64) * torch.tensor([[10], [0.1], [3], [1]])
    inside = in_nucleus(logits.exp(), top_p)
    assert inside.equal(plain_nucleus(logits, top_p))
    nuclei = as_nuclei(as_words(inside))
    assert nuclei.nbytes <= sum(8 + min(8 * int(row.sum()), vocabulary / 4) for row in inside)
    assert KnownNuclei(nuclei).outside(logits[1:3], None, slice(1, 3)).equal(~inside[1:3])


def test_a_cpu_sorts_no_vocabulary_for_a_narrow_nucleus(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "sort", None)
    assert in_nucleus(0.99 ** torch.arange(5000.0)[None], 0.9).sum() == 230


@pytest.mark.parametrize("is_reported", [True, False])
def test_the_expected_gradient_is_that_of_the_top_p_policy(is_reported, monkeypatch):
    monkeypatch.setattr(heads, "rows_per_chunk", lambda _: 700)
    count, temperature, top_p = 4000, 0.8, 0.8
    inside = plain_nucleus(LOGITS[None] / temperature, top_p)[0]
    assert inside.sum() == 3
    leaf = LOGITS.clone().requires_grad_()
    policy = (leaf / temperature).where(inside, -torch.inf).softmax(dim=0)
    (expected,) = torch.autograd.grad(policy @ REWARDS, leaf)

    completions = drawn(LOGITS, count, temperature, top_p)
    tokens = torch.cat([each.tokens for each in completions])
    assert_close(torch.cat([each.log_probs for each in completions]), policy[tokens].log())
    shares = tokens.bincount(minlength=7) / count
    assert ((shares - policy).abs() <= 4 * (policy * (1 - policy) / count).sqrt()).all()

    head = heads.LogProbHead(torch.nn.Linear(1, 7, bias=False))
    head.weight.data = LOGITS[:, None].clone()
    nuclei = [each.nuclei for each in completions]
    if not is_reported:
        finder = NucleusFinder(top_p, temperature)
        with torch.no_grad():
            head(torch.ones(count, 1), tokens, temperature, False, support=finder)
        nuclei = finder.found

    def gradient(support):
        weights = (policy.detach() / shares / count * REWARDS)[tokens]  # these take the draws' noise out
        loss = heads.SequenceLoss(lambda log_probs: log_probs @ weights, [1] * count, per_token=True)
        output = head(torch.ones(count, 1), tokens, temperature, False, loss, support)
        return torch.autograd.grad(output.loss, head.weight)[0][:, 0]

    assert_close(gradient(KnownNuclei(torch.cat(nuclei))), expected, atol=1e-4, rtol=0)
    assert (gradient(None) - expected).abs().max() > 0.05


def test_a_token_from_beyond_the_edge_joins_the_nucleus_that_is_found():
    output = heads.plain_head(LOGITS[None], torch.tensor([5]), 1, True, None, NucleusFinder(0.1, 1))
    expected = torch.distributions.Categorical(logits=LOGITS[[5, 0]])
    assert_close((output.log_probs[0], output.entropy[0]), (expected.logits[0], expected.entropy()))


def test_nothing_is_kept_at_top_p_1_and_broken_logits_are_still_noticed():
    assert drawn(LOGITS, 1, 1.0, 1.0)[0].nuclei is None
    with pytest.raises(UserError, match="no longer finite"):
        drawn(torch.full((100,), torch.nan), 1, 1.0, 0.9)
