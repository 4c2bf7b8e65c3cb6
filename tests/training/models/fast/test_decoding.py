"""The decoder's kernels and copies of weights, which tiny models get here although they are too small to gain."""

import architectures
import pytest
import tiny
import torch
from torch.nn import functional
from torch.testing import assert_close

from training.config.roles import Lora
from training.models.fast import decoding, weight_copies
from training.models.kernels import build, native
from training.models.lora.layers import add_lora
from training.models.reach import Reach
from training.rollout.decoder import Decoder
from training.rollout.protocol import Request, Sampling

REQUESTS = [Request(tiny.random_ids(length, row), (7, row)) for row, length in enumerate((2, 70, 1, 33, 7, 7, 18))]
SAMPLING = Sampling(10, range(0, 400, 8), 0.8)
FUSED = ("llama", "qwen2", "qwen3", "mistral_window")
both_precisions = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def decode(model, monkeypatch, is_fast=True, sampling=SAMPLING):
    monkeypatch.setattr(decoding, "_FEWEST_WEIGHTS", 0 if is_fast else 2**40)
    return Decoder(model).generate(REQUESTS, sampling, 5)


def assert_rounded_once(found, exact):
    assert_close(found.double(), exact, rtol=2**-8 if found.dtype == torch.bfloat16 else 1e-5, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FUSED, "gpt2", "neox", "bloom", "gemma2", "gemma4", "deepseek_v3", "qwen3_5_text"])
def test_the_answers_are_the_plain_ones_before_and_after_an_update(name, model_folder, tmp_path, monkeypatch):
    is_tiny = name in FUSED or name not in architectures.ARCHITECTURES
    model = tiny.load_language_model(model_folder(name) if is_tiny else architectures.save_model(name, tmp_path))
    fused, gated = [], native.gated
    monkeypatch.setattr(native, "gated", lambda *both: fused.append(1) or gated(*both))
    for _ in range(2):
        assert_close(decode(model, monkeypatch), decode(model, monkeypatch, is_fast=False), atol=2e-5, rtol=0)
        for parameter in model.parameters():
            parameter.data.add_(torch.randn(parameter.shape, generator=torch.Generator().manual_seed(1)), alpha=0.02)
    assert bool(fused) == (name in FUSED)


@both_precisions
def test_the_pointwise_kernels_and_the_head_round_once_at_most(dtype):
    torch.manual_seed(0)
    hidden, weight, angles = (30 * torch.randn(7, 96)).to(dtype), torch.randn(13, 96).to(dtype), torch.randn(7, 4)
    exact = hidden.double()
    assert_rounded_once(
        native.rms_norm(hidden, weight[0], 0.1), functional.rms_norm(exact, [96], weight[0].double(), 0.1)
    )
    assert_rounded_once(native.gated(*hidden.chunk(2, 1)), functional.silu(exact[:, :48]) * exact[:, 48:])
    assert_close(native.logits(hidden, weight), (exact @ weight.double().T).float(), atol=1e-4, rtol=1e-5)
    cos, sin = (each.repeat(1, 2).to(dtype) for each in (angles.cos(), angles.sin()))
    heads = exact.view(7, 12, 8)[:, 1:4].clone()
    turned = torch.cat([-heads[..., 4:], heads[..., :4]], dim=2)
    assert_rounded_once(
        native.rotated(hidden.view(7, 12, 8)[:, 1:4], cos, sin), heads * cos[:, None] + turned * sin[:, None]
    )
    assert native.gated(*torch.full((2, 1, 20), torch.nan, dtype=dtype)).isnan().all()


