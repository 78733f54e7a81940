"""The host's side of the solver: set up the state, and have the kernel serve it until it halts."""

import warnings
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import NamedTuple

import torch
from torch import Tensor

from .._backends.protocol import ANCHOR, ANY_REQUEST, MEASURE, SQUARE, SWEEP, Kernel, new_exchange
from .._errors import ConvergenceWarning
from .._long_jobs import progress_bar
from .._tensors import zeros
from .advance import advance_once, advance_to_the_end
from .lbfgs import new_history
from .plan import Plan
from .state import (
    CONVERGED,
    FAILED,
    HALTED,
    NEEDS_FLOAT64,
    RESTARTING,
    Columns,
    Counters,
    Goal,
    Problem,
    Rows,
    Scalars,
    State,
)
from .step import MAX_AVERAGES
from .transport import Transport

MAX_ITERATIONS = 20_000
# A GPU gets this many sweeps queued between two looks at its progress.
QUEUED_SWEEPS = 8
# Compiled code returns to Python after about this many pairs, under a second, so Ctrl-C is seen.
PAIRS_PER_LAUNCH = 2**30


class Schedule(NamedTuple):
    """Where eps ends: at `blur` if there is one, or else as `schedule.py` chooses."""

    blur: Tensor | None
    sigma: Tensor | None = None
    eps_per_cost: float = 0.0


