"""The Sinkhorn iteration at one eps.

With f eliminated, the dual is a concave function of g, and a Sinkhorn step is a preconditioned
gradient step on it. L-BFGS accelerates those steps, within a trust radius.

The kernel is built once, around an anchor, and an iteration moves v = (g - anchor) / eps with two
matrix-vector products.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._tensors import total
from .lbfgs import Curvature
from .transport import Plan, Side, Transport

MAX_STEP = 4.0
# Further from the anchor, entries that the kernel has floored would start to count.
MAX_DRIFT = 12.0
# A point that keeps less than this share of its mass is left where it is.
NEGLIGIBLE_MASS = 1e-15
MAX_SYMMETRIC_STEPS = 100


class _Iterate(NamedTuple):
    v: Tensor
    row_sums: Tensor  # K (b exp(v))
    column_sums: Tensor  # K^T (row marginal / row_sums)
    gradient: Tensor  # the column marginal that g asks for, less the actual one, over b
    preconditioner: Tensor


class Stage:
    _now: _Iterate

    def __init__(self, problem: Transport, g: Tensor, eps: Tensor, dtype: torch.dtype):
        self._problem, self._eps, self.dtype = problem, eps, dtype
        self._b = problem.b.to(dtype)
        # The marginals that the anchor asks for: the rows' in full, the columns' divided by b.
        self._row_mass, self._column_ratio = problem.a.to(dtype), self._b.new_ones(())
        softness = torch.zeros_like(eps) if problem.reach is None else eps / problem.reach
        self._softness = softness.to(dtype)
        self._damping = 1 / (1 + self._softness)
        self._twice_damping = 2 * self._damping
        self._anchor(g)

    @property
    def g(self) -> Tensor:
        return self._g + self._eps * self._now.v

    def error(self, travel: Tensor) -> Tensor:
        """Add up the errors of the column marginal, each times its `travel`."""
        return total(self._problem.b * travel * self._now.gradient.abs())

    def iterate(self, travel: Tensor, limit: int) -> int:
        """Iterate until `error(travel)` is at most 1, and return the number of iterations."""
        error_weights = (self._problem.b * travel).to(self.dtype).mT
        radius = longest = MAX_STEP * self._damping
        shortest, curvature = -longest, Curvature(self._b)
        for count in range(limit):
            now = self._now
            errors = torch.bmm(error_weights, now.gradient.abs())
            if not errors.max().item() > 1:
                return count
            # Clamped point by point, so that one of no weight cannot hold back the others.
            step = curvature.direction(now.gradient, now.preconditioner).nan_to_num_()
            size = step.clamp_(shortest, longest).abs().amax(1, keepdim=True)
            step.mul_(torch.where(errors > 1, radius / size.maximum(radius), 0))
            trial = self._evaluate(now.v + step)
            curvature.remember(step, now.gradient - trial.gradient)

            # The dual's rise by the trapezoid rule. Its two values would lose it in rounding.
            weighted_step = (self._b * step).mT
            rise = torch.bmm(weighted_step, now.gradient + trial.gradient)
            grown = longest.minimum(radius + radius)
            if not rise.min().item() >= 0:
                better = rise >= 0
                grown = grown.where(better, size.minimum(radius) / 3)
                curvature.forget(~better & (torch.bmm(weighted_step, now.gradient) <= 0))
                trial = _Iterate(*map(torch.where, [better] * len(now), trial, now))
            self._now, radius = trial, grown
            if trial.v.abs().max().item() > MAX_DRIFT:
                self._anchor(self.g)
        return limit

    def symmetrise(self) -> None:
        """Solve a cloud against itself, by moving g part of the way to f.

        Such a plan's eigenvalues lie in [0, 1], so a share of 2/3 divides the error by 3 or more.
        """
        precision = torch.finfo(self.dtype).eps ** 0.75
        offset = ((self._damping * self._softmin - self._g) / self._eps).to(self.dtype)
        v, row_sums = self._now.v, self._now.row_sums
        for count in range(MAX_SYMMETRIC_STEPS):
            gap = offset - self._damping * row_sums.log() - v
            if gap.abs().max() <= precision:
                break
            v = v + gap * (2 / 3 if count else 1 / 2)  # a half solves a diagonal kernel at once
            row_sums = self._kernel.apply(self._b * v.exp())
        self._now = self._evaluate(v)

    def plan(self) -> Plan:
        problem, eps, now = self._problem, self._eps, self._now
        a, b, reach = problem.a, problem.b, problem.reach
        g = self.g
        softmin = self._softmin - eps * now.row_sums.double().log()
        # One more exact half step, which also puts right the points too light to count so far.
        next_g = self._g - eps * now.column_sums.double().clamp(min=1e-300).log()
        if reach is None:
            f, row_marginal, column_marginal = softmin, a, b
            dual = total(a * f) + total(b * g)
        else:
            damping = reach / (reach + eps)
            f, next_g = damping * softmin, damping * next_g
            row_marginal, column_marginal = a * (-f / reach).exp(), b * (-next_g / reach).exp()
            dual = eps * (problem.mass - total(row_marginal))
            dual -= reach * (total(a * (-f / reach).expm1()) + total(b * (-g / reach).expm1()))
        u, v = row_marginal / now.row_sums, b * now.v.exp()
        rows = Side(self._kernel, u, v.to(self.dtype), f, row_marginal)
        columns = Side(self._kernel.T, v, u.to(self.dtype), next_g, column_marginal)
        return Plan(problem, eps, rows, columns, dual)

    def _anchor(self, g: Tensor) -> None:
        problem, eps, reach = self._problem, self._eps, self._problem.reach
        level = total(problem.b * g) / total(problem.b)
        self._kernel, shift = problem.pairs.kernel((g - level) / eps, eps, self.dtype)
        self._g, self._softmin = g, -eps * shift - level
        if reach is not None:
            self._match_masses(reach)
            self._row_mass = (problem.a * (-self._softmin / (reach + eps)).exp()).to(self.dtype)
            self._column_ratio = (-self._g / reach).exp().to(self.dtype)
        self._now = self._evaluate(torch.zeros_like(self._b))

    def _match_masses(self, reach: Tensor) -> None:
        """Add the best constant to g. Steps would take reach / eps iterations to find it."""
        a, b, eps = self._problem.a, self._problem.b, self._eps
        softmin = self._softmin - eps * self._kernel.apply(self._b).double().log()
        log_rows = (a.log() - softmin / (reach + eps)).logsumexp(1, keepdim=True)
        log_columns = (b.log() - self._g / reach).logsumexp(1, keepdim=True)
        constant = (log_columns - log_rows) / (1 / reach + 1 / (reach + eps))
        self._g, self._softmin = self._g + constant, self._softmin - constant

    def _evaluate(self, v: Tensor) -> _Iterate:
        scaling = v.exp()
        row_sums = self._kernel.apply(self._b * scaling)
        row_marginal, wanted = self._row_mass, self._column_ratio
        if self._problem.reach is not None:
            row_marginal = row_marginal * row_sums ** (self._softness * self._damping)
            wanted = wanted * (-self._softness * v).exp()
        column_sums = self._kernel.T.apply(row_marginal / row_sums)
        actual = scaling.mul_(column_sums)
        # A plain step is then 2 tanh(s / 2), for Sinkhorn's s = log(wanted / actual).
        preconditioner = self._twice_damping / (wanted + actual).clamp_(min=NEGLIGIBLE_MASS)
        return _Iterate(v, row_sums, column_sums, wanted - actual, preconditioner)
