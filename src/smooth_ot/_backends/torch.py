"""Reductions in plain torch: on a cached kernel while it fits, and tile by tile beyond.

Costs come from differences. Inner products would be faster in many dimensions, but in float32 they
cancel for close pairs, and finding those pairs would wait for the device.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from copy import copy

import torch
from torch import Tensor

from .._tensors import flat_index, matmul, rounds_products, take
from .formulas import FormulaKernel, Terms
from .protocol import (
    DISTANCE,
    LOG2_E,
    LOG2_FLOOR,
    SQUARE,
    Band,
    Cost,
    Exchange,
    Pairs,
    fits_cache,
    log_kernel,
)

Tile = tuple[slice, slice]  # some whole problems, or some whole rows of one

# The numbers in a tile: what stays in a CPU's cache, and what keeps a GPU busy.
CPU_TILE_ENTRIES, GPU_TILE_ENTRIES = 2**18, 2**25


def _tiles(x: Tensor, entries_per_row: int) -> Iterator[Tile]:
    problems, rows = x.shape[:2]
    step = max(1, (CPU_TILE_ENTRIES if x.is_cpu else GPU_TILE_ENTRIES) // entries_per_row)
    together = max(1, step // rows)
    for problem in range(0, problems, together):
        for row in range(0, rows, step):
            yield slice(problem, problem + together), slice(row, row + step)


def _by_tiles(x: Tensor, entries_per_row: int, reduce: Callable[[Tile], Tensor]) -> Tensor:
    """Join the rows that `reduce` gives for each tile."""
    # Small results kept between the tiles' large temporaries would fragment the heap.
    pending = _tiles(x, entries_per_row)
    tile = next(pending)
    first = reduce(tile)
    if first.shape[:2] == x.shape[:2]:
        return first
    joined = first.new_empty(*x.shape[:2], *first.shape[2:])
    joined[tile] = first
    for tile in pending:
        joined[tile] = reduce(tile)
    return joined


def _gaps(x: Tensor, y: Tensor) -> Tensor:
    """Return (B, N, M, D). On a CPU, torch sums over a short axis faster if it is not innermost."""
    if x.shape[2] < 16:
        return (x.mT.contiguous()[..., None] - y.mT.contiguous()[:, :, None]).permute(0, 2, 3, 1)
    return x[:, :, None] - y[:, None]


def _costs(gaps: Tensor, cost: Cost) -> Tensor:
    if cost.kind in (DISTANCE, SQUARE):
        squares = gaps.square_().sum(-1)
        return squares.sqrt_() if cost.kind == DISTANCE else squares.div_(2)
    return gaps.abs_().sub_(cost.flat).relu_().sum(-1).mul_(cost.slope)


def _exp_(exponents: Tensor) -> Tensor:
    """On a CPU, torch's exp2 is up to four times faster than its exp."""
    return exponents.mul_(LOG2_E).clamp_(min=LOG2_FLOOR[exponents.dtype]).exp2_()


