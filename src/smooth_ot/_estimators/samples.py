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

# Each point has a pair of opposite draws. The spare pairs: per point, and the least number.
EXTRA_SHARE, MIN_EXTRA = 0.25, 384
# W1 has a rougher gradient, so it takes over only from a value that is clearly too high.
CAP_MARGIN = 1.05
# Or where the noise is this small beside it: the pool's gradient is then lost in rounding.
NEGLIGIBLE_SIGMA = 1e-6
# A smaller relative difference of the two densities is rounding.
EQUAL_DENSITY = 1e-12


def samples(problem: Transport, request: Request, noise: Noise) -> Estimate:
    """Noisy clouds lie too far apart in high dimensions, so W1, an upper bound, caps the value."""
    noisy = _between_noisy_clouds(problem, request, noise)
    cap = divergence(problem, replace(request, blur=None, through_geomloss=False))
    negligible = request.sigma * problem.mass < NEGLIGIBLE_SIGMA * cap.value
    capped = negligible | (CAP_MARGIN * cap.value < noisy.value)
    return Estimate(*(torch.where(capped, *fields) for fields in zip(cap, noisy, strict=True)))


def _between_noisy_clouds(problem: Transport, request: Request, noise: Noise) -> Estimate:
    sigma, size = request.sigma, problem.x.shape[1]
    points = torch.cat([problem.x, problem.y], 1) / sigma
    weights = torch.cat([pad(problem.a, (0, 1)), pad(problem.b, (1, 0))], 1)
    importance = weights.sum(-1, keepdim=True)
    pairs = points.shape[1] + max(int(EXTRA_SHARE * points.shape[1]), MIN_EXTRA)
    slots = allot(importance > 0, importance, request.draws * pairs)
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
    if not any(request.wanted):
        return Estimate(moved * unit.value)

    def on_pool(index: Tensor, values: Tensor) -> Tensor:
        zeros = values.new_zeros(*gap.shape[:2], values.shape[2])
        return zeros.scatter_add_(1, index.expand_as(values), values)

    def critic(index: Tensor, shares: Tensor, potential: Tensor) -> Tensor:
        """Differentiate in one side's surplus, which changes both its shares and `moved`."""
        slope = potential - total(shares * potential) + unit.value / 2
        return on_pool(index, slope * (shares > 0) * distinct)

    in_gap = critic(x_index, a, unit.a) - critic(y_index, b, unit.b)
    in_x, in_y = on_pool(x_index, moved * unit.x), on_pool(y_index, moved * unit.y)
    return Estimate(moved * unit.value, in_x, in_y, in_gap, -in_gap, moved * unit.sigma)


def _positive_part(gap: Tensor, distinct: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices of the positive gaps and their shares, padded with zeros on the first."""
    weights, index = gap.clamp(min=0).sort(1, descending=True)
    weights[:, :1] = weights[:, :1].where(distinct, 1)  # equal clouds still need a valid problem
    size = int(total(weights > 0).max())
    weights, index = weights[:, :size], index[:, :size]
    return index.where(weights > 0, index[:, :1]), weights / total(weights)


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum((1, 2), keepdim=True)
