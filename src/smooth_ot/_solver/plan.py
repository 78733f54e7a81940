"""A solved problem."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .._backends.protocol import Kernel
from .._tensors import finite_log, scale_, scaled
from .state import CONVERGED, State
from .transport import Transport


class Side(NamedTuple):
    """A plan as one cloud sees it: plan_ij = scaling_i K_ij other_scaling_j."""

    kernel: Kernel
    scaling: Tensor  # (B, N)
    other_scaling: Tensor  # (B, M)
    potential: Tensor  # (B, N)
    marginal: Tensor  # (B, N), the mass that the potential asks for
    sums: Tensor  # (B, N), K other_scaling

    def apply(self, features: Tensor) -> Tensor:
        return scaled(self.kernel.apply(self.other_scaling, features), self.scaling)

    def directions(self) -> Tensor:
        """Return the gradient of the entropic cost in this cloud's points."""
        return scale_(self.kernel.directions(self.other_scaling), self.scaling)

    def mean_directions(self, sign: int) -> Tensor:
        """Return that gradient for each point's unit of mass, times `sign`."""
        return scale_(self.kernel.directions(self.other_scaling), sign / self.sums.clamp(min=1e-30))


class Plan:
    """plan_ij = a_i b_j exp((f_i + g_j - C_ij) / eps), never built. Its rows' sums are exact.

    Attributes:
        dtype: That of its kernel.
        dual: The entropic cost, with an error of second order in the marginals'.
        length: The mass moved, times its cost.
        factor: What undoes the entropy's shrinking of an unbalanced plan, or else 1.
        price: That of the mass that this multiple of the plan makes and destroys.
        cost: factor * length + price. For the distance, it is an upper bound on W1.
        long_segments: 1 where nearly all mass moves much further than the schedule's sigma.
    """

    def __init__(self, problem: Transport, state: State, kernel: Kernel, dtype: torch.dtype):
        self.problem, self.dtype, scalars = problem, dtype, state.scalars
        self.eps, self.mass, self.dual = scalars.eps, scalars.mass, scalars.dual
        self.length, self.factor, self.price = scalars.length, scalars.factor, scalars.price
        self.cost, self.n_iters = scalars.cost, state.counters.n_iters
        self.long_segments = state.counters.long_segments
        self._scalars, self._columns, self._phase = scalars, state.columns, state.exchange.request
        rows, self._column = state.rows, state.exchange.column
        self.rows = Side(
            kernel, rows.scaling, state.exchange.scaling, rows.potential, rows.marginal, rows.sums
        )

    @cached_property
    def columns(self) -> Side:
        kernel, scaling, other_scaling, *_ = self.rows
        own = self._columns
        return Side(kernel.T, other_scaling, scaling, own.potential, own.marginal, own.sums)

    @property
    def converged(self) -> Tensor:
        return self._phase == CONVERGED

    def log_weights(self) -> Tensor:
        """Return h (B, M), for which each row of the plan is a multiple of exp(h - C / eps)."""
        return self._column + finite_log(self.rows.other_scaling)

    def eps_gradient(self) -> Tensor:
        """Return the derivative of `dual` in eps: the plan's relative entropy."""
        scalars = self._scalars
        return (scalars.potential_mass - self.length) / self.eps - self.mass + scalars.given_mass
