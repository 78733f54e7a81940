"""The sigma at which the distance between two halves of a sample falls to a given value."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .geometry import median_distance

# From two batches of clouds (B, n, D) and a sigma to their distances (B,).
Distance = Callable[[Tensor, Tensor, float], Tensor]
# Monte Carlo noise may keep the search from ending sooner.
MOST_TRIES = 12


class Halves:
    """Pairs of disjoint halves, each pair from one of the shuffled `clouds`."""

    def __init__(self, clouds: list[Tensor], distance: Distance):
        self._distance, self._start = distance, max(map(median_distance, clouds)) / 4
        self._pairs = [one[: len(one) // 2 * 2].unflatten(0, (2, 1, -1)) for one in clouds]

    def distance(self, sigma: float) -> float:
        return float(torch.cat([self._distance(x, y, sigma) for x, y in self._pairs]).mean())

    def least_distance(self) -> float:
        """Return the gap between the means, which the distance tends to as sigma grows."""
        return float(torch.stack([(x - y).mean(1).norm() for x, y in self._pairs]).mean())

    def sigma_for(self, target: float, tolerance: float) -> float:
        """Step by factors of 4 until the target lies between two sigmas, and then bisect."""
        low, high, sigma = 0.0, math.inf, self._start
        for _ in range(MOST_TRIES):
            excess = self.distance(sigma) - target
            if abs(excess) <= tolerance:
                break
            low, high = (sigma, high) if excess > 0 else (low, sigma)
            sigma = high / 4 if low == 0 else 4 * low if high == math.inf else math.sqrt(low * high)
        return sigma
