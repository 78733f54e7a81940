"""What a back end offers: reductions over all pairs of points of two clouds, and nothing else."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compiled import helper
from .._long_jobs import refuse_too_many_pairs

LOG2_E = math.log2(math.e)
# Kernel entries stop at 2 to this power. No sum is then zero, and no product with a scaling is
# subnormal, which is many times slower on a CPU.
LOG2_FLOOR = {torch.float32: -80.0, torch.float64: -600.0}
# The most that a back end keeps of the pairs. Beyond it, each reduction computes them anew.
CACHE_BYTES = 2**31

DISTANCE, SQUARE, RAMP = range(3)
# What a problem can ask of `Kernel.serve`. With APPROXIMATE, three digits of a sweep will do.
ANCHOR, SWEEP, MEASURE, APPROXIMATE = 1, 2, 4, 8
ANY_REQUEST = ANCHOR | SWEEP | MEASURE
MEASURED_BANDS = 4


class Cost(NamedTuple):
    """C(x, y) is |x - y|, or |x - y|^2 / 2, or the ramp sum_k slope max(|x_k - y_k| - flat, 0)."""

    kind: int
    slope: float = 0.0
    flat: float = 0.0


class Band(NamedTuple):
    """A stretch of each segment. A segment of cost C has clamp(C - start, 0, width) in it."""

    start: Tensor  # (B, 1), or a column for each of several bands
    width: Tensor


class Exchange(NamedTuple):
    """Where the solver and a kernel leave their numbers for each other, so that neither waits.

    The kernel is K_ij = exp(row_i + column_j - rate C_ij).
    """

    request: Tensor  # (B, 1), int32: bits other than the requests' are the solver's own
    rate: Tensor  # (B, 1)
    column: Tensor  # (B, M)
    row: Tensor  # (B, N): ANCHOR sets it, to make the largest entry of each row 1
    scaling: Tensor  # (B, M)
    row_mass: Tensor  # (B, N)
    power: Tensor  # (B, 1)
    row_sums: Tensor  # (B, N): SWEEP sets it to K scaling,
    column_sums: Tensor  # (B, M): and this to K^T (row_mass row_sums^power)
    bands: Band  # (B, MEASURED_BANDS)
    lengths: Tensor  # (B, MEASURED_BANDS, N): MEASURE sets it to `Kernel.lengths(scaling, bands)`


def new_exchange(like: Tensor, rows: int, columns: int) -> Exchange:
    problems, bands = len(like), MEASURED_BANDS
    sizes = 1, columns, rows, columns, rows, 1, rows, columns, bands, bands, bands * rows
    memory = like.new_zeros(problems * sum(sizes), dtype=torch.float64)
    parts = memory.split_with_sizes([problems * size for size in sizes])
    *vectors, start, width, lengths = (part.view(problems, -1) for part in parts)
    request = like.new_zeros((problems, 1), dtype=torch.int32)
    return Exchange(request, *vectors, Band(start, width), lengths.view(problems, bands, rows))  # type: ignore[call-arg, arg-type]


@helper
def log_kernel(row: Any, column: Any, rate: Any, costs: Any) -> Any:
    """The kernel's exponent, on any back end's kind of numbers.

    The transpose must round alike, or no scaling could meet both marginals.
    """
    return (row + column) - rate * costs


def fits_cache(x: Tensor, y: Tensor, bytes_per_pair: int) -> bool:
    return x.shape[0] * x.shape[1] * y.shape[1] * bytes_per_pair <= CACHE_BYTES


class Segments(NamedTuple):
    """Particles on segments between the points of one cloud."""

    ends: Tensor  # (B, P, 2): the points where each segment starts and stops, through the batch
    fractions: Tensor  # (B, P): how far along it the particle is, in the points' dtype
    lengths: Tensor  # (B, P)


class Kernel(ABC):
    """The kernel that an `Exchange` describes, as of its last ANCHOR. Scalings `v` are (B, M)."""

    # The argument with which a program can call `cpu.serve`, or its twin, with no Python between.
    compiled: Any = None
    # Whether it takes up APPROXIMATE, whether it spends nothing on what no problem has asked for,
    # and whether each reduction waits for its device anyway.
    approximates = skips_idle = synchronous = False

    @abstractmethod
    def serve(self, requests: int) -> None:
        """Answer at least these kinds of request, for the problems that make them."""

    @property
    @abstractmethod
    def T(self) -> Kernel:
        """The same kernel, seen from the other cloud. It serves no requests."""

    @abstractmethod
    def lengths(self, v: Tensor, bands: Band) -> Tensor:
        """Return sum_j K_ij v_j C_ij, counting only what lies in each band: (B, bands, N)."""

    @abstractmethod
    def draw(self, v: Tensor, band: Band, rows: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
        """For each of the sorted `rows` (B, P), return a column and its cost.

        It is the column at which the terms of `lengths` add up to the share `levels` of their sum.
        """

    @abstractmethod
    def apply(self, v: Tensor, features: Tensor) -> Tensor:
        """Return sum_j K_ij v_j features_j."""

    @abstractmethod
    def directions(self, v: Tensor) -> Tensor:
        """Return sum_j K_ij v_j dC_ij / dx_i, to which coincident points add nothing."""


class Pairs(ABC):
    """Two clouds, x (B, N, D) and y (B, M, D), and the cost between their points."""

    def __init__(self, x: Tensor, y: Tensor, cost: Cost):
        refuse_too_many_pairs(x.shape[0] * x.shape[1] * y.shape[1])
        self.x, self.y, self.cost = x, y, cost

    @abstractmethod
    def kernel(self, exchange: Exchange, dtype: torch.dtype) -> Kernel: ...

    @abstractmethod
    def log_sum(self, h: Tensor) -> Tensor:
        """Return log sum_j exp(h_j - C_ij), for a finite `h` (B, M). All has the clouds' dtype."""

    @abstractmethod
    def mean(self, h: Tensor, values: Tensor) -> Tensor:
        """Return the mean of `values` (B, M, F) with those terms as weights."""


class Backend(NamedTuple):
    pairs: Callable[[Tensor, Tensor, Cost], Pairs]
    # Whether Triton runs the programs. If not, numba does, and all but the pairs is on the host,
    # where reading a tensor waits for nothing.
    triton: bool
    # For Gaussian noise, a quicker way than `Pairs.mean` to the mean direction of particles:
    # segment_mean(probes, points, h, segments).
    segment_mean: Callable[[Tensor, Tensor, Tensor, Segments], Tensor] | None = None
