"""The grid's inner loops, as numba compiles them. `blocks.py` has the same names for Triton."""

import math
from typing import Any

import numpy as np

from ..._compiled import helper
from ..._compiled.lanes import NARROW, full_narrow, lane, load_narrow, store_narrow, total
from ..._compiled.primitives import Pointer, Values

TRITON_TWIN = "smooth_ot._estimators.grid.blocks"
# The nodes that a point reaches along each axis: the B-spline's order, and one SIMD vector.
ORDER = NARROW


@helper
def to_float32(values: Values) -> Values:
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
    panel = np.empty(size * NARROW, np.float32)
    for column in range(0 if along_rows else first, size if along_rows else stop, NARROW):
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
            store_narrow(panel, k * NARROW, load_narrow(right, right_at + k * step))
        for row in range(0, rows, 8):
            last = min(7, rows - row - 1)
            sums = _eight_rows(left, left_at + row * size, last, size, panel)
            for index in range(last + 1):
                at, result = out + (row + index) * step, sums[index]
                if add:
                    result += load_narrow(fields, at)
                store_narrow(fields, at, result)


@helper
def _eight_rows(left: Pointer, at: int, last: int, size: int, panel: Any) -> Any:
    """Return 8 rows times the panel. Eight sums hide the latency of the multiplications."""
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = full_narrow(left, 0)
    for k in range(size):
        vector = load_narrow(panel, k * NARROW)
        s0 += left[at + k] * vector
        s1 += left[at + min(1, last) * size + k] * vector
        s2 += left[at + min(2, last) * size + k] * vector
        s3 += left[at + min(3, last) * size + k] * vector
        s4 += left[at + min(4, last) * size + k] * vector
        s5 += left[at + min(5, last) * size + k] * vector
        s6 += left[at + min(6, last) * size + k] * vector
        s7 += left[at + min(7, last) * size + k] * vector
    return s0, s1, s2, s3, s4, s5, s6, s7


@helper
def spread_weights(stencils: Any, problem: int, first: int, stop: int, weights: Pointer) -> None:
    """Add the weights of the points from `first` to `stop` to the nodes around them."""
    (offsets, layers, step), field = _layers(stencils, problem), stencils.field
    for point in range(first, stop):
        corner, column, row = _stencil(stencils, problem, point, -1, weights[point], layers)
        for layer in range(len(layers)):
            masses = layers[layer] * row
            for k in range(ORDER):
                at = corner + offsets[layer] + k * step
                store_narrow(field, at, load_narrow(field, at) + lane(column, k) * masses)


@helper
def sample_field(stencils: Any, problem: int, first: int, stop: int, axis: int, out: Any) -> None:
    """Interpolate the field at those points, or its derivatives along the axes from `axis` on.

    `out` holds a pointer, and how many numbers it takes for a point. The axis −1 is the value.
    """
    (offsets, layers, step), field = _layers(stencils, problem), stencils.field
    (target, axes), zero = out, full_narrow(field, 0)
    for point in range(first, stop):
        for index in range(axes):
            corner, column, row = _stencil(stencils, problem, point, axis + index, 1.0, layers)
            sums = zero
            for layer in range(len(layers)):
                plane = zero
                for k in range(ORDER):
                    values = load_narrow(field, corner + offsets[layer] + k * step)
                    plane += lane(column, k) * values
                sums += layers[layer] * plane
            target[point * axes + index] = total(sums * row)


@helper
def _layers(stencils: Any, problem: int) -> Any:
    """A stencil is layers of 8 by 8 nodes. Return their offsets, room for their shares, and the
    step between a layer's rows. On a line, all rows are the same one.
    """
    dim, sizes = stencils.dim, stencils.sizes
    offsets, count = np.empty(1 << 3 * max(dim - 2, 0), np.int64), 1
    offsets[0], step = 0, sizes[problem * dim + dim - 1] * (dim > 1)
    for axis in range(1, dim - 1):
        count *= ORDER
        size = sizes[problem * dim + axis] * (step if axis == dim - 2 else 1)
        for index in range(count - 1, -1, -1):
            offsets[index] = (offsets[index // ORDER] + index % ORDER) * size
    return offsets, np.full(len(offsets), stencils.table[0]), step


@helper
def _stencil(
    stencils: Any, problem: int, point: int, derivative: int, weight: float, layers: Any
) -> Any:
    """Fill in a point's layers. Return its first node, and its last two axes' shares."""
    layers[0], count, corner = weight, 1, 0
    zero = full_narrow(stencils.table, 0)
    column = row = full_narrow(zero, 1 / ORDER)
    for axis in range(stencils.dim):
        if axis > 1:
            for index in range(count - 1, -1, -1):
                store_narrow(layers, index * ORDER, layers[index] * column)
            count *= ORDER
        size = stencils.sizes[problem * stencils.dim + axis]
        place = stencils.places[point * stencils.dim + axis] - (ORDER // 2 - 1)
        node = max(0, min(int(place), size - ORDER))
        corner, column, row = corner * size + node, row, zero
        for power in range(ORDER):
            coefficients = load_narrow(
                stencils.table, ((axis == derivative) * ORDER + power) * ORDER
            )
            row = row * (place - node) + coefficients
    return problem * stencils.cells + corner, column, row
