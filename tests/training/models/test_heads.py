from types import SimpleNamespace

import pytest
import tiny
import torch
from torch.testing import assert_close

from training.models import heads

LENGTHS = [3, 1, 4, 17, 2, 5, 5]
POSITIONS = sum(LENGTHS)


def gspo(log_probs):
    """Each sequence has one clipped ratio, the geometric mean of its tokens' ratios."""
    ratios = torch.stack([(sequence + 3.6).mean().exp() for sequence in log_probs.split(LENGTHS)])
    advantages = torch.linspace(-1, 2, len(LENGTHS))
    return -torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages).sum()


def head_inputs():
    torch.manual_seed(0)
    return torch.nn.Linear(8, 30), torch.randn(POSITIONS, 8, requires_grad=True), torch.randint(30, (POSITIONS,))


@pytest.mark.parametrize(("chunk", "computed_twice"), [(1, 24), (4, 11), (8, 7), (17, 12), (25, 0), (99, 0)])
def test_a_loss_on_sequences_equals_plain_autograd_at_any_chunk_size(chunk, computed_twice, monkeypatch):
    monkeypatch.setattr(heads, "LOGITS_PER_CHUNK", chunk * 30)
    linear, hidden, targets = head_inputs()
    inputs = [hidden, *linear.parameters()]
    plain = torch.distributions.Categorical(logits=linear(hidden) / 0.7)
    expected = gspo(plain.log_prob(targets))

    sizes, product = [], heads.fp32_product
    monkeypatch.setattr(heads, "fp32_product", lambda rows, weight: sizes.append(len(rows)) or product(rows, weight))
    found = heads.LogProbHead(linear)(hidden, targets, 0.7, True, heads.SequenceLoss(gspo, LENGTHS))
    assert_close(tuple(found), (plain.log_prob(targets), plain.entropy(), expected))
    assert_close(torch.autograd.grad(0.3 * found.loss, inputs), torch.autograd.grad(0.3 * expected, inputs))
    assert max(sizes) <= chunk
    # Only a sequence in more than two chunks has logits computed again, and not those of the last two.
    assert sum(sizes) == POSITIONS + computed_twice


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("chunk", [4, 99])
def test_scaled_capped_and_shifted_logits_equal_plain_autograd(chunk, fused, monkeypatch):
    monkeypatch.setattr(heads, "LOGITS_PER_CHUNK", chunk * 30)
    linear, hidden, targets = head_inputs()
    linear.bias = None
    head = heads.LogProbHead(linear, SimpleNamespace(logits_scaling=0.5, final_logit_softcapping=2.0))
    head.lora_tokens, head.lora_rows = (
        targets[:9].unique(),
        torch.nn.Parameter(torch.randn(len(targets[:9].unique()), 8)),
    )
    logits = 2 * torch.tanh(hidden @ linear.weight.index_add(0, head.lora_tokens, head.lora_rows).T)
    assert_close(head.logits(hidden), logits)
    found = head(hidden, targets, 0.7, False, heads.SequenceLoss(gspo, LENGTHS) if fused else None)
    expected = gspo(torch.distributions.Categorical(logits=logits / 0.7).log_prob(targets))
    inputs = [hidden, linear.weight, head.lora_rows]
    loss = found.loss if fused else gspo(found.log_probs)
    assert_close(torch.autograd.grad(0.3 * loss, inputs), torch.autograd.grad(0.3 * expected, inputs))


def test_a_loss_that_is_wrongly_marked_per_token_is_refused(monkeypatch):
    monkeypatch.setattr(heads, "LOGITS_PER_CHUNK", 4 * 30)
    linear, hidden, targets = head_inputs()
    with pytest.raises(RuntimeError, match="marked per_token"):
        heads.LogProbHead(linear)(hidden, targets, 1.0, False, heads.SequenceLoss(gspo, LENGTHS, per_token=True))


def test_a_loss_that_is_not_finite_is_left_to_the_step_to_skip(monkeypatch):
    monkeypatch.setattr(heads, "LOGITS_PER_CHUNK", 4 * 30)
    linear, hidden, targets = head_inputs()
    loss = heads.SequenceLoss(lambda log_probs: (log_probs * torch.nan).sum(), LENGTHS, per_token=True)
    assert heads.LogProbHead(linear)(hidden, targets, 1.0, False, loss).loss.isnan()


def test_the_chunked_head_handles_a_bias():
    linear, hidden, targets = torch.nn.Linear(8, 30), torch.randn(5, 8, requires_grad=True), torch.arange(5)
    inputs = [hidden, *linear.parameters()]
    ours = heads.LogProbHead(linear)(hidden, targets, 1.0, False)[0].sum()
    plain = -torch.nn.functional.cross_entropy(linear(hidden), targets, reduction="sum")
    assert_close(torch.autograd.grad(ours, inputs), torch.autograd.grad(plain, inputs))


@pytest.mark.parametrize("rows", [11, 29], ids=["logits kept", "loss fused"])
@pytest.mark.parametrize("has_gradient", [False, True])
def test_a_loss_given_to_the_head_has_the_plain_gradient_for_three_matmuls(rows, has_gradient, monkeypatch):
    monkeypatch.setattr(heads, "LOGITS_PER_CHUNK", 4 * 30)
    linear, hidden, targets = torch.nn.Linear(8, 30), torch.randn(rows, 8, requires_grad=True), torch.arange(rows)
    weights, inputs, head = torch.linspace(-1, 2, rows), [hidden, *linear.parameters()], heads.LogProbHead(linear)
    plain = torch.distributions.Categorical(logits=linear(hidden) / 0.7)
    expected = (plain.log_prob(targets).exp() * weights).sum()
    gradients = list(torch.autograd.grad(0.3 * expected, inputs))
    if has_gradient:
        head.accumulates_in_place, linear.weight.grad = True, torch.ones(30, 8)
        gradients[1] += 1

    with tiny.counting_flops() as counter:
        loss = heads.SequenceLoss(lambda log_probs: (log_probs.exp() * weights).sum(), [rows], per_token=True)
        found = head(hidden, targets, 0.7, True, loss)
        (0.3 * found.loss).backward()
    assert_close(tuple(found), (plain.log_prob(targets), plain.entropy(), expected))
    assert_close([each.grad for each in inputs], gradients)
    assert counter.get_total_flops() == 3 * 2 * rows * 8 * 30


@pytest.mark.parametrize(
    ("is_trained", "rows", "matmuls"), [(True, 12, 3), (True, 13, 4), (False, 4, 2), (False, 5, 3)]
)
def test_logits_are_computed_again_beyond_a_chunk_and_the_heads_gradient(is_trained, rows, matmuls, monkeypatch):
    monkeypatch.setattr(heads, "LOGITS_PER_CHUNK", 4 * 30)
    head = heads.LogProbHead(torch.nn.Linear(8, 30).requires_grad_(is_trained))
    with tiny.counting_flops() as counter:
        head(torch.randn(rows, 8, requires_grad=True), torch.arange(rows), 1.0, False)[0].sum().backward()
    assert counter.get_total_flops() == matmuls * 2 * rows * 8 * 30
