"""Bring together groups of points that are too far apart for floats to see within them.

A fill value such as 1e20 makes such a group. If both clouds have the same mass in each group, no
mass moves between groups, and the distance is the same with any gap that is still wide.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._estimators.common import Clouds
from .equality import EQUAL_MASS, cancels

# Gaps are closed if they are this many times longer than all shorter ones together.
SEPARATION = 1e3
# Groups end up so many of their diameters apart, plus so many sigmas, blurs or reaches. No noise or
# entropy carries a noticeable mass across that.
KEPT_DIAMETERS, KEPT_LENGTHS = 4, 60
PAIRS_AT_ONCE = 2**22


class Groups(NamedTuple):
    """One problem's groups, each by its lowest corner, in float64."""

    corners: Tensor  # (K, D)
    new_corners: Tensor
    labels: Tensor  # (N + M,): the group of each point of x and then y

    def move(self, points: Tensor, labels: Tensor | None = None) -> Tensor:
        """Move points (N, D) along with their groups, or else with the nearest."""
        points = points.double()
        if labels is None:
            parts = points.nan_to_num().split(max(1, PAIRS_AT_ONCE // len(self.corners)))
            labels = torch.cat([torch.cdist(it, self.corners, torch.inf).argmin(1) for it in parts])
        return points - self.corners[labels] + self.new_corners[labels]


def move_groups(points: Tensor, groups: dict[int, Groups], own: slice | None = None) -> Tensor:
    """For a batch (B, N, D). If the points have labels, `own` says where those are."""
    if not groups:
        return points
    moved = list(points.double())
    for problem, found in groups.items():
        moved[problem] = found.move(points[problem], None if own is None else found.labels[own])
    return torch.stack(moved)


def find_groups(clouds: Clouds, length: float, blurred: bool, destroys: bool) -> Groups | None:
    """For one problem, in which `length` is the longest of sigma, blur and reach.

    A plan that `destroys` mass crosses no long gap, even if the groups' masses differ.
    """
    points, weights = torch.cat(clouds[:2], 1)[0].double(), torch.cat([clouds.a, -clouds.b], 1)[0]
    low, high = points.aminmax(dim=0)
    if not SEPARATION * length < (high - low).max() < torch.inf:
        return None

    def groupings() -> Iterator[Tensor]:
        yield from _corners_between_gaps(points, length)
        if not (blurred or destroys):  # either would let shared mass move
            yield from _corners_of_shared_outliers(points, cancels(clouds)[0], length)

    for own_corners in groupings():
        corners, labels = own_corners.unique(dim=0, return_inverse=True)
        surplus, mass = (
            weights.new_zeros(len(corners)).index_add_(0, labels, it)
            for it in (weights, weights.abs())
        )
        if destroys or (surplus.abs() <= EQUAL_MASS * len(points) ** 0.5 * mass).all():
            step = KEPT_DIAMETERS * (points - own_corners).amax(0).norm() + KEPT_LENGTHS * length
            new_corners = torch.zeros_like(corners)
            new_corners[:, 0] = step * torch.arange(len(corners), device=step.device)
            return Groups(corners, new_corners, labels)
    return None


def _corners_between_gaps(points: Tensor, length: float) -> Iterator[Tensor]:
    """Yield each point's corner, for each way to tell long gaps on the axes from short ones."""
    ascending, order = points.sort(0)
    gaps = ascending.diff(dim=0, prepend=ascending[:1])
    sizes = gaps[gaps > 0].sort().values
    shorter = torch.cat([sizes.new_zeros(1), sizes[:-1]]).cumsum(0) + length
    for least in sizes[(sizes > SEPARATION * shorter) & (shorter > 0)]:
        # On each axis, a point goes with the first coordinate after the last long gap before it.
        starts = ascending.where(gaps >= least, ascending[:1]).cummax(0).values
        yield torch.empty_like(points).scatter_(0, order, starts)


def _corners_of_shared_outliers(points: Tensor, shared: Tensor, length: float) -> Iterator[Tensor]:
    """Make a group of each shared place that is far from where the clouds differ."""
    if not shared.all():
        low, high = points[~shared].aminmax(dim=0)
        far = (points - low).abs().amax(1) > SEPARATION * ((high - low).norm() + length)
        if far.any():
            yield points.where(far[:, None], points[~far].amin(0))
