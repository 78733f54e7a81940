"""Measuring each problem's clouds on their device: the box they need, and whether flux would do."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compiled import helper, program
from ..._compiled.lanes import NARROW
from ..._compiled.primitives import (
    BLOCK,
    Pointer,
    absolute,
    block,
    exp,
    floor,
    gather,
    indices,
    integer,
    largest,
    load,
    log,
    maximum,
    minimum,
    read,
    real,
    scatter,
    sqrt,
    total,
    where,
    write,
)
from ..common import Request
from .splines import STENCIL_RADIUS

EPSILON = torch.finfo(torch.float64).eps
# About a gigabyte, for the fields and for the matrices.
MAX_CELLS, MAX_SIDE = 2**24, 2**11
# What a cell costs outside the transforms, as a number of cells along an axis.
POINTWISE_WORK = 40
# In sigmas. The walls reflect the noise. Clouds much smaller than sigma differ only in higher
# moments, whose flows lie further out, and so get the wide margin.
MARGIN, WIDE_MARGIN = 3.5, 5.0
# A cell's length in sigmas is its spacing. Here are the least, and that of a box that has just
# `cheap_cells`. Beyond that it grows only as this root of the volume, so that a box ten times as
# large reaches the greatest.
MIN_SPACING, CHEAP_SPACING, SPACING_ROOT = 0.35, 0.86, 8
# Flux is within about 3% if neighbours are this many sigmas apart, so that their flows do not meet,
SPARSE_SIGMAS = 7.0
# or if the means are so many sigmas and so many neighbours apart that all flows go one way.
FAR_SIGMAS, FAR_NEIGHBOURS = 5.0, 2.25
# A flow of this many sigmas counts as long. If it is also thin, the grid's gradients are 10 to 15%
# off and flux's are not, so the grid must be this many times cheaper.
LONG_SIGMAS, THIN_FLOW_PENALTY = 15.0, 20.0
# A box whose diagonal is this many typical distances is set by outliers; Gaussian clouds reach 7.
# Outliers' faint flows converge slowly, so cropping is tried from this share of the usual work on.
OUTLIER_DIAGONAL, OUTLIER_WORK_SHARE = 10.0, 0.02
# The points of each cloud whose nearest neighbour is found. Their mean is good to about 10%.
NEIGHBOUR_QUERIES = 32
# A neighbour's distance is clamped to these sigmas, beyond which it says no more about overlap.
NEAREST, FARTHEST = 0.5, 32.0

# The columns of a problem's summary: its box's cells and longest side, and three flags. DECLINED is
# the opposite of CHOSEN, so that one maximum over the batch tells both "any" and "all". OVERSIZED
# means that the box is large or declined, while flux would overestimate or be slow.
CELLS, SIDE, CHOSEN, DECLINED, OVERSIZED, SUMMARY_SIZE = range(6)


class Rules(NamedTuple):
    budget: float  # the work that the grid may take if flux would be accurate
    budget_if_flux_high: float  # and if flux would overestimate
    crop_above: float  # the work from which on smaller boxes should be tried
    max_spacing: float  # these two are as in `boxes.Settings`
    cheap_cells: float


class Survey(NamedTuple):
    sizes: Tensor  # (B, D)
    origin: Tensor  # (B, 1, D): the first point
    offset: Tensor  # (B, 1, D): its place in the box, in cells
    extents: Tensor  # (B, D), in sigmas
    cell: Tensor  # (B, 1): the length of a cell
    mean_gap: Tensor  # (B, 1): the distance between the means, a lower bound on the value
    rms_distance: Tensor  # (B, 1): the root mean square of |x − y|, an upper bound
    thinness: Tensor  # (B, 1): from 0 to 1, where all mass moves one way and far
    summary: Tensor  # (B, SUMMARY_SIZE), int64


class _BothClouds(NamedTuple):
    points: Pointer
    weights: Pointer
    dim: int
    x_count: int  # the points of x, which come first
    total: int  # the points of both clouds


def survey(request: Request, points: Tensor, weights: Tensor, count: int, rules: Rules) -> Survey:
    """Measure the float64 `points`, whose first `count` are x's, and rescale them to cells."""
    problems, size, dim = points.shape
    found = Survey(
        sizes=points.new_empty(problems, dim, dtype=torch.int64),
        origin=points.new_empty(problems, 1, dim),
        offset=points.new_empty(problems, 1, dim),
        extents=points.new_empty(problems, dim),
        cell=points.new_empty(problems, 1),
        mean_gap=points.new_empty(problems, 1),
        rms_distance=points.new_empty(problems, 1),
        thinness=points.new_empty(problems, 1),
        summary=points.new_empty(problems, SUMMARY_SIZE, dtype=torch.int64),
    )
    cloud = _BothClouds(points, weights, dim, count, size)
    _survey(request.triton, problems, size, cloud, request.sigma.contiguous(), rules, found)
    return found


