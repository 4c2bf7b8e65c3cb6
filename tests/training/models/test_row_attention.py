import pytest
import torch

from training.models.reach import Reach
from training.models.row_attention import AttentionRule, RowAttention


@pytest.mark.parametrize("queries", [40, 15], ids=["whole", "after a shared prefix"])
@pytest.mark.parametrize("window", [0, 16])
def test_a_large_part_that_all_keys_share_does_not_spoil_the_gradient(queries, window):
    torch.manual_seed(0)
    query, upstream = torch.randn(2, 1, 4, queries, 32)
    key, value = torch.randn(2, 1, 2, 40, 32)
    query[..., :4] = 300
    key[..., :4] = 300
    places = torch.arange(40)
    distance = places[-queries:, None] - places
    is_seen = (distance >= 0) & (distance < (window or 40))

    def by_the_formula(query, key, value):
        scores = query @ key.repeat_interleave(2, dim=1).mT * 0.2
        return scores.masked_fill(~is_seen, -torch.inf).softmax(dim=3) @ value.repeat_interleave(2, dim=1)

    def gradients(attend, dtype):
        states = [each.to(dtype, copy=True).requires_grad_() for each in (query, key, value)]
        return torch.autograd.grad(attend(*states), states, upstream.to(dtype))

    ours = gradients(lambda *states: RowAttention()(*states, AttentionRule(0.2, Reach(window))), torch.float32)
    for found, expected in zip(ours, gradients(by_the_formula, torch.float64), strict=True):
        assert (found - expected).norm() < 1e-5 * expected.norm()
