"""The Triton back end's side of the protocol: it allocates the results and launches the kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from ..._compiled.on_triton import launch
from ..._errors import BackendError
from .. import protocol
from ..protocol import RAMP, Band, Cost, Exchange, Kernel, Pairs, fits_cache
from . import kernels
from .kernels import Compiled, Entries
from .tiles import DIFFERENCES, PRODUCTS, STORED, TENSOR_CORE, Clouds

# With 64 rows, Hopper would use the instructions that Triton 3.7's ptxas can miscompile.
GPU_TILE, WARPS = (32, 32), 4
# The interpreter takes as long for a large tile as for a small one.
ROWS, COLUMNS = (128, 512) if triton.knobs.runtime.interpret else GPU_TILE
NARROW_FEATURES, WIDE_FEATURES = 4, 32
# One multiprocessor sweeps this many pairs in about the time that the host takes to queue a sweep.
ONE_PROGRAM_PAIRS = 2**20
# The tasks that share one block of rows when costs are stored, which is dear in many dimensions.
STORING_TASKS = 32


class _Source(NamedTuple):
    """Two clouds, and where their costs come from."""

    clouds: Clouds
    cost: Cost
    kind: int

    @property
    def T(self) -> _Source:
        x, y, n, m, stored, row_stride, column_stride, *centres = self.clouds
        return self._replace(clouds=Clouds(y, x, m, n, stored, column_stride, row_stride, *centres))

    def launch(
        self,
        kernel: Callable[..., None],
        rows: int,
        *arguments: Any,
        width: int = 0,
        tasks: int = 1,
    ) -> None:
        """For each block of `rows`, start so many `tasks`, or one for each block of features."""
        problems, _, dim = self.clouds.x.shape
        wide = width > TENSOR_CORE and self.clouds.x.dtype == torch.float32
        # Computing both the costs and the gaps by products leaves few registers for features.
        crowded = kernel is kernels.directions and self.kind == PRODUCTS
        features = NARROW_FEATURES if not wide else TENSOR_CORE if crowded else WIDE_FEATURES
        grid = problems * triton.cdiv(rows, ROWS), max(tasks, triton.cdiv(width, features))
        tile = {"ROWS": ROWS, "COLUMNS": COLUMNS, "FEATURES": features}
        cost = {"COST": self.cost.kind, "SLOPE": self.cost.slope, "FLAT": self.cost.flat}
        warps = WARPS * (2 if self.kind == PRODUCTS else 1)  # products need more registers
        launch(kernel, grid, arguments, warps, SOURCE=self.kind, DIM=dim, **tile, **cost)


def _source(x: Tensor, y: Tensor, cost: Cost, store: bool) -> _Source:
    x, y = x.contiguous(), y.contiguous()
    (problems, n, dim), m = x.shape, y.shape[1]
    products = dim > TENSOR_CORE and x.dtype == torch.float32 and cost.kind != RAMP
    clouds = Clouds(x, y, n, m, x, m, 1, y, m * dim)
    source = _Source(clouds, cost, PRODUCTS if products else DIFFERENCES)
    if not store:
        return source
    stored, tasks = x.new_empty(problems, n, m), min(STORING_TASKS, triton.cdiv(m, COLUMNS))
    source.launch(kernels.store_costs, n, source.clouds, stored, tasks=tasks)
    return _Source(source.clouds._replace(stored=stored), cost, STORED)


class TritonKernel(Kernel):
    skips_idle = True

    def __init__(self, source: _Source, exchange: Exchange, row: Tensor, column: Tensor):
        self._source, self._exchange, clouds = source, exchange, source.clouds
        self._entries = Entries(clouds, row, column, exchange.rate)
        self._serving = Compiled(self._entries, torch.empty_like(row))
        if source.kind == STORED and clouds.n * clouds.m <= ONE_PROGRAM_PAIRS:
            self.compiled = self._serving

    @property
    def T(self) -> TritonKernel:
        return TritonKernel(self._source.T, self._exchange, self._entries.column, self._entries.row)

    def serve(self, requests: int) -> None:
        clouds = self._source.clouds
        self._source.launch(kernels.serve_rows, clouds.n, self._serving, self._exchange)
        self._source.launch(kernels.serve_columns, clouds.m, self._serving, self._exchange)

    def lengths(self, v: Tensor, bands: Band) -> Tensor:
        rows, count = self._source.clouds.n, bands.start.shape[1]
        out = v.new_empty(len(v), count, rows)
        self._source.launch(kernels.lengths, rows, self._entries, v, bands, count, out)
        return out

    def draw(self, v: Tensor, band: Band, rows: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
        count, out = rows.shape[1], (torch.empty_like(rows), torch.empty_like(levels))
        self._source.launch(kernels.draw, count, self._entries, v, band, count, rows, levels, *out)
        return out

    def apply(self, v: Tensor, features: Tensor) -> Tensor:
        x, width = self._source.clouds.x, features.shape[2]
        out: Tensor = x.new_empty(*x.shape[:2], width)
        arguments = self._entries, v, features.to(x.dtype).contiguous(), width, out
        self._source.launch(kernels.apply, x.shape[1], *arguments, width=width)
        return out

    def directions(self, v: Tensor) -> Tensor:
        out = torch.empty_like(self._source.clouds.x)
        _, rows, dim = out.shape
        self._source.launch(kernels.directions, rows, self._entries, v, out, width=dim)
        return out


class TritonPairs(Pairs):
    @staticmethod
    def check(device: torch.device) -> None:
        if device.type != "cuda" and not triton.knobs.runtime.interpret:
            raise BackendError('backend="triton" needs CUDA tensors. Use backend="auto".')

    def kernel(self, exchange: Exchange, dtype: torch.dtype) -> TritonKernel:
        x, y = self.x.to(dtype), self.y.to(dtype)
        # In few dimensions, a cost is quicker to compute than to fetch from the card's memory.
        worth_storing = x.shape[1] * y.shape[1] <= ONE_PROGRAM_PAIRS or x.shape[2] > TENSOR_CORE
        source = _source(x, y, self.cost, worth_storing and fits_cache(x, y, dtype.itemsize))
        return TritonKernel(source, exchange, exchange.row, exchange.column)

    def log_sum(self, h: Tensor) -> Tensor:
        return self._log_sum_and_mean(self.x, h, h, 0)[0]

    def mean(self, h: Tensor, values: Tensor) -> Tensor:
        width, at_once = values.shape[2], self.x.shape[1]
        if width > 2 * WIDE_FEATURES:  # store the costs, or each block of features computes them
            at_once = max(ROWS, protocol.CACHE_BYTES // (h.numel() * h.itemsize))
        parts = [self._log_sum_and_mean(x, h, values, width)[1] for x in self.x.split(at_once, 1)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def _log_sum_and_mean(
        self, x: Tensor, h: Tensor, values: Tensor, width: int
    ) -> tuple[Tensor, Tensor]:
        source = _source(x, self.y, self.cost, width > 2 * WIDE_FEATURES)
        logs, means = x.new_empty(x.shape[:2]), x.new_empty(*x.shape[:2], max(width, 1))
        arguments = source.clouds, h.contiguous(), values.contiguous(), width, logs, means
        source.launch(kernels.log_sum_and_mean, x.shape[1], *arguments, width=width)
        return logs, means
