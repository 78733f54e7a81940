"""What the choice of route must know of the clouds: the gap between their means, and their overlap.

Each program first asks whether the answer can still matter, so ordinary problems cost it nothing.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._compiled import helper, program
from ..._compiled.primitives import (
    BLOCK,
    Pointer,
    block,
    exp,
    gather,
    indices,
    largest,
    load,
    minimum,
    read,
    real,
    sqrt,
    total,
    where,
    write,
)
from ..._sampling import row_total
from ..._solver import Plan

# Two noises whose centres are this far apart, squared and in sigmas, overlap by only e^-12.
APART = 48.0
# In many dimensions, the first few coordinates mostly show that two points are apart. If not, ever
# more are added at a time.
FIRST_AXES, AXES_GROWTH = 32, 4
# The tasks that share one problem: about as many as a GPU has multiprocessors.
TASKS = 64


class Survey(NamedTuple):
    """Sums that are spread over a problem's tasks, (B, tasks), and the cells."""

    tasks: int
    squared_gap: Tensor  # infinite where the cost is too long to ask
    overlap: Tensor  # the share of the density at a point that is due to other places, on average
    cells: Tensor  # (B, N + M): each point's weight over that density, which is 1 if it is alone


class _Cloud(NamedTuple):
    points: Tensor
    weights: Tensor
    size: int
    dim: int


def new_survey(plan: Plan) -> Survey:
    weights = plan.problem.weights
    tasks = min(TASKS, weights.shape[1])
    squared_gap, overlap = weights.new_empty(2, len(weights), tasks)
    return Survey(tasks, squared_gap, overlap, torch.empty_like(weights))


def fill_survey(
    survey: Survey, plan: Plan, sigma: Tensor, longest: float, largest_gap: float
) -> None:
    """Look at the problems that cost less than `longest` sigmas.

    Overlap and cells are only found where the gap is under the share `largest_gap` of the cost.
    """
    problem, triton = plan.problem, plan.problem.backend.triton
    x, y = (
        _Cloud(points.contiguous(), weights.contiguous(), *points.shape[1:])
        for points, weights in ((problem.x, problem.a), (problem.y, problem.b))
    )
    tasks, size = len(sigma) * survey.tasks, max(x.size, y.size)
    _measure_gap(triton, tasks, size, x, y, sigma, plan.cost, longest, survey)
    _count_cells(triton, tasks, size, x, y, sigma, plan.cost, largest_gap, survey)


@helper
def mean_gap(survey: Survey, problem: int) -> float:
    return sqrt(row_total(survey.squared_gap, problem, survey.tasks))


@program
def _measure_gap(
    task: int, x: _Cloud, y: _Cloud, sigma: Pointer, cost: Pointer, longest: float, survey: Survey
) -> None:
    """In float64, because between near copies the gap is below the rounding of float32's means."""
    problem, square = task // survey.tasks, real(1e300)
    if read(cost, problem) < longest * read(sigma, problem):
        square = real(0)
        for axis in range(task % survey.tasks, x.dim, survey.tasks):
            gap = _mean(x, problem, axis) - _mean(y, problem, axis)
            square += gap * gap
    write(survey.squared_gap, task, square)


@helper
def _mean(cloud: _Cloud, problem: int, axis: int) -> float:
    mean = real(0)
    for start in range(0, cloud.size, BLOCK):
        j, point = block(problem, cloud.size, start), problem * cloud.size + indices(start)
        mean += total(load(cloud.weights, j) * gather(cloud.points, point * cloud.dim + axis, j), j)
    return mean


@program
def _count_cells(
    task: int,
    x: _Cloud,
    y: _Cloud,
    sigma: Pointer,
    cost: Pointer,
    largest_gap: float,
    survey: Survey,
) -> None:
    """Splitting a point into copies changes neither the overlap nor the sum of the cells."""
    problem, overlap = task // survey.tasks, real(0)
    if mean_gap(survey, problem) < largest_gap * read(cost, problem):
        first = problem * (x.size + y.size)
        overlap += _count_in(x, task, read(sigma, problem), first, survey) / 2
        overlap += _count_in(y, task, read(sigma, problem), first + x.size, survey) / 2
    write(survey.overlap, task, overlap)


@helper
def _count_in(cloud: _Cloud, task: int, sigma: float, first: int, survey: Survey) -> float:
    """Write the cells of this task's points from `first` on, and return their overlap."""
    problem, overlap = task // survey.tasks, real(0)
    for index in range(task % survey.tasks, cloud.size, survey.tasks):
        weight = read(cloud.weights, problem * cloud.size + index)
        density, from_others = _density(cloud, problem, problem * cloud.size + index, sigma)
        cell = where(weight > 0, weight / density, 0.0)
        write(survey.cells, first + index, cell)
        overlap += cell * from_others
    return overlap


@helper
def _density(cloud: _Cloud, problem: int, point: int, sigma: float) -> tuple[float, float]:
    """Return sum_j w_j exp(-d_j^2 / 4 sigma^2) over the cloud, and the part with d_j > 0."""
    points, dim = cloud.points, cloud.dim
    density, from_others, per_square = real(0), real(0), 1 / (sigma * sigma)
    for start in range(0, cloud.size, BLOCK):
        j, other = block(problem, cloud.size, start), problem * cloud.size + indices(start)
        square, axis = real(0 * other), 0
        while (axis < dim) & (largest(APART - square, j) > 0):
            stop = minimum(AXES_GROWTH * axis + FIRST_AXES, dim)
            part = gather(points, other * dim, j)
            part -= part  # 0 in the points' dtype, which a CPU adds up faster than float64
            for k in range(axis, stop):
                step = gather(points, other * dim + k, j) - read(points, point * dim + k)
                part += step * step
            square, axis = square + per_square * real(part), stop
        if largest(APART - square, j) > 0:
            term = where(square < APART, load(cloud.weights, j) * exp(-square / 4), 0.0)
            density += total(term, j)
            from_others += total(where(square > 0, term, 0.0), j)
    return density, from_others
