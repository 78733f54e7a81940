"""Recognise equal clouds, whose distance must be 0 and not a rounding error."""

import torch
from torch import Tensor

from .._estimators.common import Clouds
from .._tensors import total
from .far_groups import EQUAL_MASS


def are_equal(clouds: Clouds) -> Tensor:
    """Tell for each problem, (B, 1), whether both clouds put the same mass on each place."""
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
    return total(~(surplus.abs() <= EQUAL_MASS * mass)) == 0
