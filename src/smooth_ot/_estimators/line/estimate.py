"""Sorting the points, and adding up the gaps between them.

More than a few sigmas from any point, noise leaves F − G as it was. So that part of each gap is
summed exactly, and cut out. At sigma = 0 that is all, and otherwise quadrature does the rest.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..common import Clouds, Estimate, Request
from .noises import NOISES
from .quadrature import Integral

EPSILON = torch.finfo(torch.float64).eps
# What normalising the weights and depositing them can lose, in units of EPSILON.
ROUNDINGS = 16


def line(clouds: Clouds, request: Request) -> Estimate:
    """Return the distance between clouds of one dimension. Sigma is 0 for all or for none."""
    sigma, wanted, noise = request.sigma, request.wanted, NOISES[request.noise]
    count = clouds.x.shape[1]
    points, order = torch.cat(request.sites or (clouds.x, clouds.y), 1)[..., 0].sort(1)
    weights = torch.cat([clouds.a, -clouds.b], 1).gather(1, order)
    gaps = points.double().diff()
    surplus = weights[:, :-1].cumsum(1)  # F − G in each gap, without noise
    # The bound on a running sum's error. Left in, that error would be charged for a far point.
    sizes = surplus.abs()
    rounding = (sizes.sum(1, True) + ROUNDINGS) * EPSILON
    surplus = surplus.masked_fill_(sizes <= rounding, 0)

    kept = torch.minimum(gaps, noise.gap * sigma)
    cut, cell = gaps - kept, sigma / noise.cells
    value = (surplus.abs() * cut).sum(1, True)
    longest = float((kept.sum(1, True) / cell).max())  # NaN at sigma = 0
    near = None
    if not math.isnan(longest):
        near = Integral(kept / cell, longest, weights, rounding, request)
        moves = surplus * gaps  # the gap between the means and W1 bound the value
        value = (value + cell * near.value).clamp(
            moves.sum(1, True).abs(), moves.abs().sum(1, True)
        )

    def unsort(values: Tensor) -> tuple[Tensor, Tensor]:
        both = torch.empty_like(values).scatter_(1, order, values)
        return both[:, :count], both[:, count:]

    x = y = a = b = in_sigma = None
    if wanted.x or wanted.y:
        slopes = near.slopes() if near else _sharp_slopes(gaps, weights, rounding)
        x, y = (part[..., None] for part in unsort((weights * slopes).to(points.dtype)))
    if wanted.a or wanted.b:
        critic, flat = -pad(surplus.sign() * cut, (1, 0)).cumsum(1), cut * (surplus == 0)
        if near:
            critic, flat = critic + cell * near.critic(), flat + cell * near.flat()
        detours = _detours(flat, weights) * (weights.abs() <= rounding)
        a, b = unsort(torch.where(order < count, critic, -critic) + detours)
    if wanted.sigma:
        in_sigma = near.log_sigma_gradient / noise.cells if near else torch.zeros_like(sigma)
    gradients = zip((x, y, a, b), wanted, strict=False)
    x, y, a, b = (gradient if asked else None for gradient, asked in gradients)
    return Estimate(value, x, y, a, b, in_sigma)


def _sharp_slopes(gaps: Tensor, weights: Tensor, rounding: Tensor) -> Tensor:
    """Return the critic's slope at each point, without noise.

    Points at one place may send mass both ways, and keep some. They share those in proportion.
    """
    place = pad(gaps > 0, (1, 0)).cumsum(1)
    x_mass, y_mass = (
        torch.zeros_like(weights).scatter_add_(1, place, signed.clamp_min(0))
        for signed in (weights, -weights)
    )
    surplus = pad(x_mass - y_mass, (1, 0)).cumsum(1)
    surplus = surplus.masked_fill_(surplus.abs() <= rounding, 0)
    before, after, sign = surplus.gather(1, place), surplus[:, 1:].gather(1, place), weights.sign()
    own = torch.where(weights > 0, x_mass.gather(1, place), y_mass.gather(1, place))
    own = own.clamp_min_(torch.finfo(torch.float64).tiny)
    to_left, to_right = (-sign * before / own).clamp_(0, 1), (sign * after / own).clamp_(0, 1)
    return sign * (to_left - to_right)


def _detours(flat: Tensor, weights: Tensor) -> Tensor:
    """Return what a little mass at each point would pay for crossing the lengths with no flow.

    The mass is taken from the whole cloud. So a length to the point's left is crossed by the
    share that lies beyond it, which is F, and one to its right by 1 − F.
    """
    cumulated = weights.clamp_min(0).cumsum(1)
    left, right = flat * cumulated[:, :-1], flat * (cumulated[:, -1:] - cumulated[:, :-1])
    return pad(left, (1, 0)).cumsum(1) + pad(right, (0, 1)).flip(1).cumsum(1).flip(1)
