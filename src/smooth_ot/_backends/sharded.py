"""Any back end, with the rows of the pairwise work shared among the ranks of a process group.

Every rank holds both whole clouds and gets every whole result, which takes linear memory. So the
solver and the estimators run alike on all ranks, and know nothing of them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from .._tensors import divide
from .protocol import ANCHOR, MEASURE, SWEEP, Backend, Band, Cost, Exchange, Kernel, Pairs, Segments


def all_gather(own: Tensor, group: dist.ProcessGroup) -> list[Tensor]:
    own = own.contiguous()
    parts = [torch.empty_like(own) for _ in range(group.size())]
    dist.all_gather(parts, own, group)
    return parts


class _Share:
    """This rank's run of the rows. All runs have one length: the last row fills them up."""

    def __init__(self, x: Tensor, group: dist.ProcessGroup):
        self.group, self._rows = group, x.shape[1]
        self.length = math.ceil(self._rows / group.size())
        self.start = group.rank() * self.length
        index = torch.arange(self.start, self.start + self.length, device=x.device)
        self._index, self._real = index.clamp(max=self._rows - 1), index < self._rows

    def of_points(self, points: Tensor) -> Tensor:
        return points.index_select(1, self._index)

    def of_weights(self, weights: Tensor) -> Tensor:
        return self.of_points(weights).mul_(self._real)

    def join(self, own_rows: Tensor, dim: int = 1) -> Tensor:
        return torch.cat(all_gather(own_rows, self.group), dim).narrow(dim, 0, self._rows).clone()

    def add(self, own: Tensor) -> Tensor:
        whole = own.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(whole, group=self.group)
        return whole

    def add_draws(self, columns: Tensor, costs: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
        return self.add(columns * own), self.add(costs * own)


class _Rows(Kernel):
    """Each rank reduces its own rows, into an exchange of its own."""

    def __init__(self, pairs: Pairs, share: _Share, exchange: Exchange, dtype: torch.dtype):
        def own_rows(whole: Tensor) -> Tensor:
            return whole.new_zeros(*whole.shape[:-1], share.length)

        self._share, self._whole = share, exchange
        self._part = exchange._replace(
            row=own_rows(exchange.row),
            row_mass=own_rows(exchange.row_mass),
            row_sums=own_rows(exchange.row_sums),
            lengths=own_rows(exchange.lengths),
            column_sums=torch.zeros_like(exchange.column_sums),
        )
        self.own = pairs.kernel(self._part, dtype)
        self.approximates, self.synchronous = self.own.approximates, self.own.synchronous

    @property
    def T(self) -> Kernel:
        return _Columns(self, self._share)

    def serve(self, requests: int) -> None:
        share, whole, part = self._share, self._whole, self._part
        part.row_mass.copy_(share.of_weights(whole.row_mass))
        self.own.serve(requests)
        if requests & ANCHOR:
            whole.row.copy_(share.join(part.row))
        if requests & SWEEP:
            whole.row_sums.copy_(share.join(part.row_sums))
            whole.column_sums.copy_(share.add(part.column_sums))
        if requests & MEASURE:
            whole.lengths.copy_(share.join(part.lengths, 2))

    def lengths(self, v: Tensor, bands: Band) -> Tensor:
        return self._share.join(self.own.lengths(v, bands), 2)

    def draw(self, v: Tensor, band: Band, rows: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
        rows = rows - self._share.start
        own_rows = rows.clamp(0, self._share.length - 1)
        return self._share.add_draws(*self.own.draw(v, band, own_rows, levels), rows == own_rows)

    def apply(self, v: Tensor, features: Tensor) -> Tensor:
        return self._share.join(self.own.apply(v, features))

    def directions(self, v: Tensor) -> Tensor:
        return self._share.join(self.own.directions(v))


class _Columns(Kernel):
    """Each rank has a part of every sum."""

    def __init__(self, rows: _Rows, share: _Share):
        self._rows, self._own, self._share = rows, rows.own.T, share

    @property
    def T(self) -> Kernel:
        return self._rows

    def serve(self, requests: int) -> None:
        self._rows.serve(requests)

    def lengths(self, v: Tensor, bands: Band) -> Tensor:
        return self._share.add(self._own.lengths(self._share.of_weights(v), bands))

    def draw(self, v: Tensor, band: Band, rows: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
        # A level first picks a rank by its part of the sum, and what is left of it picks there.
        share, rank, own_v = self._share, self._share.group.rank(), self._share.of_weights(v)
        own_sums = self._own.lengths(own_v, band)[:, 0].gather(1, rows)
        parts = torch.stack(all_gather(own_sums, share.group))
        ends = parts.cumsum(0)
        targets = levels * ends[-1]
        own_levels = divide(targets - ends[rank] + parts[rank], parts[rank]).clamp_(0, 1 - 1e-9)
        columns, costs = self._own.draw(own_v, band, rows, own_levels)
        return share.add_draws(columns + share.start, costs, (ends <= targets).sum(0) == rank)

    def apply(self, v: Tensor, features: Tensor) -> Tensor:
        share = self._share
        return share.add(self._own.apply(share.of_weights(v), share.of_points(features)))

    def directions(self, v: Tensor) -> Tensor:
        return self._share.add(self._own.directions(self._share.of_weights(v)))


class ShardedPairs(Pairs):
    def __init__(
        self,
        pairs: Callable[[Tensor, Tensor, Cost], Pairs],
        group: dist.ProcessGroup,
        x: Tensor,
        y: Tensor,
        cost: Cost,
    ):
        super().__init__(x, y, cost)
        self._share = _Share(x, group)
        self._own = pairs(self._share.of_points(x), y, cost)

    def kernel(self, exchange: Exchange, dtype: torch.dtype) -> Kernel:
        return _Rows(self._own, self._share, exchange, dtype)

    def log_sum(self, h: Tensor) -> Tensor:
        return self._share.join(self._own.log_sum(h))

    def mean(self, h: Tensor, values: Tensor) -> Tensor:
        return self._share.join(self._own.mean(h, values))


def sharded(backend: Backend, group: dist.ProcessGroup) -> Backend:
    whole = backend.segment_mean

    def segment_mean(probes: Tensor, points: Tensor, h: Tensor, segments: Segments) -> Tensor:
        assert whole is not None
        share = _Share(probes, group)
        return share.join(whole(share.of_points(probes), points, h, segments))

    pairs = partial(ShardedPairs, backend.pairs, group)
    return Backend(pairs, backend.triton, whole and segment_mean)
