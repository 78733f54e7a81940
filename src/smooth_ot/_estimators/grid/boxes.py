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
# Where flux would overestimate, the grid may take this many times as long as flux.
MAX_SLOWDOWN = 4


class Settings(NamedTuple):
    iterations: int
    tolerance: float  # the relative error at which the iterations stop early
    max_spacing: float  # the length of a large box's cells, in sigmas
    cheap_cells: float  # a small box's cells are made finer until it has about this many
    # By dimension: the work that is allowed where flux would overestimate, however few the points.
    allowances: dict[int, float]


# Cells are no longer than 1.15 sigmas because at 1.25, the weights' gradient for nearly equal
# clouds can be 15% off. Up to 3-D, the allowances reach the sigma at which some hundreds of points
# are sparse enough for flux. In 4-D they cover a box of 15 sigmas.
TRAINING = Settings(20, 0.01, 1.15, 2500, {2: 3e8, 3: 3e8, 4: 4e7})
# Bounds need many iterations, as the lower one rests on the critic's steepest slope.
MEASURING = Settings(250, 0.0, 1.0, 1e5, dict.fromkeys(range(2, MAX_DIM + 1), 1e9))


class Layout(NamedTuple):
    """Each problem's box, and where its points lie in it."""

    grid: Grid
    settings: Settings
    places: Tensor  # (B, N + M, D), float64: the points' coordinates in the box, in cells
    weights: Tensor  # (B, N + M): those of y are negative
    # `survey.Survey` describes the rest.
    origin: Tensor
    offset: Tensor
    cell: Tensor
    mean_gap: Tensor
    rms_distance: Tensor
    thinness: Tensor

    def places_of(self, points: Tensor) -> Tensor:
        return torch.addcdiv(self.offset, points - self.origin, self.cell[..., None])


class Proposal(NamedTuple):
    """A layout for all problems, which can be solved only if the grid is chosen for each."""

    layout: Layout
    summary: Tensor  # (B, survey.SUMMARY_SIZE)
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
    budget = torch.inf if force else flux - deposits
    budget_if_flux_high = budget
    if allowance:
        budget_if_flux_high = max(budget, MAX_SLOWDOWN * flux - deposits, allowance)
    if box_work([ORDER] * dim) > budget_if_flux_high:
        return None

    points = clouds.a.new_empty(problems, count + others, dim)
    points[:, :count], points[:, count:] = clouds.x, clouds.y
    weights = torch.cat([clouds.a, -clouds.b], 1)
    # Above 3-D most boxes are too large, and cropping is tried only to save a long flux.
    crop_above = allowance if allowance and (dim <= 3 or flux > 10 * allowance) else torch.inf
    rules = survey.Rules(
        budget, budget_if_flux_high, crop_above, settings.max_spacing, float(settings.cheap_cells)
    )
    found = survey.survey(request, points, weights, count, rules)
    cells, side, chosen, declined, too_large = found.summary.amax(0).tolist()
    grid = Grid(found.sizes, cells, side, request.triton)
    frame = found.origin, found.offset, found.cell
    measures = found.mean_gap, found.rms_distance, found.thinness
    boxes = Layout(grid, settings, points, weights, *frame, *measures)
    return Proposal(boxes, found.summary, bool(chosen), not declined, bool(too_large))


def flux_work(count: float, others: float) -> float:
    return FLUX_WORK + PAIR_WORK * count * others


def box_work(sizes: Sequence[float]) -> float:
    return math.prod(sizes) * (sum(sizes) + POINTWISE_WORK)
