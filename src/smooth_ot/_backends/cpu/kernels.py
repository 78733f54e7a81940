"""Compiled reductions of the Sinkhorn kernel. A task is some panels of one problem."""

from typing import NamedTuple

import numpy as np

from ..._compiled import helper, parallel
from ..._compiled.lanes import (
    WIDTH,
    Array,
    Lanes,
    count_above,
    drop_below,
    exp2,
    full,
    load,
    maximum,
    minimum,
    quotient,
    read,
    store,
    write,
)
from ..._compiled.primitives import Pointer, Values
from ..protocol import DISTANCE, LOG2_E, Band, log_kernel
from .panels import (
    Sums,
    Tile,
    add_up,
    add_up_here,
    costs_of,
    leave_in_matrix,
    new_panel,
    rounding_share,
    row_of,
    share_of,
)

# Long sums go by blocks of this many terms, or float32 would lose the small ones.
BLOCK = 128


class Entries(NamedTuple):
    """The kernel exp(row + column - rate C), with its exponent in base 2 held above `floor`."""

    rows: int
    row: Pointer
    column: Pointer
    rate: Pointer
    floor: float


class Scratch(NamedTuple):
    entries: Array
    column: Array  # in base 2, and like `v` in the kernel's dtype
    v: Array


@helper
def new_scratch(tile: Tile, kernel: Entries, problem: int, v: Pointer) -> Scratch:
    size, dtype = tile.costs.shape[2], tile.costs.dtype
    column, scaling = np.empty(size, dtype), np.empty(size, dtype)
    for j in range(size):
        column[j], scaling[j] = LOG2_E * kernel.column[problem * size + j], v[problem * size + j]
    return Scratch(new_panel(size, column), column, scaling)


@helper
def fill_entries(
    costs: Array, kernel: Entries, problem: int, panel: int, scratch: Scratch
) -> Lanes:
    """Fill `scratch.entries`, and return the rows' sums with `scratch.v`."""
    out, v = scratch.entries, scratch.v
    row = read(out, row_of(kernel.row, problem, kernel.rows), panel * WIDTH, LOG2_E)
    rate, floor = full(out, LOG2_E * kernel.rate[problem]), full(out, kernel.floor)
    column, sums = scratch.column, full(out, 0)
    for start in range(0, len(v), BLOCK):
        block = full(out, 0)
        for j in range(np.uintp(start), np.uintp(min(start + BLOCK, len(v)))):
            entry = exp2(maximum(log_kernel(row, column[j], rate, load(costs, j)), floor))
            store(out, j, entry)
            block += entry * v[j]
        sums += block
    return sums


@helper
def anchor_panel(costs: Array, kernel: Entries, problem: int, panel: int, scratch: Scratch) -> None:
    """Set `kernel.row` so that each row's largest entry is 1."""
    rate, zero = full(costs, LOG2_E * kernel.rate[problem]), full(costs, 0)
    column, top = scratch.column, full(costs, -np.inf)
    for j in range(len(costs)):
        top = maximum(top, log_kernel(zero, column[j], rate, load(costs, j)))
    write(row_of(kernel.row, problem, kernel.rows), panel * WIDTH, top, -1 / LOG2_E)


@helper
def _sum_in_band(costs: Array, start: Values, width: Values, scratch: Scratch, keep: bool) -> Lanes:
    """Add up K v clamp(C - start, 0, width). With `keep`, running sums replace the entries."""
    entries, v = scratch.entries, scratch.v
    sums = full(entries, 0)
    for first in range(0, len(v) if width > 0 or keep else 0, BLOCK):
        block = full(entries, 0)
        for j in range(np.uintp(first), np.uintp(min(first + BLOCK, len(v)))):
            length = minimum(maximum(load(costs, j) - start, 0), width)
            block += load(entries, j) * v[j] * length
            if keep:
                store(entries, j, sums + block)
        sums += block
    return sums