@pytest.mark.slow
@both_precisions
@pytest.mark.parametrize("reach", [Reach(), Reach(37), Reach(6, chunked=True)])
def test_attention_is_that_of_pytorch(dtype, reach):
    torch.manual_seed(0)
    new = [(2 * torch.randn(75, heads, dim)).to(dtype) for heads, dim in ((6, 24), (2, 24), (2, 40))]
    positions = torch.arange(75)
    query, key, value = (states.double().transpose(0, 1)[None] for states in new)
    mask = reach.sees(positions[:, None], positions)
    exact = functional.scaled_dot_product_attention(query, key, value, mask, scale=0.3, enable_gqa=True)[0].transpose(
        0, 1
    )
    seen = torch.stack([reach.first_seen(positions).clamp(min=0), positions])
    assert_rounded_once(native.attend_prompts(new, torch.tensor([0, 75]), seen[0], 0.3), exact)
    # Each slot has the whole row, but for what its own token is to store, and what comes later.
    is_earlier = (positions < positions[:, None])[:, None, :, None]
    cached = tuple(states.to(dtype).where(is_earlier, torch.nan).contiguous() for states in (key, value))
    assert_rounded_once(native.attend(new, cached, seen, 0.3), exact)
    assert cached[1][positions, :, positions].equal(new[2])


@pytest.mark.parametrize("as_on_a_gpu", [True, False])
@pytest.mark.parametrize("rows", [1, 20])
def test_an_int8_product_is_that_of_the_rounded_factors(rows, as_on_a_gpu, monkeypatch):
    if as_on_a_gpu:
        monkeypatch.setattr(weight_copies, "has_kernels", lambda _: False)
        monkeypatch.setattr(weight_copies, "packs", lambda *_: False)
    torch.manual_seed(0)
    weight, bias, hidden = torch.randn(13, 70), torch.randn(13), torch.randn(rows, 70) * torch.rand(rows, 1)
    weight[3] = 0

    def rounded(matrix, largest):
        scales = matrix.abs().amax(dim=1).clamp(min=1e-9) / largest
        return torch.fake_quantize_per_channel_affine(matrix, scales, torch.zeros(len(matrix)).int(), 0, -127, 127)

    packs = weight_copies.packs(weight.device, torch.int8)
    is_narrow = weight_copies._sums_saturate(weight_copies._with_one_dnn if packs else weight_copies._with_int_mm)
    expected = functional.linear(rounded(hidden, 127), rounded(weight, 63 if is_narrow else 127), bias)
    product = weight_copies.copied(weight, bias, torch.int8)
    assert_close(product(hidden[None]), expected[None], atol=1e-4, rtol=0)
    assert product(hidden.index_fill(1, torch.tensor(5), torch.nan)).isnan().all()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
@pytest.mark.parametrize("name", ["qwen2", "gpt2", "bloom", "lora", "mixtral"])
def test_a_rounded_copy_samples_nearly_as_the_model_does(name, dtype, model_folder, tmp_path, monkeypatch):
    folder = (
        architectures.save_model(name, tmp_path) if name == "mixtral" else model_folder(name.replace("lora", "llama"))
    )
    model = tiny.load_language_model(folder)
    if name == "lora":
        add_lora(model, Lora(2, alpha=8, targets=(), learning_rate=1, alone=True, linear_only=False), "--flag", 0)
        for parameter in filter(lambda each: each.requires_grad, model.parameters()):
            parameter.data.normal_(std=0.1)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    completions = decode(model, monkeypatch, sampling=Sampling(10, [], dtype=dtype))
    differences = []
    with torch.no_grad(), model.plain_attention():
        for (prompt, *_), (answer, log_probs, *_) in zip(REQUESTS, completions, strict=True):
            logits = model.transformer(torch.cat([prompt, answer])[None]).logits[0, len(prompt) - 1 : -1]
            differences.append(logits.log_softmax(1).gather(1, answer[:, None])[:, 0] - log_probs)
    assert 1e-4 < torch.cat(differences).abs().mean() < 0.05
    assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_without_a_compiler_it_says_so_and_gives_the_same_answers(model_folder, monkeypatch, caplog):
    model = tiny.load_language_model(model_folder("llama"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(build, "library", build.library.__wrapped__)
    monkeypatch.setattr(build, "_compiles", build._compiles.__wrapped__)
    assert_close(decode(model, monkeypatch), decode(model, monkeypatch, is_fast=False), atol=2e-5, rtol=0)
    assert "need a C++ compiler" in caplog.text
