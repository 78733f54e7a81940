"""Find the mass that both clouds hold at the same place."""

import torch
from torch import Tensor

from .._estimators.common import Clouds

# Masses within this share of each other differ only by the rounding of float64 weights.
EQUAL_MASS = 1e-13


def cancels(clouds: Clouds) -> Tensor:
    """Tell for each point of x and then y, (B, N + M), whether both have equal mass there."""
    points, weights = torch.cat(clouds[:2], 1), torch.cat([clouds.a, -clouds.b], 1)
    # Sorting along a skew direction brings the copies of each point together.
    direction = torch.arange(1, points.shape[2] + 1, device=points.device).double().sin()
    order = (points * direction).sum(2).argsort(1)
    points, weights = points.take_along_dim(order[..., None], 1), weights.gather(1, order)
    places = (points != points.roll(1, 1)).any(2).cumsum(1)
    places -= places[:, :1].clone()
    surplus, mass = (
        torch.zeros_like(weights).scatter_add_(1, places, it) for it in (weights, weights.abs())
    )
    balanced = (surplus.abs() <= EQUAL_MASS * mass).gather(1, places)
    return torch.empty_like(balanced).scatter_(1, order, balanced)


def are_equal(clouds: Clouds) -> Tensor:
    """Return (B, 1). The distance between equal clouds must be 0, and not a rounding error."""
    return cancels(clouds).all(1, keepdim=True)
