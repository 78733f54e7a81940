"""The places where a wide plan's field is evaluated: noise around the nodes of drawn segments."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._compiled import helper, program
from ..._compiled.primitives import (
    BLOCK,
    Block,
    Pointer,
    Values,
    block,
    gather,
    indices,
    load,
    maximum,
    minimum,
    read,
    real,
    scatter,
    store,
    where,
)
from ..._sampling import accumulate, random_uniform, search
from ..._tensors import take
from ..noise import Noise
from .route import FAR
from .wide_plan import NODE, WidePlan

# The projection has two unknowns for each anchor, so four probes leave equations to spare even on
# a line. Anchors are drawn by weight.
ANCHORS, REPEATS = 128, 4
FITTED = ANCHORS * REPEATS
# Keeps sums of rates within float32. A lighter point adds nothing to the flow.
LIGHTEST = 1e-20


class Probes(NamedTuple):
    places: Tensor  # (B, P, D): first the FITTED ones, REPEATS for each anchor in turn
    anchors: Tensor  # (B, ANCHORS, D)
    rates: Tensor  # (B, N + M): the probes of each point's segments, for a unit of their mass


class _Picks(NamedTuple):
    ends: Tensor  # (B, P, 2): a point and its partner, numbered through the batch
    fractions: Tensor  # (B, P): how far toward the partner the probe's centre is
    rates: Tensor


def draw_probes(plan: WidePlan, noise: Noise) -> Probes:
    points, weights = plan.points, plan.problem.weights
    problems, n, m = plan.lengths.shape
    own = plan.settings.own_probes
    ends = points.new_empty((problems, FITTED + own, 2), dtype=torch.int64)
    picks = _Picks(ends, points.new_empty(ends.shape[:2]), points.new_empty(weights.shape))
    segments = _Segments(n, m, *plan.running_totals, plan.lengths)
    laws = weights, plan.summary.cells, own, torch.empty_like(weights)
    triton, stream = plan.problem.backend.triton, noise.new_stream()
    _pick_segments(triton, problems, n + m, segments, *laws, noise.seeds, stream, picks)

    starts, stops = take(points, ends).unbind(2)
    centres = starts.lerp(stops, picks.fractions[..., None])
    # Two probes in a row get opposite noise.
    offsets = noise.antithetic(points, FITTED + own).unflatten(1, (2, -1)).transpose(1, 2)
    places = (centres.unflatten(1, (-1, 2)) + offsets).flatten(1, 2)
    return Probes(places, centres[:, :FITTED:REPEATS], picks.rates)


class _Segments(NamedTuple):
    n: int
    m: int
    along_rows: Tensor
    along_columns: Tensor
    lengths: Tensor


@program
def _pick_segments(
    problem: int,
    segments: _Segments,
    weights: Pointer,
    cells: Pointer,
    own: int,
    passed: Pointer,
    seeds: Pointer,
    stream: int,
    picks: _Picks,
) -> None:
    """Pick points on randomly shifted lattices: the anchors by weight, and the others by cells."""
    size, seed, first = segments.n + segments.m, read(seeds, problem), problem * (FITTED + own)

    mass, shift = accumulate(weights, passed, problem, size), random_uniform(seed, stream, 0)
    for start in range(0, FITTED, BLOCK):
        j, anchor = block(0, FITTED, start), indices(start) // REPEATS
        point = search(passed, problem, size, (anchor + shift) * (mass / ANCHORS), start, j)
        level = random_uniform(seed, stream, 2 + anchor)
        _pick_partner(segments, problem, point, level, start, j, first + indices(start), picks)

    count, shift = accumulate(cells, passed, problem, size), random_uniform(seed, stream, 1)
    for start in range(0, own, BLOCK):
        j, slot = block(0, own, start), FITTED + indices(start)
        point = search(passed, problem, size, (indices(start) + shift) * (count / own), start, j)
        level = random_uniform(seed, stream, 2 + slot)
        _pick_partner(segments, problem, point, level, start, j, first + slot, picks)

    for start in range(0, size, BLOCK):
        j = block(problem, size, start)
        cells_per_mass = load(cells, j) / maximum(load(weights, j), LIGHTEST)
        store(picks.rates, j, FITTED / mass + own / count * cells_per_mass)


@helper
def _pick_partner(
    segments: _Segments,
    problem: int,
    point: Values,
    level: Values,
    start: int,
    j: Block,
    slot: Values,
    picks: _Picks,
) -> None:
    """Draw a segment of the point by its mass. A far one's probe stays at the point."""
    n, m = segments.n, segments.m
    first = problem * (n + m)
    in_x = point - first < n
    row, column = minimum(point - first, n - 1), maximum(point - first - n, 0)
    drawn_column = _draw(segments.along_rows, problem * n + row, m, level, start, j)
    drawn_row = _draw(segments.along_columns, problem * m + column, n, level, start, j)
    row, column = where(in_x, row, drawn_row), where(in_x, drawn_column, column)
    length = gather(segments.lengths, (problem * n + row) * m + column, j)
    scatter(picks.ends, 2 * slot, j, point)
    scatter(picks.ends, 2 * slot + 1, j, first + where(in_x, n + column, row))
    scatter(picks.fractions, slot, j, where(length < FAR, real(NODE), 0.0))


@helper
def _draw(totals: Pointer, row: Values, size: int, level: Values, start: int, j: Block) -> Values:
    whole = gather(totals, (row + 1) * size - 1, j)
    return search(totals, row, size, level * whole, start, j) - row * size
