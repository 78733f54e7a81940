"""The grid for a dense core, where outliers, tails or other clusters make the box too large.

Let T pull each point outside the core's box onto its wall, toward its centre. Let Z be those
outer points alone, with the core as one point at the centre. Then

    W(clouds) ≈ W(T clouds) + W(Z) − W(T Z),

since what T takes off the cost hardly depends on the core's details. The first and the last term
fit on a grid. Z is a smaller problem, which may have a core of its own.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..common import Clouds, Estimate, Estimator, Request
from .boxes import PRICE_OF_TRUTH, TRAINING, box_work, flux_work
from .loops import ORDER
from .survey import MAX_CELLS, MAX_SIDE

# The points that are tried as the centre, and those that show how many a box would hold.
CANDIDATES, SAMPLE = 64, 2048
# The half-widths that are tried: from 4 sigmas to 1,024.
STEPS_PER_DOUBLING = 4
RADII = [4 * 2 ** (step / STEPS_PER_DOUBLING) for step in range(8 * STEPS_PER_DOUBLING + 1)]
# A core is worth a grid for its accuracy alone if it has the first share of the points, and its
# walls cut through at most the second. With 5% just outside, gradients are 15% off.
WORTHWHILE, CUT_THROUGH = 0.4, 0.08
# To save time, less will do. This bounds the number of cores, as each is taken off in turn.
SMALLEST = 0.08
# Where one box could hold all points, only so few are cropped that accuracy does not suffer.
NEARLY_ALL = 0.98


class Core(NamedTuple):
    centre: Tensor  # (D,), in the clouds' dtype
    half_widths: Tensor  # (D,)

    def outer(self, points: Tensor) -> Tensor:
        """Return the indices of the (1, n, D) points outside the box."""
        return ((points[0] - self.centre).abs_() > self.half_widths).any(1).nonzero()[:, 0]

    def pull(self, points: Tensor, outer: Tensor | None = None) -> Tensor:
        outer = self.outer(points) if outer is None else outer
        rays, reach, _ = self._rays(points[:, outer])
        return points.index_copy(1, outer, self.centre + rays / reach)

    def pull_back(self, points: Tensor, gradients: Tensor) -> Tensor:
        """Turn gradients at the pulled points into gradients in the points."""
        rays, reach, wall = self._rays(points)
        along = (gradients * rays).sum(2, keepdim=True) / rays.gather(2, wall)
        return torch.where(reach > 1, gradients.scatter_add(2, wall, -along) / reach, gradients)

    def _rays(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the rays from the centre, their lengths over those to a wall, and its axis."""
        rays = points - self.centre
        reach, wall = (rays / self.half_widths).abs().max(2, keepdim=True)
        return rays, reach, wall


