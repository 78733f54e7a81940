"""A stand-in for the smooth distance between weightings of one set of points, with no randomness.

It is the Sinkhorn divergence for the cost c(r) = sqrt(r^2 + (3 sigma)^2) - 3 sigma, with a blur of
0.7 sigma, as in flux's wide plan. The result is the length r that costs as much. Like the smooth
distance, it is near W1 at a small sigma and tends to the gap between the means at a large one.

All weightings share one kernel, so a Sinkhorn step for hundreds of them is one matrix product.
The solver proper gives each problem its own kernel, and stops each by a rule of its own.
"""

from collections.abc import Iterator
from itertools import islice, pairwise

import torch
from torch import Tensor

from .geometry import median_distance

LIFT, BLUR = 3.0, 0.7  # in sigmas
# In median distances. A smaller blur takes many steps, and hardly changes the order of the splits.
# Beyond that sigma only the means count, and rounding would hide them.
LEAST_BLUR, MOST_SIGMA = 1 / 24, 30.0
# Costs are cut at this many blurs, so that the scalings' products stay finite in float64.
LONGEST = 200.0
# A larger kernel is computed again in each product, in blocks.
KERNEL_BYTES, BLOCK_BYTES = 2**29, 2**24
# The steps end when the last one has moved the values by this share of their spread.
SETTLED, MOST_STEPS = 0.01, 60
# A cloud's transport to itself converges fast: two steps leave about 1% of the result.
OWN_STEPS = 2


class EntropicDistance:
    """The stand-in on centred float64 `points` (N, D).

    Every weighting gets the number of steps that the `trial` ones need, so the result is one fixed
    function of the weights, as a permutation test requires.
    """

    def __init__(
        self, points: Tensor, sigma: float, trial: tuple[Tensor, Tensor], kernel_bytes: int
    ):
        self._unit = median_distance(points) or 1.0
        self._points = points / self._unit
        sigma = min(sigma / self._unit, MOST_SIGMA)
        self._lift, self._blur = LIFT * sigma, max(BLUR * sigma, LEAST_BLUR)
        fits = 8 * len(points) ** 2 <= kernel_bytes
        self._kernel = list(self._kernel_blocks()) if fits else None
        self._steps = 1
        for before, after in islice(pairwise(self._lengths(*trial)), MOST_STEPS):
            if (after - before).std() <= SETTLED * after.std():
                break
            self._steps += 1

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        """Return (P,) distances between the rows of a and b (P, N), each of which sums to 1."""
        # The steps treat a and b differently. An order of their own makes the result symmetric.
        scores = torch.arange(a.shape[1], dtype=a.dtype, device=a.device).cos()
        swap = ((a - b) @ scores < 0)[:, None]
        lengths = self._lengths(b.where(swap, a), a.where(swap, b))
        return next(islice(lengths, self._steps - 1, None)) * (a != b).any(1)

    def _lengths(self, a: Tensor, b: Tensor) -> Iterator[Tensor]:
        """Yield the distances after each Sinkhorn step, which starts from each cloud's own plan."""
        scalings, values = self._own_transport(torch.cat([a, b]))
        v, own = scalings[len(a) :], values.view(2, -1).mean(0)
        while True:
            u = self._times_kernel(b * v).reciprocal_()
            v = self._times_kernel(a * u).reciprocal_()
            dual = torch.linalg.vecdot(a, u.log()) + torch.linalg.vecdot(b, v.log())
            cost = self._blur * (dual - own).clamp_min(0)
            yield self._unit * (cost * (cost + 2 * self._lift)).sqrt()

    def _own_transport(self, a: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scaling and the dual value, in blurs, for transport from a to itself."""
        u = self._times_kernel(a).rsqrt_()
        for _ in range(OWN_STEPS):
            v = self._times_kernel(a * u).reciprocal_()
            squared = u * v
            u = squared.sqrt()
        return u, torch.linalg.vecdot(a, squared.log_())

    def _times_kernel(self, rows: Tensor) -> Tensor:
        parts = [rows @ block.T for block in self._kernel or self._kernel_blocks()]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def _kernel_blocks(self) -> Iterator[Tensor]:
        points, height = self._points, 1 + BLOCK_BYTES // (8 * len(self._points))
        for start in range(0, len(points), height):
            distances = torch.cdist(points[start : start + height], points)
            distances.diagonal(start).zero_()  # a far point's own distance is lost to rounding
            costs = distances.square_().add_(self._lift**2).sqrt_().sub_(self._lift)
            yield costs.div_(-self._blur).clamp_min_(-LONGEST).exp_()
