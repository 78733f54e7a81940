"""A transport problem, and the sizes that the solver measures its progress by."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .._backends.protocol import DISTANCE, Backend, Cost, Pairs
from .._compiled import program
from .._compiled.primitives import (
    BLOCK,
    Pointer,
    absolute,
    block,
    gather,
    indices,
    largest,
    load,
    maximum,
    minimum,
    read,
    real,
    running_total,
    store,
    total,
    where,
    write,
)
from .._sampling import OFFSET, median, row_total, search
from .._tensors import norms, take, weighted_sum, zeros

ORIGIN_SAMPLE = 64


class Scales(NamedTuple):
    """(B, 1). Distances are from the problem's origin, and are lengths whatever the cost."""

    mass: Tensor  # the mean of the two clouds'
    radius: Tensor  # the mean distance, or 1 where all points are at the origin
    extent: Tensor  # the largest
    resolution: Tensor  # the cost below which the clouds count as equal
    least_cost: Tensor  # a lower bound on W1, from the means and the mean distances


class _Centred(NamedTuple):
    points: Tensor
    origin: Tensor
    weights: Tensor
    signed_weights: Tensor


@dataclass
class Transport:
    """Move the weights a on the points x to the weights b on the points y.

    All is finite, and no square of a coordinate overflows. A point of weight zero lies on one that
    has weight. Without `reach`, the weights sum to 1.
    """

    x: Tensor  # (B, N, D)
    y: Tensor  # (B, M, D)
    a: Tensor  # (B, N)
    b: Tensor  # (B, M)
    reach: Tensor | None  # (B, 1)
    backend: Backend
    dtype: torch.dtype  # the least precision for the pairwise work
    cost: Cost = Cost(DISTANCE)  # noqa: RUF009
    y_reach: Tensor | None = None  # if it differs from that of x. Either may be inf.

    def reach_of(self, of_y: bool) -> Tensor | None:
        return self.y_reach if of_y and self.y_reach is not None else self.reach

    @property
    def origin(self) -> Tensor:
        """A point (B, 1, D) near the mean, which itself can be far from every point."""
        return self._centred.origin

    @property
    def weights(self) -> Tensor:
        """a and then b."""
        return self._centred.weights

    @property
    def signed_weights(self) -> Tensor:
        """a and then -b."""
        return self._centred.signed_weights

    @property
    def scales(self) -> Scales:
        return self._measured[0]

    @property
    def y_distances(self) -> Tensor:
        return self._measured[1]

    @cached_property
    def pairs(self) -> Pairs:
        return self.backend.pairs(self.x, self.y, self.cost)

    def centred(self, dtype: torch.dtype) -> Tensor:
        """Return x and then y, around the origin."""
        points = self._centred.points
        if points.dtype.itemsize >= dtype.itemsize:
            return points.to(dtype)
        return torch.cat([self.x, self.y], 1).to(dtype).sub_(self.origin)

    def mean_gap(self, dtype: torch.dtype) -> Tensor:
        """Return the mean of x less that of y, (B, 1, D)."""
        return weighted_sum(self.centred(dtype), self.signed_weights)

    @cached_property
    def _centred(self) -> _Centred:
        points, weights = torch.cat([self.x, self.y], 1), torch.cat([self.a, self.b], 1)
        (problems, size), n = weights.shape, self.a.shape[1]
        signed, ends = torch.empty_like(weights), torch.empty_like(weights)
        picked = weights.new_empty((problems, ORIGIN_SAMPLE), dtype=torch.int64)
        _sample_by_weight(
            self.backend.triton, problems, size, n, size, weights, signed, ends, picked
        )
        sample = take(points, picked)
        nearest = norms(sample - sample.mean(1, keepdim=True)).argmin(1, keepdim=True)
        origin = take(points, picked.gather(1, nearest))
        return _Centred(points.sub_(origin), origin, weights, signed)

    @cached_property
    def _measured(self) -> tuple[Scales, Tensor]:
        (problems, size), n = self.weights.shape, self.a.shape[1]
        scales, y_distances = zeros(Scales, self.a, 1), torch.empty_like(self.b)
        points = self._centred.points
        distances, gap = norms(points), norms(self.mean_gap(points.dtype))
        reach = torch.full_like(scales.mass, torch.inf) if self.reach is None else self.reach
        inputs = self.signed_weights, distances, gap, reach
        _measure_scales(self.backend.triton, problems, size, n, size, *inputs, scales, y_distances)
        return scales, y_distances


@program
def _sample_by_weight(
    problem: int, n: int, size: int, weights: Pointer, signed: Pointer, ends: Pointer, out: Pointer
) -> None:
    """Pick points by weight, and as many from each cloud even if their masses differ."""
    whole, x_mass, passed = row_total(weights, problem, size), real(0), real(0)
    for start in range(0, size, BLOCK):
        j = block(problem, size, start)
        weight, in_x = load(weights, j), indices(start) < n
        store(signed, j, where(in_x, weight, -weight))
        x_mass += total(where(in_x, weight, 0.0), j)
    y_mass = maximum(whole - x_mass, 1e-12 * whole)
    for start in range(0, size, BLOCK):
        j = block(problem, size, start)
        shares = load(weights, j) / where(indices(start) < n, x_mass, y_mass)
        store(ends, j, passed + running_total(shares, j))
        passed += total(shares, j)
    for start in range(0, ORIGIN_SAMPLE, BLOCK):
        j = block(problem, ORIGIN_SAMPLE, start)
        levels = (real(indices(start)) + OFFSET) * (passed / ORIGIN_SAMPLE)
        store(out, j, search(ends, problem, size, levels, start, j))


@program
def _measure_scales(
    problem: int,
    n: int,
    size: int,
    signed: Pointer,
    distances: Pointer,
    mean_gap: Pointer,
    reach: Pointer,
    scales: Scales,
    y_distances: Pointer,
) -> None:
    whole, moment, radial_gap, extent = real(0), real(0), real(0), real(0)
    for start in range(0, size, BLOCK):
        j = block(problem, size, start)
        weight, distance = load(signed, j), real(load(distances, j))
        whole += total(absolute(weight), j)
        moment += total(absolute(weight) * distance, j)
        radial_gap += total(weight * distance, j)
        extent = maximum(extent, largest(distance, j))
    for start in range(0, size - n, BLOCK):
        j = block(problem, size - n, start)
        store(y_distances, j, gather(distances, problem * size + n + indices(start), j))
    radius = where(moment > 0, moment / whole, 1.0)
    # An outlier must not raise the resolution, so it follows the median.
    typical = minimum(median(distances, signed, problem, size, extent, 6), read(reach, problem))
    write(scales.mass, problem, whole / 2)
    write(scales.radius, problem, radius)
    write(scales.extent, problem, extent)
    write(scales.resolution, problem, whole / 2 * (1e-8 * typical + 1e-14 * radius))
    write(scales.least_cost, problem, maximum(real(read(mean_gap, problem)), absolute(radial_gap)))