@program
def _survey(problem: int, cloud: _BothClouds, sigmas: Pointer, rules: Rules, found: Survey) -> None:
    sigma, axes = read(sigmas, problem), problem * cloud.dim
    gap, diagonal, distance, log_volume = real(0), real(0), real(0), real(0)
    for axis in range(cloud.dim):
        low, high, shift, squares = _axis_statistics(cloud, problem, axis)
        write(found.offset, axes + axis, (low + high) / 2)
        extent = minimum((high - low) / sigma, real(MAX_CELLS))
        write(found.extents, axes + axis, extent)
        gap, diagonal = gap + shift * shift, diagonal + (high - low) * (high - low)
        distance, log_volume = distance + squares, log_volume + log(extent + 2 * MARGIN)
    rounding = real(EPSILON) * (cloud.total + 1)  # of a sum over the points
    distance, diagonal = sqrt(maximum(distance, gap) + rounding * diagonal), sqrt(diagonal)
    gap = where(sqrt(gap) > rounding * diagonal, sqrt(gap), real(0))
    # This is 1 for a translation of a small cloud, and 0 for equal means.
    alignment = where(gap > 0, gap * gap / (distance * distance), real(0))
    write(found.mean_gap, problem, gap)
    write(found.rms_distance, problem, distance)
    thinness = alignment * alignment * alignment * minimum(gap / (LONG_SIGMAS * sigma), real(1))
    write(found.thinness, problem, thinness)

    # Small boxes get finer cells, because a ridge of the critic snaps to them.
    excess = log_volume - log(real(rules.cheap_cells))
    spacing = minimum(exp(excess / cloud.dim), CHEAP_SPACING * exp(excess / SPACING_ROOT))
    spacing = minimum(maximum(spacing, real(MIN_SPACING)), real(rules.max_spacing))
    margin = MARGIN + (WIDE_MARGIN - MARGIN) * exp(-diagonal / (3 * sigma))
    cells, side, work = real(1), real(0), real(POINTWISE_WORK)
    for axis in range(cloud.dim):
        extent = read(found.extents, axes + axis)
        size = floor(extent / spacing + 2 * maximum(margin / spacing, real(STENCIL_RADIUS))) + 1
        size = where(axis == cloud.dim - 1, floor((size + NARROW - 1) / NARROW) * NARROW, size)
        write(found.sizes, axes + axis, integer(size))
        middle = read(found.offset, axes + axis) / (spacing * sigma)
        write(found.offset, axes + axis, (size - 1) / 2 - middle)
        cells, side, work = cells * size, maximum(side, size), work + size
    work *= cells

    # The grid is wanted if it is faster than flux, or else if flux would overestimate.
    wanted = work * (1 + THIN_FLOW_PENALTY * thinness) <= rules.budget
    if not wanted:
        apart = _neighbour_distance(cloud, problem, sigma)
        far = gap / sigma >= maximum(real(FAR_SIGMAS), FAR_NEIGHBOURS * apart)
        wanted = (apart < SPARSE_SIGMAS) & (not far)
    fits = (cells <= MAX_CELLS) & (side <= MAX_SIDE)
    chosen = wanted & fits & (work <= rules.budget_if_flux_high)
    has_outliers = diagonal > OUTLIER_DIAGONAL * distance
    limit = rules.crop_above * where(has_outliers, OUTLIER_WORK_SHARE, 1.0)
    slow_flux = rules.budget > rules.crop_above
    oversized = ((work > limit) & (wanted | slow_flux)) | (slow_flux & (not chosen))
    cells, side = where(chosen, cells, real(0)), where(chosen, side, real(0))
    for axis in range(cloud.dim):
        _rescale_to_cells(cloud, problem, axis, spacing * sigma, found)
    summary = problem * SUMMARY_SIZE
    write(found.cell, problem, spacing * sigma)
    write(found.summary, summary + CELLS, integer(cells))
    write(found.summary, summary + SIDE, integer(side))
    write(found.summary, summary + CHOSEN, integer(chosen))
    write(found.summary, summary + DECLINED, 1 - integer(chosen))
    write(found.summary, summary + OVERSIZED, integer(oversized))


