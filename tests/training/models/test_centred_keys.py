import pytest
import torch
from torch.nn import functional

from data_utils.batching import Segment
from training.models import attention
from training.models.attention import PackedAttention
from training.models.reach import Reach
from training.models.row_attention import AttentionRule

SEGMENTS = [Segment(30), Segment(40), Segment(15, 1, 25), Segment(1)]
ROWS = [range(30), range(30, 70), [*range(30, 55), *range(70, 85)], [85]]
TOKENS = 86


def by_the_formula(query, key, value, rule):
    is_seen = torch.zeros(TOKENS, TOKENS, dtype=torch.bool)
    for row in map(list, ROWS):
        for at, token in enumerate(row):
            is_seen[token, row[: at + 1][-rule.reach.size :]] = True
    key, value = (states.repeat_interleave(2, dim=1) for states in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * rule.scale
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~is_seen, -torch.inf).softmax(dim=2), value)


def in_place_of_cudas(query, key, value, query_offsets, key_offsets, *_, scale, **__):
    """PyTorch's kernel for a CPU, whose backward pass also starts from the rounded output."""
    outputs = []
    rows = (states.split(key_offsets.diff().tolist()) for states in (key, value))
    for states in zip(query.split(query_offsets.diff().tolist()), *rows, strict=True):
        q, k, v = (each.transpose(0, 1)[None] for each in states)
        mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
        output = functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


@pytest.mark.parametrize("shared", [0, 300])
@pytest.mark.parametrize(
    ("kernel", "window", "dtype", "tolerance"),
    [
        ("per_segment", 0, torch.float32, 1e-5),
        ("per_segment", 16, torch.float32, 1e-5),
        ("per_segment", 0, torch.bfloat16, 1e-2),
        ("per_segment", 16, torch.bfloat16, 1e-2),
        ("per_segment", 0, torch.float16, 2e-3),
        ("__call__", 0, torch.bfloat16, 1e-2),
        ("variable_length", 0, torch.bfloat16, 1e-2),
        ("variable_length", 0, torch.float16, 2e-3),
    ],
)
def test_a_large_part_that_a_rows_keys_share_does_not_spoil_the_gradient(
    kernel, window, dtype, tolerance, shared, monkeypatch
):
    monkeypatch.setattr(attention, "suits_flash", lambda query: True)
    monkeypatch.setattr(attention, "varlen_attn", in_place_of_cudas)
    torch.manual_seed(0)
    query, upstream = torch.randn(2, TOKENS, 4, 32).to(dtype)
    key, value = torch.randn(2, TOKENS, 2, 32).to(dtype)
    query[..., :4] = key[..., :4] = shared
    key[:30, :, :4] = -shared  # each row has its own

    def gradients(attend, dtype):
        states = [each.to(dtype, copy=True).requires_grad_() for each in (query, key, value)]
        return torch.autograd.grad(attend(*states, AttentionRule(0.2, Reach(window))), states, upstream.to(dtype))

    ours = gradients(getattr(PackedAttention(SEGMENTS, torch.device("cpu")), kernel), dtype)
    for found, expected in zip(ours, gradients(by_the_formula, torch.float64), strict=True):
        assert (found - expected).norm() < tolerance * expected.norm()
