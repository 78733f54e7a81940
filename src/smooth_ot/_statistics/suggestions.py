"""Choices of sigma for a batch of points (B, N, D), of which those of weight zero are absent."""

import math

import torch
from torch import Tensor

from .geometry import centred, fixed_generator, subsample
from .smoothing import Distance, Halves

NEIGHBOURS = 0.05
# A batch is judged by this many clouds. They share the pairs of a few samples of that many points.
MOST_CLOUDS, FULL_SAMPLES, SAMPLE_SIZE = 256, 4, 1024
# Pairs of halves are averaged until they hold this many points, which is also the most in one.
HALVED_POINTS, MOST_PAIRS = 2048, 32
# The share taken off is met to this part of itself, or of the room that is left above it.
TOLERANCE = 0.03
TOO_FEW = "data needs at least two different, finite points to suggest a sigma."


def sigma_by_neighbours(points: Tensor, weights: Tensor) -> float:
    rows = _some_rows(points, MOST_CLOUDS)
    size = int(SAMPLE_SIZE * math.sqrt(FULL_SAMPLES / max(len(rows), FULL_SAMPLES)))
    samples = (subsample(points[row, weights[row] > 0], size).double() for row in rows)
    distances = torch.cat([points.new_empty(0, dtype=torch.float64), *map(torch.pdist, samples)])
    distances = distances[(distances > 0) & distances.isfinite()]
    if not len(distances):
        raise ValueError(TOO_FEW)
    neighbours = distances.kthvalue(1 + int(NEIGHBOURS * len(distances))).values
    return float(neighbours) / (3 * math.sqrt(points.shape[2]))


def sigma_by_smoothing(
    points: Tensor, weights: Tensor, smoothing: float, distance: Distance
) -> float:
    generator, clouds = fixed_generator(), []
    for row in (_some_rows(points, MOST_PAIRS) * MOST_PAIRS)[:MOST_PAIRS]:
        cloud = points[row, (weights[row] > 0) & points[row].isfinite().all(1)]
        order = torch.randperm(len(cloud), generator=generator, device="cpu")[:HALVED_POINTS]
        if len(order) > 1:
            clouds.append(centred(cloud[order]).to(cloud.dtype))
        if sum(map(len, clouds)) >= HALVED_POINTS:
            break
    if not any(cloud.any() for cloud in clouds):
        raise ValueError(TOO_FEW)
    if not smoothing:
        return 0.0
    halves = Halves(clouds, distance)
    plain = halves.distance(0.0)
    most = max(1 - halves.least_distance() / plain, 0) if plain else 0
    if smoothing >= most:
        raise ValueError(
            f"No sigma takes {smoothing:.0%} off W1 between halves of this data, as the gap "
            f"between their means remains. Give a smoothing below {math.floor(100 * most) / 100}."
        )
    tolerance = TOLERANCE * min(smoothing, most - smoothing)
    return halves.sigma_for((1 - smoothing) * plain, tolerance * plain)


def _some_rows(points: Tensor, count: int) -> list[int]:
    return subsample(torch.arange(len(points), device="cpu"), count).tolist()
