"""The grid for a dense core, where outliers, tails or other clusters make the box too large.

Let T pull each point outside the core's box onto its wall, toward its centre. Let R be those
outer points alone, with the core as one point at the centre. Then

    W(clouds) ≈ W(T clouds) + W(R) − W(T R),

since what T takes off the cost hardly depends on the core's details. The first and the last term
fit on a grid. R is a smaller problem, which may have a core of its own.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..common import Clouds, Estimate, Estimator, Request
from .boxes import MAX_SLOWDOWN, TRAINING, box_work, flux_work
from .loops import ORDER
from .survey import MAX_CELLS, MAX_SIDE

# So many points are tried as the core's centre.
CANDIDATES = 64
# So many points estimate the share that a box would hold.
SAMPLE_SIZE = 2048
# The half-widths that are tried: from 4 sigmas to 1,024.
STEPS_PER_DOUBLING = 4
RADII = [4 * 2 ** (step / STEPS_PER_DOUBLING) for step in range(8 * STEPS_PER_DOUBLING + 1)]
# A core is worth a grid for its accuracy alone if it holds this share of the points,
MIN_SHARE_FOR_ACCURACY = 0.4
# and a box twice as wide would add at most this share. With 5% there, gradients are 15% off.
MAX_SHARE_JUST_OUTSIDE = 0.08
# A smaller core can still save time. This bounds the number of cores, as each is taken off in turn.
MIN_SHARE_FOR_SPEED = 0.08
# Where one box could hold all points, only so few are cropped that accuracy does not suffer.
MIN_SHARE_IF_BOX_FITS = 0.98


class Core(NamedTuple):
    centre: Tensor  # (D,), in the clouds' dtype
    half_widths: Tensor  # (D,)

    def outer(self, points: Tensor) -> Tensor:
        """Return the indices of the (1, n, D) points outside the box."""
        return ((points[0] - self.centre).abs_() > self.half_widths).any(1).nonzero()[:, 0]

    def pull(self, points: Tensor, outer: Tensor | None = None) -> Tensor:
        """Apply T: move the outer points toward the centre, onto the walls."""
        outer = self.outer(points) if outer is None else outer
        rays, overshoot, _ = self._rays(points[:, outer])
        return points.index_copy(1, outer, self.centre + rays / overshoot)

    def pull_back(self, points: Tensor, gradients: Tensor) -> Tensor:
        """Turn gradients at the pulled points into gradients in the points."""
        rays, overshoot, wall = self._rays(points)
        along = (gradients * rays).sum(2, keepdim=True) / rays.gather(2, wall)
        through_wall = gradients.scatter_add(2, wall, -along) / overshoot
        return torch.where(overshoot > 1, through_wall, gradients)

    def _rays(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the rays from the centre, their lengths over those to a wall, and its axis."""
        rays = points - self.centre
        overshoot, wall = (rays / self.half_widths).abs().max(2, keepdim=True)
        return rays, overshoot, wall


