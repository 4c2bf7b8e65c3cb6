import copy
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from training.engine.runtime import initialize, start_ranks
from training.engine.zero0 import Zero0
from training.models.rounding import rounded


def engine_of(model, clip):
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": clip, "bf16": {"enabled": True}}
    # Not Adam, whose update would hide a wrong scale.
    return initialize(model, config, torch.optim.SGD(model.parameters(), lr=0.1))


@pytest.mark.parametrize("clip", [0.0, 0.5])
def test_the_master_weights_move_as_under_deepspeeds_own_step(clip):
    ranks = start_ranks()
    torch.manual_seed(0)
    model = torch.nn.ModuleList(torch.nn.Linear(6, 6) for _ in range(3))
    engines = [engine_of(each, clip) for each in (model, copy.deepcopy(model))]
    zero0 = Zero0(engines[0], ranks)
    ours, theirs = (engine.optimizer for engine in engines)
    for size in (1.0, torch.inf, 0.01, torch.nan, 3.0):
        model.zero_grad()
        for own, other in list(zip(ours.fp16_groups[0], theirs.fp16_groups[0], strict=True))[:-1]:  # the last has none
            other.grad = (size * torch.randn(own.shape)).bfloat16()
            own.grad = other.grad.float()
        zero0.fill_gradients()
        ours.step()
        theirs.step()
        assert ours.overflow == theirs.overflow == (not size < torch.inf)
        assert_close(ours.fp32_groups, theirs.fp32_groups, atol=1e-6, rtol=0)
        assert all(half.equal(rounded(full, torch.bfloat16)) for half, full in zero0.masters.items())


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, function, _, inputs=(), options=None):
        self.calls[function.__name__] += not function.is_view
        return 1.0 if function is torch.ops.aten._local_scalar_dense.default else function(*inputs, **options or {})


def test_a_step_at_the_shapes_of_a_1b_llama_reads_one_number_from_the_device():
    block = [(2048, 2048), (512, 2048), (512, 2048), (2048, 2048), *[(8192, 2048)] * 3, (2048,), (2048,)]
    shapes = [(128256, 2048), (2048,), *block * 16]
    module = torch.nn.ParameterList(torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes)
    ranks = start_ranks()
    engine = engine_of(torch.nn.Linear(2, 2), clip=0.5)
    wrapper = engine.optimizer
    wrapper.fp16_groups = [list(module)]
    wrapper.fp32_groups = [[each.detach().float() for each in module]]
    wrapper.optimizer = SimpleNamespace(step=lambda: None)  # fused Adam has no meta kernel
    stand_in = SimpleNamespace(module=module, optimizer=wrapper, basic_optimizer=None, gradient_clipping=lambda: 0.5)
    stand_in.enable_backward_allreduce = True
    Zero0(stand_in, type(ranks)(0, 1, torch.device("meta"), ranks.store)).fill_gradients()
    with Counting() as counted:
        wrapper.step()
    assert counted.calls["_local_scalar_dense.default"] == 1
    assert counted.calls.total() < 1000  # DeepSpeed's takes 5,452, and reads 277 numbers
