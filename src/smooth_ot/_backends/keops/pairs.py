"""Reductions on KeOps symbolic tensors: linear memory, and the same formulas on any device."""

from __future__ import annotations

from copy import copy

import torch
from torch import Tensor

from ..._tensors import flat_index, norms, take
from ..formulas import FormulaKernel, Terms
from ..protocol import DISTANCE, LOG2_E, LOG2_FLOOR, SQUARE, Band, Cost, Exchange, Pairs, log_kernel
from .runtime import Symbolic, reduce, variable

# KeOps has no cumulative sum. Each pass of `draw` narrows its search by this factor instead.
FAN_OUT = 32


def _per_row(values: Tensor | float, x: Tensor) -> Symbolic:
    """Give the rows `x` a number of their own or of their problem, in their dtype."""
    numbers = values.to(x.dtype) if isinstance(values, Tensor) else x.new_full((), values)
    return variable(numbers.expand(*x.shape[:2], 1), 0)


def _gaps(x: Tensor, y: Tensor) -> Symbolic:
    return variable(x, 0) - variable(y, 1)


def _costs(x: Tensor, y: Tensor, cost: Cost) -> Symbolic:
    gaps = _gaps(x, y)
    if cost.kind == DISTANCE:
        return gaps.norm2()
    if cost.kind == SQUARE:
        return gaps.sqnorm2() / 2
    return _per_row(cost.slope, x) * (gaps.abs() - _per_row(cost.flat, x)).relu().sum(-1)


class KeOpsKernel(FormulaKernel):
    synchronous = True

    def __init__(self, pairs: Pairs, exchange: Exchange, dtype: torch.dtype):
        super().__init__(exchange, dtype)
        # KeOps gives wrong numbers, silently, for mixed dtypes.
        self._x, self._y, self._cost = pairs.x.to(dtype), pairs.y.to(dtype), pairs.cost

    @property
    def T(self) -> KeOpsKernel:
        other = copy(self)
        other._x, other._y, other._terms = self._y, self._x, self._terms.T
        return other

    def directions(self, v: Tensor) -> Tensor:
        gaps = _gaps(self._x, self._y)
        # KeOps defines the normalised zero vector as zero.
        slopes = gaps.normalize() if self._cost.kind == DISTANCE else gaps
        return self._sum(self._entries()[0] * variable(self._own(v), 1) * slopes)

    def draw(self, v: Tensor, band: Band, rows: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
        picked, index, size = copy(self), flat_index(rows, self._x.shape[1]), self._y.shape[1]
        picked._x = x = take(self._x, index)
        picked._terms = self._terms._replace(row=take(self._terms.row, index))
        terms = picked._in_band(*map(self._own, (v, *band)))
        numbers = torch.arange(size, dtype=x.dtype, device=x.device)
        j = variable(numbers.expand_as(v)[..., None], 1)
        first, stride = torch.zeros_like(rows)[..., None], 1
        while stride * FAN_OUT < size:
            stride *= FAN_OUT
        while stride:
            # Bins 0 and FAN_OUT + 1 take the columns before and after those still searched.
            # one_hot rounds, and has no bounds check.
            lower_edge = _per_row(first.to(x.dtype) + (stride / 2 - 0.5 - stride), x)
            bins = (j - lower_edge) * _per_row(1 / stride, x)
            sums = picked._sum(bins.clamp(0, FAN_OUT + 1).one_hot(FAN_OUT + 2) * terms)
            cumulative = sums.cumsum(-1, dtype=torch.float64)
            passed = cumulative[..., 1:FAN_OUT] <= levels[..., None] * cumulative[..., -1:]
            first = first + stride * passed.sum(-1, keepdim=True)
            stride //= FAN_OUT
        columns = first[..., 0].clamp_(max=size - 1)
        distances = norms(x - take(self._y, flat_index(columns, size))).double()
        return columns, distances if self._cost.kind == DISTANCE else distances**2 / 2

    def _anchor(self, column: Tensor, rate: Tensor) -> Tensor:
        x, y = self._x, self._y
        exponents = log_kernel(0, variable(column, 1), _per_row(rate, x), _costs(x, y, self._cost))
        self._terms: Terms = Terms(-reduce(exponents, "Max", x, y), column, rate)
        return self._terms.row

    def _product(self, features: Tensor) -> Tensor:
        return self._sum(self._entries()[0] * variable(features, 1))

    def _band_product(self, v: Tensor, start: Tensor, width: Tensor) -> Tensor:
        return self._sum(self._in_band(v, start, width))

    def _sum(self, formula: Symbolic) -> Tensor:
        return reduce(formula, "Sum", self._x, self._y)

    def _entries(self) -> tuple[Symbolic, Symbolic]:
        """Return the kernel and its costs."""
        x, (row, column, rate) = self._x, self._terms
        costs, floor = _costs(x, self._y, self._cost), round(LOG2_FLOOR[x.dtype] / LOG2_E)
        exponents = log_kernel(_per_row(row, x), variable(column, 1), _per_row(rate, x), costs)
        return exponents.clamp(floor, -floor).exp(), costs

    def _in_band(self, v: Tensor, start: Tensor, width: Tensor) -> Symbolic:
        entries, costs = self._entries()
        within = (costs - _per_row(start, self._x)).clamp(0, _per_row(width, self._x))
        return entries * within * variable(v, 1)


class KeOpsPairs(Pairs):
    def kernel(self, exchange: Exchange, dtype: torch.dtype) -> KeOpsKernel:
        return KeOpsKernel(self, exchange, dtype)

    def log_sum(self, h: Tensor) -> Tensor:
        return reduce(self._exponents(h), "LogSumExp", self.x, self.y)[..., 0]

    def mean(self, h: Tensor, values: Tensor) -> Tensor:
        return reduce(self._exponents(h), "SumSoftMaxWeight", self.x, self.y, variable(values, 1))

    def _exponents(self, h: Tensor) -> Symbolic:
        return variable(h[..., None], 1) - _costs(self.x, self.y, self.cost)
