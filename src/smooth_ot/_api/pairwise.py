"""The matrix of distances between many clouds."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._inputs import ArrayLike, as_cloud, input_device, to_output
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
    # Where each cloud's padding starts. Pairs of like sizes go together, and leave most of it out.
    ends = (torch.arange(1, size + 1, device=masses.device) * (masses != 0)).amax(1).cpu()
    ends, order = ends.clamp(min=1).sort(descending=True)
    first, second = torch.triu_indices(count, count, 1, device="cpu")
    values, start = [points.new_zeros(0)], 0
    while start < len(first):
        stop = start + problems_at_once(int(ends[first[start]]), int(ends[first[start]]), points)
        (x, a), (y, b) = (
            (points[index, :length], masses[index, :length])
            for ranks in (first[start:stop], second[start:stop])
            for index, length in [(send(order[ranks], points.device), int(ends[ranks].max()))]
        )
        values.append(
            smooth_wasserstein(
                x, y, sigma, x_weights=a, y_weights=b, batched=True, reduction="none", **options
            )
        )
        start = stop
    rows, columns = (send(order[ranks], points.device) for ranks in (first, second))
    half = points.new_zeros(count, count).index_put((rows, columns), torch.cat(values))
    return to_output(half + half.T, device)
