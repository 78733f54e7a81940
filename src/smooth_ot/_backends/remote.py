"""Pairwise work on a GPU for a solver on the host, where Triton cannot run the solver's steps.

Each reduction sends its arguments there, and waits for its result.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .protocol import Band, Cost, Exchange, Kernel, Pairs


def _call_on(device: torch.device, function: Callable[..., Any], *arguments: Any) -> Any:
    result = function(*tree_map_only(Tensor, lambda tensor: tensor.to(device), arguments))
    return tree_map_only(Tensor, Tensor.cpu, result)


class _RemoteKernel(Kernel):
    def __init__(self, kernel: Kernel, here: Exchange, there: Exchange):
        self._kernel, self._here, self._there, self._device = kernel, here, there, there.row.device

    @property
    def T(self) -> Kernel:
        return _RemoteKernel(self._kernel.T, self._here, self._there)

    def serve(self, requests: int) -> None:
        for there, here in zip(tree_leaves(self._there), tree_leaves(self._here), strict=True):
            there.copy_(here, non_blocking=True)
        self._kernel.serve(requests)
        for name in ("row", "row_sums", "column_sums", "lengths"):
            getattr(self._here, name).copy_(getattr(self._there, name))

    def lengths(self, v: Tensor, bands: Band) -> Any:
        return _call_on(self._device, self._kernel.lengths, v, bands)

    def draw(self, v: Tensor, band: Band, rows: Tensor, levels: Tensor) -> Any:
        return _call_on(self._device, self._kernel.draw, v, band, rows, levels)

    def apply(self, v: Tensor, features: Tensor) -> Any:
        return _call_on(self._device, self._kernel.apply, v, features)

    def directions(self, v: Tensor) -> Any:
        return _call_on(self._device, self._kernel.directions, v)


class RemotePairs(Pairs):
    def __init__(
        self,
        pairs: Callable[[Tensor, Tensor, Cost], Pairs],
        device: torch.device,
        x: Tensor,
        y: Tensor,
        cost: Cost,
    ):
        super().__init__(x, y, cost)
        self._pairs, self._device = pairs(x.to(device), y.to(device), cost), device

    def kernel(self, exchange: Exchange, dtype: torch.dtype) -> Kernel:
        there = tree_map_only(Tensor, lambda tensor: tensor.to(self._device), exchange)
        return _RemoteKernel(self._pairs.kernel(there, dtype), exchange, there)

    def log_sum(self, h: Tensor) -> Any:
        return _call_on(self._device, self._pairs.log_sum, h)

    def mean(self, h: Tensor, values: Tensor) -> Any:
        return _call_on(self._device, self._pairs.mean, h, values)
