"""Summaries of a cloud (N, D). They use a fixed subsample, so their work is linear in N."""

import torch
from torch import Tensor

# The sizes of the subsamples for a median, for principal axes and for nearest neighbours.
MEDIAN_POINTS, AXES_POINTS, NEIGHBOUR_POINTS = 256, 512, 1024
# An axis this much shorter than the longest holds only rounding errors.
FLAT = 1e-6
BLOCK_ROWS = 2048


def fixed_generator() -> torch.Generator:
    """Return a source of arbitrary choices that repeat, and leave the caller's seed alone."""
    return torch.Generator().manual_seed(0)


def subsample(points: Tensor, size: int) -> Tensor:
    return points[torch.randperm(len(points), generator=fixed_generator(), device="cpu")[:size]]


def centred(points: Tensor) -> Tensor:
    """Return float64 points less each column's median, which an outlier does not move."""
    return points.double() - points.median(0).values


def median_distance(points: Tensor) -> float:
    """Return the median distance between two points that differ, or 0 if there are none."""
    distances = torch.pdist(subsample(points, MEDIAN_POINTS))
    if not distances.any():  # the subsample may have missed the few points that differ
        distances = (points - points[0]).norm(dim=1)
    return float(distances[distances > 0].median()) if distances.any() else 0.0


def principal_coordinates(points: Tensor, count: int) -> Tensor:
    """Return the coordinates along at least one and at most `count` of the longest axes."""
    sample = subsample(points, AXES_POINTS)
    _, lengths, axes = torch.linalg.svd(sample - sample.mean(0), full_matrices=False)
    coordinates: Tensor = points @ axes[:count][lengths[:count] >= FLAT * lengths[0]].T
    return coordinates


def nearest(points: Tensor, sites: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the distances to each point's `count` nearest sites, and their indices."""
    count = min(count, len(sites))
    found = [torch.cdist(rows, sites).topk(count, 1, False) for rows in points.split(BLOCK_ROWS)]
    return torch.cat([one.values for one in found]), torch.cat([one.indices for one in found])


def spacing(points: Tensor, neighbours: int) -> Tensor:
    """Return each point's mean distance to its neighbours. The nearest site may be itself."""
    return nearest(points, subsample(points, NEIGHBOUR_POINTS), neighbours + 1)[0].mean(1)
