"""The output layers, run only on the positions that are wanted.

Each is a module that shares the model's own head parameters, so ZeRO-3 gathers them once per pass however
many chunks a rank has.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from training.algorithms.nucleus import Support
from training.models.kernels.products import add_product, fp32_product, product

LOGITS_PER_CHUNK = 2**24
# Each chunk reads the weights and adds to their gradient. A GPU needs about a thousand rows to hide that.
GPU_CHUNK_FACTOR = 8


def rows_per_chunk(weight: Tensor) -> int:
    """How many positions' logits a head with this weight, [vocabulary, width], computes at a time."""
    return max(1, LOGITS_PER_CHUNK * (1 if weight.is_cpu else GPU_CHUNK_FACTOR) // len(weight))


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    logits = fp32_product(hidden, weight.T)
    return logits if bias is None else logits.add_(bias)


@dataclass(frozen=True)
class SequenceLoss:
    """A sum of one term for each sequence, which the head may differentiate while it still has the logits."""

    total: Callable[[Tensor], Tensor]  # from the log-probs of the whole pass, [positions], to a scalar
    lengths: Sequence[int]  # each sequence's count of positions
    per_token: bool = False  # whether a token's gradient depends on no other token's log-prob


class HeadOutput(NamedTuple):
    log_probs: Tensor  # [positions], of the targets
    entropy: Tensor  # [positions], without a gradient; 0 unless asked for
    loss: Tensor  # 0 unless a loss was given, and then it alone has a gradient

    @classmethod
    def of(cls, log_probs: Tensor, entropy: Tensor, loss: SequenceLoss | None) -> "HeadOutput":
        """Apply `loss` by plain autograd."""
        if loss is None:
            return cls(log_probs, entropy, log_probs.new_zeros(()))
        return cls(log_probs.detach(), entropy, loss.total(log_probs))


@dataclass(frozen=True)
class _Request:
    """What the head is asked for. None of it has a gradient."""

    targets: Tensor
    temperature: float
    with_entropy: bool
    chunk_rows: int
    into: Tensor | None  # the weight's gradient, if it is added to in place
    cap: float | None
    tokens: Tensor | None  # those whose logits are shifted
    support: Support | None


class SharedLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight = linear.weight
        self.bias = linear.bias


class ScalarHead(SharedLinear):
    def forward(self, hidden: Tensor) -> Tensor:
        """[positions, width] -> [positions]."""
        # In fp32: bf16 has only 8 bits for a score, too few to tell close answers apart.
        bias = None if self.bias is None else self.bias.float()
        return functional.linear(hidden.float(), self.weight.float(), bias).squeeze(-1)


class LogProbHead(SharedLinear):
    """Holds no more logits than two chunks, or one and the size of its own gradient."""

    accumulates_in_place = False
    lora_rows: nn.Parameter  # `token_rows` sets these two: what is added to the weight's rows of some tokens
    lora_tokens: Tensor | None

    def __init__(self, linear: nn.Linear, config: object = None) -> None:
        """Some families scale or cap their logits, as their text `config` says. The self-check sees any other way."""
        super().__init__(linear)
        self.scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self.cap = getattr(config, "final_logit_softcapping", None)
        self.register_buffer("lora_tokens", None, persistent=False)

    def forward(
        self,
        hidden: Tensor,
        targets: Tensor,
        temperature: float,
        with_entropy: bool,
        loss: SequenceLoss | None = None,
        support: Support | None = None,
    ) -> HeadOutput:
        """`hidden` is [positions, width], and `targets` is [positions]. Without `support`, every token counts."""
        into = self.weight.grad if self.accumulates_in_place else None
        chunk_rows = rows_per_chunk(self.weight)
        request = _Request(targets, temperature, with_entropy, chunk_rows, into, self.cap, self.lora_tokens, support)
        hidden = self._scaled(hidden)
        shifts = self._shifts(hidden)
        # Fusing holds a gradient of a trained weight's size, so for few positions it is less to keep their logits.
        room = request.chunk_rows + (self.weight.shape[1] if self.weight.requires_grad else 0)
        keeps_logits = torch.is_grad_enabled() and len(hidden) <= room
        if loss and torch.is_grad_enabled() and not keeps_logits:
            return HeadOutput(*_FusedLoss.apply(hidden, self.weight, self.bias, shifts, request, loss))
        log_probs, entropy = _LogProbs.apply(hidden, self.weight, self.bias, shifts, request, keeps_logits)
        return HeadOutput.of(log_probs, entropy, loss)

    def logits(self, hidden: Tensor) -> Tensor:
        """[positions, width] -> [positions, vocabulary] in fp32, for sampling."""
        hidden = self._scaled(hidden)
        logits = self.product(hidden)
        if self.lora_tokens is not None:
            logits = logits.index_add(1, self.lora_tokens, self._shifts(hidden))
        return (logits / self.cap).tanh() * self.cap if self.cap else logits

    def product(self, hidden: Tensor) -> Tensor:
        """The linear layer alone."""
        return _logits(hidden, self.weight, self.bias)

    def _scaled(self, hidden: Tensor) -> Tensor:
        return hidden if self.scale == 1 else hidden * self.scale

    def _shifts(self, hidden: Tensor) -> Tensor:
        """[positions, shifted tokens]."""
        if self.lora_tokens is None:
            return hidden.new_empty(len(hidden), 0)
        return functional.linear(hidden.float(), self.lora_rows.float())


def plain_head(
    logits: Tensor,
    targets: Tensor,
    temperature: float,
    with_entropy: bool,
    loss: SequenceLoss | None,
    support: Support | None = None,
) -> HeadOutput:
    """What `LogProbHead` gives, from logits that the model has computed itself, [positions, vocabulary]."""
    logits = logits.float()
    if support:
        logits = logits.masked_fill(support.outside(logits, targets, slice(0, len(logits))), -math.inf)
    log_probs = torch.log_softmax(logits if temperature == 1 else logits / temperature, dim=-1)
    picked = log_probs.gather(1, targets[:, None]).squeeze(1)
    entropy = torch.special.entr(log_probs.detach().exp()).sum(dim=1) if with_entropy else torch.zeros_like(picked)
    return HeadOutput.of(picked, entropy, loss)


class _Inputs(NamedTuple):
    """Of the head. Each may need a gradient."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    shifts: Tensor


class _Softmax:
    """Of one chunk. It works in place, as every copy of the logits is a trip through main memory."""

    def __init__(self, inputs: _Inputs, request: _Request, rows: slice) -> None:
        self.rows = rows
        self.is_released = False
        self._targets = request.targets[rows, None]
        self._temperature = request.temperature
        self._dtype = inputs.hidden.dtype
        shifted = _logits(inputs.hidden[rows], inputs.weight, inputs.bias)
        if request.tokens is not None:
            shifted.index_add_(1, request.tokens, inputs.shifts[rows])
        self._tanh = None
        if request.cap:
            self._tanh = shifted.div_(request.cap).tanh_()
            shifted = self._tanh * request.cap
        if request.support:
            shifted.masked_fill_(request.support.outside(shifted, request.targets[rows], rows), -math.inf)
        shifted.sub_(shifted.amax(dim=1, keepdim=True))
        if request.temperature != 1:
            shifted.div_(request.temperature)
        picked = shifted.gather(1, self._targets).squeeze(1)
        self._weights = shifted.exp() if request.with_entropy else shifted.exp_()
        self._total = self._weights.sum(dim=1)
        self.log_probs = picked - self._total.log()
        self.entropy = torch.zeros_like(picked)
        if request.with_entropy:  # nansum: a logit of minus infinity adds nothing
            self.entropy = self._total.log() - shifted.mul_(self._weights).nansum(dim=1) / self._total

    def logits_gradient(self, slopes: Tensor) -> Tensor:
        """d log p(target) / d logits = (one-hot - p) / temperature. It uses the chunk up."""
        slopes = slopes[:, None] / self._temperature
        gradient = self._weights.mul_(-slopes / self._total[:, None]).scatter_add_(1, self._targets, slopes)
        if self._tanh is not None:
            gradient.mul_(self._tanh.square_().neg_().add_(1))
        self.release()
        return gradient.to(self._dtype)

    def release(self) -> None:
        del self._weights, self._tanh
        self.is_released = True


def _chunks(size: int, most: int) -> list[slice]:
    """They are of even size: a short last one would still cost a whole read of the weights."""
    count = -(-size // most)
    return [slice(size * index // count, size * (index + 1) // count) for index in range(count)]


class _Gradients:
    """Of the head's inputs. Those of the parameters are summed in fp32, or the chunks' rounding would add up."""

    def __init__(self, inputs: _Inputs, request: _Request, needed: tuple[bool, ...]) -> None:
        self._hidden = inputs.hidden
        self._weight = inputs.weight
        self._tokens = request.tokens
        _, self._needs_weight, self._needs_bias, *_ = needed
        self.hidden = torch.empty_like(inputs.hidden)
        self.shifts = torch.empty_like(inputs.shifts)
        self.weight = request.into
        self.bias: Tensor | None = None

    def add(self, softmax: _Softmax, slopes: Tensor) -> None:
        """`slopes` is the loss's gradient in the log-probs of the whole pass, [positions]."""
        rows = softmax.rows
        logits_gradient = softmax.logits_gradient(slopes[rows])
        self.hidden[rows] = product(logits_gradient, self._weight)
        if self._tokens is not None:
            self.shifts[rows] = logits_gradient[:, self._tokens]
        if self._needs_weight:
            self.weight = add_product(self.weight, logits_gradient.T, self._hidden[rows])
        if self._needs_bias:
            self.bias = logits_gradient.sum(dim=0, dtype=torch.float32) + (0 if self.bias is None else self.bias)


class _LogProbs(torch.autograd.Function):
    """The backward pass computes the logits again, unless they are kept."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, shifts: Tensor, request: _Request, keeps: bool
    ) -> tuple[Tensor, Tensor]:
        inputs = _Inputs(hidden, weight, bias, shifts)
        softmaxes = []
        for rows in _chunks(len(hidden), request.chunk_rows):
            softmaxes.append(_Softmax(inputs, request, rows))
            if not keeps:
                softmaxes[-1].release()
        log_probs = torch.cat([softmax.log_probs for softmax in softmaxes])
        entropy = torch.cat([softmax.entropy for softmax in softmaxes])
        ctx.request = replace(request, with_entropy=False)
        ctx.kept = softmaxes if keeps else None
        ctx.save_for_backward(*inputs)
        ctx.mark_non_differentiable(entropy)
        return log_probs, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        inputs = _Inputs(*ctx.saved_tensors)
        gradients = _Gradients(inputs, ctx.request, ctx.needs_input_grad)
        chunks = _chunks(len(inputs.hidden), ctx.request.chunk_rows)
        for softmax in ctx.kept or (_Softmax(inputs, ctx.request, rows) for rows in chunks):
            gradients.add(softmax, upstream)
        weight = gradients.weight if ctx.request.into is None else None
        return gradients.hidden, weight, gradients.bias, gradients.shifts, None, None


class _FusedLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits are at hand: three matmuls in place of four.

    The loss is never given a part of a sequence. It gets the log-probs of the whole pass, with 0 for those still to
    come, and a chunk waits for its gradient until none of those is in its sequences. The chunks are those of a pass
    without gradients, as a product of another shape may round differently.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        shifts: Tensor,
        request: _Request,
        loss: SequenceLoss,
    ) -> tuple[Tensor, Tensor, Tensor]:
        inputs = _Inputs(hidden, weight, bias, shifts)
        gradients = _Gradients(inputs, replace(request, into=None), ctx.needs_input_grad)
        log_probs = hidden.new_zeros(len(hidden), dtype=torch.float32)
        entropy = torch.empty_like(log_probs)
        used_slopes = []
        ends = list(accumulate(loss.lengths))
        waiting: list[_Softmax] = []
        for rows in _chunks(len(hidden), request.chunk_rows):
            if len(waiting) > 1:
                waiting[-2].release()
            waiting.append(_Softmax(inputs, request, rows))
            log_probs[rows] = waiting[-1].log_probs
            entropy[rows] = waiting[-1].entropy
            complete = rows.stop if loss.per_token else max((end for end in ends if end <= rows.stop), default=0)
            if waiting[0].rows.stop > complete:
                continue
            with torch.enable_grad():
                leaf = log_probs.detach().requires_grad_()
                total = loss.total(leaf)
                (slopes,) = torch.autograd.grad(total, leaf)
            while waiting and waiting[0].rows.stop <= complete:
                softmax = waiting.pop(0)
                used_slopes.append(slopes[softmax.rows].clone())
                gradients.add(_Softmax(inputs, request, softmax.rows) if softmax.is_released else softmax, slopes)
        if loss.per_token:
            # The last call had every log-prob, so it shows a false claim. This check does not wait for the device.
            differs = (torch.cat(used_slopes) - slopes).abs() > 1e-3 * slopes.abs().max()
            torch._assert_async(~differs.any(), "The loss is marked per_token, but it couples a sequence's tokens.")
        ctx.gradients = gradients.hidden, gradients.weight, gradients.bias, gradients.shifts
        ctx.mark_non_differentiable(log_probs, entropy)
        return log_probs, entropy, total.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _log_probs: Tensor, _entropy: Tensor, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, *parameters = ctx.gradients
        del ctx.gradients  # so that autograd can keep them without a copy
        scaled = (None if each is None else each.mul_(upstream) for each in parameters)
        return hidden.float().mul_(upstream), *scaled, None, None
