"""What only CUDA has, in this process: each against the plain computation."""

import architectures
import pytest
import tiny
import torch
from tool_use import Echo
from torch.testing import assert_close

from data_utils.batching import Segment, TokenRow, pack
from training.models import heads
from training.models.attention import PackedAttention
from training.models.reach import Reach
from training.models.row_attention import AttentionRule
from training.rollout import cuda_graphs
from training.rollout.decoder import Decoder
from training.rollout.protocol import Request, Sampling
from training.rollout.sampler import block_size, choose

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]

LENGTHS = (2, 12, 1, 216, 7, 7, 18)  # the longest ends on the model's last position
REQUESTS = [Request(tiny.random_ids(length, row), (7, row)) for row, length in enumerate(LENGTHS)]
SAMPLING = Sampling(40, list(range(0, 400, 25)), 0.8)
HALF_PRECISIONS = [torch.bfloat16, torch.float16]


def error(found, expected):
    return float((found.double().cpu() - expected.double().cpu()).norm() / expected.double().norm())


@pytest.mark.parametrize("window", [0, 1, 4, 13, 100])
def test_the_flash_kernel_equals_per_segment_attention(window):
    segments = [Segment(5), Segment(7), Segment(3, 1, 7), Segment(9, 1, 4), Segment(1)]
    plan = PackedAttention(segments, torch.device("cuda"))
    generator = torch.Generator().manual_seed(0)
    states = [torch.randn(25, count, 16, generator=generator).cuda().bfloat16().requires_grad_() for count in (4, 2, 2)]
    fused = plan.variable_length(*states, AttentionRule(0.3, Reach(window)))
    separate = plan.per_segment(*states, AttentionRule(0.3, Reach(window)))
    assert_close(fused, separate, atol=2e-2, rtol=2e-2)
    assert_close(*(torch.autograd.grad(output.sum(), states) for output in (fused, separate)), atol=5e-2, rtol=5e-2)


@pytest.mark.parametrize("reach", [Reach(), Reach(128), Reach(200, chunked=True)])
@pytest.mark.parametrize(("softcap", "has_sinks"), [(None, False), (None, True), (2.0, False)])
def test_windows_sinks_and_capped_scores_have_the_gradient_of_a_cpu(reach, softcap, has_sinks):
    torch.manual_seed(0)
    inputs = [*(torch.randn(1000, count, 64).half() for count in (4, 2, 2)), 3 + torch.randn(4).half()]
    upstream = torch.randn(1000, 4, 64)
    results = []
    for device, dtype in (("cuda", torch.float16), ("cpu", torch.float32)):
        *states, sinks = (each.to(device, dtype).requires_grad_() for each in inputs)
        plan = PackedAttention([Segment(600), Segment(399, 0, 301), Segment(1)], torch.device(device))
        output = plan(*states, AttentionRule(0.125, reach, softcap, sinks if has_sinks else None))
        leaves = [*states, sinks] if has_sinks else states
        results.append([output.detach(), *torch.autograd.grad(output, leaves, upstream.to(output))])
    assert all(error(*pair) < 1e-2 for pair in zip(*results, strict=True))


@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_each_family_packs_and_decodes_as_on_a_cpu(name, tmp_path):
    folder = architectures.save_model(name, tmp_path)
    assert tiny.load_language_model(folder, torch.bfloat16, "cuda").packed
    decoders = (Decoder(tiny.load_language_model(folder, device=device)) for device in ("cuda", "cpu"))
    assert_close(*(decoder.generate(REQUESTS, SAMPLING, 3) for decoder in decoders), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", HALF_PRECISIONS)
@pytest.mark.parametrize("fused", [False, True])
def test_the_heads_logits_are_never_rounded_to_half_precision(dtype, fused, monkeypatch):
    monkeypatch.setattr(heads, "LOGITS_PER_CHUNK", 4 * 1000)
    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 1000).to("cuda", dtype)
    hidden = (8 * torch.randn(300, 64)).to("cuda", dtype).requires_grad_()
    targets = torch.randint(1000, (300,), device="cuda")
    loss = heads.SequenceLoss(lambda log_probs: -log_probs.sum(), [100, 200]) if fused else None
    output = heads.LogProbHead(layer)(hidden, targets, 0.7, False, loss)
    inputs = [hidden, layer.weight, layer.bias]
    exact = [each.detach().double().requires_grad_() for each in inputs]
    expected = (torch.nn.functional.linear(*exact) / 0.7).log_softmax(1).gather(1, targets[:, None])[:, 0]
    assert_close(output.log_probs.double(), expected, atol=1e-4, rtol=0)
    gradients = torch.autograd.grad(output.loss if fused else -output.log_probs.sum(), inputs)
    for found, wanted in zip(gradients, torch.autograd.grad(-expected.sum(), exact), strict=True):
        assert error(found, wanted) < torch.finfo(dtype).eps


