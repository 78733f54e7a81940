"""What torch and KeOps share: both compute a reduction from a formula, for all problems alike."""

from __future__ import annotations

from abc import abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from .protocol import ANCHOR, MEASURE, SWEEP, Band, Exchange, Kernel


class Terms(NamedTuple):
    """The kernel's numbers, in its dtype, with a last axis of 1."""

    row: Tensor
    column: Tensor
    rate: Tensor

    @property
    def T(self) -> Terms:
        return Terms(self.column, self.row, self.rate)


class FormulaKernel(Kernel):
    def __init__(self, exchange: Exchange, dtype: torch.dtype):
        self._exchange, self._dtype = exchange, dtype

    @abstractmethod
    def _anchor(self, column: Tensor, rate: Tensor) -> Tensor:
        """Take up new `Terms`, and return their `row`."""

    @abstractmethod
    def _product(self, features: Tensor) -> Tensor: ...

    @abstractmethod
    def _band_product(self, v: Tensor, start: Tensor, width: Tensor) -> Tensor: ...

    @property
    @abstractmethod
    def T(self) -> FormulaKernel: ...

    def serve(self, requests: int) -> None:
        exchange = self._exchange
        if requests & ANCHOR:
            row = self._anchor(self._own(exchange.column), self._own(exchange.rate))
            exchange.row.copy_(row[..., 0])
        if requests & SWEEP:
            exchange.row_sums.copy_(self._product(self._own(exchange.scaling))[..., 0])
            scaling = exchange.row_sums.pow(exchange.power).mul_(exchange.row_mass)
            exchange.column_sums.copy_(self.T._product(self._own(scaling))[..., 0])
        if requests & MEASURE:
            exchange.lengths.copy_(self.lengths(exchange.scaling, exchange.bands))

    def lengths(self, v: Tensor, bands: Band) -> Tensor:
        scaling, starts, widths = map(self._own, (v, *bands))
        each = zip(starts.split(1, 1), widths.split(1, 1), strict=True)
        return torch.stack(
            [self._band_product(scaling, *band)[..., 0] for band in each], 1
        ).double()

    def apply(self, v: Tensor, features: Tensor) -> Tensor:
        return self._product(self._own(v) * features.to(self._dtype))

    def _own(self, numbers: Tensor) -> Tensor:
        """Return a copy, as the solver goes on writing to the exchange."""
        return numbers.to(self._dtype, copy=True)[..., None]
