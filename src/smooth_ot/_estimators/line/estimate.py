"""Sorting the points, and adding up the gaps between them.

F and G are the clouds' cumulative distribution functions. More than a few sigmas from any point,
noise leaves F − G as it was. So that part of each gap is summed exactly, and cut out. At sigma = 0
that is all, and otherwise quadrature does the rest. docs/method.md has the derivation.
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
    # A surplus within the running sum's rounding error counts as 0. Otherwise the long gap to a
    # far point that both clouds share would magnify that error.
    sizes = surplus.abs()
    rounding = (sizes.sum(1, True) + ROUNDINGS) * EPSILON
    surplus = surplus.masked_fill_(sizes <= rounding, 0)

    kept = torch.minimum(gaps, noise.max_gap * sigma)
    cut, cell = gaps - kept, sigma / noise.cells_per_sigma
    value = (surplus.abs() * cut).sum(1, True)
    total_cells = float((kept.sum(1, True) / cell).max())  # NaN at sigma = 0
    integral = None
    if not math.isnan(total_cells):
        integral = Integral(kept / cell, total_cells, weights, rounding, request)
        signed_costs = surplus * gaps  # the gap between the means and W1 bound the value
        value = (value + cell * integral.value).clamp(
            signed_costs.sum(1, True).abs(), signed_costs.abs().sum(1, True)
        )

    def unsort(values: Tensor) -> tuple[Tensor, Tensor]:
        both = torch.empty_like(values).scatter_(1, order, values)
        return both[:, :count], both[:, count:]

    x = y = a = b = in_sigma = None
    if wanted.x or wanted.y:
        slopes = integral.slopes() if integral else _slopes_without_noise(gaps, weights, rounding)
        x, y = (part[..., None] for part in unsort((weights * slopes).to(points.dtype)))
    if wanted.a or wanted.b:
        critic = -pad(surplus.sign() * cut, (1, 0)).cumsum(1)
        flowless_lengths = cut * (surplus == 0)
        if integral:
            critic = critic + cell * integral.critic()
            flowless_lengths = flowless_lengths + cell * integral.flowless_lengths()
        empty_bin_costs = _empty_bin_costs(flowless_lengths, weights) * (weights.abs() <= rounding)
        a, b = unsort(torch.where(order < count, critic, -critic) + empty_bin_costs)
    if wanted.sigma and integral:
        in_sigma = integral.log_sigma_gradient / noise.cells_per_sigma
    elif wanted.sigma:
        in_sigma = torch.zeros_like(sigma)
    gradients = zip((x, y, a, b), wanted, strict=False)
    x, y, a, b = (gradient if asked else None for gradient, asked in gradients)
    return Estimate(value, x, y, a, b, in_sigma)


def _slopes_without_noise(gaps: Tensor, weights: Tensor, rounding: Tensor) -> Tensor:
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
    own_mass = torch.where(weights > 0, x_mass.gather(1, place), y_mass.gather(1, place))
    own_mass = own_mass.clamp_min_(torch.finfo(torch.float64).tiny)
    to_left = (-sign * before / own_mass).clamp_(0, 1)
    to_right = (sign * after / own_mass).clamp_(0, 1)
    return sign * (to_left - to_right)


def _empty_bin_costs(flowless_lengths: Tensor, weights: Tensor) -> Tensor:
    """Return what a little mass at each point would pay for crossing the lengths with no flow.

    The mass is taken from the whole cloud. So a length to the point's left is crossed by the
    share that lies beyond it, which is F, and one to its right by 1 − F.
    """
    cumulated = weights.clamp_min(0).cumsum(1)
    left = flowless_lengths * cumulated[:, :-1]
    right = flowless_lengths * (cumulated[:, -1:] - cumulated[:, :-1])
    return pad(left, (1, 0)).cumsum(1) + pad(right, (0, 1)).flip(1).cumsum(1).flip(1)
