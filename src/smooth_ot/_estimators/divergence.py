"""The debiased Sinkhorn divergence, OT(a, b) - OT(a, a) / 2 - OT(b, b) / 2, and its gradients."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._long_jobs import refuse_too_many_pairs
from .._solver import Critic, Plan, Schedule, Side, Transport, solve, solve_against_itself
from .._tensors import divide
from .common import Estimate, Request

# The divergence reads up to eps log(N) below W1.
EPS_PER_COST = 1 / 320
# Clouds that simple tests cannot tell apart by this share of eps may be near copies.
NEAR_COPY = 0.01


class _SelfTerm(NamedTuple):
    """OT(a, a), without its kernel, so that only one is in memory at a time."""

    value: Tensor
    potential: Tensor
    potential_at_sites: Tensor
    points_gradient: Tensor | None  # of half of it
    eps_gradient: Tensor | float


def sharp_plan(problem: Transport, request: Request) -> Plan:
    """Solve at an eps so small that the divergence is W1."""
    return solve(problem, request.schedule(EPS_PER_COST / math.sqrt(request.draws)), request.tol)


def weight_slope(potential: Tensor, eps: Tensor, reach: Tensor | None) -> Tensor:
    """Return the gradient of OT in a weight, up to a constant that debiasing cancels."""
    if reach is None:
        return potential
    return potential.where(reach.isinf(), (-potential / reach).expm1_().mul_(-reach - eps))


def divergence(problem: Transport, request: Request) -> Estimate:
    refuse_too_many_pairs(len(problem.a) * max(problem.a.shape[1], problem.b.shape[1]) ** 2)
    wanted, scales = request.wanted, problem.scales
    if request.blur is None:
        plan = sharp_plan(problem, request)
        eps = plan.eps
    else:
        plan, eps = None, request.blur
    wants_eps = wanted.sigma and plan is not None

    # Between near copies the three terms almost cancel, and their potentials almost agree.
    blur = eps if request.p == 1 else eps.sqrt()
    near_copies = (scales.least_cost <= NEAR_COPY * blur * scales.mass).view(-1).tolist()
    dtype = torch.float64 if any(near_copies) or request.tol < 1e-4 else problem.dtype

    def at_sites(plan: Plan, of_y: bool, reverse: bool) -> Tensor:
        """Return a potential, with the points of weight zero in their true places."""
        potential = plan.columns.potential if reverse else plan.rows.potential
        if request.sites is None or not wanted[2 + of_y]:
            return potential
        extended = Critic.of(plan, plan.dtype, reverse).values(request.sites[of_y])
        reach = problem.reach_of(of_y)
        damping = 1 if reach is None else 1 / (1 + eps / reach)
        return potential.where((problem.b if of_y else problem.a) > 0, damping * extended)

    def self_term(of_y: bool) -> _SelfTerm:
        own = solve_against_itself(problem, of_y, eps, dtype, measured=wants_eps)
        directions = own.rows.directions() if wanted[of_y] else None
        in_eps = wants_eps and own.eps_gradient()
        # For W1 the self terms stand for 0, and the slope of their vanishing blur must not count.
        potential = own.rows.potential if request.blur is None else at_sites(own, of_y, False)
        return _SelfTerm(own.dual, own.rows.potential, potential, directions, in_eps)

    own_x, own_y = self_term(False), self_term(True)
    self_terms = own_x.value.lerp(own_y.value, 0.5)
    if plan is None:
        start = own_y.potential if all(near_copies) else None
        precise = problem if dtype == problem.dtype else replace(problem, dtype=dtype)
        plan = solve(precise, Schedule(eps), request.tol, self_terms=self_terms, start=start)

    def in_points(side: Side, own: _SelfTerm) -> Tensor | None:
        return None if own.points_gradient is None else side.directions().sub_(own.points_gradient)

    def in_weights(of_y: bool, own: _SelfTerm) -> Tensor:
        across, within = at_sites(plan, of_y, of_y), own.potential_at_sites
        reach = problem.reach_of(of_y)
        return weight_slope(across, eps, reach) - weight_slope(within, eps, reach)

    in_sigma = torch.zeros_like(eps) if wanted.sigma else None
    if wants_eps:  # an adaptive eps is proportional to sigma
        in_eps = plan.eps_gradient() - (own_x.eps_gradient + own_y.eps_gradient) / 2
        in_sigma = (in_eps * divide(eps, request.sigma)).where(request.sigma > 0, 0)
    return Estimate(
        (plan.dual - self_terms).relu_(),
        in_points(plan.rows, own_x),
        in_points(plan.columns, own_y) if wanted.y else None,
        in_weights(False, own_x) if wanted.a else None,
        in_weights(True, own_y) if wanted.b else None,
        in_sigma,
    )
