import pytest
import torch
from torch.testing import assert_close

from data_utils.batching import Segment
from training.models import attention, row_attention
from training.models.attention import PackedAttention
from training.models.reach import Reach
from training.models.row_attention import AttentionRule

CPU = torch.device("cpu")
SEGMENTS = [Segment(5), Segment(17), Segment(3, 1, 17), Segment(9, 1, 4), Segment(1)]
ROWS = [range(5), range(5, 22), range(5, 25), [*range(5, 9), *range(25, 34)], [34]]


def random_states(tokens):
    torch.manual_seed(0)
    return [torch.randn(tokens, heads, 16, dtype=torch.float64, requires_grad=True) for heads in (4, 2, 2)]


def token_by_token(query, key, value, rule):
    size, chunked = rule.reach
    outputs = {}
    for row in map(list, ROWS):
        for at, token in enumerate(row):
            seen = row[at // size * size : at + 1] if chunked else row[: at + 1][-size:]
            keys, values = (each[seen].repeat_interleave(2, dim=1) for each in (key, value))
            scores = (query[token] * keys).sum(dim=2) * rule.scale
            weights = ((scores / rule.softcap).tanh() * rule.softcap if rule.softcap else scores).exp()
            total = weights.sum(dim=0) + (0 if rule.sinks is None else rule.sinks.exp())
            outputs[token] = ((weights / total)[..., None] * values).sum(dim=0)
    return torch.stack(list(outputs.values()))


@pytest.mark.parametrize("reach", [Reach(), Reach(1), Reach(3), Reach(6), Reach(17), Reach(3, True), Reach(7, True)])
@pytest.mark.parametrize("softcap", [None, 1.5])
@pytest.mark.parametrize("has_sinks", [False, True])
def test_outputs_and_gradients_follow_the_definition(reach, softcap, has_sinks, monkeypatch):
    monkeypatch.setattr(row_attention, "_BLOCK", 4)
    states = random_states(35)
    sinks = torch.randn(4, dtype=torch.float64, requires_grad=True)
    rule = AttentionRule(0.3, reach, softcap, sinks if has_sinks else None)
    upstream = torch.randn_like(states[0])
    results = [
        (output, torch.autograd.grad(output, [*states, sinks], upstream, materialize_grads=True))
        for output in (PackedAttention(SEGMENTS, CPU)(*states, rule), token_by_token(*states, rule))
    ]
    assert_close(*results, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "options",
    [{"reach": Reach(100)}, {"reach": Reach(100), "sinks": torch.ones(4)}, {"sinks": torch.ones(4)}, {"softcap": 2.0}],
)
def test_what_is_kept_for_the_backward_pass_grows_only_with_the_rows_length(options):
    def kept(tokens):
        sizes = {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            PackedAttention([Segment(tokens)], CPU)(*random_states(tokens), AttentionRule(0.3, **options))
        return sum(sizes.values())

    assert kept(2048) < 2.1 * kept(1024)


@pytest.mark.parametrize("window", [0, 1, 4, 19, 20])
@pytest.mark.parametrize("takes_groups", [True, False])
def test_the_layout_given_to_the_cuda_kernel_describes_the_same_attention(window, takes_groups, monkeypatch):
    def kernel(query, key, value, query_offsets, key_offsets, longest_query, longest_key, *, scale, window_size, **gqa):
        """Flash attention's documented behaviour: so many keys before and after, aligned to each sequence's last."""
        query_lengths, key_lengths = query_offsets.diff().tolist(), key_offsets.diff().tolist()
        assert (longest_query, longest_key) == (max(query_lengths), max(key_lengths))
        assert gqa == ({"enable_gqa": True} if takes_groups else {})
        if takes_groups:
            key, value = (states.repeat_interleave(2, dim=1) for states in (key, value))
        before, after = window_size
        outputs = []
        for q, k, v in zip(query.split(query_lengths), key.split(key_lengths), value.split(key_lengths), strict=True):
            behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
            hidden = (behind < -after) | (behind > (len(k) if before < 0 else before))
            weights = (torch.einsum("qhd,khd->hqk", q, k) * scale).masked_fill(hidden, -torch.inf).softmax(-1)
            outputs.append(torch.einsum("hqk,khd->qhd", weights, v))
        return torch.cat(outputs)

    monkeypatch.setattr(attention, "varlen_attn", kernel)
    monkeypatch.setattr(attention, "_VARLEN_TAKES_GROUPS", takes_groups)
    inputs = *random_states(35), AttentionRule(0.3, Reach(window))
    assert_close(PackedAttention(SEGMENTS, CPU).variable_length(*inputs), token_by_token(*inputs))
