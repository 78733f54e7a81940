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
from .._long_jobs import refuse_too_many_pairs
from .._solver import Plan, solve
from .._tensors import norms
from . import grid
from .common import Clouds, Request
from .critic_scores import scores
from .divergence import sharp_plan
from .flux.estimate import EPS_PER_COST, wide_sampler
from .flux.field import FLOAT32_SIGMAS, Field
from .noise import Noise
from .projections import Projections

FIRST_REPEATS, MAX_REPEATS = 12, 4096
# A critic is scored on about so many noisy points at first, but never with fewer draws than above.
SCORED_POINTS, MAX_FIRST_SCORES = 80_000, 2048
PILOT_PART = 8  # of those, for trying a way to score it
MARGIN = 2  # standard errors
# A bracket from the line or the grid is final if it is this narrow.
NARROW = 0.1


class Measurement(NamedTuple):
    """An estimate of the distance, and a bracket around the true one.

    Attributes:
        value: The best estimate: from the line or the grid for data of low rank, or else by flux.
        standard_error: The Monte Carlo error of `value`, for these two clouds. Only flux has any.
        low: A lower bound. If it is random, it is less two of its standard errors.
        high: An upper bound, likewise.
    """

    value: float
    standard_error: float
    low: float
    high: float


class Bracket:
    """Measures a problem at any sigma from `request.sigma` up, with one solve between points.

    It calls `on_step` after each piece of the work.
    """

    def __init__(
        self,
        clouds: Clouds,
        request: Request,
        precision: float | None,
        on_step: Callable[[], object],
    ):
        if clouds.x.shape[2] > grid.MAX_DIM:  # before the principal axes, which take long to find
            refuse_too_many_pairs(clouds.a.numel() * clouds.b.numel())
        self._on_step = on_step
        self._problem, self._request = request.transport(clouds), request
        self._noise, self._precision = Noise(request), precision or math.inf
        self._projections = Projections(self._problem)

    def at(self, sigma: float) -> Measurement:
        request = replace(self._request, sigma=torch.full_like(self._request.sigma, sigma))
        low, on_axes, high = self._projections.bounds(request)
        self._on_step()
        low = max(low, norms(self._problem.mean_gap(torch.float64)).item())
        if on_axes is not None and high <= (1 + NARROW) * low:
            return Measurement(min(max(on_axes, low), high), 0.0, min(low, high), high)
        plan = self._plan
        if plan.cost <= plan.problem.scales.resolution:
            return Measurement(0.0, 0.0, 0.0, 0.0)

        value, error, upper = self._by_flux(request) if sigma else (plan.cost.item(), 0.0, 0.0)
        if low < (1 - request.tol) * value:
            low = max(low, self._critic_bound(sigma, value))
        high = min(high, max(value, low, upper) * (1 + request.tol))
        if on_axes is not None:
            value, error = on_axes, 0.0
        return Measurement(min(max(value, low), high), error, min(low, high), high)

    def _by_flux(self, request: Request) -> tuple[float, float, float]:
        """Return the value, its standard error and an upper bound."""
        wide, bounds = wide_sampler(self._plan, request, self._noise), []
        in_float64 = bool(self._problem.scales.extent > FLOAT32_SIGMAS * request.sigma)

        def draw() -> Tensor:
            if wide is None:
                field = Field(self._plan, request.sigma, request.draws, self._noise, in_float64)
                value = bound = field.integral()
            else:
                value, bound = wide()
            bounds.append(bound[0])
            self._on_step()
            return value[0]

        value, error = self._refine(
            lambda count: torch.cat([draw() for _ in range(count)]), FIRST_REPEATS
        )
        upper, upper_error = _mean_and_error(torch.cat(bounds))
        return value, error, upper + MARGIN * upper_error

    @cached_property
    def _plan(self) -> Plan:
        problem, request = self._problem, self._request
        if not request.sigma:
            return sharp_plan(problem, replace(request, draws=1))
        return solve(problem, request.schedule(EPS_PER_COST), request.tol)

    def _critic_bound(self, sigma: float, value: float) -> float:
        ways = [partial(scores, self._plan, sigma, self._noise, shared) for shared in (True, False)]
        if not sigma:
            return ways[0](1).item()
        size = self._problem.weights.numel()
        count = min(max(SCORED_POINTS // size, FIRST_REPEATS), MAX_FIRST_SCORES)

        def promise(scorer: Callable[[int], Tensor]) -> float:
            """The draws that choose a way must not score it too."""
            pilot = scorer(max(count // PILOT_PART, 3))
            return float(pilot.mean() - MARGIN * pilot.std() / math.sqrt(count))

        score, error = self._refine(max(ways, key=promise), count, value)
        return score - MARGIN * error

    def _refine(
        self, draw: Callable[[int], Tensor], count: int, scale: float | None = None
    ) -> tuple[float, float]:
        """Return the draws' mean and its standard error, doubling the draws as needed."""
        draws = draw(count)
        while True:
            self._on_step()
            mean, error = _mean_and_error(draws)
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


def _mean_and_error(draws: Tensor) -> tuple[float, float]:
    return float(draws.mean()), float(draws.std()) / math.sqrt(len(draws))
