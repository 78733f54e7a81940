"""Compiled reductions of the Sinkhorn kernel. A task is some panels of one problem."""

from typing import NamedTuple

import numpy as np

from ..._compiled import helper, parallel, part_of
from ..._compiled.lanes import (
    WIDTH,
    Array,
    Lanes,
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
from ..protocol import DISTANCE, LOG2_E, Band, Cost, log_kernel
from .panels import (
    Workspace,
    combine,
    count_panels,
    fill_costs,
    in_panel,
    new_panel,
    new_workspace,
    rounding_share,
    row_of,
)

# Long sums go by blocks of this many terms, or float32 would lose the small ones.
BLOCK = 128


class Entries(NamedTuple):
    """The kernel exp(row + column - rate C), with its exponent in base 2 held above `floor`."""

    x: Array
    y: Array
    cost: Cost
    stored: Array  # all panels of C, or empty
    transposed: bool  # whether they are those of y against x
    row: Pointer
    column: Pointer
    rate: Pointer
    floor: float


class Scratch(NamedTuple):
    space: Workspace
    costs: Array
    entries: Array
    column: Array  # in base 2, and like `v` in the kernel's dtype
    v: Array


@helper
def new_scratch(kernel: Entries, problem: int, v: Pointer, features: int) -> Scratch:
    y = kernel.y[problem]
    size = len(y)
    column, scaling = np.empty(size, y.dtype), np.empty(size, y.dtype)
    for j in range(size):
        column[j], scaling[j] = LOG2_E * kernel.column[problem * size + j], v[problem * size + j]
    costs, entries = new_panel(size, y), new_panel(size, y)
    return Scratch(new_workspace(y, features), costs, entries, column, scaling)


@helper
def _costs(kernel: Entries, problem: int, panel: int, scratch: Scratch) -> Array:
    stored, out = kernel.stored, scratch.costs
    if not len(stored):
        x = in_panel(kernel.x[problem], panel)
        fill_costs(x, kernel.y[problem], kernel.cost, out, scratch.space)
    elif kernel.transposed:
        for other in range(stored.shape[1]):
            unpacked = out[other * WIDTH : (other + 1) * WIDTH]
            for index in range(WIDTH):
                column = min(panel * WIDTH + index, stored.shape[2] - 1)
                for j in range(len(unpacked)):
                    unpacked[j, index] = stored[problem, other, column, j]
    else:
        out = stored[problem, panel]
    return out


@helper
def fill_entries(
    kernel: Entries, problem: int, panel: int, scratch: Scratch
) -> tuple[Array, Lanes]:
    """Fill `scratch.entries`. Return the costs, and the rows' sums with `scratch.v`."""
    costs, out, v = _costs(kernel, problem, panel, scratch), scratch.entries, scratch.v
    row = read(out, row_of(kernel.row, problem, kernel.x.shape[1]), panel * WIDTH, LOG2_E)
    rate, floor = full(out, LOG2_E * kernel.rate[problem]), full(out, kernel.floor)
    column, sums = scratch.column, full(out, 0)
    for start in range(0, len(v), BLOCK):
        block = full(out, 0)
        for j in range(np.uintp(start), np.uintp(min(start + BLOCK, len(v)))):
            entry = exp2(maximum(log_kernel(row, column[j], rate, load(costs, j)), floor))
            store(out, j, entry)
            block += entry * v[j]
        sums += block
    return costs, sums


@helper
def anchor_panel(
    kernel: Entries, problem: int, panel: int, fill_stored: bool, scratch: Scratch
) -> None:
    """Set `kernel.row` so that each row's largest entry is 1."""
    x, y, column = kernel.x[problem], kernel.y[problem], scratch.column
    costs = kernel.stored[problem, panel] if len(kernel.stored) else scratch.costs
    if fill_stored or not len(kernel.stored):
        fill_costs(in_panel(x, panel), y, kernel.cost, costs, scratch.space)
    rate, zero, top = full(x, LOG2_E * kernel.rate[problem]), full(x, 0), full(x, -np.inf)
    for j in range(len(y)):
        top = maximum(top, log_kernel(zero, column[j], rate, load(costs, j)))
    write(row_of(kernel.row, problem, len(x)), panel * WIDTH, top, -1 / LOG2_E)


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
    kernel: Entries,
    problem: int,
    panel: int,
    bands: Band,
    count: int,
    out: Pointer,
    scratch: Scratch,
) -> None:
    costs = fill_entries(kernel, problem, panel, scratch)[0]
    for band in range(problem * count, (problem + 1) * count):
        sums = _sum_in_band(costs, bands.start[band], bands.width[band], scratch, False)
        write(row_of(out, band, kernel.x.shape[1]), panel * WIDTH, sums, 1.0)


@parallel
def lengths(
    task: int, parts: int, kernel: Entries, v: Pointer, bands: Band, count: int, out: Pointer
) -> None:
    problem, start, stop = part_of(task, parts, count_panels(kernel.x.shape[1]))
    scratch = new_scratch(kernel, problem, v, 0)
    for panel in range(start, stop):
        measure_panel(kernel, problem, panel, bands, count, out, scratch)


@parallel
def draw(
    task: int,
    parts: int,
    kernel: Entries,
    v: Pointer,
    band: Band,
    count: int,
    rows: Pointer,
    levels: Pointer,
    columns: Pointer,
    drawn_costs: Pointer,
) -> None:
    problem, start, stop = part_of(task, parts, count_panels(kernel.x.shape[1]))
    scratch, slot, end = new_scratch(kernel, problem, v, 0), problem * count, (problem + 1) * count
    running = scratch.entries
    while slot < end and rows[slot] < start * WIDTH:
        slot += 1
    for panel in range(start, stop):
        costs = fill_entries(kernel, problem, panel, scratch)[0]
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
def apply(task: int, parts: int, kernel: Entries, v: Pointer, features: Array, out: Array) -> None:
    problem, start, stop = part_of(task, parts, count_panels(kernel.x.shape[1]))
    scratch = new_scratch(kernel, problem, v, out.shape[2])
    terms = scratch.entries
    for panel in range(start, stop):
        fill_entries(kernel, problem, panel, scratch)
        for j in range(len(terms)):
            store(terms, j, load(terms, j) * scratch.v[j])
        combine(terms, features[problem], None, in_panel(out[problem], panel), scratch.space)


@parallel
def directions(task: int, parts: int, kernel: Entries, v: Pointer, out: Array) -> None:
    problem, start, stop = part_of(task, parts, count_panels(kernel.x.shape[1]))
    scratch = new_scratch(kernel, problem, v, out.shape[2])
    terms, x, y = scratch.entries, kernel.x[problem], kernel.y[problem]
    for panel in range(start, stop):
        costs, sums = fill_entries(kernel, problem, panel, scratch)
        negligible = sums * rounding_share(len(terms), terms)
        for j in range(len(terms)):
            term = 0 - drop_below(load(terms, j) * scratch.v[j], negligible)
            is_distance = kernel.cost.kind == DISTANCE
            store(terms, j, quotient(term, load(costs, j)) if is_distance else term)
        combine(terms, y, in_panel(x, panel), in_panel(out[problem], panel), scratch.space)
