"""Triton's reductions. A task takes a block of rows, and streams over all the columns."""

from typing import NamedTuple

import torch
import triton.language as tl

from ..._compiled.primitives import Pointer, Values
from ..protocol import (
    ANCHOR,
    DISTANCE,
    LOG2_E,
    LOG2_FLOOR,
    MEASURE,
    MEASURED_BANDS,
    SWEEP,
    Band,
    Exchange,
    log_kernel,
)
from .tiles import (
    COLUMNS,
    COST,
    DIM,
    FEATURES,
    ROWS,
    Clouds,
    combine,
    combine_gaps,
    load_features,
    load_own,
    rows_of,
    store_features,
    tile_costs,
)

SINGLE_FLOOR, DOUBLE_FLOOR = LOG2_FLOOR[torch.float32] / LOG2_E, LOG2_FLOOR[torch.float64] / LOG2_E


class Entries(NamedTuple):
    """The kernel exp(row + column - rate C)."""

    clouds: Clouds
    row: Pointer
    column: Pointer
    rate: Pointer


class Compiled(NamedTuple):
    entries: Entries
    row_scaling: Pointer  # (B, n): what a sweep's first product hands to its second


def _exponents(
    kernel: Entries, problem: int, row: Values, columns: Values, costs: Values
) -> Values:
    column = load_own(kernel.column, problem, kernel.clouds.m, columns, kernel.clouds)
    rate = tl.load(kernel.rate + problem).to(costs.dtype)
    return log_kernel(row[:, None], column[None, :], rate, costs)


def _terms(
    kernel: Entries, v: Pointer, problem: int, rows: Values, columns: Values
) -> tuple[Values, Values]:
    """Return a tile of K v, and its costs."""
    clouds = kernel.clouds
    costs = tile_costs(clouds, problem, rows, columns)
    row = load_own(kernel.row, problem, clouds.n, rows, clouds)
    exponents = _exponents(kernel, problem, row, columns, costs)
    if costs.dtype == tl.float32:
        exponents = tl.maximum(exponents, SINGLE_FLOOR)
    else:
        exponents = tl.maximum(exponents, DOUBLE_FLOOR)
    # Past the end, an entry must stay finite for v = 0 to remove it.
    entries = tl.exp(tl.minimum(exponents, 1.0))
    return entries * load_own(v, problem, clouds.m, columns, clouds)[None, :], costs


def _in_band(costs: Values, bands: Band, band: int) -> Values:
    start, width = tl.load(bands.start + band), tl.load(bands.width + band)
    return tl.minimum(tl.maximum(costs - start.to(costs.dtype), 0.0), width.to(costs.dtype))


def _zeros(clouds: Clouds) -> Values:
    return tl.zeros((ROWS, COLUMNS), clouds.x.dtype.element_ty)


def _row_sums(kernel: Entries, v: Pointer, problem: int, rows: Values) -> Values:
    sums = _zeros(kernel.clouds)
    for first in range(0, kernel.clouds.m, COLUMNS):
        sums += _terms(kernel, v, problem, rows, first + tl.arange(0, COLUMNS))[0]
    return tl.sum(sums, 1).to(tl.float64)


def _row_lengths(
    kernel: Entries, v: Pointer, problem: int, rows: Values, bands: Band, band: int
) -> Values:
    sums = _zeros(kernel.clouds)
    if tl.load(bands.width + band) > 0:
        for first in range(0, kernel.clouds.m, COLUMNS):
            terms, costs = _terms(kernel, v, problem, rows, first + tl.arange(0, COLUMNS))
            sums += terms * _in_band(costs, bands, band)
    return tl.sum(sums, 1)


