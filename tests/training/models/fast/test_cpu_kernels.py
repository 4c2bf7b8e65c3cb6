"""The products and the attention for CPUs on which MKL is slow. Other CPUs run the same code through MKL."""

from functools import partial

import pytest
import tiny
import torch
import transformers
from torch.nn import functional
from torch.testing import assert_close

from data_utils.batching import pack, predicting
from training.models import attention
from training.models.fast import layers, linear
from training.models.kernels import flash, native, products


def relative_error(found, expected):
    return float((found.double() - expected).norm() / expected.norm())


def test_large_products_keep_fp32s_precision_and_change_no_setting():
    torch.manual_seed(0)
    left, right = torch.randn(300, 200), torch.randn(200, 400)
    before = torch.backends.mkldnn.enabled, torch.backends.mkldnn.matmul.fp32_precision
    twice = products.add_product(products.product(left, right), left, right)
    assert relative_error(twice, 2 * left.double() @ right.double()) < 1e-6
    assert (torch.backends.mkldnn.enabled, torch.backends.mkldnn.matmul.fp32_precision) == before


PRECISIONS = pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-2)])


def assert_agree(ours, plain, inputs, tolerance):
    """Outputs and gradients, against fp64."""
    exact = [each.detach().double().requires_grad_() for each in inputs]
    found, expected = ours(*inputs), plain(*exact)
    upstream = torch.randn_like(found)
    gradients = torch.autograd.grad(found, inputs, upstream), torch.autograd.grad(expected, exact, upstream.double())
    for own, other in [(found, expected), *zip(*gradients, strict=True)]:
        assert relative_error(own.detach(), other.detach()) <= tolerance
    with torch.no_grad():
        assert torch.equal(ours(*inputs), found)


@PRECISIONS
@pytest.mark.parametrize(
    ("heads", "key_heads", "key_dim", "value_dim"), [(6, 2, 18, 40), (3, 3, 18, 40), (7, 1, 64, 64)]
)
def test_flash_attention_equals_pytorchs(dtype, tolerance, heads, key_heads, key_dim, value_dim):
    sizes = torch.tensor([(0, 0), (1, 1), (8, 8), (37, 37), (1, 20), (3, 7), (64, 64), (21, 150), (131, 131)])
    query_bounds, key_bounds = sizes.cumsum(0).T.int().contiguous()
    mask = torch.block_diag(*(torch.ones(rows, keys).tril(keys - rows) for rows, keys in sizes[1:].tolist())).bool()
    torch.manual_seed(0)
    shapes = (len(mask), heads, key_dim), (mask.shape[1], key_heads, key_dim), (mask.shape[1], key_heads, value_dim)

    def plain(*states):
        by_head = (each.transpose(0, 1) for each in states)
        return functional.scaled_dot_product_attention(*by_head, mask, scale=0.2, enable_gqa=True).transpose(0, 1)

    states = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    assert_agree(lambda *each: flash.flash_attention(*each, query_bounds, key_bounds, 0.2), plain, states, tolerance)


def test_flash_attention_takes_scores_of_any_size_and_hands_nan_on():
    bounds = torch.tensor([0, 40], dtype=torch.int32)
    query, key, value = torch.randn(3, 40, 1, 64, generator=torch.Generator().manual_seed(0))
    expected = functional.scaled_dot_product_attention(
        *(each.transpose(0, 1) for each in (query, key, value)), None, 0, True, scale=50
    )
    assert_close(
        flash.flash_attention(query, key, value, bounds, bounds, 50), expected.transpose(0, 1), atol=1e-3, rtol=0
    )
    key[20] = torch.nan
    assert flash.flash_attention(query, key, value, bounds, bounds, 1)[20:].isnan().all()


@PRECISIONS
def test_the_row_kernels_equal_pytorchs(dtype, tolerance):
    torch.manual_seed(0)
    first, second = (torch.randn(1, 700, 70).mul(3).to(dtype).requires_grad_() for _ in range(2))
    assert native.suits(first)
    assert_agree(layers.gated, lambda gate, up: functional.silu(gate) * up, [first, second], tolerance)
    weight = torch.randn(70).to(dtype).requires_grad_()
    plain = lambda hidden, weight: functional.rms_norm(hidden, [70], weight, 1e-5)  # noqa: E731
    assert_agree(partial(layers.rms_norm, epsilon=1e-5), plain, [first, weight], tolerance)
    angles = torch.randn(700, 1, 7).repeat(1, 1, 2)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    rotated = lambda states: layers.rotated(states.view(700, 5, 14), cos.to(states), sin.to(states))  # noqa: E731
    assert_agree(rotated, rotated, [first], tolerance)  # fp64 has no kernel
    left, right = first.detach()[0], second.detach()[0].T
    assert (
        relative_error(products.add_product(torch.ones(700, 700), left, right), 1 + left.double() @ right.double())
        < tolerance
    )


@pytest.mark.parametrize("layout", ["llama_gelu", "qwen3", "gpt2", "opt"])
def test_a_model_on_these_kernels_has_the_plain_gradient(layout, model_folder, monkeypatch):
    monkeypatch.setattr(products, "_LEAST_FOR_ONE_DNN", 0)
    monkeypatch.setattr(linear, "mkl_is_slow", lambda: True)
    monkeypatch.setattr(attention, "suits_flash", lambda _: True)
    monkeypatch.setattr(native, "_FEWEST_NUMBERS", 0)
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
