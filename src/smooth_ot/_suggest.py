"""A starting value for sigma."""

import torch

from ._inputs import ArrayLike, as_points

SAMPLE_SIZE = 1024
NEIGHBOURS = 0.05


def suggest_sigma(data: ArrayLike, *, batched: bool | None = None) -> float:
    """Return a quarter of the distance within which the closest 5% of all pairs of points lie.

    Noise of that size blurs the gaps between neighbours and keeps larger structure. The answer
    scales with the data, and hardly depends on the number of points, on outliers or on duplicates.
    For a batch, the pairs are those within each cloud.
    """
    points = as_points("data", data, batched).detach()
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(points.shape[1], generator=generator, device="cpu")
    sample = points[:, order[:SAMPLE_SIZE]].double()
    distances = torch.cat([torch.pdist(cloud) for cloud in sample])
    distances = distances[(distances > 0) & distances.isfinite()]
    if not len(distances):
        raise ValueError("data needs at least two different, finite points to suggest a sigma.")
    return float(distances.kthvalue(1 + int(NEIGHBOURS * len(distances))).values) / 4
