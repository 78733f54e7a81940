"""Compiled reductions with exp(h - C) as weights. A task is some panels of one problem."""

import math

import numpy as np
import torch

from ..._compiled import helper, parallel, part_of
from ..._compiled.lanes import (
    WIDTH,
    Array,
    Lanes,
    count_above,
    drop_below,
    exp2,
    full,
    lane,
    load,
    maximum,
    store,
)
from ..._compiled.primitives import Pointer
from ..protocol import LOG2_E, LOG2_FLOOR, Cost, Segments
from .panels import (
    MANY_DIMENSIONS,
    combine,
    count_panels,
    fill_costs,
    in_panel,
    new_panel,
    new_workspace,
    rounding_share,
    squared_distances,
)

SINGLE_FLOOR, DOUBLE_FLOOR = LOG2_FLOOR[torch.float32], LOG2_FLOOR[torch.float64]
# In many dimensions the terms span many orders of magnitude, so few lie just under a limit. It
# can then be this much higher, and what is dropped is still some 1e-4 of a float32 sum.
SPREAD_OUT = 256


@helper
def _negligible_share(terms: int, x: Array) -> float:
    return rounding_share(terms, x) * (SPREAD_OUT if x.shape[2] >= MANY_DIMENSIONS else 1)


@parallel
def log_sum_and_mean(
    task: int,
    parts: int,
    x: Array,
    y: Array,
    h: Array,
    values: Array,
    cost: Cost,
    logs: Array,
    means: Array,
) -> None:
    problem, start, stop = part_of(task, parts, count_panels(x.shape[1]))
    size, offsets = y.shape[1], h[problem]
    space, terms = new_workspace(y[problem], means.shape[2]), new_panel(size, y[problem])
    # In float64 a tiny term can count, as it may be the only one with a value.
    single = x.itemsize == 4
    floor, negligible = (
        SINGLE_FLOOR if single else DOUBLE_FLOOR,
        single * _negligible_share(size, x),
    )
    for panel in range(start, stop):
        fill_costs(in_panel(x[problem], panel), y[problem], cost, terms, space)
        top, mass = full(x, -np.inf), full(x, 0)
        for j in range(size):
            exponent = offsets[j] - load(terms, j)
            store(terms, j, exponent)
            top = maximum(top, exponent)
        for j in range(size):
            term = exp2(maximum((load(terms, j) - top) * LOG2_E, floor))
            store(terms, j, term)
            mass += term
        for index in range(len(in_panel(x[problem], panel))):
            logs[problem, panel * WIDTH + index] = lane(top, index) + math.log(lane(mass, index))
        if means.shape[2]:
            inverse = 1 / mass
            for j in range(size):
                store(terms, j, drop_below(load(terms, j) * inverse, negligible))
            combine(terms, values[problem], None, in_panel(means[problem], panel), space)


@parallel
def segment_mean(
    task: int,
    parts: int,
    x: Array,
    y: Array,
    count: int,
    h: Pointer,
    segments: Segments,
    out: Array,
) -> None:
    """A particle's position and direction are each a sum of two points, which are far fewer.

    So only the points meet the D coordinates: at the fraction t from p to q,
    |z - c|^2 = (1 - t) |z - p|^2 + t |z - q|^2 - t (1 - t) |q - p|^2.
    """
    problem, start, stop = part_of(task, parts, count_panels(x.shape[1]))
    size = y.shape[1]
    ends, factors = np.empty((count, 2), np.uint32), np.empty((count, 4), x.dtype)
    for e in range(count):
        particle = problem * count + e
        t, length = np.float64(segments.fractions[particle]), segments.lengths[particle]
        for end in range(2):
            ends[e, end] = segments.ends[2 * particle + end] - problem * size
        factors[e, 0] = LOG2_E * (h[particle] + t * (1 - t) * length * length / 2)
        factors[e, 1], factors[e, 2] = LOG2_E * (t - 1) / 2, LOG2_E * -t / 2
        factors[e, 3] = 1 / length if length > 0 else 0.0
    space, near = new_workspace(y[problem], y.shape[2]), np.empty(count, np.uint32)
    squares, shares = new_panel(size, y[problem]), new_panel(size, y[problem])
    zero, negligible = full(x, 0), _negligible_share(count, x)

    def exponent(e: int) -> Lanes:
        at_start, at_end = load(squares, ends[e, 0]), load(squares, ends[e, 1])
        return factors[e, 0] + factors[e, 1] * at_start + factors[e, 2] * at_end

    for panel in range(start, stop):
        probes = in_panel(x[problem], panel)
        squared_distances(probes, y[problem], squares, space)
        # A particle far below the largest so far is far below the largest of all.
        top, mass, n_near, depth = full(x, -np.inf), zero, 0, full(x, math.log2(negligible))
        for e in range(count):
            near[np.uintp(n_near)], exponents = e, exponent(e)
            n_near += count_above(exponents, top + depth) > 0
            top = maximum(top, exponents)
        for j in range(size):
            store(shares, j, zero)
        for e in near[:n_near]:
            term = drop_below(exp2(maximum(exponent(e) - top, SINGLE_FLOOR)), negligible)
            mass += term
            store(shares, ends[e, 0], load(shares, ends[e, 0]) - term * factors[e, 3])
            store(shares, ends[e, 1], load(shares, ends[e, 1]) + term * factors[e, 3])
        inverse = 1 / mass
        for j in range(size):
            store(shares, j, load(shares, j) * inverse)
        combine(shares, y[problem], None, in_panel(out[problem], panel), space)
