"""Choosing each problem's box of cells, and how much work the grid may take.

A box's work is its cells times (its sizes' sum + POINTWISE_WORK), as a transform multiplies each
cell by a row of a matrix. One unit is about 50 multiplications in all the iterations.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..common import Clouds, Request
from . import survey
from .loops import ORDER
from .splines import Grid
from .survey import MAX_CELLS, MAX_SIDE, POINTWISE_WORK

# The smallest box has 8^D cells, and each point reaches them all.
MAX_DIM = 6
# The work of flux, for each pair of points and for each problem.
PAIR_WORK, FLUX_WORK = 16, 1.5e6
# The nodes of stencils that are deposited or interpolated in one unit of work.
NODES_PER_WORK = 4
# Where flux would read high, the grid may take this many times as long.
PRICE_OF_TRUTH = 4


class Settings(NamedTuple):
    iterations: int
    tolerance: float  # the relative error at which the iterations stop early
    coarsest: float  # the length of a large box's cells, in sigmas
    cheap_cells: float  # a small box's cells are made finer until it has about this many
    # For each dimension: the work that is granted where flux would read high, to any clouds.
    allowances: dict[int, float]


# With cells of 1.25 sigmas, the weights' gradient for near copies can be 15% off. Up to 3-D,
# the allowances reach the sigma at which some hundreds of points are sparse enough for flux. In
# 4-D they cover a box of 15 sigmas.
TRAINING = Settings(20, 0.01, 1.15, 2500, {2: 3e8, 3: 3e8, 4: 4e7})
# The lower bound rests on the critic's steepest slope, which converges slowly.
MEASURING = Settings(250, 0.0, 1.0, 1e5, dict.fromkeys(range(2, MAX_DIM + 1), 1e9))


class Layout(NamedTuple):
    grid: Grid
    settings: Settings
    places: Tensor  # (B, N + M, D), float64: the points' coordinates in the box, in cells
    weights: Tensor  # (B, N + M): those of y are negative
    # The rest is as in the survey.
    origin: Tensor
    offset: Tensor
    cell: Tensor
    least: Tensor
    most: Tensor
    thinness: Tensor

    def places_of(self, points: Tensor) -> Tensor:
        return torch.addcdiv(self.offset, points - self.origin, self.cell[..., None])


class Proposal(NamedTuple):
    """A layout for all problems, which is of use only if all are chosen."""

    layout: Layout
    summary: Tensor  # (B, survey.SUMMARY)
    any_chosen: bool
    all_chosen: bool
    any_oversized: bool


def layout(
    clouds: Clouds, request: Request, settings: Settings = TRAINING, force: bool = False
) -> Layout | None:
    """Return the problems' boxes, or None unless the grid is worth its work for each of them.

    With `force` any work will do, and a ValueError says what does not fit. Sigma must be positive.
    """
    proposal = propose(clouds, request, settings, force)
    if proposal is not None and proposal.all_chosen:
        return proposal.layout
    if not force:
        return None
    if proposal is None:
        raise ValueError(
            f"estimator='grid' needs Gaussian noise and at most {MAX_DIM} dimensions, but the noise"
            f" is {request.noise} and there are {clouds.x.shape[2]}. Use estimator='auto'."
        )
    raise ValueError(
        "estimator='grid' needs a cell for about every sigma, and these clouds span more than"
        f" {MAX_CELLS:,} cells, or {MAX_SIDE:,} along one axis. Raise sigma, remove far points,"
        " or use estimator='auto'."
    )


def propose(clouds: Clouds, request: Request, settings: Settings, force: bool) -> Proposal | None:
    """Survey the problems, with one read by the host. Return None where the shapes rule it out."""
    (problems, count, dim), others = clouds.x.shape, clouds.y.shape[1]
    if request.noise != "gaussian" or not 2 <= dim <= MAX_DIM:
        return None
    flux = flux_work(*request.support_sizes or (count, others))
    allowance = settings.allowances.get(dim, 0.0)
    deposits = (count + others) * ORDER**dim / NODES_PER_WORK
    if_true = torch.inf if force else flux - deposits
    if_high = max(if_true, PRICE_OF_TRUTH * flux - deposits, allowance) if allowance else if_true
    if box_work([ORDER] * dim) > if_high:
        return None

    points = clouds.a.new_empty(problems, count + others, dim)
    points[:, :count], points[:, count:] = clouds.x, clouds.y
    weights = torch.cat([clouds.a, -clouds.b], 1)
    # Above 3-D most boxes are too large, and cropping is tried only to save a long flux.
    oversized = allowance if allowance and (dim <= 3 or flux > 10 * allowance) else torch.inf
    rules = survey.Rules(
        if_true, if_high, oversized, settings.coarsest, float(settings.cheap_cells)
    )
    found = survey.survey(request, points, weights, count, rules)
    cells, side, chosen, declined, too_large = found.summary.amax(0).tolist()
    grid = Grid(found.sizes, cells, side, request.triton)
    measured = found.origin, found.offset, found.cell, found.least, found.most, found.thinness
    boxes = Layout(grid, settings, points, weights, *measured)
    return Proposal(boxes, found.summary, bool(chosen), not declined, bool(too_large))


def flux_work(count: float, others: float) -> float:
    return FLUX_WORK + PAIR_WORK * count * others


def box_work(sizes: Sequence[float]) -> float:
    return math.prod(sizes) * (sum(sizes) + POINTWISE_WORK)
