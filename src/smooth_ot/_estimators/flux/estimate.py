"""Flux's value and gradients: from a sharp plan, from a wide one, or from both."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..._long_jobs import refuse_too_many_pairs
from ..._solver import Plan, Side, Transport, solve
from ..._tensors import dot, norms, scale_, send
from ..common import Estimate, Request
from ..noise import Noise
from .critic import weights_gradients
from .field import Field
from .probes import FITTED
from .route import Route, RouteSummary, WideSettings, choose_route
from .wide_field import WideField
from .wide_plan import WidePlan

# The blur's own flow cancels only on average, so it must not be much larger than the real one.
EPS_PER_COST = 1 / 3
# In sigmas, E|Z|: what noise saves a point whose mass goes half one way and half the opposite way.
# For other points it is scaled by the variance of their directions, which errs on the small side.
HEAD_START = math.sqrt(2 / math.pi)
# Beyond this mean length in sigmas, the head start at y is under 1.3% of the value, and mostly
# under 0.5%. It would take a third of the time, so it is left out.
Y_ENDS_SIGMAS = 64.0
# The wide route takes as many problems at once as have this many entries in their matrices. A CPU
# is fastest while they stay in its cache.
CPU_ENTRIES, GPU_ENTRIES = 2**20, 2**24


class _Flow(NamedTuple):
    """What either route finds. Only what the wanted gradients need is there."""

    value: Tensor
    at_x: Tensor | None  # the mean of v / |v| over each point's noise
    at_y: Tensor | None
    in_sigma: Tensor | None


def flux(problem: Transport, request: Request) -> Estimate:
    wanted = request.wanted
    # A gradient goes over the pairs within its own cloud, which may be far larger than the other.
    for weights, needed in zip((problem.a, problem.b), _wants_directions(request), strict=True):
        refuse_too_many_pairs(needed * weights.numel() * weights.shape[1])
    plan = solve(problem, request.schedule(EPS_PER_COST), request.tol, low_precision=True)
    distinct = plan.cost > problem.scales.resolution
    factor = plan.factor * distinct
    value, at_x, at_y, in_sigma = _smoothed_flow(plan, request, factor)

    in_x = in_y = in_a = in_b = None
    if (wanted.a or wanted.b) and at_x is not None and at_y is not None:
        in_weights = weights_gradients(plan, request, torch.cat([at_x, at_y], 1))
        in_a, in_b = (gradient * distinct for gradient in in_weights)
    if wanted.x and at_x is not None:
        in_x = scale_(at_x, plan.rows.marginal * -factor)
    if wanted.y and at_y is not None:
        in_y = scale_(at_y, plan.columns.marginal * factor)
    return Estimate(
        (plan.price * distinct).addcmul_(factor, value), in_x, in_y, in_a, in_b, in_sigma
    )


def wide_sampler(
    plan: Plan, request: Request, noise: Noise
) -> Callable[[], tuple[Tensor, Tensor]] | None:
    """For one problem with this sharp `plan`, solve the wide plan at `request.sigma`, once.

    Each call of the result draws a fresh value and upper bound, (1, 1) each. There is no result
    where the rule gives the wide route no share.
    """
    route = choose_route(plan, request)
    if not route.wide:
        return None
    ((settings, _),) = route.wide
    wide = WidePlan(plan.problem, request, route.summary, settings)

    def draw() -> tuple[Tensor, Tensor]:
        field = WideField(wide, noise)
        return field.value, field.bound

    return draw


def _smoothed_flow(plan: Plan, request: Request, factor: Tensor) -> _Flow:
    if not request.triton and plan.long_segments.all():  # on the host, looking costs nothing
        return _on_long_segments(plan, request, factor)
    problem, route = plan.problem, choose_route(plan, request)
    groups = list(_wide_groups(problem, route))
    flow = None
    if route.particles:
        flow = _on_particles(plan, request, factor, route.particles_in_float64)
    if route.long_segments:
        long = _on_long_segments(plan, request, factor)
        flow = long if flow is None else _mix_into(flow, slice(None), long, plan.long_segments)
    if groups and len(groups[0][1]) == len(route.share):  # the whole batch at once
        wide = _on_wide_plan(WidePlan(problem, request, route.summary, groups[0][0]), request)
        return wide if flow is None else _mix_into(flow, slice(None), wide, route.share)

    flow = flow or _no_flow(problem, request)
    for settings, group in groups:
        index = send(torch.tensor(group, device="cpu"), problem.x.device)
        x, y, a, b = (part[index] for part in (problem.x, problem.y, problem.a, problem.b))
        asked, summary = request[index], RouteSummary(*(each[index] for each in route.summary))
        some = WidePlan(replace(problem, x=x, y=y, a=a, b=b), asked, summary, settings)
        _mix_into(flow, index, _on_wide_plan(some, asked), route.share[index])
    return flow


def _mix_into(flow: _Flow, problems: Tensor | slice, other: _Flow, share: Tensor) -> _Flow:
    """All routes estimate the same numbers, so the share's own derivative is left out."""
    for results, found in zip(flow, other, strict=True):
        if results is not None and found is not None:
            weight = share.view(-1, *[1] * (found.ndim - 1)).to(results.dtype)
            results[problems] = results[problems].lerp(found.to(results.dtype), weight)
    return flow


