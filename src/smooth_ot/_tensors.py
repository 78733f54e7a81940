"""Small operations on the shapes that every layer shares.

Points are (B, N, D), a number per point is (B, N, 1) and a number per problem is (B, 1, 1), so
that all three broadcast against each other. B counts independent problems.
"""

import torch
from torch import Tensor


def total(values: Tensor) -> Tensor:
    """Sum over each problem's points."""
    return values.sum(1, keepdim=True)


def norms(vectors: Tensor) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return lengths


def divide(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Divide by a non-negative number, with 0 / 0 = 0."""
    return numerator / denominator.clamp(min=torch.finfo(denominator.dtype).tiny)


def finite_log(weights: Tensor) -> Tensor:
    """Take logs, with a huge negative number for 0: -inf gives NaN in a running soft maximum."""
    return weights.log().clamp_(min=-1e30)


def take(values: Tensor, index: Tensor) -> Tensor:
    """Pick the points `index` (B, P, 1) from `values` (B, N, F)."""
    picked = values.flatten(0, 1).index_select(0, flat_index(index, values.shape[1]))
    return picked.view(*index.shape[:2], -1)


def flat_index(index: Tensor, size: int) -> Tensor:
    """Number the points `index` (B, P, 1) through the whole batch, of `size` points a problem."""
    starts = torch.arange(0, len(index) * size, size, device=index.device)
    return (index + starts.view(-1, 1, 1)).flatten()


def inverse_cdf(weights: Tensor, levels: Tensor) -> Tensor:
    """Return the points (B, P, 1) at which `weights` add up to the shares `levels` in [0, 1)."""
    cumulative = weights[..., 0].cumsum(1, dtype=torch.float64)
    index = torch.searchsorted(cumulative, levels[..., 0] * cumulative[:, -1:], right=True)
    return index.clamp_(max=weights.shape[1] - 1)[..., None]
