import resource

import psutil
import pytest
import torch

from training.engine import host_memory
from training.engine.host_memory import Spill


@pytest.fixture
def spill(monkeypatch, tmp_path):
    """With room for 1,000 bytes."""
    monkeypatch.setattr(host_memory, "free_host_memory", lambda: 2000)
    return Spill(tmp_path / "run")


def is_mapped(tensor):
    return tensor.untyped_storage().filename is not None


def test_what_exceeds_the_room_leaves_memory_but_no_file_or_descriptor(spill, tmp_path):
    descriptors = psutil.Process().num_fds()
    kept = [spill.kept(torch.full((100,), float(number))) for number in range(5)]
    assert list(map(is_mapped, kept)) == [False, False, True, True, True]
    assert [each.unique().item() for each in kept] == [0, 1, 2, 3, 4]
    assert (psutil.Process().num_fds(), list((tmp_path / "run").iterdir())) == (descriptors, [])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.uint8])
@pytest.mark.parametrize("shape", [(), (0,), (40, 30), (2, 30, 20)])
def test_a_tensor_keeps_its_values_whatever_its_type_and_strides(spill, dtype, shape):
    spill.kept(torch.zeros(250))
    values = (100 * torch.rand(shape, generator=torch.Generator().manual_seed(0))).to(dtype)
    for tensor in (values, values.transpose(0, -1)):
        torch.testing.assert_close(spill.kept(tensor), tensor, rtol=0, atol=0)


def test_a_tensor_stays_in_memory_if_the_disk_is_full(spill):
    tensor, limits = torch.ones(10_000), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        assert spill.kept(tensor) is tensor
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
