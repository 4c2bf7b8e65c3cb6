"""A row's gradient in a few thousand numbers, from its tokens' activations and output gradients.

A linear map's gradient is the sum over tokens of their outer products, so projecting both factors projects it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

_MEMORY = 0.95  # of the moments, from one step to the next
_DAMPING = 1e-3  # of the mean eigenvalue
_FEW_TOKENS = 16  # the coherence of a shorter row is mostly noise


def unit(vectors: Tensor) -> Tensor:
    """Along the last dimension. A vector of zeros stays one."""
    return normalize(vectors, dim=-1, eps=1e-30)


class Projection:
    """A seeded Johnson-Lindenstrauss projection to at most `dim` numbers."""

    def __init__(self, dim: int, seed: int) -> None:
        self._dim = dim
        self._seed = seed
        self._matrix: Tensor | None = None

    def __call__(self, vectors: Tensor) -> Tensor:
        """[count, width] -> [count, dim or width], in fp32."""
        width = vectors.shape[1]
        if width <= self._dim:
            return vectors.float()
        if self._matrix is None:
            drawn = torch.randn(width, self._dim, generator=torch.Generator().manual_seed(self._seed))
            self._matrix = torch.linalg.qr(drawn).Q.to(vectors.device)
        return vectors.float() @ self._matrix


def moments_of(tokens: Tensor) -> Tensor:
    """Sums that add up over passes and ranks. `tokens` is [2, tokens, side]: activations, then output gradients."""
    with_ones = torch.nn.functional.pad(tokens, (0, 1), value=1.0).double()
    return with_ones.mT @ with_ones


class Whitener:
    """Both factors are whitened, as in K-FAC, and each token then counts once.

    Without that, a few directions that all text shares decide every inner product.
    """

    def __init__(self, moments: Tensor) -> None:
        self.moments = moments
        means = moments / moments[:, -1:, -1:].clamp(min=1)
        self._mean = means[0, -1, :-1]
        covariances = means[:, :-1, :-1].clone()
        covariances[0] -= self._mean.outer(self._mean)
        values, vectors = torch.linalg.eigh(covariances)
        values = values.clamp(min=0)
        scales = (values + _DAMPING * values.mean(dim=1, keepdim=True) + 1e-30).rsqrt()
        self._matrices = (vectors * scales[:, None]) @ vectors.mT

    def after(self, moments: Tensor) -> "Whitener":
        """With those of one more step."""
        return Whitener(_MEMORY * self.moments + moments)

    def sketches(self, tokens: Tensor, counts: Sequence[int]) -> Tensor:
        """[rows, side * side], of rows with so many `tokens` each."""
        centred = torch.stack([tokens[0] - self._mean.to(tokens), tokens[1]])
        white = unit(centred @ self._matrices.to(tokens))
        return torch.stack([(row[1].T @ row[0]).flatten() for row in white.split(list(counts), dim=1)])


def coherence(sketches: Tensor, counts: Tensor) -> Tensor:
    """[rows]: a row's influence on itself, the mean inner product of two of its tokens. Loops have the most."""
    return (sketches.square().sum(dim=1) / counts.clamp(min=1) - 1) / (counts + _FEW_TOKENS)
