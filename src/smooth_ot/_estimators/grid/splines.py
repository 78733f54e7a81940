"""Carrying weights from points to a grid's nodes and fields back, by a B-spline, in linear time.

A node is the centre of a cell. A point's place is its position in cells, with node i at i. Its
stencil is the ORDER nodes along each axis that its spline covers. Places and masses are float64,
because the deposits of two nearly equal clouds cancel in all but their last digits.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..._compiled import parts_for, program
from ..._compiled.primitives import Pointer
from .loops import ORDER, sample_field, spread_weights

# A point must be more than this many cells from the box's walls, for its stencil to fit.
STENCIL_RADIUS = (ORDER - 1) / 2
# On a GPU: the points of one task, which are a few blocks.
POINTS_PER_TASK = 256


class Grid(NamedTuple):
    """One box of cells for each problem. A field is (B, cells), with the last axis fastest."""

    sizes: Tensor  # (B, D), int64: the cells along each axis
    cells: int  # the most cells in one box
    side: int  # the most cells along one axis
    triton: bool


class _Stencils(NamedTuple):
    field: Pointer
    places: Pointer
    table: Pointer  # the spline's coefficients, from `_polynomials`
    sizes: Pointer
    dim: int
    cells: int


def deposit(grid: Grid, places: Tensor, weights: Tensor) -> Tensor:
    """Return the field of masses for points at `places` (B, n, D), with `weights` (B, n)."""
    problems, count = weights.shape
    if grid.triton:  # additions are atomic, so a problem's tasks share one field
        fields, tasks_per_field = 1, -(-count // POINTS_PER_TASK)
    else:  # each thread needs a field of its own, which pays only if points outnumber cells
        fields, tasks_per_field = parts_for(problems, count) if count > grid.cells else 1, 1
    if fields > 1:
        grid = grid._replace(sizes=grid.sizes.repeat_interleave(fields, 0))
    masses, parts = weights.new_zeros(problems * fields, grid.cells), fields * tasks_per_field
    stencils, work = _stencils(grid, masses, places), count * ORDER ** places.shape[2]
    tasks, weights = problems * parts, weights.contiguous()
    _deposit(grid.triton, tasks, work, stencils, parts, tasks_per_field, count, weights)
    return masses.view(problems, fields, -1).sum(1) if fields > 1 else masses


def interpolate(grid: Grid, field: Tensor, places: Tensor) -> Tensor:
    """Return the field's values (B, n) at `places`. This is the transpose of `deposit`."""
    return _interpolate(grid, field, places, -1, 1)[..., 0]


def differentiate(grid: Grid, field: Tensor, places: Tensor) -> Tensor:
    """Return the gradient (B, n, D) of what `interpolate` returns."""
    return _interpolate(grid, field, places, 0, places.shape[2])


def _interpolate(grid: Grid, field: Tensor, places: Tensor, axis: int, axes: int) -> Tensor:
    problems, count, dim = places.shape
    out = field.new_empty(problems, count, axes)
    parts = -(-count // POINTS_PER_TASK) if grid.triton else parts_for(problems, count)
    stencils, work = _stencils(grid, field, places), count * ORDER**dim
    _sample(grid.triton, problems * parts, work, stencils, parts, count, axis, axes, out)
    return out


def _stencils(grid: Grid, field: Tensor, places: Tensor) -> _Stencils:
    table, dim = _polynomials(field.dtype, field.device), places.shape[2]
    return _Stencils(field, places.contiguous(), table, grid.sizes, dim, grid.cells)


@program
def _deposit(
    task: int, stencils: _Stencils, parts: int, tasks_per_field: int, count: int, weights: Pointer
) -> None:
    first, stop = task * count // parts, (task + 1) * count // parts
    spread_weights(stencils, task // tasks_per_field, first, stop, weights)


@program
def _sample(
    task: int, stencils: _Stencils, parts: int, count: int, axis: int, axes: int, out: Pointer
) -> None:
    first, stop = task * count // parts, (task + 1) * count // parts
    sample_field(stencils, task // parts, first, stop, axis, (out, axes))


@cache
def _polynomials(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return (2, power, node): each node's share and its derivative, highest power first.

    They are polynomials in t, the fractional part of the place. The B-spline of order p is
    the sum over j of (−1)^j C(p, j) max(s − j, 0)^(p − 1) / (p − 1)!, here at s = t + p − 1 − node.
    """
    degree = ORDER - 1

    def coefficient(power: int, node: int) -> float:
        terms = (
            (-1) ** j * math.comb(ORDER, j) * (degree - node - j) ** (degree - power)
            for j in range(ORDER - node)
        )
        return float(math.comb(degree, power) * sum(terms) / math.factorial(degree))

    powers, nodes = range(degree, -1, -1), range(ORDER)
    values = [[coefficient(power, node) for node in nodes] for power in powers]
    slopes = [[power * c for c in row] for power, row in zip(powers, values, strict=True)]
    table = torch.tensor([values, [slopes[-1], *slopes[:-1]]], dtype=dtype, device="cpu")
    return table.to(device, non_blocking=True)
