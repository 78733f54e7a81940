"""A starting value for sigma."""

import math

import torch

from .._inputs import ArrayLike, as_points

SAMPLE_SIZE = 1024
NEIGHBOURS = 0.05


def suggest_sigma(data: ArrayLike, *, batched: bool | None = None) -> float:
    """Return the sigma whose noise is a third as long as the distance between neighbours.

    Neighbours are the closest 5% of all pairs of points; for a batch, of those within a cloud.
    The answer scales with the data, and hardly depends on their number, outliers or duplicates.
    """
    points = as_points("data", data, batched).detach()
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(points.shape[1], generator=generator, device="cpu")
    sample = points[:, order[:SAMPLE_SIZE]].double()
    distances = torch.cat([torch.pdist(cloud) for cloud in sample])
    distances = distances[(distances > 0) & distances.isfinite()]
    if not len(distances):
        raise ValueError("data needs at least two different, finite points to suggest a sigma.")
    neighbours = distances.kthvalue(1 + int(NEIGHBOURS * len(distances))).values
    return float(neighbours) / (3 * math.sqrt(points.shape[2]))