def find_core(x: Tensor, y: Tensor, sigma: float, uncropped_work: float) -> Core | None:
    """Return a box for the densest part of two clouds, if one is of use.

    `uncropped_work` is the work of one box for all points, or infinity if that is too large.
    """
    step = -(-(len(x) + len(y)) // SAMPLE_SIZE)
    sample = torch.cat([x[::step], y[::step]])
    candidates = sample[:: -(-len(sample) // CANDIDATES)]
    distances = torch.cdist(candidates.double(), sample.double(), torch.inf) / sigma
    # The candidate with the most points near it.
    centre = candidates[distances.add_(1).reciprocal_().sum(1).argmax()]
    radius = _best_half_width((sample - centre).double() / sigma, len(x), len(y), uncropped_work)
    if radius is None:
        return None

    # Where the points end sooner, so does the box. It leaves room for flows from afar to fan out.
    offsets = sample - centre
    offsets *= offsets.abs().amax(1, keepdim=True) <= radius * sigma
    low, high = offsets.aminmax(dim=0)
    room = (high - low).max() / 2 + RADII[0] * sigma
    return Core(centre + (low + high) / 2, ((high - low) / 2 + room).clamp_max(radius * sigma))


def _best_half_width(
    offsets: Tensor, count: int, others: int, uncropped_work: float
) -> float | None:
    """Return the largest half-width that is affordable and of use, for a sample in sigmas."""
    dim, best = offsets.shape[1], None
    shares = (offsets.abs().amax(1, True) <= offsets.new_tensor(RADII)).double().mean(0).tolist()
    extents = (offsets.amax(0) - offsets.amin(0)).tolist()
    doubled = [*shares[STEPS_PER_DOUBLING:], *shares[-1:] * STEPS_PER_DOUBLING]
    for radius, share, share_if_doubled in zip(RADII, shares, doubled, strict=True):
        sides = [min(2 * radius, extent + max(extents)) for extent in extents]  # with the room
        grid_work = 2 * box_work([side / TRAINING.max_spacing + ORDER for side in sides])
        rest = flux_work(count * (1 - share), others * (1 - share))
        largest = 2 * radius / TRAINING.max_spacing + 2 * ORDER
        fits = largest <= MAX_SIDE and largest**dim <= MAX_CELLS
        if not fits or grid_work > max(TRAINING.allowances[dim], MAX_SLOWDOWN * rest):
            break
        if uncropped_work < torch.inf:
            useful = share >= MIN_SHARE_IF_BOX_FITS and 2 * (grid_work + rest) < uncropped_work
        else:
            clean_cut = share_if_doubled - share <= MAX_SHARE_JUST_OUTSIDE
            faster = share >= MIN_SHARE_FOR_SPEED and grid_work + rest < flux_work(count, others)
            useful = faster or (share >= MIN_SHARE_FOR_ACCURACY and clean_cut)
        best = radius if useful else best
    return best


def estimate(
    clouds: Clouds, request: Request, core: Core, on_grid: Estimator, on_remainder: Estimator
) -> Estimate | None:
    """Add up the three terms, for one problem, or return None if R is hardly smaller.

    `on_remainder` estimates R, whose box may be too large for `on_grid`.
    """
    sites = request.sites or (clouds.x, clouds.y)
    outer = [core.outer(site) for site in sites]
    outside, total = sum(map(len, outer)), clouds.x.shape[1] + clouds.y.shape[1]
    if outside == 0:
        return on_grid(clouds, request)
    if outside + 2 >= total * (1 - MIN_SHARE_FOR_SPEED / 2):  # the core's two points join R
        return None
    cropped = on_grid(*_pulled(core, clouds, request, None if request.sites else outer))
    rest, rest_request, mass = _remainder_problem(core, clouds, request, outer)
    remainder = on_remainder(rest, rest_request)
    pulled_remainder = on_grid(*_pulled(core, rest, rest_request))

    def in_points(side: int) -> Tensor | None:
        gradient, added, taken = cropped[1 + side], remainder[1 + side], pulled_remainder[1 + side]
        if gradient is None or added is None or taken is None:
            return None
        scale = mass.to(gradient.dtype)
        pulled = gradient[:, outer[side]] - scale * taken[:, 1:]
        own = core.pull_back(rest[side][:, 1:], pulled) + scale * added[:, 1:]
        return gradient.index_copy_(1, outer[side], own.to(gradient.dtype))

    def in_weights(side: int) -> Tensor | None:
        gradient, added, taken = cropped[3 + side], remainder[3 + side], pulled_remainder[3 + side]
        if gradient is None or added is None or taken is None:
            return None
        change = added - taken  # the core's points have the centre's, which is a constant
        return gradient.index_add_(1, outer[side], change[:, 1:] - change[:, :1])

    in_sigma = None
    if (
        cropped.sigma is not None
        and remainder.sigma is not None
        and pulled_remainder.sigma is not None
    ):
        in_sigma = cropped.sigma + mass * (remainder.sigma - pulled_remainder.sigma)
    value = cropped.value + mass * (remainder.value - pulled_remainder.value)
    return Estimate(value, in_points(0), in_points(1), in_weights(0), in_weights(1), in_sigma)


def _pulled(
    core: Core, clouds: Clouds, request: Request, outer: list[Tensor] | None = None
) -> tuple[Clouds, Request]:
    sites = request.sites and (core.pull(request.sites[0]), core.pull(request.sites[1]))
    x, y = map(core.pull, clouds[:2], outer or (None, None))
    return clouds._replace(x=x, y=y), replace(request, sites=sites)


def _remainder_problem(
    core: Core, clouds: Clouds, request: Request, outer: list[Tensor]
) -> tuple[Clouds, Request, Tensor]:
    """Return R, with the centre first in each cloud and weights that sum to 1, and its mass."""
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
