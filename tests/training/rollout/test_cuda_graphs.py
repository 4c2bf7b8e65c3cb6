"""The GPU's way of decoding, run on a CPU with a stand-in for graph capture."""

import gc
import weakref
from dataclasses import replace

import architectures
import pytest
import tiny
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from training.algorithms import nucleus
from training.config.roles import Lora
from training.models.lora.layers import add_lora, without_lora
from training.rollout import cuda_graphs, decoder, kv_cache
from training.rollout.decoder import Decoder
from training.rollout.protocol import Request, Sampling

LENGTHS = (2, 12, 1, 216, 7, 7, 18)  # the longest ends on the model's last position
REQUESTS = [Request(tiny.random_ids(length, row), (7, row)) for row, length in enumerate(LENGTHS)]
SAMPLING = Sampling(40, list(range(0, 400, 25)), 0.8)
NEED_THE_HOST = ("_local_scalar_dense", "nonzero", "lift_fresh", "equal", "is_nonzero", "unique", "masked_select")


class Graph(TorchDispatchMode):
    """As on CUDA, a replay runs the recorded kernels on the recorded memory, and no Python of the step."""

    def __init__(self, step):
        super().__init__()
        self._calls = []
        step()  # the warm-up
        with self:
            step()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if any(name in str(operation) for name in NEED_THE_HOST):
            raise RuntimeError(f"{operation} waits for the device")
        outputs = operation(*arguments, **options or {})
        inputs = {
            each.untyped_storage().data_ptr() for each in tree_leaves((arguments, options)) if torch.is_tensor(each)
        }
        is_new = all(each.untyped_storage().data_ptr() not in inputs for each in tree_leaves(outputs))
        self._calls.append((operation, arguments, options or {}, tree_leaves(outputs) if is_new else []))
        return outputs

    def __call__(self):
        for operation, arguments, options, recorded in self._calls:
            for old, new in zip(recorded, tree_leaves(operation(*arguments, **options)), strict=False):
                old.copy_(new)


def on_graphs(monkeypatch, capture):
    monkeypatch.setattr(cuda_graphs, "_WIDTH_STEP", 32)
    monkeypatch.setattr(cuda_graphs, "_FEWEST_ROWS", 1)
    monkeypatch.setattr(decoder, "_new_multi_step", lambda *given: cuda_graphs.MultiStep(*given[:4], capture))
    cuda_graphs._warn_once.cache_clear()


@pytest.mark.slow
@pytest.mark.parametrize("layout", tiny.PACKED_LAYOUTS)
@pytest.mark.parametrize("slots", [3, 16])
@pytest.mark.parametrize("capture", [None, Graph])
def test_multi_steps_give_the_answers_of_single_steps(layout, slots, capture, model_folder, monkeypatch, caplog):
    model = tiny.load_language_model(model_folder(layout))
    expected = Decoder(model).generate(REQUESTS, SAMPLING, slots)
    assert len({len(tokens) for tokens, *_ in expected}) > 2
    on_graphs(monkeypatch, capture)
    assert_close(Decoder(model).generate(REQUESTS, SAMPLING, slots), expected, atol=1e-5, rtol=0)
    assert "captured graph" not in caplog.text


def test_a_graph_finds_the_nuclei_without_the_host(model_folder, monkeypatch, caplog):
    model, sampling = tiny.load_language_model(model_folder("llama")), replace(SAMPLING, top_p=0.6)
    expected = Decoder(model).generate(REQUESTS[:3], sampling, 2)
    monkeypatch.setattr(nucleus, "_FIRST_CANDIDATES", 10**6)  # as on a GPU
    on_graphs(monkeypatch, Graph)
    assert_close(Decoder(model).generate(REQUESTS[:3], sampling, 2), expected, atol=1e-5, rtol=0)
    assert all(len(nucleus.starts(each.nuclei)) == len(each.tokens) for each in expected)
    assert "captured graph" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma2", "gemma4", "ministral3", "gpt_oss"])
def test_graphs_follow_windows_and_sinks_and_leave_out_experts_that_the_host_picks(name, tmp_path, monkeypatch, caplog):
    model = tiny.load_language_model(architectures.save_model(name, tmp_path))
    if name in architectures.MIXTURES:
        model.transformer.set_experts_implementation("eager")
    expected = Decoder(model).generate(REQUESTS[:3], SAMPLING, 2)
    on_graphs(monkeypatch, Graph)
    assert_close(Decoder(model).generate(REQUESTS[:3], SAMPLING, 2), expected, atol=1e-5, rtol=0)
    assert ("capture fails" in caplog.text) == (name in architectures.MIXTURES), caplog.text
    assert "replay differs" not in caplog.text


