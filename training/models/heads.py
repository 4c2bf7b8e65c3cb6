"""The output layers, run only on the positions that are wanted.

Each is a module that shares the model's own head parameters, so ZeRO-3 gathers them once per pass however
many chunks a rank has.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from training.models.fast import few_rows

LOGITS_PER_CHUNK = 2**24
# With this many rows, one product with a large matrix is half as fast on a CPU as one per block that fits its cache.
_ROWS_IN_BLOCKS, _BLOCK = range(4, 16), 96

# The summed loss of some of the wanted positions, from their log-probs and their place among all.
TokenLoss = Callable[[Tensor, slice], Tensor]


@dataclass(frozen=True)
class _Asked:
    """What the head is asked for. None of it has a gradient."""

    targets: Tensor
    temperature: float
    with_entropy: bool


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
    """Holds no more logits than a chunk and the size of its own gradient."""

    accumulates_in_place = False

    def forward(
        self, hidden: Tensor, targets: Tensor, temperature: float, with_entropy: bool, loss: TokenLoss | None = None
    ) -> tuple[Tensor, ...]:
        """The log-probs and entropies. With `loss`, its sum comes third, and it alone has a gradient."""
        inputs = hidden, self.weight, self.bias, _Asked(targets, temperature, with_entropy)
        # Fusing holds a gradient of a trained weight's size, so for few positions it is less to keep their logits.
        room = LOGITS_PER_CHUNK + (self.weight.numel() if self.weight.requires_grad else 0)
        are_few = len(hidden) * len(self.weight) <= room
        if loss and torch.is_grad_enabled() and not are_few:
            return _FusedLoss.apply(*inputs, loss)
        into = self.weight.grad if self.accumulates_in_place else None
        log_probs, entropy = _LogProbs.apply(*inputs, are_few and torch.is_grad_enabled(), into)
        return with_loss(log_probs, entropy, loss)

    def logits(self, hidden: Tensor) -> Tensor:
        if len(hidden) not in _ROWS_IN_BLOCKS or hidden.device.type != "cpu" or hidden.dtype != torch.float32:
            return few_rows.linear(hidden, self.weight, self.bias)
        whole = len(self.weight) // _BLOCK * _BLOCK
        blocks = self.weight[:whole].unflatten(0, (whole // _BLOCK, _BLOCK))
        parts = torch.bmm(hidden.expand(len(blocks), -1, -1), blocks.mT).transpose(0, 1).flatten(1)
        logits = torch.cat([parts, hidden @ self.weight[whole:].T], dim=1)
        return logits if self.bias is None else logits + self.bias


def target_log_probs(logits: Tensor, targets: Tensor, temperature: float, with_entropy: bool) -> tuple[Tensor, Tensor]:
    """The targets' log-probs, and the entropies (0 unless asked for; no gradient)."""
    log_probs = torch.log_softmax(logits.float() if temperature == 1 else logits.float() / temperature, dim=-1)
    picked = log_probs.gather(1, targets[:, None]).squeeze(1)
    entropy = torch.special.entr(log_probs.detach().exp()).sum(dim=1) if with_entropy else torch.zeros_like(picked)
    return picked, entropy


def with_loss(log_probs: Tensor, entropy: Tensor, loss: TokenLoss | None) -> tuple[Tensor, ...]:
    return (log_probs.detach(), entropy, loss(log_probs, slice(None))) if loss else (log_probs, entropy)


class _Softmax:
    """Of one chunk. It works in place, as every copy of the logits is a trip through main memory."""

    def __init__(self, logits: Tensor, targets: Tensor, temperature: float, with_entropy: bool) -> None:
        self._targets, self._temperature, self._dtype = targets[:, None], temperature, logits.dtype
        shifted = logits.float()
        shifted.sub_(shifted.amax(dim=1, keepdim=True))
        if temperature != 1:
            shifted.div_(temperature)
        picked = shifted.gather(1, self._targets).squeeze(1)
        self._weights = shifted.exp() if with_entropy else shifted.exp_()
        self._total = self._weights.sum(dim=1)
        self.log_probs, self.entropy = picked - self._total.log(), torch.zeros_like(picked)
        if with_entropy:  # nansum: a logit of minus infinity adds nothing
            self.entropy = self._total.log() - shifted.mul_(self._weights).nansum(dim=1) / self._total

    def logits_gradient(self, slopes: Tensor) -> Tensor:
        """d log p(target) / d logits = (one-hot - p) / temperature. It uses the chunk up."""
        slopes = slopes[:, None] / self._temperature
        gradient = self._weights.mul_(-slopes / self._total[:, None]).scatter_add_(1, self._targets, slopes)
        self.release()
        return gradient.to(self._dtype)

    def release(self) -> None:
        del self._weights


