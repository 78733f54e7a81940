"""Bring together groups of points that are too far apart for floats to see within them.

A fill value such as 1e20 makes such a group. If both clouds have the same mass in each group, no
mass moves between groups, and the distance is the same with any gap that is still wide.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._estimators.common import Clouds

# Gaps are closed if they are this many times longer than all shorter ones together.
SEPARATION = 1e4
# A closed gap keeps so many of the groups' diameters, and so many sigmas, blurs or reaches. No
# noise or entropy carries a noticeable mass across that.
KEPT_DIAMETERS, KEPT_LENGTHS = 3, 60
# Masses within this share of each other differ only by the rounding of float64 weights.
EQUAL_MASS = 1e-13


class Groups(NamedTuple):
    """One problem's groups, each by its lowest corner, in float64."""

    corners: Tensor  # (K, D)
    new_corners: Tensor

    def move(self, points: Tensor) -> Tensor:
        """Move any points (N, D) along with the nearest group."""
        points = points.double()
        nearest = torch.cdist(points.nan_to_num(), self.corners, torch.inf).argmin(1)
        return points - self.corners[nearest] + self.new_corners[nearest]


def move_groups(points: Tensor, groups: dict[int, Groups]) -> Tensor:
    """`groups` has an entry for some problems of the batch (B, N, D)."""
    if not groups:
        return points
    moved = [groups[k].move(it) if k in groups else it.double() for k, it in enumerate(points)]
    return torch.stack(moved)


def find_groups(clouds: Clouds, problem: int, length: float, destroys: bool) -> Groups | None:
    """`length` is the longest of sigma, blur and reach. A plan that `destroys` needs no balance."""
    x, y, a, b = (part[problem] for part in clouds)
    points, weights = torch.cat([x, y]).double(), torch.cat([a, -b])
    low, high = points.aminmax(dim=0)
    if not SEPARATION * length < (high - low).max() < torch.inf:
        return None
    ascending, order = points.sort(0)
    gaps = ascending.diff(dim=0, prepend=ascending[:1])
    sizes = gaps[gaps > 0].sort().values
    shorter = torch.cat([sizes.new_zeros(1), sizes[:-1]]).cumsum(0) + length
    for least in sizes[(sizes > SEPARATION * shorter) & (shorter > 0)]:
        # On each axis, a point goes with the first coordinate after the last long gap before it.
        starts = ascending.where(gaps >= least, low).cummax(0).values
        own_corners = torch.empty_like(points).scatter_(0, order, starts)
        corners, labels = own_corners.unique(dim=0, return_inverse=True)
        surplus, mass = (
            weights.new_zeros(len(corners)).index_add_(0, labels, it)
            for it in (weights, weights.abs())
        )
        if destroys or (surplus.abs() <= EQUAL_MASS * len(points) ** 0.5 * mass).all():
            diameter = (points - own_corners).amax(0).norm()
            step = (1 + KEPT_DIAMETERS) * diameter + KEPT_LENGTHS * length
            new_corners = torch.zeros_like(corners)
            new_corners[:, 0] = step * torch.arange(len(corners), device=step.device)
            return Groups(corners, new_corners)
    return None