def _row_maxima(kernel: Entries, problem: int, rows: Values) -> Values:
    clouds = kernel.clouds
    top, row = _zeros(clouds) - float("inf"), tl.zeros((ROWS,), clouds.x.dtype.element_ty)
    for first in range(0, clouds.m, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        costs = tile_costs(clouds, problem, rows, columns)
        exponents = _exponents(kernel, problem, row, columns, costs)
        top = tl.where(columns[None, :] < clouds.m, tl.maximum(top, exponents), top)
    return tl.max(top, 1)


def _measure(
    kernel: Entries, v: Pointer, problem: int, rows: Values, bands: Band, count: int, out: Pointer
) -> None:
    n = kernel.clouds.n
    for index in range(count):
        band = problem * count + index
        tl.store(
            out + band * n + rows, _row_lengths(kernel, v, problem, rows, bands, band), rows < n
        )


def _serve_rows(compiled: Compiled, exchange: Exchange, problem: int, rows: Values) -> None:
    kernel, request = compiled.entries, tl.load(exchange.request + problem)
    at, inside = problem * kernel.clouds.n + rows, rows < kernel.clouds.n
    if (request & SWEEP) != 0:
        sums = _row_sums(kernel, exchange.scaling, problem, rows)
        factors = tl.exp(tl.load(exchange.power + problem) * tl.log(sums))
        tl.store(exchange.row_sums + at, sums, inside)
        tl.store(
            compiled.row_scaling + at, tl.load(exchange.row_mass + at, inside) * factors, inside
        )
    elif (request & ANCHOR) != 0:
        tl.store(exchange.row + at, -_row_maxima(kernel, problem, rows), inside)
    elif (request & MEASURE) != 0:
        bands, out = exchange.bands, exchange.lengths
        _measure(kernel, exchange.scaling, problem, rows, bands, MEASURED_BANDS, out)


def _serve_columns(compiled: Compiled, exchange: Exchange, problem: int, columns: Values) -> None:
    if (tl.load(exchange.request + problem) & SWEEP) != 0:
        kernel = compiled.entries
        x, y, n, m, stored, _, _, centres, centre_stride = kernel.clouds
        clouds = Clouds(y, x, m, n, stored, 1, m, centres, centre_stride)
        transposed = Entries(clouds, kernel.column, kernel.row, kernel.rate)
        sums = _row_sums(transposed, compiled.row_scaling, problem, columns)
        tl.store(exchange.column_sums + problem * m + columns, sums, columns < m)


def serve_rows(task: int, compiled: Compiled, exchange: Exchange) -> None:
    problem, rows = rows_of(task, compiled.entries.clouds.n)
    _serve_rows(compiled, exchange, problem, rows)


def serve_columns(task: int, compiled: Compiled, exchange: Exchange) -> None:
    problem, columns = rows_of(task, compiled.entries.clouds.m)
    _serve_columns(compiled, exchange, problem, columns)


def serve(compiled: Compiled, exchange: Exchange, problem: int) -> None:
    """Do the work of those two within one program: the twin of `cpu.serve`."""
    clouds = compiled.entries.clouds
    for first in range(0, clouds.n, ROWS):
        _serve_rows(compiled, exchange, problem, first + tl.arange(0, ROWS))
    tl.debug_barrier()
    for first in range(0, clouds.m, ROWS):
        _serve_columns(compiled, exchange, problem, first + tl.arange(0, ROWS))
    tl.debug_barrier()


def store_costs(task: int, clouds: Clouds, out: Pointer) -> None:
    """The grid's second axis shares out the tiles of these rows."""
    n, m = clouds.n, clouds.m
    problem, rows = rows_of(task, n)
    for first in range(tl.program_id(1) * COLUMNS, m, tl.num_programs(1) * COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        at = problem * n * m + (rows[:, None] * m + columns[None, :])
        inside = (rows[:, None] < n) & (columns[None, :] < m)
        tl.store(out + at, tile_costs(clouds, problem, rows, columns), inside)


def lengths(task: int, kernel: Entries, v: Pointer, bands: Band, count: int, out: Pointer) -> None:
    problem, rows = rows_of(task, kernel.clouds.n)
    _measure(kernel, v, problem, rows, bands, count, out)


def draw(
    task: int,
    kernel: Entries,
    v: Pointer,
    band: Band,
    count: int,
    picked: Pointer,
    levels: Pointer,
    out_columns: Pointer,
    out_costs: Pointer,
) -> None:
    """For each picked row, find the last term whose predecessors are under its target."""
    clouds = kernel.clouds
    problem, slots = rows_of(task, count)
    at, inside = problem * count + slots, slots < count
    rows = tl.load(picked + at, inside, 0).to(tl.int32)
    left = _row_lengths(kernel, v, problem, rows, band, problem)
    left *= load_own(levels, problem, count, slots, clouds)
    found, found_costs = tl.zeros((ROWS,), tl.int32), tl.zeros((ROWS,), left.dtype)
    for first in range(0, clouds.m, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        terms, costs = _terms(kernel, v, problem, rows, columns)
        terms *= _in_band(costs, band, problem)
        reached = (tl.cumsum(terms, 1) - terms <= left[:, None]) & (terms > 0) | (columns == 0)
        found = tl.maximum(found, tl.max(tl.where(reached, columns[None, :], 0), 1))
        in_tile = tl.sum(tl.where(columns[None, :] == found[:, None], costs, 0), 1)
        found_costs = tl.where(found >= first, in_tile, found_costs)
        left -= tl.sum(terms, 1)
    tl.store(out_columns + at, found, inside)
    tl.store(out_costs + at, found_costs, inside)


def apply(
    task: int, kernel: Entries, v: Pointer, features: Pointer, width: int, out: Pointer
) -> None:
    """Here and below, the grid's second axis counts blocks of features."""
    clouds = kernel.clouds
    problem, rows = rows_of(task, clouds.n)
    sums = tl.zeros((ROWS, FEATURES), out.dtype.element_ty)
    for first in range(0, clouds.m, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        terms = _terms(kernel, v, problem, rows, columns)[0]
        sums += combine(terms, load_features(features, problem, clouds.m, columns, width))
    store_features(out, problem, clouds.n, rows, width, sums)


def directions(task: int, kernel: Entries, v: Pointer, out: Pointer) -> None:
    clouds = kernel.clouds
    problem, rows = rows_of(task, clouds.n)
    sums = tl.zeros((ROWS, FEATURES), out.dtype.element_ty)
    for first in range(0, clouds.m, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        terms, costs = _terms(kernel, v, problem, rows, columns)
        if COST == DISTANCE:
            terms /= tl.where(costs > 0, costs, 1.0)
        sums += combine_gaps(tl.where(costs > 0, terms, 0.0), costs, clouds, problem, rows, columns)
    store_features(out, problem, clouds.n, rows, DIM, sums)


def log_sum_and_mean(
    task: int,
    clouds: Clouds,
    h: Pointer,
    values: Pointer,
    width: int,
    logs: Pointer,
    means: Pointer,
) -> None:
    """Rescale what has been added up whenever a row's largest term grows, as attention does."""
    problem, rows = rows_of(task, clouds.n)
    sums = tl.zeros((ROWS, FEATURES), means.dtype.element_ty)
    mass = tl.zeros((ROWS,), means.dtype.element_ty)
    top = mass - float("inf")
    for first in range(0, clouds.m, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        offsets = tl.load(h + problem * clouds.m + columns, columns < clouds.m, -float("inf"))
        exponents = offsets[None, :] - tile_costs(clouds, problem, rows, columns)
        earlier, top = top, tl.maximum(top, tl.max(exponents, 1))
        terms, shrink = tl.exp(exponents - top[:, None]), tl.exp(earlier - top)
        mass = shrink * mass + tl.sum(terms, 1)
        features = load_features(values, problem, clouds.m, columns, width)
        sums = shrink[:, None] * sums + combine(terms, features)
    tl.store(logs + problem * clouds.n + rows, top + tl.log(mass), rows < clouds.n)
    store_features(means, problem, clouds.n, rows, width, sums / mass[:, None])
