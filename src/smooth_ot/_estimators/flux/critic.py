"""Flux's gradient in the weights: the smoothed critic F at each point.

Flux knows the slope of F at the points, and so its rise along a segment between the clouds. Each
point draws a few segments, and F is the least-squares fit to their rises. All is in linear memory.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._backends.protocol import SQUARE, Band, Cost
from ..._compiled import helper, program
from ..._compiled.primitives import (
    BLOCK,
    Pointer,
    block,
    gather,
    indices,
    load,
    maximum,
    read,
    real,
    scatter_add,
    store,
    total,
)
from ..._sampling import random_uniform
from ..._solver import Critic, Plan
from ..._tensors import finite_log, flat_index, norms, scaled, take
from ..common import Request
from ..noise import Noise

# The segments of each point. Rises along different paths nearly agree, so a few are enough.
PARTNERS = 16
# Segments are drawn with at least this blur, so that they join neighbours even where the plan only
# pairs the points off. Under a reach the blur stays small beside that, like the plan's.
EPS_PER_SIGMA, EPS_PER_REACH = 0.7, 1 / 16
# In sigmas, a slope holds this far from its point. Further along a segment, the critic's is 1.
NEAR = 2.0
# Draws F to the plan's potentials, which set the levels of the parts that no segment joins.
RIDGE = 1e-4
# Conjugate gradients need about 1 / sqrt(RIDGE) iterations for each digit.
MAX_ITERATIONS, RESIDUAL = 300, 1e-4
# The most coordinates to gather at once.
GATHERED = 2**22


class _Graph(NamedTuple):
    """Segment k of point i is at (B, N + M, PARTNERS). Points are numbered through the batch."""

    size: int
    partners: Tensor
    misfits: Tensor  # the rise from the partner to the point, less that of the plan's potentials
    masses: Tensor  # (B, N + M): each point's segments share half of its mass
    ridge: Tensor  # (B, 1)


class _Vectors(NamedTuple):
    """Those of conjugate gradients, (B, N + M)."""

    solution: Tensor
    residual: Tensor
    direction: Tensor
    product: Tensor
    diagonal: Tensor


def weights_gradients(plan: Plan, request: Request, directions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients in a and in b, given the flow's mean `directions` at all points."""
    problem, reach, sigma = plan.problem, request.reach, request.sigma
    n, has_weight = problem.a.shape[1], problem.weights > 0
    eps = EPS_PER_SIGMA * sigma
    eps = plan.eps.maximum(eps if reach is None else eps.minimum(EPS_PER_REACH * reach))
    partners, lengths = _draw_segments(plan, request, eps)
    rises = _rises(plan, request, directions, partners, lengths)

    # The unsmoothed critic is f on x and -g on y. `factor` is the same as a shift of both.
    signs = torch.ones_like(problem.weights)
    signs[:, n:] = -1
    potentials = torch.cat([plan.rows.potential, plan.columns.potential], 1)
    if reach is not None:
        potentials -= reach * plan.factor.log()
    sharp = signs * potentials
    at_partners = take(sharp, partners)
    if request.sites is not None:
        sharp = sharp.where(has_weight, at_partners.mean(2) + signs * lengths.mean(2))
    misfits = rises.mul_(signs[..., None]).add_(at_partners).sub_(sharp[..., None])

    masses = torch.cat([plan.rows.marginal, plan.columns.marginal], 1)
    ridge = torch.full_like(eps, RIDGE) if reach is None else (eps / reach).add_(RIDGE)
    graph = _Graph(masses.shape[1], partners, misfits, masses, ridge)
    vectors = _Vectors(*masses.new_zeros(len(_Vectors._fields), *masses.shape))
    _fit(request.triton, len(masses), graph.size * PARTNERS, graph, vectors)
    # A point without mass takes no part in the fit, and follows its partners.
    following = take(vectors.solution, partners).add_(misfits).mean(2).div_(1 + ridge)
    change = signs * vectors.solution.where(masses > 0, following)

    if reach is None:
        gradients = change.addcmul_(signs, sharp)
    else:  # the price of the mass that is destroyed, and the change for the share that is kept
        destroyed = -(signs * sharp / -reach).expm1_()
        gradients = reach * destroyed + (1 - destroyed) * change
    in_a, in_b = gradients.tensor_split([n], 1)
    return in_a, in_b


