"""Flux's gradient in the weights: the smoothed critic F at each point.

Flux knows the slope of F at the points, and so its fall along a segment between the clouds. Each
point draws a few segments, and F is the least-squares fit to their falls. All is in linear memory.
"""

import torch
from torch import Tensor

from ..._backends.protocol import SQUARE, Band, Cost
from ..._compiled import program
from ..._compiled.primitives import (
    BLOCK,
    Pointer,
    block,
    indices,
    read,
    store,
)
from ..._sampling import random_uniform
from ..._solver import Critic, Plan
from ..._tensors import finite_log, flat_index, norms, scaled, take
from ..common import Request
from ..noise import Noise
from .graph_fit import PARTNERS, Graph, fit_rises

# Segments are drawn with at least this blur, so that they join neighbours even where the plan only
# pairs the points off. Under a reach the blur stays small beside that, like the plan's.
EPS_PER_SIGMA, EPS_PER_REACH = 0.7, 1 / 16
# In sigmas, a slope holds this far from its point. Further along a segment that carries mass, the
# critic's slope is 1.
NEAR = 1.25
# A segment carries none if it is longer than the potentials allow, by about this many sigmas or
# blurs. Then the slopes at its ends are all that is known.
SLACK = 3.0
# In sigmas, a point of weight zero this far from the others no longer shares their slope.
LONELY = 2.0
# Draws F to the plan's potentials, which set the levels of the parts that no segment joins.
RIDGE = 1e-4
# Under a reach, an empty bin beside mass that is otherwise destroyed has a derivative without
# bound. This keeps it within float32.
MAX_LOG_GROWTH = 40.0
# The most coordinates to gather at once.
GATHERED = 2**22


def weights_gradients(plan: Plan, request: Request, directions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients in a and in b, given the flow's mean `directions` at all points."""
    problem, reach, sigma = plan.problem, request.reach, request.sigma
    n, eps = problem.a.shape[1], EPS_PER_SIGMA * sigma
    eps = plan.eps.maximum(eps if reach is None else eps.minimum(EPS_PER_REACH * reach))
    partners, lengths = _draw_segments(plan, request, eps)
    potentials = _potentials(plan, partners, lengths, request.sites is not None)

    # How far the critic falls along each segment from x to y: without the noise, and with it.
    sharp_falls = take(potentials, partners).add_(potentials[..., None])
    slack = (lengths - sharp_falls).relu_().div_(SLACK * sigma.maximum(eps)[..., None])
    middle = (1 - 2 * NEAR * sigma[..., None] / lengths).relu_().mul_(slack.square_().neg_().exp_())
    falls = _falls_by_slopes(plan, request, directions, partners, lengths).lerp_(lengths, middle)

    # Fit the change that the noise makes. The critic is f on x, and -g on y.
    rises = falls.sub_(sharp_falls)
    rises[:, n:].neg_()
    masses = torch.cat([plan.rows.marginal, plan.columns.marginal], 1)
    ridge = torch.full_like(eps, RIDGE) if reach is None else (eps / reach).add_(RIDGE)
    change = fit_rises(Graph(masses.shape[1], partners, rises, masses, ridge), request.triton)
    change[:, n:].neg_()

    if reach is None:
        gradients = potentials + change
    else:  # the price of the share that is destroyed, and the change for the share that is kept
        destroyed = -(potentials / -reach).clamp_(max=MAX_LOG_GROWTH).expm1_()
        gradients = reach * destroyed + (1 - destroyed) * change
    in_a, in_b = gradients.tensor_split([n], 1)
    return in_a, in_b


def _potentials(plan: Plan, partners: Tensor, lengths: Tensor, some_empty: bool) -> Tensor:
    """Return f and then g. A point of weight zero gets what makes its segments tight."""
    potentials = torch.cat([plan.rows.potential, plan.columns.potential], 1)
    if (reach := plan.problem.reach) is not None:  # the plan's factor is the same as a shift
        potentials -= reach * plan.factor.log()
    if not some_empty:
        return potentials
    tight = (lengths - take(potentials, partners)).mean(2)
    return potentials.where(plan.problem.weights > 0, tight)


def _draw_segments(plan: Plan, request: Request, eps: Tensor) -> tuple[Tensor, Tensor]:
    """Return each point's partners in the other cloud, and how far they are from its true place."""
    problem, noise = plan.problem, Noise(request)
    (problems, n), size = problem.a.shape, problem.weights.shape[1]
    whole = Band(-eps, eps)  # every segment has all of it, so they are drawn by mass alone
    clouds, partners, lengths = problem.centred(plan.dtype).tensor_split([n], 1), [], []
    for of_y, sites in enumerate(request.sites or (problem.x, problem.y)):
        side, weights = (plan.rows, problem.a) if of_y else (plan.columns, problem.b)
        h = finite_log(weights).addcdiv_(side.potential, eps)
        critic = Critic(problem, clouds[1 - of_y], h, eps)
        count = sites.shape[1] * PARTNERS
        rows, levels = (
            eps.new_empty((problems, count), dtype=torch.int64),
            eps.new_empty(problems, count),
        )
        _spread_levels(
            request.triton, problems, count, count, noise.seeds, noise.new_stream(), rows, levels
        )
        drawn, costs = critic.kernel(sites).draw(torch.ones_like(weights), whole, rows, levels)
        partners.append(drawn if of_y else drawn + n)
        lengths.append(costs)
    shape = problems, size, PARTNERS
    return flat_index(torch.cat(partners, 1), size).view(shape), torch.cat(lengths, 1).view(shape)


def _falls_by_slopes(
    plan: Plan, request: Request, directions: Tensor, partners: Tensor, lengths: Tensor
) -> Tensor:
    """Integrate the flow's direction along each segment from x to y, by the trapezoid rule."""
    problem, n = plan.problem, plan.problem.a.shape[1]
    points = sites = problem.centred(plan.dtype)
    at_sites = directions = directions.to(plan.dtype)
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
    return by_slopes.mean(0)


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
    trust = (norms(places - sites) * per_sigma / LONELY).square_().neg_().exp_()
    return directions.where(weights[..., None] > 0, borrowed), trust.where(weights == 0, 1)


@program
def _spread_levels(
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
