"""The output layers, run only on the positions that are wanted.

Each is a module that shares the model's own head parameters, so ZeRO-3 gathers them once per pass however
many chunks a rank has.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

LOGITS_PER_CHUNK = 2**24


class SharedLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias


class ScalarHead(SharedLinear):
    def forward(self, hidden: Tensor) -> Tensor:
        # In fp32: bf16 has only 8 bits for a score, too few to tell close answers apart.
        bias = None if self.bias is None else self.bias.float()
        return functional.linear(hidden.float(), self.weight.float(), bias).squeeze(-1)


class LogProbHead(SharedLinear):
    def forward(self, hidden: Tensor, targets: Tensor, temperature: float, with_entropy: bool) -> tuple[Tensor, Tensor]:
        return _ChunkedLogProbs.apply(hidden, self.weight, self.bias, targets, temperature, with_entropy)

    def logits(self, hidden: Tensor) -> Tensor:
        return functional.linear(hidden, self.weight, self.bias)


def target_log_probs(logits: Tensor, targets: Tensor, temperature: float, with_entropy: bool) -> tuple[Tensor, Tensor]:
    """The targets' log-probs, and the entropies (0 unless asked for; no gradient)."""
    log_probs = _log_softmax(logits, temperature)
    picked = log_probs.gather(1, targets[:, None]).squeeze(1)
    entropy = torch.special.entr(log_probs.detach().exp()).sum(dim=1) if with_entropy else torch.zeros_like(picked)
    return picked, entropy


def _log_softmax(logits: Tensor, temperature: float) -> Tensor:
    return torch.log_softmax(logits.float() if temperature == 1 else logits.float() / temperature, dim=-1)


def _chunks(rows: int, vocabulary: int) -> Iterator[slice]:
    size = max(1, LOGITS_PER_CHUNK // vocabulary)
    return (slice(start, start + size) for start in range(0, rows, size))


class _ChunkedLogProbs(torch.autograd.Function):
    """Never holds more than one chunk of logits: the backward pass computes them again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        with_entropy: bool,
    ) -> tuple[Tensor, Tensor]:
        parts = [
            target_log_probs(functional.linear(hidden[rows], weight, bias), targets[rows], temperature, with_entropy)
            for rows in _chunks(len(hidden), len(weight))
        ]
        log_probs, entropy = (torch.cat(column) for column in zip(*parts, strict=True))
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.temperature = temperature
        ctx.mark_non_differentiable(entropy)
        return log_probs, entropy

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        hidden_grad = torch.empty_like(hidden)
        # Summed in fp32, or the chunks' rounding would add up.
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        bias_grad = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for rows in _chunks(len(hidden), len(weight)):
            # d log p(target) / d logits = (one-hot - p) / temperature
            logits_grad = _log_softmax(functional.linear(hidden[rows], weight, bias), ctx.temperature).exp_()
            logits_grad[torch.arange(len(logits_grad), device=hidden.device), targets[rows]] -= 1
            logits_grad = logits_grad.mul_(upstream[rows, None] / -ctx.temperature).to(hidden.dtype)
            hidden_grad[rows] = logits_grad @ weight
            if weight_grad is not None and hidden.dtype == torch.float32:
                weight_grad.addmm_(logits_grad.T, hidden[rows])
            elif weight_grad is not None:
                weight_grad += logits_grad.T @ hidden[rows]
            if bias_grad is not None:
                bias_grad += logits_grad.sum(dim=0)
        return hidden_grad, weight_grad, bias_grad, None, None, None