def test_a_graph_replaces_the_models_python_and_the_host_reads_once_for_several_steps(model_folder, monkeypatch):
    model, passes, reads, tolist = tiny.load_language_model(model_folder("llama")), [], [], torch.Tensor.tolist
    model.transformer.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    on_graphs(monkeypatch, Graph)
    monkeypatch.setattr(cuda_graphs, "_WIDTH_STEP", 256)
    monkeypatch.setattr(torch.Tensor, "tolist", lambda self: reads.append(1) or tolist(self))
    Decoder(model).generate(REQUESTS[:3], Sampling(1 + 4 * cuda_graphs.STEPS_PER_READ, []), 3)
    assert len(passes) == 4  # the prompts, the step to compare with, a warm-up and the capture
    assert len(reads) == 2 * (1 + 4)  # tokens and log-probs


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["llama", "gpt2"])
def test_graphs_are_kept_for_as_long_as_they_compute_the_model_as_it_is(layout, model_folder, monkeypatch):
    model = tiny.load_language_model(model_folder(layout))
    add_lora(
        model, Lora(2, alpha=2, targets=(), learning_rate=1, alone=False, linear_only=False), "--lora_module_name", 0
    )
    captures = []
    kept = Decoder(model)

    def captures_again(requests=REQUESTS, sampling=SAMPLING):
        expected = Decoder(model).generate(requests, sampling, 3)
        captures.clear()
        with monkeypatch.context() as patch:
            on_graphs(patch, lambda step: captures.append(1) or Graph(step))
            patch.setattr(cuda_graphs, "_WIDTH_STEP", 256)
            patch.setattr(cuda_graphs, "_FEWEST_ROWS", 16)
            patch.setattr(decoder, "_room_to_keep", lambda _: 2**30)
            assert_close(kept.generate(requests, sampling, 3), expected, atol=1e-5, rtol=0)
        return bool(captures)

    assert captures_again()
    for parameter in model.parameters():
        parameter.data.add_(torch.randn(parameter.shape, generator=torch.Generator().manual_seed(1)), alpha=0.05)
    assert not captures_again()
    assert not captures_again(REQUESTS[:3])
    with without_lora(model):
        assert captures_again()
    assert captures_again()
    moved = next(parameter for parameter in model.parameters() if parameter.dim() == 1)
    moved.data = 2 * moved.data
    assert captures_again()
    assert captures_again(sampling=replace(SAMPLING, temperature=1.3))


def test_a_large_cache_is_freed_when_the_rollout_ends(model_folder, monkeypatch):
    rollout = Decoder(tiny.load_language_model(model_folder("llama")))
    caches = []
    on_graphs(monkeypatch, None)

    def recording(*sizes):
        caches.append(weakref.ref(cache := kv_cache.KVCache(*sizes)))
        return cache

    monkeypatch.setattr(cuda_graphs, "KVCache", recording)
    gc.disable()
    try:
        rollout.generate(REQUESTS, SAMPLING, 3)
        assert caches[0]() is None
    finally:
        gc.enable()


def refusing(step):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("capture", "reason"), [(refusing, "capture fails"), (lambda _: lambda: None, "replay differs")]
)
def test_a_graph_that_does_not_work_is_left_out(capture, reason, model_folder, monkeypatch, caplog):
    model = tiny.load_language_model(model_folder("llama"))
    expected = Decoder(model).generate(REQUESTS, SAMPLING, 3)
    on_graphs(monkeypatch, capture)
    assert_close(Decoder(model).generate(REQUESTS, SAMPLING, 3), expected, atol=1e-5, rtol=0)
    assert caplog.text.count(reason) == 1


def test_a_cpu_reads_short_slots_only_as_far_as_they_go(model_folder, monkeypatch):
    assert kv_cache._spans([300, 290, 100, 90, 80, 80], 100) == [(slice(0, 3), 300, 99), (slice(3, 6), 90, 79)]
    model = tiny.load_language_model(model_folder("llama"))
    expected = Decoder(model).generate(REQUESTS, SAMPLING, 16)
    monkeypatch.setattr(kv_cache, "_CALL_COST", 0)
    model.tokens_per_pass = 10
    assert_close(Decoder(model).generate(REQUESTS, SAMPLING, 16), expected, atol=1e-5, rtol=0)
