"""Which route each problem takes, and how precisely their pairs must be computed.

Programs decide all of it, so that a GPU is waited for once. docs/wide_flux.md gives the rule.
"""

from functools import reduce
from operator import or_
from typing import NamedTuple

import torch
from torch import Tensor

from ..._compiled import helper, program
from ..._compiled.primitives import (
    Pointer,
    integer,
    maximum,
    minimum,
    read,
    real,
    where,
    write,
)
from ..._sampling import row_total
from ..._solver import Plan
from ..._tensors import rounds_products
from ..common import Request
from .field import FLOAT32_SIGMAS
from .survey import Survey, fill_survey, mean_gap, new_survey

# The wide route holds a few N x M matrices, and multiplies them by the probes' Gaussians.
MAX_PAIRS, MAX_POINTS = 2**23, 2**13

# Each pair is a band, over which the wide route's share of the result goes from 1 to 0.
# The plan's cost in sigmas: longer segments seldom meet, and are too long for two nodes.
SHORT, LONG = 4.0, 6.0
# The gap between the means over the cost. The value lies between the two, so near 1 little cancels.
SMALL_GAP, LARGE_GAP = 0.8, 0.9
# The share of the density at a point that is due to other places. Without it, both routes agree.
OVERLAPPING, ISOLATED = 0.004, 0.002
# The number of noise-sized cells that the clouds fill. Each needs a probe, for its gradient.
FEW_CELLS, MANY_CELLS = 2048.0, 3072.0

# Besides those of the projection, each cell has its own probes. More than these would hardly lower
# the gradient's error, and with half the least number the value's noise nearly doubles. The number
# is a power of 2, or one for each point if that is less, so that a batch falls into few groups.
PROBES_PER_CELL, MIN_OWN_PROBES, MAX_OWN_PROBES = 4, 512, 2048
# In sigmas. No blur moves mass this far (e^-24), and up to here exp(d^2 / 12) fits float32 (e^33).
FAR = 20.0

# Rounding may move the flow by this share of the cost. Its errors are random, and mostly cancel.
ROUNDING_PER_COST = 0.01
# The most that a squared distance in sigmas may be off by. The projection's ridge absorbs that.
SQUARE_ERROR = 5e-5
# Relative errors: of the two dtypes, and of `matmul` where torch rounds its products.
SINGLE, DOUBLE, SPLIT_PRODUCT = 2.0**-23, 2.0**-52, 2.0**-17

# A problem's needs are read as one integer: these bits, and above them its number of own probes.
PARTICLES, PARTICLES_IN_FLOAT64, WIDE_IN_FLOAT64, DIFFERENCES, FAR_SEGMENTS = 1, 2, 4, 8, 16
LONG_SEGMENTS, PROBES_UNIT = 32, 64


class WideSettings(NamedTuple):
    """What the wide route must spend on some problems."""

    own_probes: int
    float64: bool
    differences: bool  # distances from inner products would lose too many digits
    far_segments: bool  # there may be some


class RouteSummary(NamedTuple):
    """What the wide route uses of the rule's numbers. The distance lies between the first two."""

    mean_gap: Tensor  # (B, 1)
    cost: Tensor  # (B, 1): the sharp plan's
    cells: Tensor  # (B, N + M): each point's share of a noise-sized cell


class Route(NamedTuple):
    share: Tensor  # (B, 1): that of the wide route in the result
    summary: RouteSummary  # only for the problems with a share
    long_segments: bool  # whether any problem has only long segments
    particles: bool  # whether any problem needs them
    particles_in_float64: bool
    wide: list[tuple[WideSettings, list[int]]]  # the problems with a share, in groups


class _Sizes(NamedTuple):
    points: int
    dim: int
    rounding: float
    sigma: Tensor
    resolution: Tensor
    extent: Tensor
    long_segments: Tensor


def choose_route(plan: Plan, request: Request) -> Route:
    """Decide from the sharp `plan`, at `request.sigma`."""
    problem, scales, survey = plan.problem, plan.problem.scales, new_survey(plan)
    (problems, n, dim), m = problem.x.shape, problem.y.shape[1]
    plain = request.noise == "gaussian" and request.reach is None and request.blur is None
    possible = plain and n * m <= MAX_PAIRS and n + m <= MAX_POINTS
    if possible:
        fill_survey(survey, plan, request.sigma, LONG, LARGE_GAP)

    rounding = SINGLE if problem.dtype == torch.float32 else DOUBLE
    rounding = SPLIT_PRODUCT if rounds_products(problem.x) else rounding
    sizes = _Sizes(
        n + m, dim, rounding, request.sigma, scales.resolution, scales.extent, plan.long_segments
    )
    share, gap = plan.cost.new_empty(2, problems, 1)
    summary = RouteSummary(gap, plan.cost, survey.cells)
    needs = share.new_empty(problems, dtype=torch.int32)
    _write_route(request.triton, problems, n + m, possible, sizes, survey, summary, share, needs)
    return _as_route(share, summary, needs.tolist())


