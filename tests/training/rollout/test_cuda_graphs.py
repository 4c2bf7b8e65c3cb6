"""The GPU's way of decoding, run on a CPU with a stand-in for graph capture."""

import gc
import weakref

import pytest
import tiny
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from training.rollout import cuda_graphs, decoder, kv_cache
from training.rollout.decoder import decode_packed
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
        assert not any(name in str(operation) for name in NEED_THE_HOST)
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


def in_bursts(monkeypatch, capture):
    monkeypatch.setattr(cuda_graphs, "_WIDTH_STEP", 32)
    monkeypatch.setattr(cuda_graphs, "_FEWEST_ROWS", 1)
    monkeypatch.setattr(decoder, "_bursts", lambda *given: cuda_graphs.Bursts(*given[:3], capture))
    cuda_graphs._warn_once.cache_clear()


@pytest.mark.slow
@pytest.mark.parametrize("layout", tiny.PACKED_LAYOUTS)
@pytest.mark.parametrize("slots", [3, 16])
@pytest.mark.parametrize("capture", [None, Graph])
def test_bursts_give_the_answers_of_single_steps(layout, slots, capture, model_folder, monkeypatch, caplog):
    model = tiny.load_language_model(model_folder(layout))
    expected = decode_packed(model, REQUESTS, SAMPLING, slots)
    assert len({len(tokens) for tokens, *_ in expected}) > 2
    in_bursts(monkeypatch, capture)
    assert_close(decode_packed(model, REQUESTS, SAMPLING, slots), expected, atol=1e-5, rtol=0)
    assert "captured graph" not in caplog.text


def test_a_graph_replaces_the_models_python_and_the_host_reads_once_a_burst(model_folder, monkeypatch):
    model, passes, reads, tolist = tiny.load_language_model(model_folder("llama")), [], [], torch.Tensor.tolist
    model.transformer.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    in_bursts(monkeypatch, Graph)
    monkeypatch.setattr(cuda_graphs, "_WIDTH_STEP", 256)
    monkeypatch.setattr(torch.Tensor, "tolist", lambda self: reads.append(1) or tolist(self))
    decode_packed(model, REQUESTS[:3], Sampling(1 + 4 * cuda_graphs.STEPS_PER_BURST, []), 3)
    assert len(passes) == 4  # the prompts, the step to compare with, a warm-up and the capture
    assert len(reads) == 2 * (1 + 4)  # tokens and log-probs


def test_the_cache_is_freed_when_the_rollout_ends(model_folder, monkeypatch):
    model, caches = tiny.load_language_model(model_folder("llama")), []
    monkeypatch.setattr(
        decoder, "_bursts", lambda *given: caches.append(weakref.ref(given[1])) or cuda_graphs.Bursts(*given[:3], None)
    )
    gc.disable()
    try:
        decode_packed(model, REQUESTS, SAMPLING, 3)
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
    expected = decode_packed(model, REQUESTS, SAMPLING, 3)
    in_bursts(monkeypatch, capture)
    assert_close(decode_packed(model, REQUESTS, SAMPLING, 3), expected, atol=1e-5, rtol=0)
    assert caplog.text.count(reason) == 1


def test_a_cpu_reads_short_slots_only_as_far_as_they_go(model_folder, monkeypatch):
    assert kv_cache._spans([300, 290, 100, 90, 80, 80], 100) == [(slice(0, 3), 300), (slice(3, 6), 90)]
    model = tiny.load_language_model(model_folder("llama"))
    expected = decode_packed(model, REQUESTS, SAMPLING, 16)
    monkeypatch.setattr(kv_cache, "_CALL_COST", 0)
    model.tokens_per_pass = 10
    assert_close(decode_packed(model, REQUESTS, SAMPLING, 16), expected, atol=1e-5, rtol=0)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("layout", tiny.PACKED_LAYOUTS)
def test_captured_graphs_give_the_answers_of_a_cpu(layout, model_folder, caplog):
    cuda_graphs._warn_once.cache_clear()
    on_cpu, on_gpu = (tiny.load_language_model(model_folder(layout), device=device) for device in ("cpu", "cuda"))
    assert_close(*(decode_packed(model, REQUESTS, SAMPLING, 3) for model in (on_gpu, on_cpu)), atol=1e-4, rtol=0)
    assert "captured graph" not in caplog.text
