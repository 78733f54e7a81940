"""Any back end, with the rows of the pairwise work shared among the ranks of a process group.

Every rank holds both whole clouds and gets every whole result, which takes linear memory. So the
solver and the estimators run alike on all ranks, and know nothing of them.
"""

from __future__ import annotations

import math

import torch
import torch.distributed as dist
from torch import Tensor

from .._tensors import divide, take
from .protocol import Backend, Band, Kernel, Segments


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
        self._index, self._real = index.clamp(max=self._rows - 1), (index < self._rows)[:, None]

    def of_points(self, points: Tensor) -> Tensor:
        return points[:, self._index]

    def of_scalings(self, scalings: Tensor) -> Tensor:
        return scalings[:, self._index] * self._real

    def join(self, own_rows: Tensor) -> Tensor:
        return torch.cat(all_gather(own_rows, self.group), 1)[:, : self._rows]

    def add(self, own: Tensor) -> Tensor:
        own = own.contiguous()
        dist.all_reduce(own, group=self.group)
        return own


class _Rows:
    """Each rank reduces its own rows."""

    def __init__(self, own: Kernel, share: _Share):
        self._own, self._share = own, share

    @property
    def T(self) -> Kernel:
        return _Columns(self._own.T, self._share)

    def apply(self, v: Tensor) -> Tensor:
        return self._share.join(self._own.apply(v))

    def lengths(self, v: Tensor, band: Band | None = None) -> Tensor:
        return self._share.join(self._own.lengths(v, band))

    def directions(self, v: Tensor) -> Tensor:
        return self._share.join(self._own.directions(v))

    def draw(self, v: Tensor, band: Band, rows: Tensor, levels: Tensor) -> Tensor:
        rows = rows - self._share.start
        own_rows = rows.clamp(0, self._share.length - 1)
        return self._share.add(self._own.draw(v, band, own_rows, levels) * (rows == own_rows))


class _Columns:
    """Each rank has a part of every sum."""

    def __init__(self, own: Kernel, share: _Share):
        self._own, self._share = own, share

    @property
    def T(self) -> Kernel:
        return _Rows(self._own.T, self._share)

    def apply(self, v: Tensor) -> Tensor:
        return self._share.add(self._own.apply(self._share.of_scalings(v)))

    def lengths(self, v: Tensor, band: Band | None = None) -> Tensor:
        return self._share.add(self._own.lengths(self._share.of_scalings(v), band))

    def directions(self, v: Tensor) -> Tensor:
        return self._share.add(self._own.directions(self._share.of_scalings(v)))

    def draw(self, v: Tensor, band: Band, rows: Tensor, levels: Tensor) -> Tensor:
        # A level first picks a rank by its part of the sum, and what is left of it picks there.
        share, rank, own_v = self._share, self._share.group.rank(), self._share.of_scalings(v)
        sums = all_gather(self._own.lengths(own_v, band), share.group)
        parts = take(torch.cat(sums, -1), rows).double()
        ends = parts.cumsum(-1)
        targets = levels * ends[..., -1:]
        chosen = (ends <= targets).sum(-1, keepdim=True) == rank
        own_part, own_end = parts[..., rank, None], ends[..., rank, None]
        own_levels = divide(targets - own_end + own_part, own_part).clamp(0, 1 - 1e-9)
        return share.add((self._own.draw(own_v, band, rows, own_levels) + share.start) * chosen)


class ShardedPairs:
    def __init__(self, backend: Backend, group: dist.ProcessGroup, x: Tensor, y: Tensor):
        self._share = _Share(x, group)
        self._own = backend(self._share.of_points(x), y)

    def kernel(self, h: Tensor, eps: Tensor, dtype: torch.dtype) -> tuple[Kernel, Tensor]:
        kernel, shift = self._own.kernel(h, eps, dtype)
        return _Rows(kernel, self._share), self._share.join(shift)

    def gaussian_log_sum(self, h: Tensor) -> Tensor:
        return self._share.join(self._own.gaussian_log_sum(h))

    def gaussian_mean(self, h: Tensor, values: Tensor) -> Tensor:
        return self._share.join(self._own.gaussian_mean(h, values))

    def segment_mean(self, h: Tensor, segments: Segments) -> Tensor:
        return self._share.join(self._own.segment_mean(h, segments))
