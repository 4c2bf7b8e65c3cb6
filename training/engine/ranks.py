"""The few collectives that the stages need."""

from dataclasses import dataclass

import safetensors.torch
import torch
import torch.distributed as distributed
from torch import Tensor


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    device: torch.device

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, values: dict[str, Tensor]) -> dict[str, float]:
        """Each scalar, summed over the ranks. All must give the same names in the same order."""
        totals = torch.stack([value.double() for value in values.values()]).to(self.device)
        distributed.all_reduce(totals)
        return dict(zip(values, totals.tolist(), strict=True))

    def merge(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The union of every rank's named CPU tensors, of any shapes. They travel as safetensors, not as pickles."""
        if self.size == 1:
            return tensors
        serialized = safetensors.torch.save({name: tensor.clone() for name, tensor in tensors.items()})
        payload = torch.frombuffer(bytearray(serialized), dtype=torch.uint8).to(self.device)
        sizes = [int(size) for size in self._gather(torch.tensor([len(payload)], device=self.device))]
        payloads = self._gather(torch.nn.functional.pad(payload, (0, max(sizes) - len(payload))))
        merged: dict[str, Tensor] = {}
        for received, size in zip(payloads, sizes, strict=True):
            merged |= safetensors.torch.load(received[:size].cpu().numpy().tobytes())
        return merged

    def wait_for_all(self) -> None:
        self.sum({"arrived": torch.ones(())})

    def _gather(self, tensor: Tensor) -> list[Tensor]:
        gathered = [torch.empty_like(tensor) for _ in range(self.size)]
        distributed.all_gather(gathered, tensor)
        return gathered
