"""The matrix of distances between many clouds."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._estimators import grid
from .._estimators.support import pick, weighted_first
from .._inputs import ArrayLike, as_cloud, input_device, to_output
from .._long_jobs import progress_bar, refuse_too_many_pairs
from .._tensors import send
from .functional import smooth_wasserstein
from .resampling import problems_at_once


def pairwise_distances(
    clouds: ArrayLike, sigma: float | Tensor, *, weights: ArrayLike | None = None, **options: Any
) -> Tensor:
    """Return the symmetric matrix (K, K) of the smooth distances between K clouds.

    Its diagonal is 0. Each pair is solved once, in batches of bounded memory. Gradients reach the
    clouds, and then take memory for each pair.

    Args:
        clouds: A batch (K, N, ...), or a list of clouds of any sizes.
        sigma: The noise's standard deviation per coordinate.
        weights: Those of the points, as (K, N) or as a list.
        options: Those of `smooth_wasserstein`, such as `reach`, `draws` or `generator`.
    """
    device = input_device(clouds)
    points, masses = as_cloud("clouds", clouds, weights, True, device)
    count, size, _ = points.shape
    weights_need_gradients = masses.requires_grad
    if not weights_need_gradients:  # put the padding and other points of weight zero last
        order = weighted_first(masses)
        points, masses = pick(points, order), pick(masses, order)
    # Where each cloud's padding starts. Pairs of like sizes go together, and leave most of it out.
    counted = points.isfinite().all(2) | (masses != 0) if weights_need_gradients else masses != 0
    ends = (torch.arange(1, size + 1, device=masses.device) * counted).amax(1).cpu()
    ends, order = ends.clamp(min=1).sort(descending=True)
    if points.shape[2] > grid.MAX_DIM:  # or the line or the grid may take them, in linear time
        refuse_too_many_pairs(int(ends.double().sum() ** 2 - ends.double().square().sum()) // 2)
    first, second = torch.triu_indices(count, count, 1, device="cpu")

    def batch(ranks: Tensor) -> tuple[Tensor, Tensor]:
        index, length = send(order[ranks], points.device), int(ends[ranks].max())
        return points[index, :length], masses[index, :length]

    values, start = [points.new_zeros(0)], 0
    with progress_bar("pairwise_distances", "pair", len(first)) as bar:
        while start < len(first):
            longest = int(ends[first[start]])
            stop = start + problems_at_once(longest, longest, points)
            (x, a), (y, b) = batch(first[start:stop]), batch(second[start:stop])
            values.append(
                smooth_wasserstein(
                    x, y, sigma, x_weights=a, y_weights=b, batched=True, reduction="none", **options
                )
            )
            bar.update(len(x))
            start = stop
    rows, columns = (send(order[ranks], points.device) for ranks in (first, second))
    half = points.new_zeros(count, count).index_put((rows, columns), torch.cat(values))
    return to_output(half + half.T, device)
