"""How much host memory there is, and where a model's whole copy goes if that is too little."""

import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

from training.launcher import place

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_SHARE_OF_FREE_MEMORY = 0.5  # the rest is for the block being gathered, and for writing


def host_capacity() -> int:
    """What each rank of this machine could hold, with what it holds now."""
    shared = psutil.virtual_memory().available + psutil.Process().memory_info().rss * place().local_size
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            shared = min(shared, int(Path(path).read_text()))
    return shared // place().local_size


def free_host_memory() -> int:
    return (host_capacity() - psutil.Process().memory_info().rss) * place().local_size


class Spill:
    """Leaves tensors in memory while there is room, and moves the rest to mapped files in `folder`.

    The files have no name, so they go with their tensors, also when the process is killed.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._room = _SHARE_OF_FREE_MEMORY * free_host_memory()

    def kept(self, tensor: Tensor) -> Tensor:
        self._room -= tensor.nbytes
        if self._room >= 0 or not tensor.nbytes:
            return tensor
        try:
            return self._mapped(tensor)
        except (OSError, RuntimeError):  # the other ranks wait in a collective, and memory may yet do
            return tensor

    def _mapped(self, tensor: Tensor) -> Tensor:
        self._folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=self._folder) as file:
            # Written before it is mapped: through a mapping, a full disk is a SIGBUS.
            file.write(tensor.reshape(-1).view(torch.uint8).numpy().data)
            file.flush()
            # Python's own mmap would keep a descriptor open for each tensor.
            path = f"/proc/self/fd/{file.fileno()}"
            return torch.from_file(path, shared=True, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)