class TorchKernel(FormulaKernel):
    def __init__(
        self, pairs: Pairs, exchange: Exchange, dtype: torch.dtype, costs: Tensor | None = None
    ):
        super().__init__(exchange, dtype)
        self._x, self._y, self._cost = pairs.x.to(dtype), pairs.y.to(dtype), pairs.cost
        self._stored_costs = costs
        if costs is None and fits_cache(self._x, self._y, 2 * dtype.itemsize):
            self._stored_costs = self._reduce(self._costs)
        stored = self._stored_costs
        self._stored_entries = None if stored is None else torch.empty_like(stored)

    @property
    def T(self) -> TorchKernel:
        other = copy(self)
        other._x, other._y, other._terms = self._y, self._x, self._terms.T
        if self._stored_costs is not None and self._stored_entries is not None:
            other._stored_costs = self._stored_costs.mT
            other._stored_entries = self._stored_entries.mT
        return other

    def directions(self, v: Tensor) -> Tensor:
        scaling = self._own(v)

        def reduce(tile: Tile) -> Tensor:
            costs, gaps = self._costs(tile), _gaps(self._x[tile], self._y[tile[0]])
            weights = self._entries(tile, costs) * scaling[tile[0]].mT
            if self._cost.kind == DISTANCE:
                gaps.div_(costs.where(costs > 0, 1)[..., None])
            return gaps.mul_(weights[..., None]).sum(2)

        return _by_tiles(self._x, self._y[0].numel(), reduce)

    def draw(self, v: Tensor, band: Band, rows: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
        (_, size, dim), width = self._x.shape, self._y.shape[1]
        scaling, start, length = map(self._own, (v, *band))
        picked, index = copy(self), flat_index(rows, size)
        picked._x, picked._stored_entries = take(self._x, index), None
        picked._terms = self._terms._replace(row=take(self._terms.row, index))
        stored = self._stored_costs

        def reduce(tile: Tile) -> Tensor:
            if stored is None:
                costs = picked._costs(tile)
            else:
                costs = stored[tile[0]].take_along_dim(rows[tile][..., None], 1)
            terms = picked._in_band(tile, costs, start, length).mul_(scaling[tile[0]].mT)
            passed = terms.cumsum_(-1)
            targets = passed[..., -1:] * levels[tile][..., None].to(passed.dtype)
            columns = torch.searchsorted(passed, targets, right=True).clamp_(max=width - 1)
            return torch.cat([columns, costs.gather(2, columns).double()], 2)

        columns, costs = _by_tiles(rows, width * (dim if stored is None else 1), reduce).unbind(2)
        return columns.long(), costs.contiguous()

    def _anchor(self, column: Tensor, rate: Tensor) -> Tensor:
        def least(tile: Tile) -> Tensor:
            exponents = log_kernel(0, column[tile[0]].mT, rate[tile[0]], self._costs(tile))
            maxima: Tensor = exponents.amax(-1, keepdim=True)
            if self._stored_entries is not None:
                self._stored_entries[tile] = _exp_(exponents.sub_(maxima))
            return maxima.neg_()

        self._terms: Terms = Terms(self._reduce(least), column, rate)
        return self._terms.row

    def _product(self, features: Tensor) -> Tensor:
        if self._stored_entries is not None:
            return _multiply(self._stored_entries, features)
        return self._reduce(
            lambda tile: _multiply(self._entries(tile, self._costs(tile)), features[tile[0]])
        )

    def _band_product(self, v: Tensor, start: Tensor, width: Tensor) -> Tensor:
        return self._reduce(
            lambda tile: _multiply(self._in_band(tile, self._costs(tile), start, width), v[tile[0]])
        )

    def _reduce(self, reduce: Callable[[Tile], Tensor]) -> Tensor:
        _, size, dim = self._y.shape
        return _by_tiles(self._x, size * (dim if self._stored_costs is None else 1), reduce)

    def _costs(self, tile: Tile) -> Tensor:
        if self._stored_costs is not None:
            return self._stored_costs[tile]
        return _costs(_gaps(self._x[tile], self._y[tile[0]]), self._cost)

    def _entries(self, tile: Tile, costs: Tensor) -> Tensor:
        if self._stored_entries is not None:
            return self._stored_entries[tile]
        row, column, rate = self._terms
        return _exp_(log_kernel(row[tile], column[tile[0]].mT, rate[tile[0]], costs))

    def _in_band(self, tile: Tile, costs: Tensor, start: Tensor, width: Tensor) -> Tensor:
        within = (costs - start[tile[0]]).relu_().clamp_(max=width[tile[0]])
        return within.mul_(self._entries(tile, costs))


def _multiply(matrix: Tensor, features: Tensor) -> Tensor:
    """The marginals need all of float32's digits, which a matrix product may round away."""
    if features.shape[2] > 1 or not rounds_products(matrix):
        return matmul(matrix, features)
    return _by_tiles(
        matrix, matrix.shape[2], lambda tile: (matrix[tile] * features[tile[0]].mT).sum(2, True)
    )


class TorchPairs(Pairs):
    def kernel(self, exchange: Exchange, dtype: torch.dtype) -> TorchKernel:
        return TorchKernel(self, exchange, dtype)

    def log_sum(self, h: Tensor) -> Tensor:
        def reduce(tile: Tile) -> Tensor:
            terms, maxima = self._terms(tile, h)
            return terms.sum(-1).log_().add_(maxima[..., 0])

        return _by_tiles(self.x, self.y[0].numel(), reduce)

    def mean(self, h: Tensor, values: Tensor) -> Tensor:
        def reduce(tile: Tile) -> Tensor:
            terms, _ = self._terms(tile, h)
            return matmul(terms, values[tile[0]]).div_(terms.sum(-1, keepdim=True))

        return _by_tiles(self.x, self.y[0].numel(), reduce)

    def _terms(self, tile: Tile, h: Tensor) -> tuple[Tensor, Tensor]:
        """Return the terms over each row's largest, and the log of that."""
        exponents = h[tile[0], None] - _costs(_gaps(self.x[tile], self.y[tile[0]]), self.cost)
        maxima = exponents.amax(-1, keepdim=True)
        return _exp_(exponents.sub_(maxima)), maxima
