from dataclasses import dataclass
from typing import Literal, get_args

Estimator = Literal["hutchinson", "layer_fisher", "directional", "fisher", "first_order", "oracle"]
Solver = Literal["rsr", "greedy_insertion", "row_sum", "balanced", "keep"]


@dataclass(frozen=True, kw_only=True)
class D3Config:
    """The defaults are the published method. docs/d3.md explains each setting."""

    window: int = 60
    sketch_dim: int = 3500
    estimator: Estimator = "hutchinson"
    solver: Solver = "rsr"
    probes: int = 1  # Hutchinson's vectors for each batch, or the directional estimate's reference batches
    gamma: float = 1e-5  # it only scales S, except in the oracle
    seed: int = 0

    def __post_init__(self) -> None:
        for name, least in (("window", 2), ("sketch_dim", 1), ("probes", 1), ("seed", 0)):
            if not isinstance(value := getattr(self, name), int) or value < least:
                raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
        for name, choices in (("estimator", get_args(Estimator)), ("solver", get_args(Solver))):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}.")
        if not 0 < self.gamma < float("inf"):
            raise ValueError(f"gamma must be above 0 and finite, not {self.gamma}.")