@helper
def measure_panel(
    costs: Array,
    kernel: Entries,
    problem: int,
    panel: int,
    bands: Band,
    count: int,
    out: Pointer,
    scratch: Scratch,
) -> None:
    fill_entries(costs, kernel, problem, panel, scratch)
    for band in range(problem * count, (problem + 1) * count):
        sums = _sum_in_band(costs, bands.start[band], bands.width[band], scratch, False)
        write(row_of(out, band, kernel.rows), panel * WIDTH, sums, 1.0)


@parallel
def lengths(
    task: int, tile: Tile, kernel: Entries, v: Pointer, bands: Band, count: int, out: Pointer
) -> None:
    problem, start, stop = share_of(task, tile)
    scratch = new_scratch(tile, kernel, problem, v)
    for panel in range(start, stop):
        measure_panel(
            costs_of(tile, problem, panel), kernel, problem, panel, bands, count, out, scratch
        )


@parallel
def draw(
    task: int,
    tile: Tile,
    kernel: Entries,
    v: Pointer,
    band: Band,
    count: int,
    rows: Pointer,
    levels: Pointer,
    columns: Pointer,
    drawn_costs: Pointer,
) -> None:
    problem, start, stop = share_of(task, tile)
    scratch, slot, end = (
        new_scratch(tile, kernel, problem, v),
        problem * count,
        (problem + 1) * count,
    )
    running = scratch.entries
    while slot < end and rows[slot] < start * WIDTH:
        slot += 1
    for panel in range(start, stop):
        costs = costs_of(tile, problem, panel)
        fill_entries(costs, kernel, problem, panel, scratch)
        _sum_in_band(costs, band.start[problem], band.width[problem], scratch, True)
        while slot < end and rows[slot] < (panel + 1) * WIDTH:
            index = rows[slot] - panel * WIDTH
            target, column, size = levels[slot] * running[-1, index], 0, len(running)
            while size > 1:  # a bisection with no branch to mispredict
                half = size // 2
                column += half * (running[column + half - 1, index] <= target)
                size -= half
            columns[slot], drawn_costs[slot] = column, costs[column, index]
            slot += 1


@parallel
def apply(task: int, tile: Tile, sums: Sums, kernel: Entries, v: Pointer) -> None:
    problem, start, stop = share_of(task, tile)
    scratch = new_scratch(tile, kernel, problem, v)
    terms = scratch.entries
    for panel in range(start, stop):
        fill_entries(costs_of(tile, problem, panel), kernel, problem, panel, scratch)
        for j in range(len(terms)):
            store(terms, j, load(terms, j) * scratch.v[j])
        add_up(terms, sums, tile, problem, panel)


@parallel
def directions(
    task: int,
    tile: Tile,
    sums: Sums,
    kernel: Entries,
    v: Pointer,
    x: Array,
    kind: int,
    close: Array,
) -> None:
    """A matrix product would cancel for costs under `close` (B,). Their panels add up here."""
    problem, start, stop = share_of(task, tile)
    scratch = new_scratch(tile, kernel, problem, v)
    terms = scratch.entries
    for panel in range(start, stop):
        costs, here = costs_of(tile, problem, panel), len(sums.matrix) == 0
        negligible = fill_entries(costs, kernel, problem, panel, scratch)
        negligible *= rounding_share(len(terms), terms)
        for j in range(len(terms)):
            term = drop_below(load(terms, j) * scratch.v[j], negligible)
            per_cost = quotient(term, load(costs, j))
            here |= count_above(per_cost * close[problem], term) > 0
            apart = minimum(per_cost * load(costs, j), term)  # 0 for coincident points
            store(terms, j, 0 - (per_cost if kind == DISTANCE else apart))
        if here:
            add_up_here(terms, x[problem], sums, problem, panel)
        if len(sums.matrix):
            leave_in_matrix(terms, 0 if here else 1, sums, tile, problem, panel)
