"""The distance for one problem, with its Monte Carlo error and with bounds on both sides."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._errors import ConvergenceWarning
from .._solver import Plan, solve
from .._tensors import norms
from .common import Clouds, Request
from .divergence import EPS_PER_COST as SHARP_EPS_PER_COST
from .flux.estimate import EPS_PER_COST
from .flux.field import Field
from .lower_bound import plan_critic, pool_critic, principal_axes, scores
from .noise import Noise

FIRST_REPEATS, MAX_REPEATS = 12, 4096
# A critic is scored on about so many noisy points at first, but never with fewer draws than above.
SCORED_POINTS, MAX_FIRST_SCORES = 80_000, 2048
PILOT_PART = 8  # of those, for trying a critic
MARGIN = 2  # standard errors


class Measurement(NamedTuple):
    """An estimate of the distance, and a bracket around the true one.

    Attributes:
        value: The flux bound. It errs on the high side.
        standard_error: The Monte Carlo error of `value`, for these two clouds.
        low: The gap between the means, or if that is more, a critic's score less two of its
            standard errors.
        high: `value` plus two standard errors and the solver's tolerance.
    """

    value: float
    standard_error: float
    low: float
    high: float


class Bracket:
    """Measures a problem at any sigma from `request.sigma` up, with one solve between points."""

    def __init__(self, clouds: Clouds, request: Request, precision: float | None):
        self._problem, self._request = request.transport(clouds), request
        self._noise, self._precision = Noise(request), precision or math.inf

    def at(self, sigma: float) -> Measurement:
        request, plan = replace(self._request, sigma=0 * self._request.sigma + sigma), self._plan
        if plan.cost <= plan.problem.scales.resolution:
            return Measurement(0.0, 0.0, 0.0, 0.0)

        def integrals(count: int) -> Tensor:
            fields = (Field(plan, request.sigma, request.draws, self._noise) for _ in range(count))
            return torch.cat([field.integral()[0] for field in fields])

        value, error = self._refine(integrals, FIRST_REPEATS) if sigma else (plan.cost.item(), 0.0)
        low = self._lower_bound(request, value, plan)
        return Measurement(
            max(value, low), error, low, max(value, low) * (1 + request.tol) + MARGIN * error
        )

    @cached_property
    def _plan(self) -> Plan:
        request = self._request
        eps_per_cost = EPS_PER_COST if request.sigma else SHARP_EPS_PER_COST
        return solve(self._problem, request.schedule(eps_per_cost), request.tol)

    def _lower_bound(self, request: Request, value: float, plan: Plan) -> float:
        problem, sigma, noise = self._problem, request.sigma.item(), self._noise
        mean_gap = norms(problem.mean_gap(torch.float64)).item()
        if mean_gap >= (1 - request.tol) * value:
            return mean_gap
        critics = [plan_critic(plan, problem.origin)]
        if not sigma:
            return max(mean_gap, scores(critics[0], True, problem, sigma, noise, 1).item())
        if (axes := principal_axes(problem)) is not None:
            critics.append(pool_critic(problem, axes, request, noise))
        count = min(max(SCORED_POINTS // problem.weights.numel(), FIRST_REPEATS), MAX_FIRST_SCORES)
        ways = [(critic, shared) for critic in critics for shared in (True, False)]

        def promise(scorer: Callable[[int], Tensor]) -> float:
            """The draws that choose a critic must not score it too."""
            pilot = scorer(max(count // PILOT_PART, 3))
            return float(pilot.mean() - MARGIN * pilot.std() / math.sqrt(count))

        best = max((partial(scores, *way, problem, sigma, noise) for way in ways), key=promise)
        score, error = self._refine(best, count, value)
        return max(mean_gap, score - MARGIN * error)

    def _refine(
        self, draw: Callable[[int], Tensor], count: int, scale: float | None = None
    ) -> tuple[float, float]:
        """Return the draws' mean and its standard error, doubling the draws as needed."""
        draws = draw(count)
        while True:
            mean, error = float(draws.mean()), float(draws.std()) / math.sqrt(len(draws))
            if not error > self._precision * (scale or mean):
                return mean, error
            if len(draws) >= MAX_REPEATS:
                warnings.warn(
                    f"{len(draws)} repeats did not reach precision={self._precision:g}. Raise it.",
                    ConvergenceWarning,
                    stacklevel=2,
                )
                return mean, error
            draws = torch.cat([draws, draw(len(draws))])
