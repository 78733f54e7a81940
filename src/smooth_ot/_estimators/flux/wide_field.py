"""The smoothed flow of a wide plan, summed exactly at random probes.

With g the Gaussian, a point c = (1 - t) x + t y of a segment has
g(z - c) = g(z - x)^(1 - t) g(z - y)^t exp(t (1 - t) |x - y|^2 / 2). So the sum over all segments is
a few matrix products.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._backends.protocol import LOG2_E
from ..._compiled import helper, program
from ..._compiled.primitives import (
    BLOCK,
    Pointer,
    block,
    exp,
    gather,
    indices,
    load,
    maximum,
    minimum,
    read,
    real,
    store,
    total,
    where,
    write,
)
from ..._sampling import row_total
from ..._tensors import matmul, normalise_, norms, scaled
from ..noise import Noise
from .probes import FITTED, draw_probes
from .projection import project, soft_nearest
from .wide_plan import LOG_FLOOR, NODE, STUB, WidePlan

# Flows above this many times the median, such as an outlier's, must not steer the projection.
CAP = 3.0
# Where the flow is under this share of its mean, the fit has not looked, and its direction stays.
UNSEEN = 0.01
# Keeps a quotient finite where there is no flow at all.
TINY = 1e-30
# The squares of a shorter vector underflow in float32, so it must not be scaled to length 1.
LEAST_NORM = 1e-18


class _Parts(NamedTuple):
    """Each probe's part of the integral of |v|, and the same capped for the projection."""

    integral: Tensor  # (B, 1): the sum of the parts
    capped_integral: Tensor  # (B, 1)
    weights: Tensor  # (B, FITTED): the capped parts, over their sum among these probes
    uncapped: Tensor  # (B, FITTED): the share of each part that is under the cap


