"""The products and the attention for CPUs on which MKL is slow. Other CPUs run the same code through MKL."""

import pytest
import tiny
import torch
import transformers
from torch.nn import functional
from torch.testing import assert_close

from data_utils.batching import pack, predicting
from training.models import row_attention
from training.models.fast import linear
from training.models.kernels import blockwise, products


def relative_error(found, expected):
    return float((found.double() - expected).norm() / expected.norm())


def test_large_products_keep_fp32s_precision_and_change_no_setting():
    torch.manual_seed(0)
    left, right = torch.randn(300, 200), torch.randn(200, 400)
    before = torch.backends.mkldnn.enabled, torch.backends.mkldnn.matmul.fp32_precision
    twice = products.add_product(products.product(left, right), left, right)
    assert relative_error(twice, 2 * left.double() @ right.double()) < 1e-6
    assert (torch.backends.mkldnn.enabled, torch.backends.mkldnn.matmul.fp32_precision) == before


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (8, 8), (37, 37), (1, 20), (3, 7), (16, 32), (21, 34)])
@pytest.mark.parametrize("key_heads", [2, 6])
def test_blockwise_attention_equals_the_fused_kernel(dtype, tolerance, queries, keys, key_heads, monkeypatch):
    monkeypatch.setattr(blockwise, "_BLOCK", 8)
    monkeypatch.setattr(blockwise, "_STEP", 4)
    monkeypatch.setattr(blockwise, "_KEPT_KEYS", 16)
    torch.manual_seed(0)
    shapes = (6, queries, 16), (key_heads, keys, 16), (key_heads, keys, 24)
    states = [torch.randn(1, *shape).to(dtype).requires_grad_() for shape in shapes]
    found = blockwise.blockwise_attention(*states, 0.3)
    mask = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    exact = [each.detach().double().requires_grad_() for each in states]
    expected = functional.scaled_dot_product_attention(*exact, mask, scale=0.3, enable_gqa=True)
    upstream = torch.randn_like(found)
    gradients = torch.autograd.grad(found, states, upstream), torch.autograd.grad(expected, exact, upstream.double())
    for ours, theirs in [(found, expected), *zip(*gradients, strict=True)]:
        assert (ours.double() - theirs).norm() <= tolerance * theirs.norm() + 1e-9
    with torch.no_grad():
        assert torch.equal(blockwise.blockwise_attention(*states, 0.3), found)


def test_blockwise_attention_keeps_no_weights_of_a_long_rows_end():
    def kept(tokens):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: sizes.append(each.numel()), lambda each: each):
            blockwise.blockwise_attention(*torch.ones(3, 1, 1, tokens, 8, requires_grad=True), 1.0)
        return sum(sizes)

    assert kept(2048) - kept(1024) == 3 * 1024 * 8


@pytest.mark.parametrize("layout", ["llama_gelu", "gpt2", "opt"])
def test_a_model_on_these_kernels_has_the_plain_gradient(layout, model_folder, monkeypatch):
    monkeypatch.setattr(products, "_LEAST_FOR_ONE_DNN", 0)
    monkeypatch.setattr(linear, "mkl_is_slow", lambda: True)
    monkeypatch.setattr(row_attention, "suits_blockwise", lambda *_: True)
    model = tiny.load_language_model(model_folder(layout))
    assert model.packed
    plain = transformers.AutoModelForCausalLM.from_pretrained(model_folder(layout))
    first = tiny.random_ids(90, 0)
    rows = [first, torch.cat([first[:50], tiny.random_ids(30, 1)])]
    batch = pack([[predicting(ids, torch.arange(1, len(ids))) for ids in rows]])
    targets = torch.cat([ids[1:] for ids in rows])
    model(batch, targets).log_probs.mean().neg().backward()
    functional.cross_entropy(torch.cat([plain(ids[None]).logits[0, :-1] for ids in rows]), targets).backward()
    found, expected = ({name: p.grad for name, p in each.named_parameters()} for each in (model.transformer, plain))
    assert_close(found, expected, atol=1e-5, rtol=1e-4)
