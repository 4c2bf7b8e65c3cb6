"""D3 data scheduling for any PyTorch loop: gradients in, an order out. Only the names in `__all__` are public."""

from d3.config import D3Config
from d3.scheduler import D3Scheduler
from d3.solvers import greedy_insertion_order, random_swap_order, row_sum_order, violation_cost

__all__ = ["D3Config", "D3Scheduler", "greedy_insertion_order", "random_swap_order", "row_sum_order", "violation_cost"]