def _chunks(hidden: Tensor, weight: Tensor, bias: Tensor | None, asked: _Asked) -> Iterator[tuple[slice, _Softmax]]:
    count = -(-len(hidden) // max(1, LOGITS_PER_CHUNK // len(weight)))
    for index in range(count):  # of even size: a short last one would still cost a whole read of the weights
        rows = slice(len(hidden) * index // count, len(hidden) * (index + 1) // count)
        wanted = asked.targets[rows], asked.temperature, asked.with_entropy
        yield rows, _Softmax(functional.linear(hidden[rows], weight, bias), *wanted)


class _Gradients:
    """Of the head's inputs. Those of the parameters are summed in fp32, or the chunks' rounding would add up."""

    def __init__(self, hidden: Tensor, weight: Tensor, needed: tuple[bool, ...], into: Tensor | None = None) -> None:
        self._hidden, self._weight, self._needed = hidden, weight, needed
        self.found: list[Tensor | None] = [torch.empty_like(hidden), into, None]

    def add(self, rows: slice, logits_gradient: Tensor) -> None:
        hidden, weight, bias = self.found
        assert hidden is not None
        torch.mm(logits_gradient, self._weight, out=hidden[rows])
        if self._needed[1] and weight is None:
            self.found[1] = (logits_gradient.T @ self._hidden[rows]).float()
        elif weight is not None and logits_gradient.dtype == torch.float32:
            weight.addmm_(logits_gradient.T, self._hidden[rows])
        elif weight is not None:
            weight += logits_gradient.T @ self._hidden[rows]
        if self._needed[2]:
            self.found[2] = logits_gradient.sum(dim=0, dtype=torch.float32) + (0 if bias is None else bias)


class _LogProbs(torch.autograd.Function):
    """The backward pass computes the logits again, unless they are kept."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, asked: _Asked, keeps: bool, into: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        ctx.asked, ctx.into, ctx.kept, parts = replace(asked, with_entropy=False), into, [], []
        for rows, softmax in _chunks(hidden, weight, bias, asked):
            parts.append((softmax.log_probs, softmax.entropy))
            if keeps:
                ctx.kept.append((rows, softmax))
            else:
                softmax.release()
        log_probs, entropy = (torch.cat(column) for column in zip(*parts, strict=True))
        ctx.save_for_backward(hidden, weight, bias)
        ctx.mark_non_differentiable(entropy)
        return log_probs, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias = ctx.saved_tensors
        gradients = _Gradients(hidden, weight, ctx.needs_input_grad, ctx.into)
        for rows, softmax in ctx.kept or _chunks(hidden, weight, bias, ctx.asked):
            gradients.add(rows, softmax.logits_gradient(upstream[rows]))
        if ctx.into is not None:
            gradients.found[1] = None
        return *gradients.found, None, None, None


class _FusedLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits are at hand: three matmuls in place of four."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, asked: _Asked, loss: TokenLoss
    ) -> tuple[Tensor, Tensor, Tensor]:
        gradients, parts = _Gradients(hidden, weight, ctx.needs_input_grad), []
        for rows, softmax in _chunks(hidden, weight, bias, asked):
            with torch.enable_grad():
                leaf = softmax.log_probs.detach().requires_grad_()
                part = loss(leaf, rows)
                (slopes,) = torch.autograd.grad(part, leaf)
            parts.append((softmax.log_probs, softmax.entropy, part.detach()[None]))
            gradients.add(rows, softmax.logits_gradient(slopes))
        log_probs, entropy, losses = (torch.cat(column) for column in zip(*parts, strict=True))
        ctx.gradients = gradients.found
        ctx.mark_non_differentiable(log_probs, entropy)
        return log_probs, entropy, losses.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _log_probs: Tensor, _entropy: Tensor, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, *parameters = ctx.gradients
        del ctx.gradients  # so that autograd can keep them without a copy
        scaled = (None if each is None else each.mul_(upstream) for each in parameters)
        return hidden.float().mul_(upstream), *scaled, None, None
