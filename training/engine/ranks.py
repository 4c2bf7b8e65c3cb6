"""The few collectives that the stages need."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import safetensors.torch
import torch
import torch.distributed as distributed
from torch import Tensor

from training.errors import UserError

# One rank may be hours behind, building a cache or writing a model. A rank that has died is the watchdog's matter.
_PATIENCE = timedelta(days=7)


def wait_at(store: distributed.Store, size: int) -> None:
    """A barrier that, unlike a collective, does not time out."""
    meeting, place = divmod(store.add("arrivals", 1) - 1, size)
    if place == size - 1:
        store.set(f"meeting/{meeting}", "")
    store.wait([f"meeting/{meeting}"], _PATIENCE)


@dataclass(frozen=True)
class Ranks:
    """Neighbouring ranks, `parts` at a time, form a replica, which takes the same rows. Only one size may exceed 1."""

    rank: int
    size: int
    device: torch.device
    store: distributed.Store
    tensor_size: int = 1
    pipeline_size: int = 1
    sequence_size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def parts(self) -> int:
        return self.tensor_size * self.pipeline_size * self.sequence_size

    @property
    def part(self) -> int:
        return self.rank % self.parts

    @property
    def replica(self) -> int:
        return self.rank // self.parts

    @property
    def replicas(self) -> int:
        return self.size // self.parts

    @property
    def data_parallel_size(self) -> int:
        """The ranks that have the same weights: DeepSpeed averages their gradients, and ZeRO shards over them."""
        return self.replicas * self.sequence_size

    @property
    def has_results(self) -> bool:
        """Whether this rank's figures stand for its replica. In a pipeline only the last stage has any."""
        return self.part == self.pipeline_size - 1

    def sum(self, values: dict[str, Tensor]) -> dict[str, float]:
        """Each scalar, summed over the replicas. All ranks must give the same names in the same order."""
        totals = self.total(torch.stack([value.double() for value in values.values()]))
        return dict(zip(values, totals.tolist(), strict=True))

    def total(self, own: Tensor, is_of_blocks: bool = False) -> Tensor:
        """The sum of the replicas' tensors, on the device.

        With `is_of_blocks`, each rank has counted what went through its own blocks, of its own tokens.
        """
        total = own.to(self.device, copy=True)
        if not (self.has_results or (is_of_blocks and self.tensor_size == 1)):
            total.zero_()
        distributed.all_reduce(total)
        return total

    def total_over_parts(self, own: Tensor) -> float:
        """The sum of scalars over the parts of a model's weights. All ranks get the very same number."""
        total = own.double() / self.data_parallel_size
        if self.size > 1:
            distributed.all_reduce(total)
        return float(total)

    def max(self, value: int) -> int:
        if self.size == 1:
            return value
        largest = torch.tensor(value, device=self.device)
        distributed.all_reduce(largest, distributed.ReduceOp.MAX)
        return int(largest)

    def any(self, condition: bool) -> bool:
        return bool(self.max(int(condition)))

    def gather_over_replicas(self, vector: Tensor) -> list[Tensor]:
        """The vectors of the ranks that hold the same part of a model as this one."""
        return self._gather_vectors(vector)[self.part :: self.parts]

    def merge(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The union of every rank's named CPU tensors, of any shapes. They travel as safetensors, not as pickles.

        Of those with the same name the last rank's holds, which in a pipeline is the one with results.
        """
        if self.size == 1:
            return tensors
        merged: dict[str, Tensor] = {}
        sent = safetensors.torch.save({name: own.clone() for name, own in tensors.items()})
        for received in self._gather_bytes(sent):
            merged |= safetensors.torch.load(received)
        return merged

    def each(self, action: Callable[[], Any], may_take_hours: bool = True) -> list[Any]:
        """What `action` returns on every rank, by way of JSON. A UserError on one rank is raised on all.

        Unless it `may_take_hours`, a rank that is late for it or in it counts as hanging, as at any collective.
        """
        try:
            outcome = {"result": action()}
        except UserError as error:
            outcome = {"error": str(error)}
        if may_take_hours:
            self.wait_for_all()
        outcomes = [json.loads(received) for received in self._gather_bytes(json.dumps(outcome).encode())]
        for outcome in outcomes:
            if "error" in outcome:
                raise UserError(outcome["error"])
        return [outcome["result"] for outcome in outcomes]

    def on_main(self, action: Callable[[], Any], may_take_hours: bool = True) -> Any:
        """`each`, for an action that only rank 0 takes."""
        return self.each(action if self.is_main else lambda: None, may_take_hours)[0]

    def wait_for_all(self) -> None:
        wait_at(self.store, self.size)
        self.max(0)  # rank 0 holds the store, and must not leave before the others have read it

    def _gather_bytes(self, own: bytes) -> list[bytes]:
        vectors = self._gather_vectors(torch.frombuffer(bytearray(own), dtype=torch.uint8))
        return [vector.cpu().numpy().tobytes() for vector in vectors]

    def _gather_vectors(self, own: Tensor) -> list[Tensor]:
        lengths = [int(length) for length in self._gather(torch.tensor([len(own)]))]
        vectors = self._gather(torch.nn.functional.pad(own, (0, max(lengths) - len(own))))
        return [vector[:length] for vector, length in zip(vectors, lengths, strict=True)]

    def _gather(self, own: Tensor) -> list[Tensor]:
        gathered = [torch.empty_like(own, device=self.device) for _ in range(self.size)]
        distributed.all_gather(gathered, own.to(self.device))
        return gathered
