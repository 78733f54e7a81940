"""The Sinkhorn solver: lower eps stage by stage, and stop by a rule on the marginals.

The rule: an error of the marginal is mass that has still to be moved. Taking it all through the
origin bounds what that costs, and this must be at most `tol` times the value. The error must
also be at most `tol` times the mass, for the sake of the gradients.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter

import torch
from torch import Tensor

from .._errors import ConvergenceWarning
from .._tensors import total
from .schedule import Schedule
from .stage import Stage
from .transport import Plan, Transport

MAX_ITERATIONS = 20_000
SHORTCUT_ITERATIONS = 100
EPS_RATIO = 4
# Early stages only prepare the next. The tolerance tightens with the square of eps, because mass
# that is still misrouted at a small eps takes some 1 / eps iterations to redirect.
COARSE_TOL, COARSE_SLOPE = 0.1, 10.0
# The value moves as the plan converges. Aiming this much lower mostly saves a second round.
MARGIN = 1.5
# What float32 can carry, as potentials over eps and as the marginals' relative error.
FLOAT32_RANGE, FLOAT32_ERROR, FLOAT64_ERROR = 1e4, 2e-6, 1e-14
# Sums over many equal points round one way, and this many times worse. A slow stage suspects it.
DUPLICATES_ERROR, FLOAT32_PATIENCE = 100, 500

Value = Callable[[Plan], Tensor]


@dataclass
class Result:
    plan: Plan
    converged: Tensor  # (B, 1, 1)
    n_iters: int


def solve(
    problem: Transport,
    schedule: Schedule,
    tol: float,
    value: Value = attrgetter("cost"),
    start: Tensor | None = None,
) -> Result:
    """Solve to `tol` of `value`. A guess `start` of g is tried first, but only briefly."""
    zeros, spent = torch.zeros_like(problem.b), 0
    if (eps := schedule.shortcut(problem, start is not None)) is not None:
        g = zeros if start is None else start
        result = _descend(problem, schedule, tol, value, g, eps, SHORTCUT_ITERATIONS)
        if result.converged.all():
            return result
        spent = result.n_iters
    result = _descend(problem, schedule, tol, value, zeros, schedule.first(problem), MAX_ITERATIONS)
    if not result.converged.all():
        warnings.warn(
            f"Sinkhorn did not reach tol={tol:g} in {result.n_iters} iterations, so the result "
            "may be off. Raise blur or tol.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return replace(result, n_iters=spent + result.n_iters)


def solve_against_itself(problem: Transport, eps: Tensor) -> Plan:
    """Solve a problem whose two clouds are the same."""
    stage = Stage(problem, torch.zeros_like(problem.b), eps, problem.dtype)
    stage.symmetrise()
    return stage.plan()


def _descend(
    problem: Transport,
    schedule: Schedule,
    tol: float,
    value: Value,
    g: Tensor,
    eps: Tensor,
    limit: int,
) -> Result:
    def travel_for(eps: Tensor, last: Tensor, scale: Tensor, mass: Tensor) -> Tensor:
        coarse = (COARSE_SLOPE * (eps / problem.radius).square()).clamp(max=COARSE_TOL)
        return _travel(problem, scale, mass, coarse.clamp(min=tol / 2).masked_fill(last, tol))

    scale = problem.radius * problem.mass
    travel = travel_for(eps, torch.zeros_like(eps, dtype=torch.bool), scale, problem.mass)
    earlier_g, earlier_eps = g, torch.full_like(eps, torch.inf)
    stage, n_iters = Stage(problem, g, eps, _precision(problem, eps, travel)), 0
    while True:
        patience = FLOAT32_PATIENCE if stage.dtype == torch.float32 else limit
        count = stage.iterate(MARGIN * travel, min(patience, limit - n_iters))
        n_iters += count
        plan = stage.plan()
        wanted = schedule.wanted(plan)
        last = eps <= wanted
        # A rough plan can put the value near zero, so the scale comes down gradually.
        estimate = torch.where(last, value(plan), plan.cost)
        scale = estimate.maximum(scale / 16)
        error = stage.error(travel_for(eps, last, estimate, plan.mass))
        settled = error <= 1
        if n_iters >= limit or (settled & last).all() | error.isnan().any():
            return Result(plan, settled & last, n_iters)

        lower, g = settled & ~last, stage.g
        if lowering := bool(lower.any()):
            # The potentials are nearly linear in eps, which carries even slow modes along.
            reached, next_eps = plan.columns.potential, wanted.maximum(eps / EPS_RATIO)
            predicted = reached + (reached - earlier_g) * (next_eps - eps) / (eps - earlier_eps)
            earlier_g, earlier_eps = reached.where(lower, earlier_g), eps.where(lower, earlier_eps)
            g, eps = predicted.where(lower, g), next_eps.where(lower, eps)
        travel = travel_for(eps, eps <= wanted, scale, plan.mass)
        needed = _precision(problem, eps, travel * (DUPLICATES_ERROR if count == patience else 1))
        dtype = torch.promote_types(stage.dtype, needed)
        if lowering or dtype != stage.dtype:
            stage = Stage(problem, g, eps, dtype)


def _travel(problem: Transport, value: Tensor, mass: Tensor, tol: Tensor) -> Tensor:
    """Weigh each column's error so that the rule reads: their sum is at most 1."""
    by_distance = problem.y_norms / (value + 100 * problem.resolution)
    travel = by_distance.maximum(1 / (mass + 1e-6 * problem.mass)) / tol
    return travel / (FLOAT64_ERROR * total(problem.b * travel)).clamp(min=1)


def _precision(problem: Transport, eps: Tensor, travel: Tensor) -> torch.dtype:
    too_fine = FLOAT32_ERROR * total(problem.b * travel) > 1
    too_wide = problem.extent > FLOAT32_RANGE * eps
    return torch.float64 if (too_fine | too_wide).any() else problem.dtype
