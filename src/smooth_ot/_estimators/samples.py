"""The samples estimator: inject the noise, then take the divergence of the noisy clouds."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._sinkhorn import Transport
from .._tensors import take, total
from .common import Estimate, Request, Wanted
from .divergence import divergence
from .noise import Noise
from .pooling import Pool
from .slots import allot

MIN_PAIRS = 512
# W1 has a rougher gradient, so it takes over only from a value that is clearly too high.
CAP_MARGIN = 1.05
# A smaller relative difference of the two densities is rounding.
EQUAL_DENSITY = 1e-12


def samples(problem: Transport, request: Request, noise: Noise) -> Estimate:
    """Noisy clouds lie too far apart in high dimensions, so W1, an upper bound, caps the value."""
    noisy = _between_noisy_clouds(problem, request, noise)
    cap = divergence(problem, replace(request, blur=None, through_geomloss=False))
    capped = CAP_MARGIN * cap.value < noisy.value
    return Estimate(*(torch.where(capped, *fields) for fields in zip(cap, noisy, strict=True)))


def _between_noisy_clouds(problem: Transport, request: Request, noise: Noise) -> Estimate:
    sigma, size = request.sigma, problem.x.shape[1]
    points = torch.cat([problem.x, problem.y], 1) / sigma
    weights = torch.cat([pad(problem.a, (0, 1)), pad(problem.b, (1, 0))], 1)
    importance = weights.sum(-1, keepdim=True)
    slots = allot(importance > 0, importance, request.draws * max(points.shape[1], MIN_PAIRS))
    owner = slots.owner.repeat(1, 2, 1)
    z = noise.antithetic(len(owner), owner.shape[1], points.shape[2])
    z /= z.square().mean(1, keepdim=True).sqrt()  # at a large sigma, the value follows this moment
    noisy = take(points, owner) + z
    pool = Pool(points, weights, noisy, slots.counts, problem.backend)

    wants = any(request.wanted)
    inner = replace(request, wanted=Wanted(wants, wants, wants, wants, request.wanted.sigma))
    measure = _between_surpluses if problem.reach is None else _between_masses
    pooled = measure(problem, noisy * sigma, pool.masses, inner)
    if not wants:
        return Estimate(pooled.value)

    # The chain rule, through noisy = point + sigma z and through the pool's weights.
    pull_on_points, in_weights, pull_on_noisy = pool.backward(torch.cat([pooled.a, pooled.b], -1))
    in_noisy = pooled.x + pooled.y + pull_on_noisy / sigma
    stretch = _dot(pull_on_points, points) + _dot(pull_on_noisy, noisy)
    in_sigma = pooled.sigma + _dot(in_noisy, z) - stretch / sigma
    in_points = (pull_on_points / sigma).scatter_add_(1, owner.expand_as(in_noisy), in_noisy)
    x, y = in_points[:, :size], in_points[:, size:]
    return Estimate(
        pooled.value, x, y, in_weights[:, :size, :1], in_weights[:, size:, 1:], in_sigma
    )


def _between_masses(problem: Transport, pool: Tensor, masses: Tensor, request: Request) -> Estimate:
    """Keep the common mass: under `reach` it changes the price of the rest."""
    a, b = masses.split(1, -1)
    return divergence(replace(problem, x=pool, y=pool, a=a, b=b), request)


def _between_surpluses(
    problem: Transport, pool: Tensor, masses: Tensor, request: Request
) -> Estimate:
    """Move only what one smoothed cloud has more of than the other. W1 depends on nothing else."""
    p, q = masses.split(1, -1)
    # Where the densities are equal, a token surplus keeps the critic known for the gradient.
    token = EQUAL_DENSITY * (p + q)
    gap = (p - q).where((p - q).abs() > token, token)
    distinct = (gap < 0).any(1, keepdim=True)
    moved = total(gap.abs()) / 2 * distinct
    (x_index, a), (y_index, b) = _positive_part(gap, distinct), _positive_part(-gap, distinct)
    x, y = take(pool, x_index), take(pool, y_index)
    unit = divergence(replace(problem, x=x, y=y, a=a, b=b), request)

    def spread(
        index: Tensor, weights: Tensor, points_gradient: Tensor, potential: Tensor
    ) -> tuple[Tensor, Tensor]:
        in_weights = (
            (potential - total(weights * potential) + unit.value / 2) * (weights > 0) * distinct
        )
        in_points = torch.zeros_like(pool).scatter_add_(
            1, index.expand_as(points_gradient), points_gradient
        )
        return moved * in_points, torch.zeros_like(gap).scatter_add_(1, index, in_weights)

    if not any(request.wanted):
        return Estimate(moved * unit.value)
    in_x, in_a = spread(x_index, a, unit.x, unit.a)
    in_y, in_b = spread(y_index, b, unit.y, unit.b)
    return Estimate(moved * unit.value, in_x, in_y, in_a - in_b, in_b - in_a, moved * unit.sigma)


def _positive_part(gap: Tensor, distinct: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices of the positive gaps and their shares, padded with zeros on the first."""
    weights, index = gap.clamp(min=0).sort(1, descending=True)
    weights[:, :1] = weights[:, :1].where(distinct, 1)  # equal clouds still need a valid problem
    size = int(total(weights > 0).max())
    weights, index = weights[:, :size], index[:, :size]
    return index.where(weights > 0, index[:, :1]), weights / total(weights)


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum((1, 2), keepdim=True)
