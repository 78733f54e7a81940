"""The ways to split pooled points in two.

A batch of P splits of N points is a float64 matrix (N, P), with 1 for a point of the first part
and 0 for one of the second. A scorer turns it into P distances.
"""

import math
from collections.abc import Callable, Iterator
from itertools import combinations, islice

import numpy as np
import torch
from torch import Tensor

from .geometry import centred, fixed_generator

Scorer = Callable[[Tensor], Tensor]
# A batch is wide enough for fast matrix products, but its size is bounded.
BATCH_SPLITS, BATCH_ENTRIES = 250, 2**22
TRIAL_SPLITS = 16
# Two parts larger than this have over 10^18 splits, which would take long even to count.
COUNTABLE = 32


class Splits:
    """The split as given, and then `n_resamples` random ones, or all others if they are fewer.

    `points` are in an order that depends only on where they lie. So nothing that is computed from
    them can tell which sample a point is from, and that keeps a permutation test exact.
    """

    def __init__(self, x: Tensor, y: Tensor, n_resamples: int, rng: np.random.Generator):
        pooled = torch.cat([x, y])
        direction = torch.rand(x.shape[1], generator=fixed_generator(), device="cpu") + 1
        order = (centred(pooled) * direction.to(x.device)).sum(1).argsort()
        self.points, self.sizes = pooled[order], (len(x), len(y))
        self._given, self._rng = (order < len(x)).numpy(force=True), rng
        fewer = min(self.sizes)
        possible = math.comb(len(pooled), fewer) if fewer <= COUNTABLE else math.inf
        self._exhaustive = possible <= n_resamples + 1
        self.count = int(min(possible, n_resamples + 1))

    def __iter__(self) -> Iterator[Tensor]:
        rows, width = self._rows(), min(BATCH_SPLITS, 1 + BATCH_ENTRIES // len(self.points))
        while batch := list(islice(rows, width)):
            yield self._as_matrix(batch)

    def trial(self) -> Tensor:
        """Return a few splits that are the same for every seed."""
        rng, labels = np.random.default_rng(0), np.sort(self._given)
        return self._as_matrix([rng.permutation(labels) for _ in range(TRIAL_SPLITS)])

    def _rows(self) -> Iterator[np.ndarray]:
        yield self._given
        size = len(self._given)
        if self._exhaustive:
            for chosen in combinations(range(size), self.sizes[0]):
                row = np.zeros(size, bool)
                row[list(chosen)] = True
                if (row != self._given).any():
                    yield row
        else:
            for _ in range(self.count - 1):
                yield self._rng.permutation(size) < self.sizes[0]

    def _as_matrix(self, rows: list[np.ndarray]) -> Tensor:
        matrix = torch.from_numpy(np.array(rows)).T.contiguous()
        return matrix.to(self.points.device, torch.float64)
