"""Keeping the grid for a dense core, where outliers, tails or other clusters make the box too large.

Let T pull each point outside the core's box onto its wall, toward its centre. Let Z be those
outer points alone, with the core as one point at the centre. Then

    W(clouds) ≈ W(T clouds) + W(Z) − W(T Z),

since what T takes off the cost hardly depends on the core's details. The first and the last term
fit on a grid. Z is a smaller problem, which may have a core of its own.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..contract import Clouds, Estimate, Request
from .boxes import PRICE_OF_TRUTH, TRAINING, box_work, flux_work
from .survey import MAX_CELLS, MAX_SIDE
from .vectors import LANES

Estimator = Callable[[Clouds, Request], Estimate]

# The points that are tried as the centre, and those that show how many a box would hold.
CANDIDATES, SAMPLE = 64, 2048
# The half-widths that are tried, in sigmas: from 4 to 1,024, a factor of 2^(1/4) apart.
RADII = [2 ** (step / 4) for step in range(8, 41)]
# With this share of the points in it, a core is worth a grid for its accuracy alone.
WORTHWHILE = 0.4


class Core(NamedTuple):
    centre: Tensor  # (D,), float64
    half_widths: Tensor  # (D,)

    def reach(self, points: Tensor) -> Tensor:
        """Return how many times the box must grow to hold each point."""
        return (points - self.centre).div_(self.half_widths).abs_().amax(-1)

    def pull(self, points: Tensor) -> Tensor:
        return self.centre + (points - self.centre) / self.reach(points).clamp_min(1)[..., None]

    def pull_back(self, points: Tensor, gradients: Tensor) -> Tensor:
        """Turn gradients at the pulled outer points into gradients in the points."""
        rays = points - self.centre
        reach, wall = (rays / self.half_widths).abs().max(-1, keepdim=True)
        along = (gradients * rays).sum(-1, keepdim=True) / rays.gather(-1, wall)
        return torch.where(reach > 1, gradients.scatter_add(-1, wall, -along) / reach, gradients)


def find_core(points: Tensor, count: int, sigma: float, rival: float) -> Core | None:
    """Return a box for the densest of `points`, whose first `count` are x's, if one is of use.

    `rival` is the work of a grid for all of them, which is preferred unless it is twice as much.
    """
    total, dim = points.shape
    sample = points[:: -(-total // SAMPLE)]
    candidates = sample[:: -(-len(sample) // CANDIDATES)]
    distances = torch.cdist(candidates, sample, torch.inf) / sigma
    centre = candidates[distances.add_(1).reciprocal_().sum(1).argmax()]

    offsets, radii = (sample - centre) / sigma, sample.new_tensor(RADII)[:, None]
    inside = offsets.abs().amax(1) <= radii
    extents = torch.minimum(offsets.amax(0), radii) - torch.maximum(offsets.amin(0), -radii)
    radius, whole = None, flux_work(count, total - count)
    for tried, share, extent in zip(RADII, inside.double().mean(1).tolist(), extents.tolist(), strict=True):
        # Outer points can land on any wall.
        sizes = [min(2 * tried, side + max(extent)) / TRAINING.coarsest + LANES for side in extent]
        largest = 2 * tried / TRAINING.coarsest + 3 * LANES
        grids, rest = 2 * box_work(sizes), flux_work(count * (1 - share), (total - count) * (1 - share))
        if largest > MAX_SIDE or largest**dim > MAX_CELLS:
            break
        if grids > max(TRAINING.allowances[dim], PRICE_OF_TRUTH * rest):
            break
        useful = share >= WORTHWHILE or grids + rest < whole
        radius = tried if useful and 2 * (grids + rest) < rival else radius
    if radius is None:
        return None

    # Where the points end sooner, so does the box. It leaves room for flows from afar to fan out.
    offsets = points - centre
    offsets *= offsets.abs().amax(1, keepdim=True) <= radius * sigma
    low, high = offsets.amin(0), offsets.amax(0)
    room = (high - low).max() / 2 + RADII[0] * sigma
    half_widths = ((high - low) / 2 + room).clamp_max(radius * sigma)
    return Core(centre + (low + high) / 2, half_widths)


def estimate(
    clouds: Clouds, request: Request, core: Core, on_grid: Estimator, anyhow: Estimator
) -> Estimate:
    """Add up the three terms, for one problem. `anyhow` estimates W(Z)."""
    sites = request.sites or (clouds.x, clouds.y)
    outer = [(core.reach(site[0]) > 1).nonzero()[:, 0] for site in sites]
    if not sum(map(len, outer)):
        return on_grid(clouds, request)
    cropped = on_grid(*_pulled(core, clouds, request))
    rest, rest_request, mass = _outside(core, clouds, request, outer)
    far, near = anyhow(rest, rest_request), on_grid(*_pulled(core, rest, rest_request))

    def in_points(side: int) -> Tensor | None:
        gradient, added, taken = cropped[1 + side], far[1 + side], near[1 + side]
        if gradient is None or added is None or taken is None:
            return None
        pulled = gradient[:, outer[side]] - mass * taken[:, 1:]
        own = core.pull_back(rest[side][:, 1:], pulled) + mass * added[:, 1:]
        return gradient.index_copy_(1, outer[side], own).to(clouds.x.dtype)

    def in_weights(side: int) -> Tensor | None:
        gradient, added, taken = cropped[3 + side], far[3 + side], near[3 + side]
        if gradient is None or added is None or taken is None:
            return None
        change = added - taken  # the core's points have the centre's, which is a constant
        return gradient.index_add_(1, outer[side], change[:, 1:] - change[:, :1])

    in_sigma = None
    if cropped.sigma is not None and far.sigma is not None and near.sigma is not None:
        in_sigma = cropped.sigma + mass * (far.sigma - near.sigma)
    value = cropped.value + mass * (far.value - near.value).clamp_min(0)
    return Estimate(value, in_points(0), in_points(1), in_weights(0), in_weights(1), in_sigma)


def _pulled(core: Core, clouds: Clouds, request: Request) -> tuple[Clouds, Request]:
    sites = request.sites and (core.pull(request.sites[0]), core.pull(request.sites[1]))
    pulled = clouds._replace(x=core.pull(clouds.x), y=core.pull(clouds.y))
    return pulled, replace(request, sites=sites)


def _outside(
    core: Core, clouds: Clouds, request: Request, outer: list[Tensor]
) -> tuple[Clouds, Request, Tensor]:
    """Return Z, with the centre first in each cloud and weights that sum to 1, and its true mass."""
    centre = core.centre.to(clouds.x.dtype)[None, None]
    a, b = clouds.a[:, outer[0]], clouds.b[:, outer[1]]
    # The centre stands in for the other cloud's outer mass, and holds a little of both.
    a_mass, b_mass = a.sum(1, True), b.sum(1, True)
    both = (a_mass + b_mass) / (a.shape[1] + b.shape[1]) + torch.finfo(torch.float32).tiny
    mass = a_mass + b_mass + both
    a, b = torch.cat([b_mass + both, a], 1) / mass, torch.cat([a_mass + both, b], 1) / mass
    x, y = (
        torch.cat([centre, site[:, index]], 1)
        for site, index in zip(request.sites or clouds[:2], outer, strict=True)
    )
    rest = Clouds(x.where(a[..., None] > 0, centre), y.where(b[..., None] > 0, centre), a, b)
    return rest, replace(request, sites=request.sites and (x, y)), mass