def find_core(x: Tensor, y: Tensor, sigma: float, rival: float) -> Core | None:
    """Return a box for the densest part of two clouds, if one is of use.

    `rival` is the work of one box for all points, or infinity if that is too large.
    """
    step = -(-(len(x) + len(y)) // SAMPLE)
    sample = torch.cat([x[::step], y[::step]])
    candidates = sample[:: -(-len(sample) // CANDIDATES)]
    distances = torch.cdist(candidates.double(), sample.double(), torch.inf) / sigma
    centre = candidates[distances.add_(1).reciprocal_().sum(1).argmax()]
    radius = _radius((sample - centre).double() / sigma, len(x), len(y), rival)
    if radius is None:
        return None

    # Where the points end sooner, so does the box. It leaves room for flows from afar to fan out.
    offsets = sample - centre
    offsets *= offsets.abs().amax(1, keepdim=True) <= radius * sigma
    low, high = offsets.aminmax(dim=0)
    room = (high - low).max() / 2 + RADII[0] * sigma
    return Core(centre + (low + high) / 2, ((high - low) / 2 + room).clamp_max(radius * sigma))


def _radius(offsets: Tensor, count: int, others: int, rival: float) -> float | None:
    """Return the largest half-width that is affordable and of use, for a sample in sigmas."""
    dim, best = offsets.shape[1], None
    shares = (offsets.abs().amax(1, True) <= offsets.new_tensor(RADII)).double().mean(0).tolist()
    extents = (offsets.amax(0) - offsets.amin(0)).tolist()
    doubled = [*shares[STEPS_PER_DOUBLING:], *shares[-1:] * STEPS_PER_DOUBLING]
    for radius, share, with_shell in zip(RADII, shares, doubled, strict=True):
        sides = [min(2 * radius, extent + max(extents)) for extent in extents]  # with the room
        grids = 2 * box_work([side / TRAINING.coarsest + ORDER for side in sides])
        rest = flux_work(count * (1 - share), others * (1 - share))
        largest = 2 * radius / TRAINING.coarsest + 2 * ORDER
        fits = largest <= MAX_SIDE and largest**dim <= MAX_CELLS
        if not fits or grids > max(TRAINING.allowances[dim], PRICE_OF_TRUTH * rest):
            break
        if rival < torch.inf:
            useful = share >= NEARLY_ALL and 2 * (grids + rest) < rival
        else:
            truer = share >= WORTHWHILE and with_shell - share <= CUT_THROUGH
            useful = truer or (share >= SMALLEST and grids + rest < flux_work(count, others))
        best = radius if useful else best
    return best


def estimate(
    clouds: Clouds, request: Request, core: Core, on_grid: Estimator, anyhow: Estimator
) -> Estimate | None:
    """Add up the three terms, for one problem, unless Z is hardly smaller. `anyhow` takes Z."""
    sites = request.sites or (clouds.x, clouds.y)
    outer = [core.outer(site) for site in sites]
    outside, total = sum(map(len, outer)), clouds.x.shape[1] + clouds.y.shape[1]
    if outside == 0:
        return on_grid(clouds, request)
    if outside + 2 >= total * (1 - SMALLEST / 2):  # the core's two points join Z
        return None
    cropped = on_grid(*_pulled(core, clouds, request, None if request.sites else outer))
    rest, rest_request, mass = _outside(core, clouds, request, outer)
    far, near = anyhow(rest, rest_request), on_grid(*_pulled(core, rest, rest_request))

    def in_points(side: int) -> Tensor | None:
        gradient, added, taken = cropped[1 + side], far[1 + side], near[1 + side]
        if gradient is None or added is None or taken is None:
            return None
        scale = mass.to(gradient.dtype)
        pulled = gradient[:, outer[side]] - scale * taken[:, 1:]
        own = core.pull_back(rest[side][:, 1:], pulled) + scale * added[:, 1:]
        return gradient.index_copy_(1, outer[side], own.to(gradient.dtype))

    def in_weights(side: int) -> Tensor | None:
        gradient, added, taken = cropped[3 + side], far[3 + side], near[3 + side]
        if gradient is None or added is None or taken is None:
            return None
        change = added - taken  # the core's points have the centre's, which is a constant
        return gradient.index_add_(1, outer[side], change[:, 1:] - change[:, :1])

    in_sigma = None
    if cropped.sigma is not None and far.sigma is not None and near.sigma is not None:
        in_sigma = cropped.sigma + mass * (far.sigma - near.sigma)
    value = cropped.value + mass * (far.value - near.value)
    return Estimate(value, in_points(0), in_points(1), in_weights(0), in_weights(1), in_sigma)


def _pulled(
    core: Core, clouds: Clouds, request: Request, outer: list[Tensor] | None = None
) -> tuple[Clouds, Request]:
    sites = request.sites and (core.pull(request.sites[0]), core.pull(request.sites[1]))
    x, y = map(core.pull, clouds[:2], outer or (None, None))
    return clouds._replace(x=x, y=y), replace(request, sites=sites)


def _outside(
    core: Core, clouds: Clouds, request: Request, outer: list[Tensor]
) -> tuple[Clouds, Request, Tensor]:
    """Return Z, with the centre first in each cloud and weights that sum to 1, and its mass."""
    centre = core.centre[None, None]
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
    return rest, replace(request, sites=request.sites and (x, y), support_sizes=None), mass
