"""Which problems take the wide route, and how precisely their pairs must be computed.

Two programs decide all of it, so that a GPU is waited for once. docs/wide_flux.md gives the rule.
"""

from functools import reduce
from operator import or_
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
    integer,
    largest,
    maximum,
    minimum,
    read,
    real,
    total,
    where,
    write,
)
from ..._sampling import row_total
from ..._solver import Plan
from ..._tensors import rounds_products
from ..common import Request
from .field import FLOAT32_SIGMAS

# The wide route holds a few N x M matrices, and multiplies them by the probes' Gaussians.
MAX_PAIRS, MAX_POINTS = 2**23, 2**13

# Each pair is a band, over which the wide route's share of the result goes from 1 to 0.
# The plan's cost in sigmas: longer segments seldom meet, and are too long for two nodes.
SHORT, LONG = 4.0, 6.0
# The gap between the means over the cost. The value lies between the two, so near 1 little cancels.
SMALL_GAP, LARGE_GAP = 0.8, 0.9
# The share of the density at a point that is due to other places. Without it, both routes agree.
OVERLAPPING, ISOLATED = 0.02, 0.01
# The number of noise-sized cells that the clouds fill. Each needs a probe, for its gradient.
FEW_CELLS, MANY_CELLS = 2048.0, 3072.0

# Besides those of the projection, each cell has its own probes. More than these would hardly lower
# the gradient's error. Their number is a power of 2 or one for each point, whichever is less, so
# that a batch falls into few groups.
PROBES_PER_CELL, MIN_OWN_PROBES, MAX_OWN_PROBES = 4, 256, 2048
# In sigmas. No blur moves mass this far (e^-24), and up to here exp(d^2 / 12) fits float32 (e^33).
FAR = 20.0

# Two noises whose centres are this far apart, squared and in sigmas, overlap by only e^-12.
APART = 48.0
# In many dimensions, this many coordinates mostly suffice to show that two points are apart.
AXES_AT_ONCE = 16
# The tasks that share one problem's points: about a GPU's multiprocessors.
TASKS = 64

# Rounding may move the flow by this share of the cost. Its errors are random, and mostly cancel.
ROUNDING_PER_COST = 0.01
# The most that a squared distance in sigmas may be off by. The projection's ridge absorbs that.
SQUARE_ERROR = 5e-5
# Relative errors: of the two dtypes, and of `matmul` where torch rounds its products.
SINGLE, DOUBLE, SPLIT_PRODUCT = 2.0**-23, 2.0**-52, 2.0**-17

# A problem's needs are read as one integer: these bits, and above them its number of own probes.
PARTICLES, PARTICLES_IN_FLOAT64, WIDE_IN_FLOAT64, DIFFERENCES, FAR_SEGMENTS = 1, 2, 4, 8, 16
PROBES_UNIT = 32


class Effort(NamedTuple):
    """What the wide route must spend on some problems."""

    own_probes: int
    float64: bool
    differences: bool  # distances from inner products would lose too many digits
    far_segments: bool  # there may be some


class Route(NamedTuple):
    share: Tensor  # (B, 1): that of the wide route in the result
    cost: Tensor  # (B, 1): the sharp plan's
    cells: Tensor  # (B, N + M): each point's share of a noise-sized cell, if the problem is wide
    particles: bool  # whether any problem needs them
    particles_in_float64: bool
    wide: list[tuple[Effort, list[int]]]  # the problems with a share, in groups


class _Sizes(NamedTuple):
    """(B, 1)."""

    sigma: Tensor
    cost: Tensor
    mean_gap: Tensor
    resolution: Tensor
    extent: Tensor


def choose_route(plan: Plan, request: Request) -> Route:
    """Decide from the sharp `plan`, at `request.sigma`."""
    problem, scales, triton = plan.problem, plan.problem.scales, request.triton
    (problems, n, dim), m = problem.x.shape, problem.y.shape[1]
    plain = request.noise == "gaussian" and request.reach is None and request.blur is None
    possible = plain and n * m <= MAX_PAIRS and n + m <= MAX_POINTS
    sizes = _Sizes(request.sigma, plan.cost, scales.mean_gap, scales.resolution, scales.extent)

    points, tasks = problem.centred(problem.x.dtype), min(TASKS, n + m)
    overlaps, cells = plan.cost.new_empty(problems, tasks), torch.empty_like(problem.weights)
    if possible:
        clouds = points, problem.weights, n, m, dim
        _count_cells(triton, problems * tasks, max(n, m), tasks, sizes, *clouds, overlaps, cells)

    share, needs = torch.empty_like(plan.cost), plan.cost.new_empty(problems, dtype=torch.int32)
    rounding = SINGLE if points.dtype == torch.float32 else DOUBLE
    rounding = SPLIT_PRODUCT if rounds_products(points) else rounding
    inputs = possible, sizes, n + m, dim, rounding, tasks, overlaps, cells
    _decide(triton, problems, tasks, *inputs, share, needs)
    return _as_route(share, plan.cost, cells, needs.tolist())


