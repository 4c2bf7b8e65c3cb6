"""How a step is cut into passes, and the passes that it can do without."""

import math
import platform
import random

import numpy as np
import pytest
import torch
import transformers
from runs import assert_equal_but_for_rounding
from troubles import start

from training.models import passes
from training.models.passes import share_out, tokens_per_pass
from training.models.wrappers import WrappedModel
from training.trainer.memory.plans import largest_pass


def loads(tokens, shares):
    return [[sum(tokens[place] for place in places) for places in own] for own in shares]


@pytest.mark.parametrize("packed", [True, False])
def test_every_row_is_in_one_pass_and_all_replicas_have_equally_many(packed):
    generator = random.Random(0)
    for _ in range(200):
        tokens = [generator.randint(1, 500) for _ in range(generator.randint(1, 40))]
        size, replicas = generator.randint(1, 9), generator.randint(1, 5)
        shares = share_out(tokens, size, replicas, generator.choice([100, 700, math.inf]), packed)
        assert sorted(place for own in shares for places in own for place in places) == list(range(len(tokens)))
        assert len(shares) == replicas
        assert len(set(map(len, shares))) == 1
        assert packed or max(len(places) for own in shares for places in own) <= size


def test_replicas_get_equal_tokens_rather_than_equal_rows():
    tokens = [100, 500, 100, 100, 100, 100]
    assert loads(tokens, share_out(tokens, 3, 2, math.inf)) == [[500], [500]]
    tokens = [400, 300, 200, 100]
    assert loads(tokens, share_out(tokens, 1, 2, math.inf)) == [[400, 100], [300, 200]]


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize(("replicas", "stages"), [(1, 2), (1, 4), (2, 2)])
def test_a_pipeline_gets_four_passes_for_each_stage_if_the_step_has_the_rows(replicas, stages, packed):
    for rows in range(replicas, 70):
        for own in share_out([10] * rows, 64, replicas, math.inf, packed, stages):
            assert len(own) >= min(4 * stages, rows // replicas)


def test_a_padded_pass_keeps_to_the_limit_too():
    assert share_out([100, 300, 200, 50], 4, 1, 700, packed=False) == [[[1], [2], [0], [3]]]
    assert share_out([290, 300, 280, 270], 4, 1, 700, packed=False) == [[[1, 0], [2, 3]]]


@pytest.mark.parametrize("token_limit", [100_000, math.inf])
def test_padded_passes_have_rows_of_like_length_however_large_the_batch(token_limit):
    tokens = [50, 900, 52, 400, 880, 48, 410, 51]
    assert share_out(tokens, 8, 1, token_limit, packed=False) == [[[1, 4], [6, 3], [2, 7, 0, 5]]]
    assert share_out(tokens, 8, 2, token_limit, packed=False) == [[[1], [6], [2, 0]], [[4], [3], [7, 5]]]


def test_only_a_cpu_whose_passes_move_nothing_has_a_limit():
    config, cpu = transformers.LlamaConfig(hidden_size=576, num_attention_heads=9), torch.device("cpu")
    assert (
        512 < tokens_per_pass(config, cpu, torch.float32) < 1024 < tokens_per_pass(config, cpu, torch.bfloat16) < 2048
    )
    assert tokens_per_pass(config, cpu, torch.float32, fetches_or_reduces=True) == math.inf
    assert tokens_per_pass(config, torch.device("cuda"), torch.float32) == math.inf


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["sft", "dpo", "ppo"])
def test_a_limit_makes_the_passes_smaller_and_changes_nothing(stage, stage_settings, monkeypatch):
    sizes, run = [], WrappedModel.run_packed

    def recording(model, ids, *rest):
        sizes.extend([len(ids)] * torch.is_grad_enabled())
        return run(model, ids, *rest)

    monkeypatch.setattr(WrappedModel, "run_packed", recording)
    start(**stage_settings(stage), output_dir="whole")
    whole = sizes[:]
    sizes.clear()
    monkeypatch.setattr(passes, "_CPU_PASS_BYTES", 0)
    monkeypatch.setattr(passes, "_CPU_PASS_BYTES_PER_FEATURE", 20 * 4)
    start(**stage_settings(stage), output_dir="cut")
    assert sum(sizes) == sum(whole)
    assert max(sizes) < max(whole)
    assert_equal_but_for_rounding("cut", "whole")


@pytest.mark.skipif(platform.machine() != "x86_64" or torch.cuda.is_available(), reason="is about an x86 CPU")
@pytest.mark.parametrize(("dtype", "uses_one_dnn"), [("fp32", False), ("bf16", True)])
def test_passes_in_fp32_leave_no_kernel_behind_for_each_length(dtype, uses_one_dnn, stage_settings, monkeypatch):
    seen, run_packed = [], WrappedModel.run_packed

    def recording(*inputs):
        seen.append(torch.backends.mkldnn.enabled)
        return run_packed(*inputs)

    monkeypatch.setattr(WrappedModel, "run_packed", recording)
    start(**stage_settings("sft"), dtype=dtype, max_steps=1, output_dir="run")
    assert seen[-1] == uses_one_dnn
    assert torch.backends.mkldnn.enabled


def test_the_largest_pass_is_sought_in_a_bounded_number_of_rows():
    steps = iter([[0] * 40_000, [0] * 39_999 + [1], [0] * 40_000, [2]])
    assert largest_pass(np.array([3, 50, 999]), steps, 1, 2, math.inf) == 50
    assert list(steps) == [[2]]
