"""The smoothed flow of a wide plan, summed exactly at random probes.

With g the Gaussian, a point c = (1 - t) x + t y of a segment has
g(z - c) = g(z - x)^(1 - t) g(z - y)^t exp(t (1 - t) |x - y|^2 / 2). So the sum over all segments is
a few matrix products.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._backends.protocol import LOG2_E
from ..._compiled import program
from ..._compiled.primitives import (
    BLOCK,
    Pointer,
    block,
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
from ..._sampling import median, row_total
from ..._tensors import matmul, normalise_, norms, scaled
from ..noise import Noise
from .probes import FITTED, draw_probes
from .projection import project, soft_nearest
from .wide_plan import LOG_FLOOR, NODE, STUB, WidePlan

# Speeds above this many times the median, such as an outlier's, must not steer the projection.
CAP = 3.0
# In sigmas: no median speed is higher, as near segments are far shorter.
FASTEST = 3000.0
# Where the flow is under this share of its mean, the fit has not looked, and its direction stays.
UNSEEN = 0.01
# Keeps a quotient finite where there is no flow at all.
TINY = 1e-30
# The squares of a shorter vector underflow in float32, so it must not be scaled to length 1.
LEAST_NORM = 1e-18


class _Sums(NamedTuple):
    """At each probe, (B, P)."""

    size: Tensor  # |v|
    mass: Tensor  # the density of the moving mass, so that size / mass is a speed
    density: Tensor  # that of the probes, so that size / density is a part of the integral


class _Weights(NamedTuple):
    integral: Tensor  # (B, 1): of |v|
    capped_integral: Tensor  # (B, 1): the same with capped speeds
    of_fit: Tensor  # (B, FITTED): the capped speeds, over their sum
    under_cap: Tensor  # (B, FITTED): the capped speeds, over the speeds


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
        field, sums, self._gaussians = self._sum_segments(squares)

        (problems, count, _), triton = field.shape, plan.problem.backend.triton
        self.value, self.bound, *integrals = plan.sigma.new_empty(4, problems, 1)
        weights = _Weights(*integrals, *field.new_empty(2, problems, FITTED))
        _set_fit_weights(triton, problems, count, count, sums, weights)
        if plan.far is not None:
            weights.integral.add_(plan.far.length)

        self._density, self._directions = sums.density[..., None], field.div_(sums.size[..., None])
        seen, of_fit = self._directions[:, :FITTED], weights.of_fit[..., None]
        pull = self._pull(squares[:, :FITTED]).mul_(weights.under_cap[..., None])
        fit = project(plan, self._probes, of_fit, seen, pull).mul_(of_fit)
        limits = plan.summary.mean_gap, plan.summary.cost
        results = self.value, self.bound
        _write_value_and_bound(
            triton, problems, FITTED, weights, norms(fit), plan.sigma, *limits, *results
        )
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

    def _sum_segments(self, squares: Tensor) -> tuple[Tensor, _Sums, Tensor]:
        """Return the field at each probe, its other sums, and the points' Gaussians."""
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
        density = matmul(nearer, rates[..., None])[..., 0]
        return field, _Sums(norms(field), nearer.sum(2), density), gaussians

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
def _set_fit_weights(problem: int, count: int, sums: _Sums, weights: _Weights) -> None:
    """This also lifts the sums above zero, so that they can be divided by."""
    for start in range(0, count, BLOCK):
        j = block(problem, count, start)
        store(sums.size, j, maximum(real(load(sums.size, j)), LEAST_NORM))
        store(sums.mass, j, maximum(real(load(sums.mass, j)), TINY))
        store(sums.density, j, maximum(real(load(sums.density, j)), TINY))

    speeds = weights.of_fit  # until they are capped
    for start in range(0, FITTED, BLOCK):
        j, probe = block(problem, FITTED, start), problem * count + indices(start)
        store(speeds, j, real(gather(sums.size, probe, j)) / gather(sums.mass, probe, j))
    cap = CAP * median(speeds, speeds, problem, FITTED, real(FASTEST), 12)
    integral, capped_integral, fitted = real(0), real(0), real(0)
    for start in range(0, count, BLOCK):
        j = block(problem, count, start)
        size, mass = real(load(sums.size, j)), real(load(sums.mass, j))
        capped = minimum(size, cap * mass)
        integral += total(size / load(sums.density, j), j)
        capped_integral += total(capped / load(sums.density, j), j)
        fitted += total(where(indices(start) < FITTED, capped / mass, 0.0), j)
    write(weights.integral, problem, integral)
    write(weights.capped_integral, problem, capped_integral)

    # The anchors are drawn by mass, so weighing their probes by speed gives them the law of |v|.
    for start in range(0, FITTED, BLOCK):
        j = block(problem, FITTED, start)
        speed = maximum(real(load(speeds, j)), TINY)
        store(weights.of_fit, j, minimum(speed, cap) / fitted)
        store(weights.under_cap, j, minimum(speed, cap) / speed)


@program
def _write_value_and_bound(
    problem: int,
    weights: _Weights,
    kept: Pointer,
    sigma: Pointer,
    mean_gap: Pointer,
    sharp_cost: Pointer,
    values: Pointer,
    bounds: Pointer,
) -> None:
    """The capped flow shrinks as its fitted probes do. The distance lies between the two limits."""
    integral, unit = read(weights.integral, problem), read(sigma, problem)
    lost = (1 - row_total(kept, problem, FITTED)) * read(weights.capped_integral, problem)
    value = minimum(unit * (integral - lost), read(sharp_cost, problem))
    write(values, problem, maximum(value, read(mean_gap, problem)))
    write(bounds, problem, unit * integral)