def _as_route(share: Tensor, cost: Tensor, cells: Tensor, needs: list[int]) -> Route:
    """Problems can share their precision, but the number of probes must be each one's own."""
    groups: dict[int, list[int]] = {}
    for problem, bits in enumerate(needs):
        if bits >= PROBES_UNIT:
            groups.setdefault(bits // PROBES_UNIT, []).append(problem)
    wide = []
    for own_probes, problems in groups.items():
        bits = reduce(or_, (needs[problem] for problem in problems))
        flags = (bool(bits & flag) for flag in (WIDE_IN_FLOAT64, DIFFERENCES, FAR_SEGMENTS))
        wide.append((Effort(own_probes, *flags), problems))
    bits = reduce(or_, needs)
    return Route(
        share, cost, cells, bool(bits & PARTICLES), bool(bits & PARTICLES_IN_FLOAT64), wide
    )


@helper
def _ramp(value: float, one_at: float, zero_at: float) -> float:
    return minimum(maximum((value - zero_at) / (one_at - zero_at), 0.0), 1.0)  # type: ignore[no-any-return]


@helper
def _share_by_cost(sizes: _Sizes, problem: int) -> float:
    """The part of the rule that needs no look at the pairs."""
    cost = read(sizes.cost, problem)
    short = _ramp(cost / read(sizes.sigma, problem), SHORT, LONG)
    cancels = _ramp(read(sizes.mean_gap, problem) / cost, SMALL_GAP, LARGE_GAP)
    return where(cost > read(sizes.resolution, problem), short * cancels, 0.0)  # type: ignore[no-any-return]


@program
def _count_cells(
    task: int,
    tasks: int,
    sizes: _Sizes,
    points: Pointer,
    weights: Pointer,
    n: int,
    m: int,
    dim: int,
    overlaps: Pointer,
    cells: Pointer,
) -> None:
    """For some points, find their weight over their own cloud's density: 1 if they are alone.

    These ratios add up to the number of cells. Splitting a point into copies changes neither that
    number nor the overlap.
    """
    problem, overlap = task // tasks, real(0)
    if _share_by_cost(sizes, problem) > 0:
        sigma = read(sizes.sigma, problem)
        for index in range(task % tasks, n + m, tasks):
            point, first = problem * (n + m) + index, problem * (n + m) + where(index < n, 0, n)
            size, weight = where(index < n, n, m), read(weights, point)
            density, from_others = _density(points, weights, point, first, size, dim, sigma)
            ratio = where(weight > 0, weight / density, 0.0)
            overlap += ratio * from_others / 2
            write(cells, point, ratio)
    write(overlaps, task, overlap)


@helper
def _density(
    points: Pointer, weights: Pointer, point: int, first: int, size: int, dim: int, sigma: float
) -> tuple[float, float]:
    """Return sum_j w_j exp(-d_j^2 / 4 sigma^2) over a cloud, and the part with d_j > 0."""
    density, from_others, per_square = real(0), real(0), 1 / (sigma * sigma)
    for start in range(0, size, BLOCK):
        j, other = block(0, size, start), first + indices(start)
        square, axis = real(0 * other), 0
        while (axis < dim) & (largest(APART - square, j) > 0):
            for k in range(axis, minimum(axis + AXES_AT_ONCE, dim)):
                step = real(gather(points, other * dim + k, j) - read(points, point * dim + k))
                square += step * step * per_square
            axis += AXES_AT_ONCE
        if largest(APART - square, j) > 0:
            term = where(square < APART, gather(weights, other, j) * exp(-square / 4), 0.0)
            density += total(term, j)
            from_others += total(where(square > 0, term, 0.0), j)
    return density, from_others


@program
def _decide(
    problem: int,
    possible: bool,
    sizes: _Sizes,
    size: int,
    dim: int,
    rounding: float,
    tasks: int,
    overlaps: Pointer,
    cells: Pointer,
    shares: Pointer,
    needs: Pointer,
) -> None:
    share, own_probes = real(0), integer(MIN_OWN_PROBES)
    if possible:
        share = _share_by_cost(sizes, problem)
    if share > 0:
        count = row_total(cells, problem, size)
        share *= _ramp(count, FEW_CELLS, MANY_CELLS)
        share *= _ramp(row_total(overlaps, problem, tasks), OVERLAPPING, ISOLATED)
        while (own_probes < PROBES_PER_CELL * count) & (own_probes < MAX_OWN_PROBES):
            own_probes *= 2
    own_probes = minimum(own_probes, maximum(size + size % 2, MIN_OWN_PROBES))  # they come in pairs
    write(shares, problem, share)

    # An error in a Gaussian's exponent moves that share of the mass by a sigma, or across the
    # clouds if they are smaller. With differences the exponent's size is that of the noise.
    sigma = read(sizes.sigma, problem)
    extent = read(sizes.extent, problem) / sigma
    allowed = ROUNDING_PER_COST * read(sizes.cost, problem) / sigma / minimum(extent, 1.0)
    spread_out = extent > FLOAT32_SIGMAS
    double = spread_out | (rounding * (extent + dim) > allowed)
    square_error = where(double, DOUBLE, real(rounding)) * extent * extent
    bits = where(share < 1, PARTICLES, 0) | where(spread_out, PARTICLES_IN_FLOAT64, 0)
    bits |= where(double, WIDE_IN_FLOAT64, 0) | where(2 * extent < FAR, 0, FAR_SEGMENTS)
    bits |= where(square_error > minimum(allowed, SQUARE_ERROR), DIFFERENCES, 0)
    write(needs, problem, bits + PROBES_UNIT * where(share > 0, own_probes, 0))