def _as_route(share: Tensor, summary: RouteSummary, needs: list[int]) -> Route:
    """Problems can share their precision, but the number of probes must be each one's own."""
    groups: dict[int, list[int]] = {}
    for problem, bits in enumerate(needs):
        if bits >= PROBES_UNIT:
            groups.setdefault(bits // PROBES_UNIT, []).append(problem)
    wide = []
    for own_probes, problems in groups.items():
        bits = reduce(or_, (needs[problem] for problem in problems))
        flags = (bool(bits & flag) for flag in (WIDE_IN_FLOAT64, DIFFERENCES, FAR_SEGMENTS))
        wide.append((WideSettings(own_probes, *flags), problems))
    bits = reduce(or_, needs)
    long_segments, *particles = (
        bool(bits & it) for it in (LONG_SEGMENTS, PARTICLES, PARTICLES_IN_FLOAT64)
    )
    return Route(share, summary, long_segments, particles[0], particles[1], wide)


@helper
def _ramp(value: float, one_at: float, zero_at: float) -> float:
    return minimum(maximum((value - zero_at) / (one_at - zero_at), 0.0), 1.0)


@program
def _write_route(
    problem: int,
    possible: bool,
    sizes: _Sizes,
    survey: Survey,
    summary: RouteSummary,
    shares: Pointer,
    needs: Pointer,
) -> None:
    cost, share, own_probes = read(summary.cost, problem), real(0), integer(0)
    if possible & (cost > read(sizes.resolution, problem)):
        gap = mean_gap(survey, problem)
        write(summary.mean_gap, problem, gap)
        share = _ramp(cost / read(sizes.sigma, problem), SHORT, LONG)
        share *= _ramp(gap / cost, SMALL_GAP, LARGE_GAP)
        share *= _ramp(row_total(survey.overlap, problem, survey.tasks), OVERLAPPING, ISOLATED)
    if share > 0:
        cells = row_total(survey.cells, problem, sizes.points)
        share *= _ramp(cells, FEW_CELLS, MANY_CELLS)
        own_probes = where(share > 0, _own_probes(cells, sizes.points), 0)
    write(shares, problem, share)
    sharp = where(read(sizes.long_segments, problem) != 0, LONG_SEGMENTS, PARTICLES)
    bits = where(share < 1, sharp, 0) | _precision(sizes, problem, cost)
    write(needs, problem, bits + PROBES_UNIT * own_probes)


@helper
def _own_probes(cells: float, points: int) -> int:
    count = integer(MIN_OWN_PROBES)
    while (count < PROBES_PER_CELL * cells) & (count < MAX_OWN_PROBES):
        count *= 2
    even = points + points % 2  # probes come in pairs
    return minimum(count, maximum(even, MIN_OWN_PROBES))


@helper
def _precision(sizes: _Sizes, problem: int, cost: float) -> int:
    """Return the bits that follow from the clouds' extent in sigmas.

    An error in a Gaussian's exponent moves that share of the mass by a sigma, or across the clouds
    if they are smaller. The error grows with the extent, and with its square for inner products.
    """
    sigma = read(sizes.sigma, problem)
    extent = read(sizes.extent, problem) / sigma
    allowed = ROUNDING_PER_COST * cost / sigma / minimum(extent, 1.0)
    spread_out = extent > FLOAT32_SIGMAS
    double = spread_out | (sizes.rounding * (extent + sizes.dim) > allowed)
    square_error = where(double, DOUBLE, real(sizes.rounding)) * extent * extent
    bits = where(spread_out, PARTICLES_IN_FLOAT64, 0) | where(double, WIDE_IN_FLOAT64, 0)
    bits |= where(square_error > minimum(allowed, SQUARE_ERROR), DIFFERENCES, 0)
    return bits | where(2 * extent < FAR, 0, FAR_SEGMENTS)
