"""A plan as wide as the noise, whose net flow hardly turns in circles, as dense matrices."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._compiled import program
from ..._compiled.primitives import (
    BLOCK,
    Pointer,
    block,
    exp,
    gather,
    indices,
    load,
    maximum,
    read,
    real,
    sqrt,
    store,
    total,
    where,
    write,
)
from ..._solver import Plan, Schedule, Transport, solve, solve_symmetric
from ..._tensors import matmul, rounds_products
from ..common import Request
from .route import FAR, RouteSummary, WideSettings

# In sigmas, the cost is sqrt(d^2 + KNEE^2) and the blur is EPS. For short segments the kernel is
# then exp(-d^2 / 4.2), about the overlap of two noises. Long ones still cost their length.
KNEE, EPS = 3.0, 0.7
# An error in the marginals is a false flow over about a sigma, while the true one shrinks with the
# sharp plan's cost. So the tolerance is `tol` times this, times that cost in sigmas.
TOL_PER_COST = 0.03
# The stopping rule also charges each error for a journey to the centre, which between near copies
# it never makes. With this slack, even that would be only 3% of the cost.
FAR_SLACK = 30.0
# The two Gauss-Legendre nodes of a segment are this far along it from its ends.
NODE = 0.5 - 0.5 / math.sqrt(3)
# The length of a half-line that the noise at its end sees.
STUB = math.sqrt(math.pi / 2)
# Smaller factors become 0. Products of two could be subnormal, which is slow on a CPU.
LOG_FLOOR = {torch.float32: -40.0, torch.float64: -200.0}
BY_PRODUCTS, BY_DIFFERENCES = "use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist"


class FarSegments(NamedTuple):
    """Each leaves a stub at both of its ends, and the rest of it meets no other flow."""

    masses: Tensor  # (B, N + M): at each point
    flows: Tensor  # (B, N + M, D): their masses times their directions, from x to y
    length: Tensor  # (B, 1): mass times length, without the stubs


class _RowSums(NamedTuple):
    """Over the far segments of each point of x: mass, mass over length, and mass times length."""

    mass: Tensor
    per_length: Tensor
    length: Tensor


class WidePlan:
    """Lengths are in sigmas, and points are around the problem's origin.

    Attributes:
        points: x and then y.
        lengths: The distances between them, (B, N, M).
        near: Each segment's mass times exp(length^2 / 12), or 0 if it is far.
        running_totals: Of the masses along each row (B, N, M), and along each column (B, M, N).
        log_scalings: (B, N + M). A segment's mass is exp(those of its two ends - cost / EPS).
    """

    def __init__(
        self, problem: Transport, request: Request, summary: RouteSummary, settings: WideSettings
    ):
        self.problem, self.sigma = problem, request.sigma
        self.summary, self.settings = summary, settings
        dtype = torch.float64 if settings.float64 else problem.dtype
        self.solved = _solve_with_knee(problem, request, summary.cost, dtype, settings.float64)

        (problems, n), m, triton = problem.a.shape, problem.b.shape[1], request.triton
        self.points = problem.centred(dtype) / self.sigma.to(dtype)[..., None]
        x, y = self.points.tensor_split([n], 1)
        potentials = torch.cat([self.solved.rows.potential, self.solved.columns.potential], 1)
        logs = problem.weights.log().addcdiv_(potentials, self.solved.eps)
        self.log_scalings, self.lengths = logs.to(dtype), self._distances(x, y)

        masses, self.near = torch.empty_like(self.lengths), torch.empty_like(self.lengths)
        inputs = n, m, logs, self.lengths, LOG_FLOOR[dtype]
        _fill_masses(triton, problems * n, m, *inputs, masses, self.near)
        self.running_totals = masses.cumsum(2), masses.mT.cumsum(2).contiguous()
        self.far = (
            _far_segments(x, y, masses, self.lengths, triton) if settings.far_segments else None
        )

    def squared_distances(self, first: Tensor, second: Tensor) -> Tensor:
        """Between any points among the clouds."""
        return self._distances(first, second).square_()

    def _distances(self, first: Tensor, second: Tensor) -> Tensor:
        if not (self.settings.differences or rounds_products(first)):
            return torch.cdist(first, second, compute_mode=BY_PRODUCTS)
        if first.dtype == torch.float32 and not self.problem.backend.triton and first.is_cpu:
            # As exact, and in many dimensions several times faster than torch's differences.
            return torch.cdist(first.double(), second.double(), compute_mode=BY_PRODUCTS).float()
        return torch.cdist(first, second, compute_mode=BY_DIFFERENCES)


def _solve_with_knee(
    problem: Transport, request: Request, cost: Tensor, dtype: torch.dtype, near_copies: bool
) -> Plan:
    """One more coordinate, in which the clouds are KNEE apart, makes the distance that cost."""

    def lifted(points: Tensor) -> Tensor:
        points = pad(points, (0, 1))
        torch.mul(request.sigma.expand(points.shape[:2]), KNEE, out=points[..., -1])
        return points

    with_knee = replace(problem, x=lifted(problem.x), y=pad(problem.y, (0, 1)), dtype=dtype)
    eps, start = EPS * request.sigma, None
    if near_copies:
        # Sparse points exchange so little mass that any other start would take long to forget.
        copies = replace(with_knee, x=lifted(problem.y), a=problem.b)
        start = solve_symmetric(copies, problem, eps, measured=False).rows.potential
    return solve(
        with_knee,
        Schedule(eps),
        TOL_PER_COST * request.tol,
        start=start,
        tol_factor=cost / request.sigma,
        scaled_like=problem,
        far_slack=FAR_SLACK if near_copies else 1,
    )


def _far_segments(
    x: Tensor, y: Tensor, masses: Tensor, lengths: Tensor, triton: bool
) -> FarSegments:
    """This overwrites `masses`."""
    problems, n, m = masses.shape
    per_length, sums = torch.empty_like(masses), _RowSums(*masses.new_empty(3, problems, n))
    _keep_far(triton, problems * n, m, m, lengths, masses, per_length, sums)
    at_x = matmul(per_length, y).addcmul_(sums.per_length[..., None], x, value=-1)
    at_y = (per_length.sum(1)[..., None] * y).sub_(matmul(per_length.mT, x))
    return FarSegments(
        torch.cat([sums.mass, masses.sum(1)], 1),
        torch.cat([at_x, at_y], 1),
        sums.length.sum(1, keepdim=True),
    )


@program
def _keep_far(
    row: int, m: int, lengths: Pointer, masses: Pointer, per_length: Pointer, sums: _RowSums
) -> None:
    mass_sum, per_length_sum, length_sum = real(0), real(0), real(0)
    for start in range(0, m, BLOCK):
        j = block(row, m, start)
        length = real(load(lengths, j))
        mass = where(length < FAR, 0.0, real(load(masses, j)))
        store(masses, j, mass)
        store(per_length, j, mass / maximum(length, FAR))
        mass_sum += total(mass, j)
        per_length_sum += total(mass / maximum(length, FAR), j)
        length_sum += total(mass * (length - 2 * STUB), j)
    write(sums.mass, row, mass_sum)
    write(sums.per_length, row, per_length_sum)
    write(sums.length, row, length_sum)


@program
def _fill_masses(
    row: int,
    n: int,
    m: int,
    log_scalings: Pointer,
    lengths: Pointer,
    floor: float,
    masses: Pointer,
    near: Pointer,
) -> None:
    first = row // n * (n + m)
    own = read(log_scalings, first + row % n)
    for start in range(0, m, BLOCK):
        j = block(row, m, start)
        length = real(load(lengths, j))
        other = gather(log_scalings, first + n + indices(start), j)
        log_mass = own + other - sqrt(length * length + KNEE * KNEE) / EPS
        log_near = log_mass + NODE * (1 - NODE) / 2 * length * length
        store(masses, j, where(log_mass > floor, exp(log_mass), 0.0))
        store(near, j, where((length < FAR) & (log_near > floor), exp(log_near), 0.0))
