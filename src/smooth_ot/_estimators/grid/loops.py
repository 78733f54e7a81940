"""The grid's own primitives, as numba compiles them. `blocks.py` has the same names for Triton."""

import math
from typing import Any

import numpy as np

from ..._compiled import helper
from ..._compiled.primitives import Pointer, Values
from .vectors import LANES, load, multiply_add, repeat, store, total

TRITON_TWIN = "smooth_ot._estimators.grid.blocks"
# The nodes that a point reaches along each axis: the order of the B-spline, and one vector.
ORDER = LANES


@helper
def single(values: Values) -> Values:
    return np.float32(values)


@helper
def cosine(values: Values) -> Values:
    return math.cos(values)


@helper
def apply_along(
    fields: Pointer, target: int, source: int, matrices: Pointer, fibres: Any, add: bool
) -> None:
    """Multiply fibres of the field at `source` by a matrix. Write them to `target`, or add them.

    A fibre is a line of cells along one axis. `fibres` holds the axis's size and stride, the first
    fibre, the one after the last, and the places of the matrix and of its transpose.
    """
    size, stride, first, stop, matrix, transpose = fibres
    along_rows = stride == 1
    # The right factor's columns are copied, as their stride may map them to few sets of the cache.
    panel = np.empty(size * LANES, np.float32)
    for column in range(0 if along_rows else first, size if along_rows else stop, LANES):
        if along_rows:  # fibres times the transpose
            left, left_at, rows = fields, source + first * size, stop - first
            right, right_at, step = matrices, transpose + column, size
            out = target + first * size + column
        else:  # the matrix times fibres
            start = column // stride * stride * (size - 1) + column
            left, left_at, rows = matrices, matrix, size
            right, right_at, step = fields, source + start, stride
            out = target + start
        for k in range(size):
            store(panel, k * LANES, load(right, right_at + k * step))
        for row in range(0, rows, 8):
            last = min(7, rows - row - 1)
            sums = _eight_rows(left, left_at + row * size, last, size, panel)
            for index in range(last + 1):
                at, result = out + (row + index) * step, sums[index]
                if add:
                    result = multiply_add(repeat(np.float32(1)), load(fields, at), result)
                store(fields, at, result)


@helper
def _eight_rows(left: Pointer, at: int, last: int, size: int, panel: Any) -> Any:
    """Return 8 rows times the panel. Eight sums hide the latency of the multiplications."""
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = repeat(np.float32(0))
    for k in range(size):
        vector = load(panel, k * LANES)
        s0 = multiply_add(repeat(left[at + k]), vector, s0)
        s1 = multiply_add(repeat(left[at + min(1, last) * size + k]), vector, s1)
        s2 = multiply_add(repeat(left[at + min(2, last) * size + k]), vector, s2)
        s3 = multiply_add(repeat(left[at + min(3, last) * size + k]), vector, s3)
        s4 = multiply_add(repeat(left[at + min(4, last) * size + k]), vector, s4)
        s5 = multiply_add(repeat(left[at + min(5, last) * size + k]), vector, s5)
        s6 = multiply_add(repeat(left[at + min(6, last) * size + k]), vector, s6)
        s7 = multiply_add(repeat(left[at + min(7, last) * size + k]), vector, s7)
    return s0, s1, s2, s3, s4, s5, s6, s7


@helper
def spread(stencils: Any, problem: int, first: int, stop: int, weights: Pointer) -> None:
    """Add the weights of the points from `first` to `stop` to the nodes around them."""
    offsets, shares = _rows(stencils, problem)
    for point in range(first, stop):
        corner, row = _stencil(stencils, problem, point, -1, weights[point], shares)
        for index in range(len(offsets)):
            at = corner + offsets[index]
            masses = multiply_add(repeat(shares[index]), row, load(stencils.field, at))
            store(stencils.field, at, masses)


@helper
def sample(stencils: Any, problem: int, first: int, stop: int, axis: int, out: Any) -> None:
    """Interpolate the field at those points, or its derivative along `axis` if that is not -1.

    `out` holds a pointer, the place in it for the first point, and the step to the next.
    """
    offsets, shares = _rows(stencils, problem)
    target, start, step = out
    for point in range(first, stop):
        corner, row = _stencil(stencils, problem, point, axis, 1.0, shares)
        sums = zero = repeat(0.0)
        for index in range(len(offsets)):
            values = load(stencils.field, corner + offsets[index])
            sums = multiply_add(repeat(shares[index]), values, sums)
        target[start + (point - first) * step] = total(multiply_add(sums, row, zero))


@helper
def _rows(stencils: Any, problem: int) -> Any:
    """Return how far each row of a stencil is from its corner, and room for the rows' shares."""
    offsets = np.empty(1 << 3 * (stencils.dim - 1), np.int64)
    offsets[0], count = 0, 1
    for axis in range(1, stencils.dim):
        size = stencils.sizes[problem * stencils.dim + axis]
        count *= ORDER
        for index in range(count - 1, -1, -1):
            offsets[index] = (offsets[index // ORDER] + index % ORDER) * size
    return offsets, np.empty(len(offsets), np.float64)


@helper
def _stencil(
    stencils: Any, problem: int, point: int, derivative: int, weight: float, shares: Any
) -> Any:
    """Fill in the shares of a point's rows. Return its first node, and the shares within a row."""
    shares[0], count, corner = weight, 1, 0
    row = zero = repeat(0.0)
    for axis in range(stencils.dim):
        if axis > 0:
            for index in range(count - 1, -1, -1):
                store(shares, index * ORDER, multiply_add(repeat(shares[index]), row, zero))
            count *= ORDER
        size = stencils.sizes[problem * stencils.dim + axis]
        place = stencils.places[point * stencils.dim + axis] - (ORDER // 2 - 1)
        node = max(0, min(int(place), size - ORDER))
        corner, row = corner * size + node, zero
        for power in range(ORDER):
            coefficients = load(stencils.table, ((axis == derivative) * ORDER + power) * ORDER)
            row = multiply_add(row, repeat(place - node), coefficients)
    return problem * stencils.cells + corner, row
