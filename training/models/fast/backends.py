"""Keeps PyTorch from the back ends that prepare a kernel for each shape, as hardly two of our passes share one."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def without_kernels_per_shape(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """cuDNN takes longer to plan an attention than a whole pass takes, and oneDNN's kernels fragment the heap.

    In fp32 on x86 oneDNN has only GELU to offer. Elsewhere it multiplies the matrices, and stays.
    """
    one_dnn = bool(torch.backends.mkldnn.enabled)
    cudnn = torch.backends.cuda.cudnn_sdp_enabled()
    is_needless = device.type == "cpu" and dtype == torch.float32 and platform.machine() == "x86_64"
    _enable(one_dnn and not is_needless, cudnn=False)
    try:
        yield
    finally:
        _enable(one_dnn, cudnn)


def _enable(one_dnn: bool, cudnn: bool) -> None:
    torch.backends.mkldnn.enabled = one_dnn  # type: ignore[assignment]
    torch.backends.cuda.enable_cudnn_sdp(cudnn)
