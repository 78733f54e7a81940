"""Leaving out the points of weight zero, so that the work follows the others."""

from dataclasses import replace

import torch
from torch import Tensor

from .common import Clouds, Estimate, Estimator, Request

# If their weights need gradients, those points join copies of the problem, at least so many at a
# time. With fewer copies than this, the whole problem is cheaper.
LEAST_SITES, LEAST_COPIES = 128, 4


def weighted_first(weights: Tensor) -> Tensor:
    """Return each problem's indices (B, N), with those of weight zero last."""
    return (weights == 0).argsort(dim=1, stable=True)


def pick(values: Tensor, index: Tensor) -> Tensor:
    return values.take_along_dim(index.view(*index.shape, *[1] * (values.ndim - 2)), 1)


def put_back(values: Tensor, index: Tensor, size: int) -> Tensor:
    """Undo `pick`, with zeros for the points that were left out."""
    index = index.view(*index.shape, *[1] * (values.ndim - 2)).expand_as(values)
    return values.new_zeros(len(values), size, *values.shape[2:]).scatter(1, index, values)


def support(clouds: Clouds, counts: tuple[int, int]) -> tuple[Clouds, list[Tensor]]:
    """Return so many points of x and of y, which hold all the weight, and their indices."""
    indices = [weighted_first(it)[:, :count] for it, count in zip(clouds[2:], counts, strict=True)]
    return Clouds(*map(pick, clouds, 2 * indices)), indices


def on_support(estimator: Estimator, clouds: Clouds, request: Request) -> Estimate:
    """Estimate in the time of the weighted points, plus work that is linear in the others."""
    counts, sizes = request.support_sizes, [weights.shape[1] for weights in clouds[2:]]
    if counts is None:
        return estimator(clouds, request)
    request = replace(request, support_sizes=None)
    sites = [(sizes[side] - counts[side]) * request.wanted[2 + side] for side in (0, 1)]
    copies = -(-max(sites) // max(*counts, LEAST_SITES))
    copies = copies if copies >= LEAST_COPIES else 1
    if copies == 1 and all(counts[side] + sites[side] == sizes[side] for side in (0, 1)):
        return estimator(clouds, request)

    # Each copy has all the weighted points, and then its own share of the sites.
    problems, device = len(clouds.a), clouds.a.device
    orders, indices = [weighted_first(weights) for weights in clouds[2:]], []
    for order, count, number in zip(orders, counts, sites, strict=True):
        share = -(-number // copies)
        ranks = torch.arange(count + share, device=device).repeat(copies, 1)
        ranks[:, count:] += share * torch.arange(copies, device=device)[:, None]
        indices.append(order[:, ranks.clamp_(max=order.shape[1] - 1).flatten()])

    def copied(values: Tensor, side: int) -> Tensor:
        return pick(values, indices[side]).reshape(problems * copies, -1, *values.shape[2:])

    parts = Clouds(*map(copied, clouds, (0, 1, 0, 1)))
    places = request.sites and (copied(request.sites[0], 0), copied(request.sites[1], 1))
    originals = torch.arange(problems, device=device).repeat_interleave(copies)
    found = estimator(parts, replace(replace(request, sites=None)[originals], sites=places))

    def in_points(gradient: Tensor | None, side: int) -> Tensor | None:
        count = counts[side]
        if gradient is None:
            return None
        return put_back(gradient[::copies, :count], orders[side][:, :count], sizes[side])

    def in_weights(gradient: Tensor | None, side: int) -> Tensor | None:
        count = counts[side]
        if gradient is None or not request.wanted[2 + side]:
            return None
        if request.reach is None:  # each copy's is right only up to a constant of its own
            gradient = gradient - (gradient * parts[2 + side]).sum(1, keepdim=True)
        both = torch.cat([gradient[::copies, :count], gradient[:, count:].reshape(problems, -1)], 1)
        return put_back(both[:, : sizes[side]], orders[side], sizes[side])

    return Estimate(
        found.value[::copies],
        in_points(found.x, 0),
        in_points(found.y, 1),
        in_weights(found.a, 0),
        in_weights(found.b, 1),
        None if found.sigma is None else found.sigma[::copies],
    )
