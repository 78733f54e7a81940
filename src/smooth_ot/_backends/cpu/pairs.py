"""The numba back end's side of the protocol: it allocates the results and launches the loops."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._compiled import parallel, parts_for
from ..._compiled.lanes import WIDTH, Array
from ..protocol import LOG2_FLOOR, Band, Exchange, Kernel, Pairs, Segments, fits_cache
from . import kernels, smoothing, sweeps
from .kernels import Entries
from .panels import count_panels, new_panel
from .sweeps import Compiled

# In fewer dimensions, computing a cost is faster than reading it across the stored panels.
TRANSPOSED_MIN_DIM = 32
DTYPES = {torch.float32: np.float32, torch.float64: np.float64}
# With fewer pairs, the sweeps are too small a part of the time for 16 bits to pay.
SHORT_MIN_PAIRS = 2**13
SHORT = np.empty(0, np.uint16)


def _launch(loop: parallel[...], x: Array, columns: int, work: int, *arguments: Any) -> None:
    """Share the panels of `x` among the threads. `work` is the operations for one pair."""
    problems, rows = x.shape[:2]
    parts = parts_for(problems, count_panels(rows))
    loop(problems * parts, problems * rows * columns * work, parts, *arguments)


def _array(values: Tensor, dtype: torch.dtype) -> Array:
    return np.ascontiguousarray(values.numpy(force=True), DTYPES[dtype])


class NumbaKernel(Kernel):
    """Exact entries come from the costs: an exponential is about as quick as a load."""

    compiled: Compiled

    def __init__(self, compiled: Compiled, exchange: Exchange):
        self.compiled, self._exchange, self._entries = compiled, exchange, compiled.entries
        self.approximates, self._shape = bool(compiled.short.size), compiled.entries.x.shape[:2]

    @property
    def T(self) -> NumbaKernel:
        x, y, cost, stored, transposed, row, column, rate, floor = self._entries
        stored = stored if x.shape[2] >= TRANSPOSED_MIN_DIM else stored[:0]
        entries = Entries(y, x, cost, stored, not transposed, column, row, rate, floor)
        return NumbaKernel(self.compiled._replace(entries=entries), self._exchange)

    def serve(self, requests: int) -> None:
        pairs = self._exchange.scaling.numel() * self._shape[1]
        sweeps.serve_all(self._shape[0], pairs, self.compiled, self._exchange)

    def lengths(self, v: Tensor, bands: Band) -> Tensor:
        count = bands.start.shape[1]
        out = v.new_empty(len(v), count, self._shape[1])
        self._launch(kernels.lengths, v, bands, count, out)
        return out

    def draw(self, v: Tensor, band: Band, rows: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
        columns, costs = torch.empty_like(rows), torch.empty_like(levels)
        self._launch(kernels.draw, v, band, rows.shape[1], rows, levels, columns, costs)
        return columns, costs

    def apply(self, v: Tensor, features: Tensor) -> Tensor:
        dtype = self._entries.x.dtype
        out = np.empty((*self._shape, features.shape[2]), dtype)
        self._launch(kernels.apply, v, np.ascontiguousarray(features.numpy(force=True), dtype), out)
        return torch.from_numpy(out)

    def directions(self, v: Tensor) -> Tensor:
        out = np.empty_like(self._entries.x)
        self._launch(kernels.directions, v, out)
        return torch.from_numpy(out)

    def _launch(self, loop: parallel[...], v: Tensor, *arguments: Any) -> None:
        entries = self._entries
        work = 4 + entries.x.shape[2] * (not entries.stored.size)
        _launch(loop, entries.x, v.shape[1], work, entries, v, *arguments)


class NumbaPairs(Pairs):
    def kernel(self, exchange: Exchange, dtype: torch.dtype) -> NumbaKernel:
        x, y = _array(self.x, dtype), _array(self.y, dtype)
        problems, panels, size = len(x), count_panels(x.shape[1]), y.shape[1]
        stores = fits_cache(self.x, self.y, dtype.itemsize + SHORT.itemsize)
        worthwhile = dtype == torch.float32 and x.shape[1] * size >= SHORT_MIN_PAIRS
        shortens = worthwhile and fits_cache(self.x, self.y, SHORT.itemsize)

        def room(like: Array, *shape: int) -> Array:
            return new_panel(math.prod(shape), like).reshape(*shape, WIDTH)

        stored = room(x, problems * stores, panels, size)
        short = room(SHORT, problems * shortens, (panels + 1) // 2, 2 * size)
        terms = exchange.row, exchange.column, exchange.rate
        entries = Entries(x, y, self.cost, stored, False, *terms, LOG2_FLOOR[dtype])
        cached = np.full(problems, sweeps.EMPTY)
        return NumbaKernel(Compiled(entries, short, cached, parts_for(problems, panels)), exchange)

    def log_sum(self, h: Tensor) -> Tensor:
        return self._log_sum_and_mean(h, self.y[..., :0])[0]

    def mean(self, h: Tensor, values: Tensor) -> Tensor:
        return self._log_sum_and_mean(h, values)[1]

    def _log_sum_and_mean(self, h: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        x, y, offsets, features = (_array(part, h.dtype) for part in (self.x, self.y, h, values))
        logs = np.empty(x.shape[:2], x.dtype)
        means = np.empty((*x.shape[:2], values.shape[2]), x.dtype)
        arguments = x, y, offsets, features, self.cost, logs, means
        _launch(smoothing.log_sum_and_mean, x, y.shape[1], 4 + x.shape[2], *arguments)
        return torch.from_numpy(logs), torch.from_numpy(means)


def segment_mean(probes: Tensor, points: Tensor, h: Tensor, segments: Segments) -> Tensor:
    x, y = (_array(cloud, probes.dtype) for cloud in (probes, points))
    out, count = np.empty_like(x), h.shape[1]
    _launch(smoothing.segment_mean, x, count, 8 + x.shape[2], x, y, count, h, segments, out)
    return torch.from_numpy(out)
