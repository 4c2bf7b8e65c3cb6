import copy

import pytest
import torch
from torch.testing import assert_close

from training.engine.optimizer import multi_tensor_step
from training.engine.runtime import initialize, start_ranks


@pytest.mark.parametrize("clip", [0.0, 0.5])
def test_the_multi_tensor_step_is_deepspeeds_own(clip):
    start_ranks()
    torch.manual_seed(0)
    model = torch.nn.ModuleList(torch.nn.Linear(6, 6) for _ in range(3))
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": clip, "bf16": {"enabled": True}}
    # Not Adam, whose update would hide a wrong scale.
    ours, theirs = (
        initialize(each, config, torch.optim.SGD(each.parameters(), lr=0.1)).optimizer
        for each in (model, copy.deepcopy(model))
    )
    assert type(ours).__name__ == "FP16_UnfusedOptimizer"
    for size in (1.0, torch.inf, 0.01, torch.nan, 3.0):
        for pair in list(zip(ours.fp16_groups[0], theirs.fp16_groups[0], strict=True))[:-1]:  # the last has none
            gradient = (size * torch.randn(pair[0].shape)).bfloat16()
            for weight in pair:
                weight.grad = gradient.clone()
        multi_tensor_step(ours)
        theirs.step()
        assert ours.overflow == theirs.overflow == (not size < torch.inf)
        assert_close(ours.fp32_groups, theirs.fp32_groups, atol=1e-6, rtol=0)
        assert all(half.equal(full.bfloat16()) for half, full in zip(*ours.fp16_groups, *ours.fp32_groups, strict=True))
