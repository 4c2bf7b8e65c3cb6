"""What an adapter changes in a model, apart from any layers or files."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from training.models.lora.targets import Factors, matrices_of
from training.models.rounding import round_into, rounded
from training.models.shards import editing


@dataclass
class Update:
    """By the model's own names, in fp32."""

    factors: dict[str, Factors] = field(default_factory=dict)  # with their scale in `up`
    rows: dict[str, dict[int, Tensor]] = field(default_factory=dict)  # by embedding or head, new rows by token
    score: dict[str, Tensor] = field(default_factory=dict)  # the parameters of a score head

    def then(self, later: "Update") -> "Update":
        """Both as one, exactly. Their ranks add up."""
        factors = self.factors | later.factors
        for name in self.factors.keys() & later.factors.keys():
            factors[name] = self.factors[name].plus(later.factors[name])
        rows = {name: self.rows.get(name, {}) | later.rows.get(name, {}) for name in self.rows | later.rows}
        return Update(factors, rows, self.score | later.score)

    @torch.no_grad()
    def merge_into(self, transformer: Any) -> None:
        """It must have no LoRA layers."""
        matrices = matrices_of(transformer)
        for name, factors in self.factors.items():
            matrix = matrices[name]
            up, down = matrix.as_stored(factors)
            if matrix.four_bit:
                matrix.four_bit.add(Factors(up.to(matrix.weight.dtype), down.to(matrix.weight.dtype)))
            else:
                with editing(matrix.weight) as weight:
                    round_into(weight, weight + up.to(weight.device) @ down.to(weight.device))
        for name, rows in self.rows.items():
            with editing(transformer.get_submodule(name).weight) as weight:
                weight[list(rows)] = rounded(torch.stack(list(rows.values())), weight.dtype).to(weight.device)
        for name, values in self.score.items():
            with editing(transformer.get_parameter(name)) as weight:
                weight.copy_(values)