def solve(
    problem: Transport,
    schedule: Schedule,
    tol: float,
    *,
    self_terms: Tensor | None = None,
    start: Tensor | None = None,
    low_precision: bool = False,
    tol_factor: Tensor | None = None,
    scaled_like: Transport | None = None,
    far_slack: float = 1.0,
) -> Plan:
    """Solve to `tol` of the cost, or with `self_terms` of the dual less those.

    A guess `start` of g is tried first, but only briefly. With `low_precision`, each entry of the
    plan may be off by a part in a thousand, and its `dual` is not reliable. `tol_factor`
    (B, 1) multiplies `tol` for each problem. `scaled_like` is a problem with the same points, or
    nearly, whose sizes have been measured already. With `far_slack`, only the marginal error
    meets `tol`, and the cost of carrying it away may be so many times larger.
    """
    sized, pairs = scaled_like or problem, problem.pairs  # too many are refused here, at once
    state = _new_state(problem, sized, schedule, tol, self_terms, warm=start is not None)
    if tol_factor is not None:
        state = state._replace(goal=state.goal._replace(tol_factor=tol_factor))
    if far_slack != 1:
        distances = sized.y_distances / far_slack
        state = state._replace(problem=state.problem._replace(y_distances=distances))
    if start is not None:
        state.columns.g.copy_(start)
    dtype = problem.dtype
    while True:
        kernel = pairs.kernel(state.exchange, dtype)
        confirm = kernel.approximates and not low_precision
        goal = state.goal._replace(single=dtype == torch.float32, confirm=confirm)
        phases = _run(state._replace(goal=goal), kernel, problem.backend.triton)
        if NEEDS_FLOAT64 not in phases:
            break
        # The batch shares one kernel, so each problem is anchored anew.
        del kernel
        dtype = torch.float64
        state.exchange.request.fill_(RESTARTING)
    if FAILED in phases:
        warnings.warn(
            f"Sinkhorn did not reach tol={tol:g} in {int(state.counters.n_iters.max())} "
            "iterations, so the result may be off. Raise blur or tol.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return Plan(problem, state, kernel, dtype)


def solve_against_itself(
    problem: Transport, of_y: bool, eps: Tensor, dtype: torch.dtype, measured: bool
) -> Plan:
    """Solve one of the two clouds against itself. Only a `measured` plan knows its length."""
    points, weights = (problem.y, problem.b) if of_y else (problem.x, problem.a)
    own = replace(problem, x=points, y=points, a=weights, b=weights, dtype=dtype)
    own.reach, own.y_reach = problem.reach_of(of_y), None
    return solve_symmetric(own, problem, eps, measured)


def solve_symmetric(own: Transport, scaled_like: Transport, eps: Tensor, measured: bool) -> Plan:
    """For equal weights and a symmetric matrix of costs, which take only a few iterations."""
    state = _new_state(own, scaled_like, Schedule(eps), 0.0, None, warm=False)
    state = state._replace(goal=state.goal._replace(symmetric=True, measured=measured))
    kernel = own.pairs.kernel(state.exchange, own.dtype)
    _run(state, kernel, own.backend.triton)
    return Plan(own, state, kernel, own.dtype)


def _new_state(
    problem: Transport,
    scaled_like: Transport,
    schedule: Schedule,
    tol: float,
    self_terms: Tensor | None,
    warm: bool,
) -> State:
    (problems, n, dim), a, b = problem.x.shape, problem.a, problem.b
    m, zero = b.shape[1], a.new_zeros(problems, 1)

    def or_zero(numbers: Tensor | None) -> Tensor:
        return zero if numbers is None else numbers

    x_reach = torch.full_like(zero, torch.inf) if problem.reach is None else problem.reach
    y_reach = x_reach if problem.y_reach is None else problem.y_reach
    sizes = scaled_like.y_distances, scaled_like.scales
    goal = Goal(
        blur=or_zero(schedule.blur),
        sigma=or_zero(schedule.sigma),
        eps_per_cost=float(schedule.eps_per_cost),
        tol=float(tol),
        tol_factor=zero,
        max_iterations=MAX_ITERATIONS,
        debiased=self_terms is not None,
        self_terms=or_zero(self_terms),
        symmetric=False,
        measured=True,
        warm=warm,
        single=problem.dtype == torch.float32,
        confirm=False,
    )
    return State(
        Problem(problems, n, m, dim, a, b, x_reach, y_reach, problem.cost.kind == SQUARE, *sizes),
        goal,
        new_exchange(a, n, m),
        zeros(Rows, a, n),
        zeros(Columns, a, m),
        zeros(Scalars, a, 1),
        zeros(Counters, a, 1, torch.int32),
        new_history(b),
    )


def _run(state: State, kernel: Kernel, triton: bool) -> set[int]:
    """Return the phases in which the problems have halted."""
    if kernel.compiled is None:
        advance_once(triton, state.problem.problems, max(state.problem[1:3]), state, 0)
    phases = _advance_a_while(state, kernel, triton, ANCHOR)
    if min(phases) < HALTED:  # a bar takes as long to make as a small problem takes to solve
        with progress_bar("Sinkhorn", "step") as bar:
            while min(phases) < HALTED:
                phases = _advance_a_while(state, kernel, triton, reduce(or_, phases) & ANY_REQUEST)
                bar.update()
    return phases


def _advance_a_while(state: State, kernel: Kernel, triton: bool, pending: int) -> set[int]:
    """Return the phases that the problems are in afterwards."""
    problems, n, m = state.problem[:3]
    if kernel.compiled is None:
        for requests in _queue(kernel, triton, pending):
            kernel.serve(requests)
            advance_once(triton, problems, max(n, m), state, requests)
    else:
        limit = max(1, min(PAIRS_PER_LAUNCH // (n * m * (1 if triton else problems)), 2**30))
        # On a CPU the size only decides whether threads pay, and a whole solve goes over the pairs.
        size = max(n, m) if triton else n * m
        advance_to_the_end(triton, problems, size, state, kernel.compiled, limit)
        if state.goal.symmetric and limit > 2 * MAX_AVERAGES:  # it cannot fail, so do not wait
            return {CONVERGED}
    return set(state.exchange.request.view(-1).tolist())


def _queue(kernel: Kernel, triton: bool, pending: int) -> list[int]:
    """Return the requests to serve, one after another, before the next look at the phases."""
    if not triton or kernel.synchronous:  # looking is free
        return [pending]
    if kernel.skips_idle:  # about every other request is a sweep, even in short stages
        return [ANY_REQUEST] * (2 * QUEUED_SWEEPS)
    return [ANCHOR] * (pending & ANCHOR) + [SWEEP] * QUEUED_SWEEPS + [MEASURE]