class WideField:
    """One draw of the probes. Each new one on the same `plan` and `noise` is independent.

    Attributes:
        bound: The integral of |v|, (B, 1). Its mean is an upper bound on the distance.
        value: The same without the flow that turns in circles. It may err on either side.
    """

    def __init__(self, plan: WidePlan, noise: Noise):
        self._plan, self._probes = plan, draw_probes(plan, noise)
        # Only ratios at one probe matter, so its largest Gaussian is made 1.
        squares = plan.squared_distances(self._probes.places, plan.points)
        squares -= squares.amin(2, keepdim=True)
        field, self._gaussians, self._density = self._sum_segments(squares)

        (problems, count, _), triton = field.shape, plan.problem.backend.triton
        sizes, self.value, self.bound = norms(field), *plan.sigma.new_empty(2, problems, 1)
        parts = _Parts(*plan.sigma.new_empty(2, problems, 1), *field.new_empty(2, problems, FITTED))
        _weigh(triton, problems, count, count, sizes, self._density, parts)
        if plan.far is not None:
            parts.integral.add_(plan.far.length)

        self._directions = field.div_(sizes[..., None])
        seen, weights = self._directions[:, :FITTED], parts.weights[..., None]
        pull = self._pull(squares[:, :FITTED]).mul_(parts.uncapped[..., None])
        fit = project(plan, self._probes, weights, seen, pull).mul_(weights)
        limits = plan.problem.scales.mean_gap, plan.sharp_cost
        results = self.value, self.bound
        _conclude(triton, problems, FITTED, parts, norms(fit), plan.sigma, *limits, *results)
        seen.copy_(normalise_(fit.add_(seen, alpha=UNSEEN / FITTED)))

    def directions(self) -> Tensor:
        """Return the mean of v / |v| over each point's noise, (B, N + M, D)."""
        importance = self._gaussians / self._density
        totals = importance.sum(1).clamp_(min=TINY)
        return matmul(importance.mT, self._directions).div_(totals[..., None])

    def sigma_gradient(self) -> Tensor:
        """Return the mean of -Z . v / |v| at x + Z, less that at y + Z.

        Both clouds use all probes, so that near copies cancel. Z has mean 0, so the plan's own
        direction at each point may be taken from v / |v|. That leaves nothing on a lone segment.
        """
        plan, places, solved = self._plan, self._probes.places, self._plan.solved
        points, signed = plan.points, plan.problem.signed_weights
        importance = self._gaussians / self._density
        masses = importance * signed.to(points.dtype)[:, None]
        at_probes = (places * masses.sum(2, keepdim=True)).sub_(matmul(masses, points))
        at_points = matmul(importance.mT, places).sub_(scaled(points, importance.sum(1)))
        # These are weighted, and point away from the other cloud.
        own = torch.cat([solved.rows.directions(), solved.columns.directions()], 1)[..., :-1]
        both = (at_probes * self._directions).sum((1, 2)) + (at_points * own).sum((1, 2))
        return both.neg_().double()[:, None]

    def _sum_segments(self, squares: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return, at each probe: the field, the points' Gaussians, and the density of probes."""
        plan, rates, n = self._plan, self._probes.rates, self._plan.lengths.shape[1]
        powers = _powers(squares)
        # For each point, sum its partners' powers with the plan's weights.
        of_x, of_y = powers.flatten(1, 2).tensor_split([n], 2)
        sums = torch.cat([matmul(of_y, plan.near.mT), matmul(of_x, plan.near)], 2).view_as(powers)

        # Now the mass of a point's segments times the Gaussian of their nearer node, or of both.
        (strong, weak), (strong_sums, weak_sums) = powers.unbind(1), sums.unbind(1)
        nearer = weak_sums.mul_(strong)
        both = torch.addcmul(nearer, strong_sums, weak, out=strong_sums)
        gaussians = strong.mul_(weak)
        # Each node carries half of a segment's mass times y - x.
        halves = plan.points / 2
        halves[:, :n].neg_()
        field = matmul(both, halves)
        if plan.far is not None:
            field.add_(matmul(gaussians, plan.far.flows), alpha=STUB)
            nearer.addcmul_(gaussians, plan.far.masses[:, None])
        return field, gaussians, matmul(nearer, rates[..., None])

    def _pull(self, squares: Tensor) -> Tensor:
        """Return the slope of the plan's potentials, extended to the probes and averaged.

        The plan's kernel is about exp(-d^2 / 4), so each slope is a step to a weighted mean.
        """
        plan, n = self._plan, self._plan.lengths.shape[1]
        of_x, of_y = plan.log_scalings[:, None].sub(squares, alpha=1 / 4).tensor_split([n], 2)
        x, y = plan.points.tensor_split([n], 1)
        return matmul(soft_nearest(of_y), y).sub_(matmul(soft_nearest(of_x), x))


def _powers(squares: Tensor) -> Tensor:
    """Return the Gaussians to the powers 1 - NODE and NODE, (B, 2, P, N + M)."""
    logs = squares.new_empty(len(squares), 2, *squares.shape[1:])
    for power, out in zip((1 - NODE, NODE), logs.unbind(1), strict=True):
        torch.mul(squares, -LOG2_E * power / 2, out=out)  # on a CPU, exp2 is faster than exp
    return torch.threshold_(logs, LOG2_E * LOG_FLOOR[logs.dtype], -torch.inf).exp2_()


@program
def _weigh(problem: int, count: int, sizes: Pointer, density: Pointer, parts: _Parts) -> None:
    """This also lifts `sizes` and `density` above zero, so that they can be divided by."""
    for start in range(0, count, BLOCK):
        j = block(problem, count, start)
        store(sizes, j, maximum(real(load(sizes, j)), LEAST_NORM))
        store(density, j, maximum(real(load(density, j)), TINY))
    integral = real(0)
    for start in range(0, count, BLOCK):
        j = block(problem, count, start)
        integral += total(real(load(sizes, j)) / load(density, j), j)

    cap = CAP * _median_part(problem, count, sizes, density, integral)
    capped_integral, fitted = real(0), real(0)
    for start in range(0, count, BLOCK):
        j = block(problem, count, start)
        capped = minimum(real(load(sizes, j)) / load(density, j), cap)
        capped_integral += total(capped, j)
        fitted += total(where(indices(start) < FITTED, capped, 0.0), j)
    write(parts.integral, problem, integral)
    write(parts.capped_integral, problem, capped_integral)
    for start in range(0, FITTED, BLOCK):
        j, probe = block(problem, FITTED, start), problem * count + indices(start)
        part = real(gather(sizes, probe, j)) / gather(density, probe, j)
        store(parts.weights, j, minimum(part, cap) / fitted)
        store(parts.uncapped, j, minimum(part, cap) / part)


@helper
def _median_part(
    problem: int, count: int, sizes: Pointer, density: Pointer, integral: float
) -> float:
    """Find it to 1% by bisecting its log, between e^-40 times the integral and the integral."""
    below, stride = real(-40), real(20)
    for _ in range(12):
        level, votes = integral * exp(below + stride), real(0)
        for start in range(0, count, BLOCK):
            j = block(problem, count, start)
            votes += total(where(load(sizes, j) > level * load(density, j), 1.0, -1.0), j)
        below = where(votes > 0, below + stride, below)
        stride /= 2
    return integral * exp(below)  # type: ignore[no-any-return]


@program
def _conclude(
    problem: int,
    parts: _Parts,
    kept: Pointer,
    sigma: Pointer,
    mean_gap: Pointer,
    sharp_cost: Pointer,
    values: Pointer,
    bounds: Pointer,
) -> None:
    """The capped flow shrinks as its fitted probes do. The distance lies between the two limits."""
    integral, unit = read(parts.integral, problem), read(sigma, problem)
    lost = (1 - row_total(kept, problem, FITTED)) * read(parts.capped_integral, problem)
    value = minimum(unit * (integral - lost), read(sharp_cost, problem))
    write(values, problem, maximum(value, read(mean_gap, problem)))
    write(bounds, problem, unit * integral)
