"""Choosing each problem's box of cells, and whether the grid is worth its work.

Work is counted as cells × (their number along all axes + POINTWISE_WORK), since every
transform multiplies each cell by a row of a matrix. A unit is about 50 multiplications.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..contract import Clouds, Request
from . import survey
from .loops import ORDER
from .splines import Grid
from .survey import MAX_CELLS, MAX_SIDE, POINTWISE_WORK

# The smallest box has 8^D cells, and each point reaches them all.
MAX_DIM = 6
# The work of flux: for each pair of points, and for each problem.
PAIR_WORK, FLUX_WORK = 16, 1.5e6
# The stencil's nodes that are deposited or interpolated in one unit of work.
NODES_PER_WORK = 4
# Where flux would read high, the grid may take this many times as long.
PRICE_OF_TRUTH = 4


class Settings(NamedTuple):
    iterations: int
    tolerance: float  # the relative error at which the iterations stop early
    coarsest: float  # the cells' length in sigmas, in a large box
    finest: float  # and in a small one
    fine_cells: float  # the box whose cells are one sigma long has this many
    # By dimension: the work that is granted where flux would read high, however few the points.
    allowances: tuple[float, ...]


# From 1.2 sigmas on, near copies' gradients are 15% off. The allowances reach points 7 sigmas
# apart in clouds of some hundreds, up to 3-D. In 4-D they cover boxes of 15 sigmas.
TRAINING = Settings(20, 0.01, 1.15, 0.6, 8e3, (0, 0, 3e8, 3e8, 4e7, 0, 0))
# The critic's steepest slope converges far more slowly than the value.
MEASURING = Settings(200, 0.0, 1.0, 0.5, 5e5, (0, 0, 1e9, 1e9, 1e9, 1e9, 1e9))


class Layout(NamedTuple):
    grid: Grid
    settings: Settings
    points: Tensor  # (B, N + M, D), float64
    weights: Tensor  # (B, N + M): those of y are negative
    origin: Tensor  # (B, 1, D): the first point of x, from which places are measured
    offset: Tensor  # (B, 1, D): its place in the box, in cells
    cell: Tensor  # (B, 1): the length of a cell
    least: Tensor  # (B, 1): the gap between the means
    most: Tensor  # (B, 1): the diagonal of the points' box
    skipped: Tensor | None  # (B,): if there are any, the problems left to flux. Their value is NaN.

    def places(self, points: Tensor) -> Tensor:
        """Return the coordinates of (B, n, D) points, in cells."""
        moved = points - self.origin
        return torch.addcdiv(self.offset, moved, self.cell[..., None], out=moved)


def layout(
    clouds: Clouds, request: Request, settings: Settings = TRAINING, force: bool = False
) -> Layout | None:
    """Return a box for each problem that should take the grid, or None if none should.

    With `force` all do, or a ValueError says why they cannot. Sigma must be positive.
    """
    _, count, dim = clouds.x.shape
    total = count + clouds.y.shape[1]
    if request.noise != "gaussian" or not 2 <= dim <= MAX_DIM:
        if force:
            raise ValueError(
                f"estimator='grid' needs Gaussian noise and 2 to {MAX_DIM} dimensions, not"
                f" {request.noise} noise and {dim}. Use estimator='auto'."
            )
        return None
    flux, deposits = FLUX_WORK + PAIR_WORK * count * (total - count), total * ORDER**dim
    if_true, if_high = flux, max(PRICE_OF_TRUTH * flux, settings.allowances[dim])
    if dim > 4 and not settings.allowances[dim]:  # flux is within its limits there
        if_high = flux
    budgets = [torch.inf if force else w - deposits / NODES_PER_WORK for w in (if_true, if_high)]
    if ORDER**dim * (ORDER * dim + POINTWISE_WORK) > budgets[1]:
        return None

    points = torch.cat([clouds.x, clouds.y], 1).double()
    weights = torch.cat([clouds.a, -clouds.b], 1)
    rules = survey.Rules(*budgets, settings.coarsest, settings.finest, settings.fine_cells)
    found = survey.survey(request, points, weights, count, rules)
    cells, side, any_chosen, any_skipped = found.summary.amax(0).tolist()
    if force and any_skipped:
        raise ValueError(
            f"estimator='grid' needs a cell for about every sigma, and these clouds span more than"
            f" {MAX_CELLS:,} cells, or {MAX_SIDE:,} along one axis. Raise sigma, remove far"
            " points, or use estimator='auto'."
        )
    if not any_chosen:
        return None
    grid = Grid(found.sizes, cells, side, request.triton)
    skipped = found.summary[:, survey.SKIPPED].bool() if any_skipped else None
    cell, least, most = found.lengths.split(1, 1)
    origin = points[:, :1]
    return Layout(grid, settings, points, weights, origin, found.offset, cell, least, most, skipped)
