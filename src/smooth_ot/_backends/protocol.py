"""What a back end offers: reductions over all pairs of points of two clouds, and nothing else."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .._tensors import take

# Kernel entries stop at 2 to this power. No sum is then zero, and no product with a scaling is
# subnormal, which is many times slower on a CPU.
LOG2_FLOOR = {torch.float32: -80.0, torch.float64: -600.0}


class Band(NamedTuple):
    """A stretch of each segment. A segment of length C has clamp(C - start, 0, width) in it."""

    start: Tensor  # (B, 1, 1)
    width: Tensor  # (B, 1, 1)


class Segments(NamedTuple):
    """Particles on segments between the points of one cloud."""

    ends: Tensor  # (B, P, 2): the points where each segment starts and ends
    fractions: Tensor  # (B, P, 1): how far along it the particle is
    lengths: Tensor  # (B, P, 1)

    def positions(self, points: Tensor, picked: Tensor) -> Tensor:
        starts, ends = take(self.ends, picked).split(1, -1)
        return take(points, starts).lerp_(take(points, ends), take(self.fractions, picked))


class Kernel(Protocol):
    """K_ij = exp(h_j - C_ij / eps - shift_i), where C_ij = |x_i - y_j|.

    Scalings `v` are (B, M, 1), in the kernel's dtype.
    """

    @property
    def T(self) -> Kernel:
        """The same kernel, seen from the other cloud."""

    def apply(self, v: Tensor) -> Tensor:
        """Return sum_j K_ij v_j. Here `v` may have any number of columns."""

    def lengths(self, v: Tensor, band: Band | None = None) -> Tensor:
        """Return sum_j K_ij v_j C_ij, counting only what lies in `band`."""

    def directions(self, v: Tensor) -> Tensor:
        """Return sum_j K_ij v_j (x_i - y_j) / C_ij, to which coincident points add nothing."""

    def draw(self, v: Tensor, band: Band, rows: Tensor, levels: Tensor) -> Tensor:
        """For each of the sorted `rows` (B, P, 1), pick a column by its term in `lengths`.

        It is the column at which the terms add up to the share `levels` (B, P, 1) of their sum.
        """


class Pairs(Protocol):
    """Two clouds, x (B, N, D) and y (B, M, D), and whatever the back end caches about them."""

    def kernel(self, h: Tensor, eps: Tensor, dtype: torch.dtype) -> tuple[Kernel, Tensor]:
        """Return a kernel, and the shift that makes the largest entry of each row 1.

        It may take over the memory of the kernel before it.
        """

    def gaussian_log_sum(self, h: Tensor) -> Tensor:
        """Return log sum_j exp(h_j - C_ij^2 / 2), in the clouds' dtype, for a finite `h`."""

    def gaussian_mean(self, h: Tensor, values: Tensor) -> Tensor:
        """Return sum_j softmax_j(h_j - C_ij^2 / 2) values_j, likewise."""

    def segment_mean(self, h: Tensor, segments: Segments) -> Tensor:
        """Return `gaussian_mean` of their unit directions, over particles on segments of y."""


Backend = Callable[[Tensor, Tensor], Pairs]
