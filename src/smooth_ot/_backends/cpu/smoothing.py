"""Compiled reductions with exp(h - C) as weights. A task is some panels of one problem."""

import math

import numpy as np
import torch

from ..._compiled import parallel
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
from ..protocol import LOG2_E, LOG2_FLOOR, Segments
from .panels import Sums, Tile, add_up, costs_of, new_panel, rounding_share, share_of

SINGLE_FLOOR, DOUBLE_FLOOR = LOG2_FLOOR[torch.float32], LOG2_FLOOR[torch.float64]


@parallel
def log_sum_and_mean(task: int, tile: Tile, means: Sums, h: Array, logs: Array) -> None:
    problem, start, stop = share_of(task, tile)
    size, offsets = h.shape[1], h[problem]
    terms, single = new_panel(size, offsets), h.itemsize == 4
    # In float64 a tiny term can count, as it may be the only one with a value.
    floor, negligible = (
        SINGLE_FLOOR if single else DOUBLE_FLOOR,
        single * rounding_share(size, terms),
    )
    for panel in range(start, stop):
        costs = costs_of(tile, problem, panel)
        top, mass = full(h, -np.inf), full(h, 0)
        for j in range(size):
            exponent = offsets[j] - load(costs, j)
            store(terms, j, exponent)
            top = maximum(top, exponent)
        for j in range(size):
            term = exp2(maximum((load(terms, j) - top) * LOG2_E, floor))
            store(terms, j, term)
            mass += term
        for index in range(min(WIDTH, logs.shape[1] - panel * WIDTH)):
            logs[problem, panel * WIDTH + index] = lane(top, index) + math.log(lane(mass, index))
        if means.out.shape[2]:
            inverse = 1 / mass
            for j in range(size):
                store(terms, j, drop_below(load(terms, j) * inverse, negligible))
            add_up(terms, means, tile, problem, panel)


@parallel
def segment_mean(
    task: int, tile: Tile, means: Sums, count: int, h: Pointer, segments: Segments
) -> None:
    """A particle's position and direction are each a sum of two points, which are far fewer.

    So only the points meet the D coordinates: at the fraction t from p to q,
    |z - c|^2 = (1 - t) |z - p|^2 + t |z - q|^2 - t (1 - t) |q - p|^2.
    """
    problem, start, stop = share_of(task, tile)
    size = tile.costs.shape[2]
    ends, factors = np.empty((count, 2), np.uint32), np.empty((count, 4), tile.costs.dtype)
    for e in range(count):
        particle = problem * count + e
        t, length = np.float64(segments.fractions[particle]), segments.lengths[particle]
        for end in range(2):
            ends[e, end] = segments.ends[2 * particle + end] - problem * size
        factors[e, 0] = LOG2_E * (h[particle] + t * (1 - t) * length * length / 2)
        factors[e, 1], factors[e, 2] = LOG2_E * (t - 1), LOG2_E * -t
        factors[e, 3] = 1 / length if length > 0 else 0.0
    near, shares = np.empty(count, np.uint32), new_panel(size, factors[0])
    zero, negligible = full(shares, 0), rounding_share(count, shares)

    def exponent(costs: Array, e: int) -> Lanes:
        at_start, at_end = load(costs, ends[e, 0]), load(costs, ends[e, 1])
        return factors[e, 0] + factors[e, 1] * at_start + factors[e, 2] * at_end

    for panel in range(start, stop):
        costs = costs_of(tile, problem, panel)
        # A particle far below the largest so far is far below the largest of all.
        top, mass, n_near, depth = full(zero, -np.inf), zero, 0, full(zero, math.log2(negligible))
        for e in range(count):
            near[np.uintp(n_near)], exponents = e, exponent(costs, e)
            n_near += count_above(exponents, top + depth) > 0
            top = maximum(top, exponents)
        for j in range(size):
            store(shares, j, zero)
        for e in near[:n_near]:
            term = drop_below(exp2(maximum(exponent(costs, e) - top, SINGLE_FLOOR)), negligible)
            mass += term
            store(shares, ends[e, 0], load(shares, ends[e, 0]) - term * factors[e, 3])
            store(shares, ends[e, 1], load(shares, ends[e, 1]) + term * factors[e, 3])
        inverse = 1 / mass
        for j in range(size):
            store(shares, j, load(shares, j) * inverse)
        add_up(shares, means, tile, problem, panel)
