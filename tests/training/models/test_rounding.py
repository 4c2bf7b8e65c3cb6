import pytest
import torch
from torch.testing import assert_close

from training.models.rounding import UnbiasedCopies, needs_dither, round_into, rounded

HALVES = [torch.bfloat16, torch.float16]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("size", [1e-6, 2e-5, 3e-4])
def test_an_update_of_any_size_survives(dtype, size):
    start = (0.1 * normal(1024, 1024)).to(dtype).float()
    update = size * normal(1024, 1024, seed=1).sign()
    kept = rounded(start + update, dtype).float() - start
    assert float((kept * update).sum() / update.square().sum()) == pytest.approx(1, abs=0.08)


def test_equal_weights_do_not_move_together():
    ones = rounded(torch.full((2**20,), 1 + 1e-4), torch.bfloat16)
    assert float(ones.double().mean() - 1) == pytest.approx(1e-4, rel=0.02)


@pytest.mark.parametrize("dtype", HALVES)
def test_every_number_of_the_precision_stays_as_it_is(dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).repeat(5)
    assert_close(rounded(every.float(), dtype), every, atol=0, rtol=0, equal_nan=True)


def test_every_nan_stays_one():
    assert rounded(torch.tensor([0x7FFFFFFF, -1] * 9).int().view(torch.float32), torch.bfloat16).isnan().all()


def test_a_number_goes_to_one_of_its_neighbours_whatever_the_strides():
    values = normal(600, 600)
    result = rounded(values, torch.bfloat16)
    assert ((result - values).abs() < values.abs() * 2**-7).all()
    assert round_into(torch.empty_like(result).T, values).equal(result)
    assert rounded(values.T.contiguous().T, torch.bfloat16).equal(result)


@pytest.mark.parametrize("shape", [(64,), (576, 1536)])
def test_only_weights_near_half_precision_numbers_need_the_dither(shape):
    spread = 0.1 * normal(*shape)
    assert not needs_dither(spread, torch.bfloat16)
    assert not needs_dither(spread.half(), torch.bfloat16)
    for half in HALVES:
        assert needs_dither(spread.to(half) + 1e-6 * normal(*shape, seed=1), torch.bfloat16)
    assert not needs_dither(spread.bfloat16(), torch.float16)


def test_only_copies_to_fewer_digits_are_changed():
    values = normal(100)
    half, full, filled = torch.empty(100).bfloat16(), torch.empty(100), torch.empty(100).bfloat16()
    with UnbiasedCopies():
        half.copy_(values, non_blocking=True)
        full.copy_(values)
        filled.copy_(torch.tensor(2.0))
    assert half.equal(rounded(values, torch.bfloat16))
    assert not half.equal(values.bfloat16())
    assert full.equal(values)
    assert (filled == 2).all()
