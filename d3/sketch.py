"""A seeded sparse Johnson-Lindenstrauss projection: each coordinate goes, with a sign, to one of k buckets."""

from collections.abc import Iterable
from itertools import islice

import torch
from torch import Tensor

_CHUNK = 2**20
_SUMS_PER_COPY = 2**23


class Sketch:
    """Inner products survive in expectation, with an error of about |a| |b| / sqrt(k).

    A table for every coordinate would be larger than the model. So one table serves every chunk of coordinates, and
    each chunk's buckets are then shuffled and signed anew.
    """

    def __init__(self, dim: int, seed: int, device: torch.device) -> None:
        self._dim = dim
        self._seed = seed
        generator = torch.Generator().manual_seed(seed)
        self._buckets = torch.randint(dim, (_CHUNK,), generator=generator, dtype=torch.int32).to(device)
        self._signs = signs((_CHUNK,), generator).to(device)

    def __call__(self, tensors: Iterable[Tensor]) -> Tensor:
        """[k] in float64, on the CPU. Vectors are comparable if their tensors have the same shapes and order."""
        total = torch.zeros(self._dim, dtype=torch.float64)
        generator = torch.Generator().manual_seed(self._seed + 1)
        chunks = (self._bucket_sums(chunk) for tensor in tensors for chunk in tensor.reshape(-1).split(_CHUNK))
        # The shuffles are drawn on the host, and each copy waits for the device. So many chunks' sums go in one copy.
        while batch := list(islice(chunks, max(1, _SUMS_PER_COPY // self._dim))):
            for sums in torch.stack(batch).cpu():
                shuffle = torch.randperm(self._dim, generator=generator)
                total += sums[shuffle] * signs((self._dim,), generator)
        return total

    def _bucket_sums(self, chunk: Tensor) -> Tensor:
        values = chunk.to(self._signs.device) * self._signs[: len(chunk)]
        return values.new_zeros(self._dim).index_add_(0, self._buckets[: len(chunk)], values)


def signs(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Random -1 and 1, in float32."""
    return torch.empty(shape, device=generator.device).random_(2, generator=generator).mul_(2).sub_(1)