def _draw_segments(plan: Plan, request: Request, eps: Tensor) -> tuple[Tensor, Tensor]:
    """Return each point's partners in the other cloud, and how far they are from its true place."""
    problem, noise = plan.problem, Noise(request)
    (problems, n), size = problem.a.shape, problem.weights.shape[1]
    whole = Band(-eps, eps)  # every segment has all of it, so they are drawn by mass alone
    partners, lengths = [], []
    for of_y, sites in enumerate(request.sites or (problem.x, problem.y)):
        side, weights = (plan.rows, problem.a) if of_y else (plan.columns, problem.b)
        critic = Critic.of(plan, plan.dtype, reverse=bool(of_y))
        critic = critic._replace(h=side.potential / eps + finite_log(weights), eps=eps)
        count = sites.shape[1] * PARTNERS
        rows, levels = (
            eps.new_empty((problems, count), dtype=torch.int64),
            eps.new_empty(problems, count),
        )
        _spread(
            request.triton, problems, count, count, noise.seeds, noise.new_stream(), rows, levels
        )
        drawn, costs = critic.kernel(sites).draw(torch.ones_like(weights), whole, rows, levels)
        partners.append(drawn if of_y else drawn + n)
        lengths.append(costs)
    shape = problems, size, PARTNERS
    return flat_index(torch.cat(partners, 1), size).view(shape), torch.cat(lengths, 1).view(shape)


