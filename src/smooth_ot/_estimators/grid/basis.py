"""The cosine basis of each box, as one small matrix for each axis and operation.

On an axis of n cells, wave k has the frequency ω = πk/n, and is cos(ω(i + ½)) at cell i. Its
slope vanishes at the walls, so no mass flows through them. A wave's gain is the factor by which
smoothing multiplies it.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..._compiled import helper, program
from ..._compiled.primitives import (
    BLOCK,
    Pointer,
    Values,
    block,
    exp,
    gather,
    indices,
    log,
    read,
    real,
    scatter,
    sqrt,
    where,
)
from .loops import ORDER, cosine, to_float32
from .splines import Grid

# The kinds of matrix. Each is followed by its transpose, which for the first is its inverse.
TO_WAVES, FROM_WAVES = 0, 1
SMOOTH_TO_WAVES, SMOOTH_FROM_WAVES = 2, 3  # also multiply each wave by its gain
MINUS_DERIVATIVE, DIVERGENCE = 4, 5  # minus the derivative of a sum of waves, and its adjoint
NUM_KINDS = 6
PI = math.pi
# Waves with less gain are dropped, as their products would be subnormal numbers, which are slow.
MIN_GAIN = 1e-7
# The last waves fade as 1 − (k/n)^TAPER_POWER. An abrupt end would ring through the whole box.
TAPER_POWER = 16


def matrices(grid: Grid, widths: Tensor) -> Tensor:
    """Return (B, D, NUM_KINDS, side²), each matrix packed by its own axis's size.

    A wave's gain adds Gaussian noise of the width `widths` (B, 1), in cells, and undoes the
    blur of the B-spline that deposited the points.
    """
    problems, dim = grid.sizes.shape
    out = widths.new_empty(problems, dim, NUM_KINDS, grid.side**2, dtype=torch.float32)
    tables = widths.new_empty(problems, dim, 7 * grid.side)
    shape = dim, grid.side
    _fill_matrices(
        grid.triton, problems * dim, grid.side**2, grid.sizes, shape, widths, tables, out
    )
    return out


@program
def _fill_matrices(
    task: int, sizes: Pointer, shape: Any, widths: Pointer, tables: Pointer, out: Pointer
) -> None:
    """Fill the matrices of one axis of one problem. `tables` is scratch space."""
    dim, side = shape
    size, width = read(sizes, task), read(widths, task // dim)
    step = real(PI) / (2 * size)
    # The matrices repeat few numbers: 4n cosines, 2n cotangents and n gains.
    cosines = 7 * side * task
    cotangents, gains = cosines + 4 * side, cosines + 6 * side
    for start in range(0, 4 * size, BLOCK):
        m = indices(start)
        scatter(tables, cosines + m, block(0, 4 * size, start), cosine(step * m))
    for start in range(0, 2 * size, BLOCK):
        j, m = block(0, 2 * size, start), indices(start)
        cotangent = gather(tables, cosines + m, j) / _sine(tables, cosines, size, m, j)
        scatter(tables, cotangents + m, j, where(m > 0, (2 * (m % 2) - 1) * step * cotangent, 0.0))
    for start in range(0, size, BLOCK):
        j, k = block(0, size, start), indices(start)
        half = step * k
        sinc = where(k > 0, _sine(tables, cosines, size, k, j) / half, 1.0)
        gain = exp(-2 * half * half * width * width - ORDER * log(sinc))
        gain *= where(k > 0, 1 - exp(TAPER_POWER * log(real(k) / size)), 1.0)
        scatter(tables, gains + k, j, where(gain > MIN_GAIN, gain, 0.0))

    area = side * side
    for start in range(0, size * size, BLOCK):
        j = block(0, size * size, start)
        row, column = indices(start) // size, indices(start) % size
        wave = gather(tables, cosines + row * (2 * column + 1) % (4 * size), j)
        wave *= sqrt(real(where(row > 0, 2, 1)) / size)
        # The sum over k of ω sin(ω(row + ½)) cos(ω(column + ½)) 2/n, in closed form.
        descent = gather(tables, cotangents + row + column + 1, j)
        descent += gather(tables, cotangents + (row - column + 2 * size) % (2 * size), j)
        smooth = wave * gather(tables, gains + row, j)
        places = NUM_KINDS * area * task, area, row * size + column, column * size + row
        _store_with_transpose(out, places, TO_WAVES, j, wave)
        _store_with_transpose(out, places, SMOOTH_TO_WAVES, j, smooth)
        _store_with_transpose(out, places, MINUS_DERIVATIVE, j, descent)


@helper
def _sine(tables: Pointer, cosines: int, size: int, m: Values, j: Any) -> Values:
    return gather(tables, cosines + (m + 3 * size) % (4 * size), j)


@helper
def _store_with_transpose(out: Pointer, places: Any, kind: int, j: Any, entries: Values) -> None:
    first, area, entry, transposed = places
    scatter(out, first + kind * area + entry, j, to_float32(entries))
    scatter(out, first + (kind + 1) * area + transposed, j, to_float32(entries))
