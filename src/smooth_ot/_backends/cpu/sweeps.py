"""Answering the solver's requests, with both products of a sweep in one pass over each panel.

A long run of sweeps can read a copy of the kernel in 16 bits, right to a part in a thousand. That
takes a quarter of the time.
"""

from typing import NamedTuple

import numpy as np

from ..._compiled import helper, parallel, part_of
from ..._compiled.lanes import (
    WIDTH,
    Array,
    Lanes,
    full,
    lane,
    load,
    shorten,
    store,
    total,
    widen,
    with_lane,
)
from ..protocol import ANCHOR, ANY_REQUEST, APPROXIMATE, MEASURE, MEASURED_BANDS, SWEEP, Exchange
from .kernels import BLOCK, Entries, Scratch, anchor_panel, fill_entries, measure_panel, new_scratch
from .panels import Tile, costs_of, count_panels

TRITON_TWIN = "smooth_ot._backends.triton.kernels"


class Compiled(NamedTuple):
    tile: Tile
    entries: Entries
    short: Array  # room for the 16 bits, or empty: (B, pairs of panels, 2 M, WIDTH), rows in turn
    has_short: Array  # (B,): whether they are those of the present anchor


@helper
def serve(kernel: Compiled, exchange: Exchange, problem: int) -> None:
    """Serve one tile. A problem's tiles must come in their order."""
    tile, request = kernel.tile, exchange.request[problem]
    _, panels, size, _ = tile.costs.shape
    if not request & ANY_REQUEST:
        return
    short = bool(request & APPROXIMATE) and kernel.has_short[problem]
    parts, work = np.zeros((tile.parts, size)), WIDTH * panels * size // (4 if short else 1)
    _serve_part(len(parts), work, kernel, exchange, problem, short, parts)
    if request & ANCHOR:
        kernel.has_short[problem] = False
    if request & SWEEP:
        if tile.first_panel + panels == count_panels(kernel.entries.rows):
            kernel.has_short[problem] = len(kernel.short) > 0
        for j in range(size):
            column_sum = exchange.column_sums[problem * size + j] if tile.first_panel else 0.0
            for part in range(len(parts)):
                column_sum += parts[part, j]
            exchange.column_sums[problem * size + j] = column_sum


@parallel
def serve_tile(task: int, kernel: Compiled, exchange: Exchange) -> None:
    serve(kernel, exchange, kernel.tile.first_problem + task)


@parallel
def _serve_part(
    part: int, kernel: Compiled, exchange: Exchange, problem: int, short: bool, parts: Array
) -> None:
    tile, entries, out = kernel.tile, kernel.entries, parts[part]
    request, rows, first = exchange.request[problem], entries.rows, tile.first_panel
    if short:
        _, start, stop = part_of(part, tile.parts, (tile.costs.shape[1] + 1) // 2)
        start, stop = first // 2 + start, first // 2 + stop
        _sweep_short(kernel.short[problem], start, stop, exchange, problem, rows, out)
        return
    scratch = new_scratch(tile, entries, problem, exchange.scaling)
    _, start, stop = part_of(part, tile.parts, tile.costs.shape[1])
    for panel in range(first + start, first + stop):
        costs = costs_of(tile, problem, panel)
        if request & ANCHOR:
            anchor_panel(costs, entries, problem, panel, scratch)
        elif request & MEASURE:
            bands, lengths = exchange.bands, exchange.lengths
            measure_panel(costs, entries, problem, panel, bands, MEASURED_BANDS, lengths, scratch)
        else:
            sums = fill_entries(costs, entries, problem, panel, scratch)
            u = _row_scalings(sums, exchange, problem, rows, panel)
            for j in range(len(out)):
                out[j] += total(load(scratch.entries, j) * u)
            if len(kernel.short) and not kernel.has_short[problem]:
                _keep_short(kernel.short[problem], panel, count_panels(rows), scratch)


@helper
def _row_scalings(sums: Lanes, exchange: Exchange, problem: int, rows: int, panel: int) -> Lanes:
    """Note a panel's sums, and return row_mass * sums**power, with 0 past the last row."""
    power, scalings = exchange.power[problem], full(sums, 0)
    for index in range(min(WIDTH, rows - panel * WIDTH)):
        i, row_sum = problem * rows + panel * WIDTH + index, np.float64(lane(sums, index))
        exchange.row_sums[i] = row_sum
        factor = 1 / row_sum if power == -1 else row_sum**power
        scalings = with_lane(scalings, index, exchange.row_mass[i] * factor)
    return scalings


@helper
def _keep_short(short: Array, panel: int, panels: int, scratch: Scratch) -> None:
    pair = short[panel // 2]
    # An odd last panel is paired with itself.
    for place in range(panel % 2, 2 if panel == panels - 1 else panel % 2 + 1):
        for j in range(len(scratch.entries)):
            store(pair, 2 * j + place, shorten(load(scratch.entries, j)))


@helper
def _sweep_short(
    short: Array, start: int, stop: int, exchange: Exchange, problem: int, rows: int, out: Array
) -> None:
    """Two panels at a time, which halves the sums across lanes."""
    v = np.empty(len(out), np.float32)
    for j in range(len(v)):
        v[j] = exchange.scaling[problem * len(v) + j]
    for pair in range(start, stop):
        entries = short[pair]
        first = second = full(v, 0)
        for block in range(0, len(v), BLOCK):
            first_block = second_block = full(v, 0)
            for j in range(block, min(block + BLOCK, len(v))):
                first_block += widen(load(entries, 2 * j)) * v[np.uintp(j)]
                second_block += widen(load(entries, 2 * j + 1)) * v[np.uintp(j)]
            first, second = first + first_block, second + second_block
        first = _row_scalings(first, exchange, problem, rows, 2 * pair)
        second = _row_scalings(second, exchange, problem, rows, 2 * pair + 1)
        for j in range(len(out)):
            terms = widen(load(entries, 2 * j)) * first + widen(load(entries, 2 * j + 1)) * second
            out[j] += total(terms)
