"""What a GPU would be asked to do at Llama-3.2-1B's shapes, counted on the meta device."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import tiny
import torch
from meta_device import LLAMA_1B, META, Counting, llama, pose_as_cuda
from troubles import start

from d3.sketch import Sketch
from training import PPOConfig
from training.algorithms.preferences import KTOWeights
from training.engine import kernels
from training.engine.runtime import load_deepspeed
from training.models.heads import SequenceLoss
from training.models.row_attention import AttentionRule, RowAttention
from training.objectives.language import SFTObjective
from training.objectives.policy import PolicyObjective
from training.objectives.preference import DPOObjective, KTOObjective
from training.objectives.reward import RewardObjective
from training.rollout import cuda_graphs, decoder
from training.rollout.episodes import Episode
from training.rollout.protocol import Request, Sampling

IDS = tiny.random_ids(512, 0)
ZEROS = torch.zeros(512)
PAIR = {"chosen": IDS, "rejected": torch.cat([IDS[:9], IDS]), "reference": torch.zeros(2), "prompt_length": 5}
LABELLED = {"prompt": IDS[:9], "answer": IDS, "label": True, "reference": torch.zeros(1)}
EPISODE = Episode(IDS[:9], IDS, log_probs=ZEROS, reference_log_probs=ZEROS, advantages=ZEROS)
NUCLEI = torch.tensor([[0, -1]] * 512, dtype=torch.int32)
OBJECTIVES = {
    "sft": (SFTObjective(), {"input_ids": IDS, "labels": IDS.where(torch.arange(512) > 0, -100)}),
    "reward": (RewardObjective(20, 1.0, 0.5), PAIR | {"trunk": "rejected", "negatives": [IDS[:40], IDS[:6]]}),
    "dpo": (DPOObjective(0.1, 1024), PAIR),
    "ppo": (PolicyObjective(PPOConfig(), 0.05, META), [EPISODE]),
    "orpo": (DPOObjective(0.1, 1024, "orpo"), PAIR),
    "kto": (KTOObjective(0.1, KTOWeights()), LABELLED),
    "top-p": (PolicyObjective(PPOConfig(loss_type="gspo"), 0.05, META), [replace(EPISODE, nuclei=NUCLEI)]),
}


@pytest.fixture
def on_cuda(monkeypatch):
    pose_as_cuda(monkeypatch)


def counted_pass(name, rows, layers=1):
    objective, row = OBJECTIVES[name]
    model = llama(layers, scalar=name == "reward")
    with Counting() as counts:
        objective.sums(model, [row] * rows)["loss"].backward()
    return counts


def test_the_counter_sees_each_way_of_waiting_for_the_device():
    values = torch.empty(4, device=META)
    with Counting() as counts:
        float(values.sum())
        values.tolist()
        torch.ones(4).to(META)
        values.copy_(torch.ones(4))
        values[torch.arange(2)]
    assert (counts.reads, counts.uploads) == (2, 3)


@pytest.mark.parametrize(("with_entropy", "most_bytes"), [(False, 42e9), (True, 52e9)])
def test_the_head_takes_4096_tokens_in_four_chunks(with_entropy, most_bytes, on_cuda):
    head = llama(1).head
    hidden = torch.empty(4096, LLAMA_1B["hidden_size"], dtype=torch.bfloat16, device=META, requires_grad=True)
    targets = torch.empty(4096, dtype=torch.long, device=META)
    loss = SequenceLoss(lambda log_probs: -log_probs.sum(), [512] * 8, per_token=True)
    with Counting() as counts:
        head(hidden, targets, 1.0, with_entropy, loss).loss.backward()
    assert len(counts.named("mm")) == 4 * 3  # the logits, and the gradients of the hidden states and the weight
    assert 10e9 < counts.moved < most_bytes


@pytest.mark.parametrize("name", OBJECTIVES)
def test_a_pass_reads_nothing_and_uploads_no_more_for_more_rows_chunks_or_layers(name, on_cuda):
    small = counted_pass(name, rows=1)
    large = counted_pass(name, rows=8, layers=2)
    assert large.reads == 0
    assert large.uploads == small.uploads <= 10


def test_the_flash_kernel_gets_keys_and_values_unrepeated(on_cuda):
    calls = counted_pass("dpo", rows=2, layers=2).named("varlen_attn")
    assert len(calls) == 2 * 2  # all rows at once, forward and backward
    assert [shape[1] for shape in calls[0].shapes[:3]] == [32, 8, 8]


def test_without_flash_the_heads_are_equal_in_number_as_the_memory_efficient_kernel_needs(on_cuda, monkeypatch):
    heads = []

    def kernel(query, key, value, *_, **__):
        heads.append([states.shape[1] for states in (query, key, value)])
        return query

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", kernel)
    RowAttention()(*(torch.empty(1, count, 512, 64, device=META) for count in (32, 8, 8)), AttentionRule(0.125))
    assert heads == [[32, 32, 32]]


def test_a_sketch_of_the_whole_model_waits_for_the_device_once():
    sketch = Sketch(3500, 0, META)
    gradient = [parameter.detach() for parameter in llama().parameters()]
    with Counting() as counts:
        sketch(gradient)
    assert (counts.uploads, counts.reads) == (0, 1)


def test_decoding_waits_for_the_device_a_few_times_in_sixteen_steps(on_cuda, monkeypatch):
    monkeypatch.setattr(decoder, "_new_multi_step", lambda *given: cuda_graphs.MultiStep(*given[:4], None))
    rollout = decoder.Decoder(llama(1))
    waits = []
    for tokens in (1, 17):
        with Counting() as counts:
            rollout.generate([Request(IDS[:20], (0, row)) for row in range(8)], Sampling(tokens, []), 8)
        waits.append(counts.uploads + counts.reads)
    assert 0 < waits[1] - waits[0] <= 5


def test_padded_decoding_keeps_off_cudnn_which_plans_each_new_shape(model_folder):
    model = tiny.load_language_model(model_folder("bloom"))
    allowed = []
    embeddings = model.transformer.get_input_embeddings()
    embeddings.register_forward_hook(lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()))
    decoder.Decoder(model).generate([Request(IDS[:5], (0,))], Sampling(3, []), 1)
    assert not model.packed
    assert allowed == [False] * 3
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.slow
def test_without_nvcc_the_hybrid_engine_compiles_nothing(stage_settings, monkeypatch, caplog, tmp_path):
    def compiling(*_):
        raise AssertionError("This needs nvcc.")

    deepspeed = load_deepspeed()
    builder = SimpleNamespace(name="transformer_inference", is_compatible=compiling)
    cuda = SimpleNamespace(device_name=lambda: "cuda", create_op_builder=lambda _: builder)
    with monkeypatch.context() as patch:
        patch.setattr(deepspeed, "get_accelerator", lambda: cuda)
        patch.setitem(deepspeed.git_version_info.installed_ops, builder.name, False)
        for home in (None, str(tmp_path)):  # no toolkit, and one of libraries alone
            patch.setattr("torch.utils.cpp_extension.CUDA_HOME", home)
            assert not kernels.kernels_exist()
    monkeypatch.setattr(deepspeed.runtime.hybrid_engine.WorkspaceOp, "__init__", compiling)
    with caplog.at_level("INFO", "training"):
        start(**stage_settings("ppo", "llama"), enable_hybrid_engine=True, max_steps=1, output_dir="run")
    assert "on the model's own layers" in caplog.text