def _wide_groups(problem: Transport, route: Route) -> Iterator[tuple[WideSettings, list[int]]]:
    n, m = problem.a.shape[1], problem.b.shape[1]
    for settings, problems in route.wide:
        entries = n * m + (n + m) * (FITTED + settings.own_probes) + FITTED**2
        at_once = max(1, (CPU_ENTRIES if problem.x.is_cpu else GPU_ENTRIES) // entries)
        for start in range(0, len(problems), at_once):
            yield settings, problems[start : start + at_once]


def _wants_directions(request: Request) -> tuple[bool, bool]:
    """At x, and at y."""
    wanted = request.wanted
    both = wanted.a or wanted.b or wanted.sigma
    return wanted.x or both, wanted.y or both


def _no_flow(problem: Transport, request: Request) -> _Flow:
    clouds = zip((problem.x, problem.y), _wants_directions(request), strict=True)
    at_x, at_y = (torch.zeros_like(cloud) if wanted else None for cloud, wanted in clouds)
    in_sigma = torch.zeros_like(request.sigma) if request.wanted.sigma else None
    return _Flow(torch.zeros_like(request.sigma), at_x, at_y, in_sigma)


def _on_long_segments(plan: Plan, request: Request, factor: Tensor) -> _Flow:
    """Long segments meet only near their ends, where noise gives a point's mass a head start."""
    (wants_x, wants_y), at_y = _wants_directions(request), None

    def variance(side: Side, means: Tensor) -> Tensor:
        """Add up that of each point's unit directions, by mass."""
        return dot(side.marginal, 1 - norms(means).clamp_(max=1).square_())

    at_x = plan.rows.mean_directions(-1)
    spread = variance(plan.rows, at_x)
    value = plan.length.addcmul(request.sigma, spread, value=-HEAD_START)
    y_counts = plan.length < (Y_ENDS_SIGMAS * request.sigma).mul_(plan.mass)
    if wants_y or request.triton or y_counts.any():
        at_y = plan.columns.mean_directions(1)
        y_spread = variance(plan.columns, at_y)
        value.addcmul_(request.sigma * y_counts, y_spread, value=-HEAD_START)
        spread += y_spread
    in_sigma = -HEAD_START * factor * spread if request.wanted.sigma else None
    return _Flow(value, at_x if wants_x else None, at_y if wants_y else None, in_sigma)


def _on_particles(plan: Plan, request: Request, factor: Tensor, in_float64: bool) -> _Flow:
    field = Field(plan, request.sigma, request.draws, Noise(request), in_float64)
    value, wanted = field.integral(), _wants_directions(request)
    directions: list[Tensor | None] = [None, None]
    in_sigma = torch.zeros_like(value) if request.wanted.sigma else None
    for of_y, sites in enumerate(field.points.tensor_split([plan.problem.x.shape[1]], 1)):
        if wanted[of_y]:
            directions[of_y], along_noise = field.slopes(sites, request.wanted.sigma)
            if in_sigma is not None and along_noise is not None:
                masses = plan.columns.marginal if of_y else -plan.rows.marginal
                in_sigma.addcmul_(factor, dot(masses, along_noise))
    return _Flow(value, directions[0], directions[1], in_sigma)


def _on_wide_plan(plan: WidePlan, request: Request) -> _Flow:
    noise = Noise(request)
    wants_x, wants_y = _wants_directions(request)

    def draw() -> list[Tensor | None]:
        field = WideField(plan, noise)
        directions = field.directions() if wants_x or wants_y else None
        return [field.value, directions, field.sigma_gradient() if request.wanted.sigma else None]

    value, directions, in_sigma = means = draw()
    for count in range(2, request.draws + 1):
        for mean, fresh in zip(means, draw(), strict=True):
            if mean is not None and fresh is not None:
                mean.lerp_(fresh, 1 / count)
    assert value is not None
    at_x, at_y = (
        (None, None) if directions is None else directions.tensor_split([plan.lengths.shape[1]], 1)
    )
    return _Flow(value, at_x if wants_x else None, at_y if wants_y else None, in_sigma)