@pytest.mark.parametrize("layout", [*tiny.PACKED_LAYOUTS, "qwen3", "neox"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 1e-2), (torch.bfloat16, 5e-2)])
def test_a_packed_pass_has_the_gradient_of_a_cpu(layout, dtype, tolerance, model_folder):
    prompt = tiny.random_ids(30, 0)
    groups = [[torch.cat([prompt, tiny.random_ids(length, length)]) for length in (9, 40)], [tiny.random_ids(70, 1)]]
    batch = pack([[TokenRow(ids, torch.arange(len(ids) - 8, len(ids))) for ids in group] for group in groups])
    gradients = []
    for place in ((dtype, "cuda"), (torch.float32, "cpu")):
        model = tiny.load_language_model(model_folder(layout), *place)
        assert model.packed
        model(batch, tiny.random_ids(24, 2)).log_probs.sum().backward()
        gradients.append(torch.cat([each.grad.flatten() for each in model.parameters()]))
    assert error(*gradients) < tolerance


@pytest.mark.parametrize("layout", tiny.PACKED_LAYOUTS)
def test_captured_graphs_give_the_answers_of_a_cpu_and_follow_the_weights(layout, model_folder, caplog):
    cuda_graphs._warn_once.cache_clear()
    models = [tiny.load_language_model(model_folder(layout), device=device) for device in ("cuda", "cpu")]
    decoders = [Decoder(model) for model in models]
    kept = []
    for _ in range(2):
        assert_close(*(decoder.generate(REQUESTS, SAMPLING, 3) for decoder in decoders), atol=1e-4, rtol=0)
        kept.append(decoders[0]._kept)
        for parameter in (parameter for model in models for parameter in model.parameters()):
            parameter.data.mul_(1.1)
    assert kept[0] is kept[1] is not None
    assert "captured graph" not in caplog.text


@pytest.mark.parametrize("layout", tiny.PACKED_LAYOUTS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 1e-2), (torch.bfloat16, 5e-2)])
def test_in_half_precision_the_decoders_log_probs_are_the_plain_models(layout, dtype, tolerance, model_folder, caplog):
    cuda_graphs._warn_once.cache_clear()
    completions = Decoder(tiny.load_language_model(model_folder(layout), dtype, "cuda")).generate(REQUESTS, SAMPLING, 3)
    plain = tiny.load_language_model(model_folder(layout))
    for request, completion in zip(REQUESTS, completions, strict=True):
        with plain.plain_attention():
            logits = plain.transformer(torch.cat([request.prompt, completion.tokens])[None, :-1]).logits[0]
        log_probs = (logits[len(request.prompt) - 1 :] / SAMPLING.temperature).log_softmax(1)
        assert_close(
            completion.log_probs, log_probs.gather(1, completion.tokens[:, None])[:, 0], atol=tolerance, rtol=0
        )
    assert "captured graph" not in caplog.text


def test_a_decoders_graphs_outlive_another_decoder(model_folder):
    model = tiny.load_language_model(model_folder("llama"), torch.bfloat16, "cuda")
    kept = Decoder(model)
    expected = kept.generate(REQUESTS, SAMPLING, 3)
    Decoder(model).generate(REQUESTS, SAMPLING, 3)
    torch.cuda.empty_cache()
    assert_close(kept.generate(REQUESTS, SAMPLING, 3), expected, atol=0, rtol=0)


@pytest.mark.parametrize("layout", ["qwen2", "mistral_window"])
@pytest.mark.parametrize("top_p", [1.0, 0.6])
@pytest.mark.parametrize("shared", [0, 150])
def test_episodes_of_several_turns_are_those_of_a_cpu(layout, top_p, shared, model_folder, caplog):
    cuda_graphs._warn_once.cache_clear()
    prompts = [torch.cat([tiny.random_ids(150, 99)[:shared], tiny.random_ids(size, size)]) for size in (3, 20, 9)]
    sampling = Sampling(40, list(range(0, 400, 6)), 0.8, top_p=top_p)
    played = []
    for device in ("cuda", "cpu"):
        requests = [Request(prompt, (row, each), Echo()) for row, prompt in enumerate(prompts) for each in range(3)]
        played.append(
            Decoder(tiny.load_language_model(model_folder(layout), device=device)).generate(requests, sampling, 5)
        )
    assert any(completion.action_mask is not None for completion in played[1])
    assert_close(*played, atol=1e-4, rtol=0)
    assert "captured graph" not in caplog.text


def test_a_graph_finds_the_nuclei_of_a_large_vocabulary():
    """CUDA sorts long rows with other kernels than a tiny model's."""
    vocabulary = 151_936
    torch.manual_seed(0)
    logits = torch.zeros(16, vocabulary, device="cuda")
    noise = torch.empty(16, 2, block_size(vocabulary), device="cuda").exponential_()
    draws = []
    replay = cuda_graphs.CudaGraphs()(lambda: draws.append(choose(logits, 0.8, noise, 0.9)))
    logits.normal_(std=6)
    replay()
    assert_close(draws[-1].read(), choose(logits.cpu(), 0.8, noise.cpu(), 0.9).read(), atol=1e-4, rtol=0)
