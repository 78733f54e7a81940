"""The two dense loops that all reductions on a CPU are made of.

A panel is WIDTH points of x, one in each lane, against all points of y: an (M, WIDTH) array. Sums
over y then stay within their lanes. Past the end of x, the lanes repeat its last point.

Distances come from differences and not from inner products, so nothing cancels.
"""

from typing import NamedTuple

import numpy as np
from numba.np.numpy_support import carray

from ..._compiled import helper
from ..._compiled.lanes import WIDTH, Array, absolute, count_above, full, load, maximum, sqrt, store
from ..._compiled.primitives import Pointer
from ..protocol import DISTANCE, RAMP, Cost

CACHE_LINE = 64
# `combine` goes through this many rows of the weights at a time, which then stay in the L1 cache.
ROWS_AT_ONCE = 96
# In many dimensions, most weights vanish. Below this many lanes in a row, they go one by one.
MANY_DIMENSIONS, SPARSE_LANES = 32, 5


@helper
def row_of(tensor: Pointer, row: int, size: int) -> Array:
    """Return one row of a tensor of the shape (rows, size), as an array."""
    rows: Array = carray(tensor, (row + 1, size))
    return rows[row]  # type: ignore[no-any-return]


@helper
def count_panels(points: int) -> int:
    return (points + WIDTH - 1) // WIDTH


@helper
def new_panel(rows: int, like: Array) -> Array:
    """Return scratch memory. A load across two cache lines would take twice as long."""
    memory = np.empty(rows * WIDTH + CACHE_LINE, like.dtype)
    start = (CACHE_LINE - np.intp(memory.ctypes.data % CACHE_LINE)) // like.itemsize
    return memory[start : start + rows * WIDTH].reshape(rows, WIDTH)


class Workspace(NamedTuple):
    packed: Array  # a panel's points, with a row for each coordinate
    sums: Array  # likewise, the features that `combine` adds up
    rows: Array


@helper
def new_workspace(y: Array, features: int) -> Workspace:
    return Workspace(new_panel(y.shape[1], y), new_panel(features, y), np.empty(len(y), np.uintp))


@helper
def in_panel(points: Array, panel: int) -> Array:
    return points[panel * WIDTH : (panel + 1) * WIDTH]


@helper
def pack(points: Array, packed: Array) -> None:
    for axis in range(len(packed)):
        for index in range(WIDTH):
            packed[axis, index] = points[np.uintp(min(index, len(points) - 1)), axis]


@helper
def squared_distances(x: Array, y: Array, out: Array, space: Workspace) -> None:
    """For up to WIDTH points x. Four of y go at a time, so that each load feeds four sums."""
    packed = space.packed
    pack(x, packed)
    for j in range(0, len(y), 4):
        j0, j1, j2, j3 = _four_from(j, len(y) - 1)
        s0 = s1 = s2 = s3 = full(packed, 0)
        for axis in range(len(packed)):
            at = load(packed, axis)
            d0, d1, d2, d3 = at - y[j0, axis], at - y[j1, axis], at - y[j2, axis], at - y[j3, axis]
            s0, s1, s2, s3 = s0 + d0 * d0, s1 + d1 * d1, s2 + d2 * d2, s3 + d3 * d3
        store(out, j0, s0)
        store(out, j1, s1)
        store(out, j2, s2)
        store(out, j3, s3)


@helper
def fill_costs(x: Array, y: Array, cost: Cost, out: Array, space: Workspace) -> None:
    """For up to WIDTH points x."""
    if cost.kind == RAMP:
        pack(x, space.packed)
        for j in range(len(y)):
            excess = full(out, 0)
            for axis in range(y.shape[1]):
                excess += maximum(absolute(load(space.packed, axis) - y[j, axis]) - cost.flat, 0)
            store(out, j, cost.slope * excess)
        return
    squared_distances(x, y, out, space)
    if cost.kind == DISTANCE:
        for j in range(len(out)):
            store(out, j, sqrt(load(out, j)))
    else:
        for j in range(len(out)):
            store(out, j, 0.5 * load(out, j))


@helper
def rounding_share(terms: int, like: Array) -> float:
    """Together, terms under this share of their sum are about as large as its rounding error."""
    return float(128 * np.finfo(like.dtype).eps / terms)


@helper
def combine(
    weights: Array, values: Array, base: Array | None, out: Array, space: Workspace
) -> None:
    """Set out[i] to the sum of weights[j, i] (values[j] - base[i]), for up to WIDTH points i."""
    rows, live, entries = space.rows, 0, 0
    for j in range(len(weights)):
        count = count_above(absolute(load(weights, j)), 0)
        rows[live] = j
        live, entries = live + (count > 0), entries + count
    if out.shape[1] >= MANY_DIMENSIONS and entries < SPARSE_LANES * live:
        _combine_sparse(weights, rows[:live], values, base, out)
        return
    if base is not None:
        pack(base, space.packed)
    _combine_dense(weights, rows[:live], values, base, space)
    for index in range(len(out)):
        for k in range(out.shape[1]):
            out[index, k] = space.sums[k, index]


@helper
def _combine_sparse(
    weights: Array, rows: Array, values: Array, base: Array | None, out: Array
) -> None:
    for index in range(len(out)):
        for k in range(out.shape[1]):
            out[index, k] = 0
    for j in rows:
        for index in range(len(out)):
            weight = weights[j, index]
            if weight:
                for k in range(out.shape[1]):
                    out[index, k] += weight * (
                        values[j, k] if base is None else values[j, k] - base[index, k]
                    )


@helper
def _combine_dense(
    weights: Array, rows: Array, values: Array, base: Array | None, space: Workspace
) -> None:
    sums, packed = space.sums, space.packed
    last, zero = len(sums) - 1, full(sums, 0)
    for k in range(len(sums)):
        store(sums, k, zero)
    for start in range(0, len(rows), ROWS_AT_ONCE):
        for k in range(0, len(sums), 4):
            k0, k1, k2, k3 = _four_from(k, last)
            s0, s1, s2, s3 = load(sums, k0), load(sums, k1), load(sums, k2), load(sums, k3)
            for index in range(np.uintp(start), np.uintp(min(start + ROWS_AT_ONCE, len(rows)))):
                j = rows[index]
                weight = load(weights, j)
                if base is None:
                    s0, s1 = s0 + weight * values[j, k0], s1 + weight * values[j, k1]
                    s2, s3 = s2 + weight * values[j, k2], s3 + weight * values[j, k3]
                else:
                    s0 += weight * (values[j, k0] - load(packed, k0))
                    s1 += weight * (values[j, k1] - load(packed, k1))
                    s2 += weight * (values[j, k2] - load(packed, k2))
                    s3 += weight * (values[j, k3] - load(packed, k3))
            store(sums, k0, s0)
            store(sums, k1, s1)
            store(sums, k2, s2)
            store(sums, k3, s3)


@helper
def _four_from(first: int, last: int) -> tuple[np.uintp, ...]:
    """Past the end, the last index repeats. Unsigned ones need no test for counting backwards."""
    return (
        np.uintp(first),
        np.uintp(min(first + 1, last)),
        np.uintp(min(first + 2, last)),
        np.uintp(min(first + 3, last)),
    )
