"""The numba back end's side of the protocol: it allocates the results and launches the loops."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._compiled import parallel
from ..._compiled.lanes import WIDTH, Array
from ..protocol import (
    ANY_REQUEST,
    APPROXIMATE,
    DISTANCE,
    LOG2_FLOOR,
    SQUARE,
    Band,
    Cost,
    Exchange,
    Kernel,
    Pairs,
    Segments,
    fits_cache,
)
from . import kernels, smoothing, sweeps
from .costs import Costs, extent_of, new_panels, suits_products
from .kernels import Entries
from .panels import Sums, Tile, count_panels
from .sweeps import Compiled

# With fewer pairs, the sweeps are too small a part of the time for 16 bits to pay.
SHORT_MIN_PAIRS = 2**13
NO_SHORT, SHORT_BYTES = new_panels(torch.uint16, 0, 0, 0), 2
# A direction from a matrix product keeps four digits down to this share of the clouds' extent.
SHORTEST = {torch.float32: 1e-3, torch.float64: 1e-8}


def _own(values: Tensor, dtype: torch.dtype) -> Tensor:
    return (values.detach() if values.requires_grad else values).to(dtype).contiguous()


def _launch(loop: parallel[...], tile: Tile, *arguments: Any) -> None:
    loop(len(tile.costs) * tile.parts, 2 * tile.costs.size, tile, *arguments)


def _weighted_sums(
    loop: parallel[...], costs: Costs, values: Tensor, *arguments: Any, of_gaps: bool = False
) -> Tensor:
    """Return sum_j w_ij values_j for the weights of `loop`, or `of_gaps` sum_j w_ij (y_j - x_i)."""
    (problems, size, features), array = values.shape, values.numpy()
    by_products = costs.by_products if of_gaps else suits_products(costs.x, values)
    out = np.zeros((problems, costs.x.shape[1], features), array.dtype)
    result = torch.from_numpy(out)
    for tile in costs.tiles():
        count, panels = tile.costs.shape[:2]
        matrix = np.empty((count * by_products, size, panels * WIDTH), array.dtype)
        _launch(loop, tile, Sums(array, out, matrix), *arguments)
        if by_products:
            some, rows = extent_of(tile)
            sums = result[some, rows]
            weights = torch.from_numpy(matrix)[..., : sums.shape[1]]
            sums.baddbmm_(weights.mT, (costs.centred[1] if of_gaps else values)[some, :size])
            if of_gaps:
                x = costs.centred[0][some, rows][:, : sums.shape[1]]
                sums.addcmul_(weights.sum(1)[..., None], x, value=-1)
    return result


class NumbaKernel(Kernel):
    """Exact entries come from the costs: an exponential is about as quick as a load."""

    def __init__(self, costs: Costs, entries: Entries, exchange: Exchange, short: Array):
        self._costs, self._entries, self._exchange, self._short = costs, entries, exchange, short
        self._has_short, self.approximates = np.zeros(costs.x.shape[0], np.bool_), bool(short.size)
        if costs.kept is not None:
            self.compiled = Compiled(costs.kept, entries, short, self._has_short)

    @property
    def T(self) -> NumbaKernel:
        _, row, column, rate, floor = self._entries
        entries = Entries(self._costs.y.shape[1], column, row, rate, floor)
        return NumbaKernel(self._costs.T, entries, self._exchange, NO_SHORT)

    def serve(self, requests: int) -> None:
        asked = self._exchange.request.numpy()[:, 0]
        served_by_short = (asked & APPROXIMATE > 0) & self._has_short
        for tile in self._costs.tiles(bool(((asked & ANY_REQUEST > 0) & ~served_by_short).any())):
            kernel = Compiled(tile, self._entries, self._short, self._has_short)
            sweeps.serve_tile(len(tile.costs), tile.costs.size, kernel, self._exchange)

    def lengths(self, v: Tensor, bands: Band) -> Tensor:
        count = bands.start.shape[1]
        out = v.new_empty(len(v), count, self._entries.rows)
        for tile in self._costs.tiles():
            _launch(kernels.lengths, tile, self._entries, v, bands, count, out)
        return out

    def draw(self, v: Tensor, band: Band, rows: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
        drawn = torch.empty_like(rows), torch.empty_like(levels)
        for tile in self._costs.tiles():
            _launch(kernels.draw, tile, self._entries, v, band, rows.shape[1], rows, levels, *drawn)
        return drawn

    def apply(self, v: Tensor, features: Tensor) -> Tensor:
        values = _own(features, self._costs.x.dtype)
        return _weighted_sums(kernels.apply, self._costs, values, self._entries, v)

    def directions(self, v: Tensor) -> Tensor:
        costs, kind = self._costs, self._costs.cost.kind
        close = np.zeros(v.shape[0], costs.arrays[0].dtype)
        if costs.by_products:
            close += SHORTEST[costs.x.dtype] * costs.norms[0].max(1)
        arguments = costs.arrays[0], kind, close if kind == DISTANCE else close**2 / 2
        return _weighted_sums(
            kernels.directions, costs, costs.y, self._entries, v, *arguments, of_gaps=True
        )


class NumbaPairs(Pairs):
    def kernel(self, exchange: Exchange, dtype: torch.dtype) -> NumbaKernel:
        x, y = _own(self.x, dtype), _own(self.y, dtype)
        (problems, n, _), m = x.shape, y.shape[1]
        costs = Costs(x, y, self.cost, keep=fits_cache(x, y, dtype.itemsize + SHORT_BYTES))
        worthwhile = dtype == torch.float32 and n * m >= SHORT_MIN_PAIRS
        shortens = worthwhile and fits_cache(x, y, SHORT_BYTES)
        short = new_panels(torch.uint16, problems * shortens, (count_panels(n) + 1) // 2, 2 * m)
        entries = Entries(n, exchange.row, exchange.column, exchange.rate, LOG2_FLOOR[dtype])
        return NumbaKernel(costs, entries, exchange, short)

    def log_sum(self, h: Tensor) -> Tensor:
        return self._log_sum_and_mean(h, self.y[..., :0])[0]

    def mean(self, h: Tensor, values: Tensor) -> Tensor:
        return self._log_sum_and_mean(h, values)[1]

    def _log_sum_and_mean(self, h: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        x, y, offsets, values = (_own(part, h.dtype) for part in (self.x, self.y, h, values))
        logs, costs = x.new_empty(x.shape[:2]), Costs(x, y, self.cost)
        arguments = offsets.numpy(), logs.numpy()
        return logs, _weighted_sums(smoothing.log_sum_and_mean, costs, values, *arguments)


def segment_mean(probes: Tensor, points: Tensor, h: Tensor, segments: Segments) -> Tensor:
    x, y = (_own(cloud, probes.dtype) for cloud in (probes, points))
    costs = Costs(x, y, Cost(SQUARE))
    return _weighted_sums(smoothing.segment_mean, costs, y, h.shape[1], h, segments)
