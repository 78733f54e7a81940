"""All that the solver knows, as named tensors on the device where it runs.

The plan is a_i b_j exp((f_i + g_j - C_ij) / eps). In a stage, eps is fixed and the kernel is
anchored at some g. The iterations then move the potential to g + eps v, and f follows from it.
"""

from typing import NamedTuple

from torch import Tensor

from .._backends.protocol import ANCHOR, APPROXIMATE, MEASURE, SWEEP, Exchange
from .transport import Scales

# A problem's phase is kept in `Exchange.request`. Its low bits are what it waits for.
BEGINNING, RESTARTING, SETTLING = 0, 16, 32
ANCHORING, MEASURING = ANCHOR, MEASURE
MATCHING_MASSES, AVERAGING, STARTING, CONFIRMING, STEPPING = (SWEEP + 16 * k for k in range(5))
STEPPING_APPROXIMATELY = STEPPING + APPROXIMATE
# From HALTED on, only the host can make it go on.
HALTED = 128
CONVERGED, FAILED, NEEDS_FLOAT64 = HALTED, HALTED + 16, HALTED + 32


class Problem(NamedTuple):
    problems: int
    n: int
    m: int
    dim: int
    a: Tensor
    b: Tensor
    x_reach: Tensor  # inf holds the marginal
    y_reach: Tensor
    squared: bool  # whether the cost is half the squared distance
    y_distances: Tensor  # from each point of y to the origin
    scales: Scales


class Goal(NamedTuple):
    blur: Tensor  # 0 to choose eps from the next two: see `schedule`
    sigma: Tensor
    eps_per_cost: float
    tol: float
    tol_factor: Tensor  # each problem's own multiple of `tol`, or 0 for `tol` itself
    max_iterations: int
    debiased: bool  # whether `tol` is relative to the dual less `self_terms`, or to the cost
    self_terms: Tensor
    symmetric: bool  # whether the two clouds are the same
    measured: bool  # whether the plan's length is needed, as it always is for a review
    warm: bool  # whether `Columns.g` holds a guess
    single: bool  # whether the kernel is float32
    confirm: bool  # whether a stage that converges on approximate sweeps must repeat that exactly


class Rows(NamedTuple):
    """(B, N)."""

    sums: Tensor  # of the kernel times b exp(v)
    potential: Tensor  # these three describe the plan, once a round has settled
    marginal: Tensor
    scaling: Tensor


class Columns(NamedTuple):
    """(B, M). Marginals and the gradient are over b."""

    g: Tensor
    v: Tensor
    sums: Tensor
    target_marginal: Tensor  # what the anchor asks for
    gradient: Tensor  # the marginal that g + eps v asks for, less the actual one
    preconditioner: Tensor
    step: Tensor
    trial_scaling: Tensor  # exp(v + step)
    trial_gradient: Tensor
    error_weights: Tensor  # a round ends where the gradient's sizes, times these, add up to 1
    earlier_g: Tensor  # at the end of the stage before
    potential: Tensor  # half a step after g + eps v, once a round has settled
    marginal: Tensor


class Scalars(NamedTuple):
    """(B, 1)."""

    eps: Tensor
    earlier_eps: Tensor
    unbalanced_exponent: Tensor  # eps / y_reach
    level: Tensor  # the mean of g, which is kept out of the kernel's exponent
    trust_radius: Tensor
    value_scale: Tensor  # what the tolerance is relative to
    given_mass: Tensor  # the mean of the two clouds' masses
    mass: Tensor  # the plan's, and likewise below
    potential_mass: Tensor  # the marginals times the potentials
    dual: Tensor
    length: Tensor  # the mass moved, times its cost
    factor: Tensor  # these two are from `penalty`
    price: Tensor
    cost: Tensor  # factor * length + price


class Counters(NamedTuple):
    """(B, 1), int32."""

    attempt: Tensor
    n_iters: Tensor
    deadline: Tensor  # the `n_iters` at which this attempt is given up
    round_iters: Tensor  # since the last review
    oldest: Tensor  # the first of those that L-BFGS may use
    long_segments: Tensor  # 1 if the converged plan has hardly any others


class History(NamedTuple):
    """L-BFGS's ring of steps. Time is the first axis, so a short run touches little memory."""

    slots: int
    steps: Tensor  # (slots, B, M)
    falls: Tensor  # of the gradient along each
    curvatures: Tensor  # (slots, B): the products of the two
    coefficients: Tensor


class State(NamedTuple):
    problem: Problem
    goal: Goal
    exchange: Exchange
    rows: Rows
    columns: Columns
    scalars: Scalars
    counters: Counters
    history: History
