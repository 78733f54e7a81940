"""Scorers that first add up each part's mass in cells, which are the same for all splits."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from .entropic import KERNEL_BYTES, EntropicDistance
from .geometry import centred, nearest, subsample
from .splits import Scorer, Splits

# A line has cells half a sigma long, up to this many. Its noise is followed for 3 sigmas.
CELLS_PER_SIGMA, LINE_CELLS, MARGIN = 2, 256, 6
# A larger cloud is merged into this many cells where a view of it has to be cheap.
CLOUD_CELLS = 256


class Cells:
    """Each point's cell, as an index (N,)."""

    def __init__(self, index: Tensor, sizes: tuple[int, int]):
        self._index, self._sizes, self._totals = index, sizes, index.bincount()

    def __len__(self) -> int:
        return len(self._totals)

    def masses(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        """Return both parts' masses (P, cells). Counts are exact, so equal splits stay equal."""
        counts = self._sums(batch).T.contiguous()
        return counts / self._sizes[0], (self._totals - counts) / self._sizes[1]

    def means(self, points: Tensor) -> Tensor:
        return self._sums(points) / self._totals[:, None]

    def _sums(self, rows: Tensor) -> Tensor:
        return rows.new_zeros(len(self), rows.shape[1]).index_add_(0, self._index, rows)


def distinct_points(splits: Splits) -> Cells:
    """Return a cell for each place that holds points. In their order, copies are adjacent."""
    is_new = (splits.points[1:] != splits.points[:-1]).any(1)
    return Cells(pad(is_new.cumsum(0), (1, 0)), splits.sizes)


def in_cells(
    points: Tensor, cells: Cells, sigma: float, splits: Splits, kernel_bytes: int = KERNEL_BYTES
) -> Scorer:
    """Score by the entropic stand-in, with each point moved to the mean of its cell."""
    sites, trial = cells.means(centred(points)), cells.masses(splits.trial())
    distance = EntropicDistance(sites, sigma, trial, kernel_bytes)
    return lambda batch: distance(*cells.masses(batch))


def on_cloud(points: Tensor, sigma: float, splits: Splits) -> Scorer:
    """Score a view (N, D) of the pooled points in linear time."""
    if points.shape[1] == 1:
        return on_line(points[:, 0], sigma, splits)
    cells = distinct_points(splits)
    if len(cells) <= CLOUD_CELLS:
        return in_cells(points, cells, sigma, splits)
    index = nearest(points, subsample(points, CLOUD_CELLS), 1)[1][:, 0]
    index = index.unique(return_inverse=True)[1]
    cells, (n, m) = Cells(index, splits.sizes), splits.sizes
    coarse, sites, total = (
        in_cells(points, cells, sigma, splits),
        cells.means(points),
        points.sum(0),
    )

    def score(batch: Tensor) -> Tensor:
        # In many dimensions the cells hide most of a shift. So the gap between the true means
        # takes the place of that between the merged points' means.
        (a, b), sums = cells.masses(batch), batch.T @ points
        true, merged = sums / n - (total - sums) / m, (a - b) @ sites
        rest = (coarse(batch) ** 2 - merged.square().sum(1)).clamp_min(0)
        return (rest + true.square().sum(1)).sqrt()

    return score


def on_line(values: Tensor, sigma: float, splits: Splits) -> Scorer:
    """Score numbers (N,) by the integral of |F − G|, for the smoothed distribution functions."""
    offsets = values - values.min()
    width = max(sigma / CELLS_PER_SIGMA, float(offsets.max()) / LINE_CELLS, math.ulp(0))
    cells = Cells((offsets / width).round().long(), splits.sizes)
    places = torch.arange(-MARGIN, len(cells) + MARGIN, dtype=values.dtype, device=values.device)
    cumulated = torch.special.ndtr((places - places[MARGIN:-MARGIN, None]) / CELLS_PER_SIGMA)
    return lambda batch: width * (torch.sub(*cells.masses(batch)) @ cumulated).abs_().sum(1)