def _rises(
    plan: Plan, request: Request, directions: Tensor, partners: Tensor, lengths: Tensor
) -> Tensor:
    """Return how much F falls along each segment, from its end in x to its end in y."""
    problem, n = plan.problem, plan.problem.a.shape[1]
    points = sites = problem.centred(plan.dtype)
    at_sites = directions = directions.to(plan.dtype)
    near = (2 * NEAR * request.sigma[..., None] / lengths).clamp_(max=1)
    trust = None
    if request.sites is not None:
        sites = torch.cat(request.sites, 1).to(plan.dtype) - problem.origin
        at_sites, trust = _at_empty_sites(plan, request, points, directions, sites)

    own, others = [], []
    for some in partners.split(max(1, GATHERED // points.numel()), 2):
        steps = take(points, some).sub_(sites[:, :, None])
        own.append((steps * at_sites[:, :, None]).sum(3))
        others.append(take(directions, some).mul_(steps).sum(3))
    by_slopes = torch.stack([torch.cat(own, 2), torch.cat(others, 2)]).double()
    by_slopes[:, :, n:].neg_()
    if trust is not None:
        by_slopes[0] = lengths.lerp(by_slopes[0], trust[..., None])
    return lengths.lerp(by_slopes.mean(0), near)


def _at_empty_sites(
    plan: Plan, request: Request, points: Tensor, directions: Tensor, sites: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the directions, with the neighbours' mean at points of weight zero, and their trust.

    Far from the clouds there is no flow to follow: new mass would go straight to its partner.
    """
    weights, per_sigma = plan.problem.weights, request.sigma.reciprocal()
    pairs = request.backend.pairs(scaled(sites, per_sigma), scaled(points, per_sigma), Cost(SQUARE))
    means = pairs.mean(finite_log(weights).to(points.dtype), torch.cat([points, directions], 2))
    places, borrowed = means.nan_to_num_(0, 0, 0).chunk(2, 2)
    trust = (norms(places - sites) * per_sigma / NEAR).square_().neg_().exp_()
    return directions.where(weights[..., None] > 0, borrowed), trust.where(weights == 0, 1)


@program
def _spread(
    problem: int, count: int, seeds: Pointer, stream: int, rows: Pointer, levels: Pointer
) -> None:
    """Give each point a randomly shifted lattice of levels."""
    seed = read(seeds, problem)
    for start in range(0, count, BLOCK):
        j, point = block(problem, count, start), indices(start) // PARTNERS
        store(rows, j, point)
        store(
            levels, j, (indices(start) % PARTNERS + random_uniform(seed, stream, point)) / PARTNERS
        )


@program
def _fit(problem: int, graph: _Graph, vectors: _Vectors) -> None:
    """Minimise sum weight (u_point - u_partner - misfit)^2 + ridge sum mass u^2, from u = 0.

    The method is conjugate gradients, with the diagonal as its preconditioner.
    """
    size, count = graph.size, graph.size * PARTNERS
    for start in range(0, count, BLOCK):
        k = block(problem, count, start)
        point, partner = problem * size + indices(start) // PARTNERS, load(graph.partners, k)
        weight = gather(graph.masses, point, k) / (2 * PARTNERS)
        scatter_add(vectors.residual, point, k, weight * load(graph.misfits, k))
        scatter_add(vectors.residual, partner, k, -weight * load(graph.misfits, k))
        scatter_add(vectors.diagonal, point, k, weight)
        scatter_add(vectors.diagonal, partner, k, weight)

    square = _next_direction(problem, size, vectors, real(1e300))
    enough, iterations = RESIDUAL * RESIDUAL * square, 0
    while (square > enough) & (iterations < MAX_ITERATIONS):
        step = square / _multiply(problem, graph, vectors)
        for start in range(0, size, BLOCK):
            j = block(problem, size, start)
            moved = load(vectors.solution, j) + step * load(vectors.direction, j)
            store(vectors.solution, j, moved)
            store(vectors.residual, j, load(vectors.residual, j) - step * load(vectors.product, j))
        square = _next_direction(problem, size, vectors, square)
        iterations += 1


@helper
def _next_direction(problem: int, size: int, vectors: _Vectors, earlier: float) -> float:
    """Return the residual's squared norm, which was `earlier` at the last direction."""
    square = real(0)
    for start in range(0, size, BLOCK):
        j = block(problem, size, start)
        residual = load(vectors.residual, j)
        square += total(residual * residual / maximum(load(vectors.diagonal, j), 1e-200), j)
    for start in range(0, size, BLOCK):
        j = block(problem, size, start)
        descent = load(vectors.residual, j) / maximum(load(vectors.diagonal, j), 1e-200)
        store(vectors.direction, j, descent + square / earlier * load(vectors.direction, j))
    return square  # type: ignore[no-any-return]


@helper
def _multiply(problem: int, graph: _Graph, vectors: _Vectors) -> float:
    """Apply the normal equations' matrix to the direction, and return the curvature along it."""
    size, count = graph.size, graph.size * PARTNERS
    ridge, curvature = read(graph.ridge, problem), real(0)
    for start in range(0, size, BLOCK):
        j = block(problem, size, start)
        direction = load(vectors.direction, j)
        product = ridge * load(graph.masses, j) * direction
        store(vectors.product, j, product)
        curvature += total(product * direction, j)
    for start in range(0, count, BLOCK):
        k = block(problem, count, start)
        point, partner = problem * size + indices(start) // PARTNERS, load(graph.partners, k)
        rise = gather(vectors.direction, point, k) - gather(vectors.direction, partner, k)
        flow = gather(graph.masses, point, k) / (2 * PARTNERS) * rise
        scatter_add(vectors.product, point, k, flow)
        scatter_add(vectors.product, partner, k, -flow)
        curvature += total(flow * rise, k)
    return curvature  # type: ignore[no-any-return]
