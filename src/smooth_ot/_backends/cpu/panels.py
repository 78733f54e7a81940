"""The layout that all reductions on a CPU work on, and the loops that they share.

A panel is WIDTH points of x, one in each lane, against all points of y: an (M, WIDTH) array. Sums
over y then stay within their lanes. Past the end of x, the lanes repeat its last point.
"""

from typing import NamedTuple

import numpy as np
from numba.np.numpy_support import carray

from ..._compiled import helper, part_of
from ..._compiled.lanes import WIDTH, Array, full, lane, load, read, store
from ..._compiled.primitives import Pointer

CACHE_LINE = 64


class Tile(NamedTuple):
    """The costs of some whole problems, or of some panels of one problem."""

    costs: Array  # (problems, panels, M, WIDTH)
    first_problem: int
    first_panel: int
    parts: int  # the tasks that share each problem


class Sums(NamedTuple):
    """A weighted sum of `values` (B, M, F) for each point of x, which goes to `out` (B, N, F).

    For many features, a kernel leaves its weights in `matrix`, and a matrix product does the rest.
    """

    values: Array
    out: Array
    matrix: Array  # (the tile's problems, M, its panels, WIDTH), or empty


@helper
def share_of(task: int, tile: Tile) -> tuple[int, int, int]:
    """Return a task's problem, its first panel, and the panel after its last."""
    problem, start, stop = part_of(task, tile.parts, tile.costs.shape[1])
    return tile.first_problem + problem, tile.first_panel + start, tile.first_panel + stop


@helper
def costs_of(tile: Tile, problem: int, panel: int) -> Array:
    return tile.costs[problem - tile.first_problem, panel - tile.first_panel]  # type: ignore[no-any-return]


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


@helper
def rounding_share(terms: int, like: Array) -> float:
    """Together, terms under this share of their sum are about as large as its rounding error."""
    return float(128 * np.finfo(like.dtype).eps / terms)


@helper
def add_up(weights: Array, sums: Sums, tile: Tile, problem: int, panel: int) -> None:
    if len(sums.matrix):
        leave_in_matrix(weights, 1, sums, tile, problem, panel)
    else:
        add_up_here(weights, None, sums, problem, panel)


@helper
def leave_in_matrix(
    weights: Array, factor: int, sums: Sums, tile: Tile, problem: int, panel: int
) -> None:
    matrix, panels = sums.matrix[problem - tile.first_problem], tile.costs.shape[1]
    for j in range(len(weights)):
        store(matrix, j * panels + panel - tile.first_panel, factor * load(weights, j))


@helper
def add_up_here(weights: Array, base: Array | None, sums: Sums, problem: int, panel: int) -> None:
    """Set out[i] to the sum of weights[j, i] (values[j] - base[i])."""
    values, out, first = sums.values[problem], sums.out[problem], panel * WIDTH
    for k in range(out.shape[1]):
        own = full(out, 0) if base is None else read(out, base[:, k], first, 1.0)
        total = full(out, 0)
        for j in range(len(weights)):
            total += load(weights, j) * (values[j, k] - own)
        for index in range(min(WIDTH, len(out) - first)):
            out[first + index, k] = lane(total, index)