@helper
def _axis_statistics(cloud: _BothClouds, problem: int, axis: int) -> Any:
    """Return an axis's least and greatest coordinate, and the mean and mean square of x − y.

    Coordinates are relative to the first point, to keep their digits far from the origin.
    """
    first = problem * cloud.total * cloud.dim + axis
    origin, below, above = read(cloud.points, first), real(0), real(0)
    shift, both, squares = real(0), real(0), real(0)
    for start in range(0, cloud.total, BLOCK):
        j = block(problem, cloud.total, start)
        places = gather(cloud.points, first + integer(indices(start)) * cloud.dim, j) - origin
        below, above = maximum(below, largest(-places, j)), maximum(above, largest(places, j))
        weights = load(cloud.weights, j)
        shift += total(weights * places, j)
        both += total(absolute(weights) * places, j)
        squares += total(absolute(weights) * places * places, j)
    return -below, above, shift, squares - (both * both - shift * shift) / 2


@helper
def _rescale_to_cells(
    cloud: _BothClouds, problem: int, axis: int, cell: float, found: Survey
) -> None:
    first, own = problem * cloud.total * cloud.dim + axis, problem * cloud.dim + axis
    origin, offset = read(cloud.points, first), read(found.offset, own)
    write(found.origin, own, origin)
    for start in range(0, cloud.total, BLOCK):
        j, at = block(problem, cloud.total, start), first + integer(indices(start)) * cloud.dim
        scatter(cloud.points, at, j, (gather(cloud.points, at, j) - origin) / cell + offset)


@helper
def _neighbour_distance(cloud: _BothClouds, problem: int, sigma: float) -> float:
    """Return the geometric mean of the distance to the next other place in a cloud, in sigmas."""
    logs = real(0)
    for query in range(2 * NEIGHBOUR_QUERIES):
        in_x = query < NEIGHBOUR_QUERIES
        size = where(in_x, cloud.x_count, cloud.total - cloud.x_count)
        first = (problem * cloud.total + where(in_x, 0, cloud.x_count)) * cloud.dim
        own = first + integer(query % NEIGHBOUR_QUERIES) * size // NEIGHBOUR_QUERIES * cloud.dim
        nearest = real(FARTHEST * FARTHEST)
        for start in range(0, size, BLOCK):
            j, at = block(0, size, start), first + integer(indices(start)) * cloud.dim
            squares = real(at * 0)
            for axis in range(cloud.dim):
                step = (gather(cloud.points, at + axis, j) - read(cloud.points, own + axis)) / sigma
                squares += step * step
            nearest = minimum(nearest, -largest(-where(squares > 0, squares, nearest), j))
        logs += log(maximum(nearest, real(NEAREST * NEAREST)))
    apart: float = exp(logs / (4 * NEIGHBOUR_QUERIES))
    return apart
