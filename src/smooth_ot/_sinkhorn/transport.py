"""A transport problem, and a plan for it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .._backends import Backend, Band, Kernel, Pairs
from .._tensors import divide, norms, total


@dataclass
class Transport:
    """Move the weights a on the points x to the weights b on the points y.

    All is float64 and finite, and the origin is a point in the bulk of the data. A point of
    weight zero lies on one that has weight. Without `reach`, the weights sum to 1.
    """

    x: Tensor  # (B, N, D)
    y: Tensor  # (B, M, D)
    a: Tensor  # (B, N, 1)
    b: Tensor  # (B, M, 1)
    reach: Tensor | None  # (B, 1, 1)
    backend: Backend
    dtype: torch.dtype  # the least precision for the pairwise work

    @cached_property
    def pairs(self) -> Pairs:
        return self.backend(self.x, self.y)

    @cached_property
    def mass(self) -> Tensor:
        return total(self._weights) / 2

    @cached_property
    def y_norms(self) -> Tensor:
        return self._norms[:, self.x.shape[1] :]

    @cached_property
    def radius(self) -> Tensor:
        """The mean distance to the origin, or 1 where all points are there."""
        mean = total(self._weights * self._norms) / (2 * self.mass)
        return mean.where(mean > 0, 1.0)

    @cached_property
    def extent(self) -> Tensor:
        """The largest distance to the origin."""
        return self._norms.amax(1, keepdim=True)

    @cached_property
    def resolution(self) -> Tensor:
        """The cost below which the clouds count as equal. An outlier must not raise it."""
        median = self._norms.where(self._weights > 0, torch.nan).nanmedian(1, keepdim=True).values
        typical = median if self.reach is None else median.minimum(self.reach)
        return self.mass * (1e-8 * typical + 1e-14 * self.radius)

    @cached_property
    def least_cost(self) -> Tensor:
        """A quick lower bound on W1, from the means and the mean distances to the origin."""
        mean_gap = norms(self.a.mT @ self.x - self.b.mT @ self.y)
        return mean_gap.maximum(total(torch.cat([self.a, -self.b], 1) * self._norms).abs())

    @cached_property
    def _norms(self) -> Tensor:
        return torch.cat([norms(self.x), norms(self.y)], 1)

    @cached_property
    def _weights(self) -> Tensor:
        return torch.cat([self.a, self.b], 1)


@dataclass
class Side:
    """A plan as one cloud sees it: plan_ij = scaling_i K_ij other_scaling_j."""

    kernel: Kernel
    scaling: Tensor  # (B, N, 1), float64
    other_scaling: Tensor  # (B, M, 1), in the kernel's dtype
    potential: Tensor  # (B, N, 1)
    marginal: Tensor  # (B, N, 1), the mass that the potential asks for

    def apply(self, features: Tensor) -> Tensor:
        scaled = self.other_scaling * features.to(self.other_scaling.dtype)
        return self.scaling * self.kernel.apply(scaled)

    def lengths(self, band: Band | None = None) -> Tensor:
        return self.scaling * self.kernel.lengths(self.other_scaling, band)

    def draw(self, band: Band, rows: Tensor, levels: Tensor) -> Tensor:
        return self.kernel.draw(self.other_scaling, band, rows, levels)

    @cached_property
    def directions(self) -> Tensor:
        """The gradient of the entropic cost in this cloud's points."""
        return self.scaling * self.kernel.directions(self.other_scaling)


@dataclass
class Plan:
    """plan_ij = a_i b_j exp((f_i + g_j - C_ij) / eps), never built. Its rows' sums are exact."""

    problem: Transport
    eps: Tensor
    rows: Side
    columns: Side
    dual: Tensor  # the entropic cost, with an error of second order in the marginals'

    @cached_property
    def mass(self) -> Tensor:
        return total(self.rows.marginal)

    @cached_property
    def length(self) -> Tensor:
        """The mass moved, times its distance."""
        return total(self.rows.lengths())

    @cached_property
    def cost(self) -> Tensor:
        """The cost without the entropy: an upper bound on W1."""
        return self.penalise(self.length)[0]

    def eps_gradient(self) -> Tensor:
        """The derivative of `dual` in eps: the plan's relative entropy."""
        return (self._potential_mass() - self.length) / self.eps - self.mass + self.problem.mass

    def penalise(self, length: Tensor) -> tuple[Tensor, Tensor | float]:
        """Add the price of the mass made and destroyed to `length`, the price of moving the rest.

        The entropy shrinks an unbalanced plan, even between equal clouds. So the plan is first
        multiplied by the factor that makes the sum least, which is returned too.
        """
        problem, reach = self.problem, self.problem.reach
        if reach is None:
            return length, 1.0
        moved = self.mass + total(self.columns.marginal)
        log_factor = divide(self._potential_mass() - length, reach * moved).clamp(-500, 500)
        cost = log_factor.exp() * length
        for side, weights in (
            (self.rows, problem.a),
            (self.columns, problem.b),
        ):  # reach KL(marginal | weights)
            log_ratio = log_factor - side.potential / reach
            cost = cost + reach * total(weights * (log_ratio * log_ratio.exp() - log_ratio.expm1()))
        return cost, log_factor.exp()

    def _potential_mass(self) -> Tensor:
        rows, columns = self.rows, self.columns
        return total(rows.marginal * rows.potential) + total(columns.marginal * columns.potential)
