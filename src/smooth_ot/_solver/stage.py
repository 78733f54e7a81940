"""The two ends of the iterations at one eps: anchoring the kernel, and settling on a plan.

Each function returns the problem's next phase.
"""

from .._compiled import helper
from .._compiled.primitives import (
    BLOCK,
    Pointer,
    block,
    exp,
    largest,
    load,
    log,
    maximum,
    read,
    real,
    store,
    total,
    where,
    write,
)
from .penalty import is_unbalanced, saturated
from .schedule import set_measured_bands
from .state import ANCHORING, AVERAGING, CONVERGED, MATCHING_MASSES, MEASURING, STARTING, State


@helper
def request_anchor(state: State, problem: int) -> int:
    """Move the anchor to the present potential."""
    columns, exchange, m = state.columns, state.exchange, state.problem.m
    eps = read(state.scalars.eps, problem)
    moment, mass = real(0), real(0)
    for start in range(0, m, BLOCK):
        j = block(problem, m, start)
        g, b = load(columns.g, j) + eps * load(columns.v, j), load(state.problem.b, j)
        store(columns.g, j, g)
        store(columns.v, j, 0.0)
        moment += total(b * g, j)
        mass += total(b, j)
    level = moment / mass
    for start in range(0, m, BLOCK):
        j = block(problem, m, start)
        store(exchange.column, j, (load(columns.g, j) - level) / eps)
    write(state.scalars.level, problem, level)
    write(state.scalars.unbalanced_exponent, problem, eps / read(state.problem.y_reach, problem))
    write(exchange.rate, problem, 1 / eps)
    write(exchange.power, problem, -1 / (1 + eps / read(state.problem.x_reach, problem)))
    return ANCHORING


@helper
def take_anchor(state: State, problem: int) -> int:
    phase = _set_marginals(state, problem, real(0), real(0))
    return where(is_unbalanced(state, problem), MATCHING_MASSES, phase)


@helper
def _set_marginals(state: State, problem: int, row_rate: float, column_rate: float) -> int:
    """Set what the anchor asks for: the weights, less the mass that its potentials destroy."""
    n, m = state.problem.n, state.problem.m
    eps, level = read(state.scalars.eps, problem), read(state.scalars.level, problem)
    for start in range(0, n, BLOCK):
        i = block(problem, n, start)
        softmin = eps * load(state.exchange.row, i) - level
        store(state.exchange.row_mass, i, load(state.problem.a, i) * exp(-row_rate * softmin))
    for start in range(0, m, BLOCK):
        j = block(problem, m, start)
        store(state.columns.target_marginal, j, exp(-column_rate * load(state.columns.g, j)))
    return where(state.goal.symmetric, AVERAGING, STARTING)


@helper
def match_masses(state: State, problem: int) -> int:
    """Add the best constant to g. Steps would take reach / eps iterations to find it."""
    rows, columns, n, m = state.rows, state.columns, state.problem.n, state.problem.m
    eps, level = read(state.scalars.eps, problem), read(state.scalars.level, problem)
    row_rate = 1 / (read(state.problem.x_reach, problem) + eps)
    column_rate = 1 / read(state.problem.y_reach, problem)
    # The plan's marginals are not in use yet, and hold the logs of these.
    for start in range(0, n, BLOCK):
        i = block(problem, n, start)
        softmin = eps * (load(state.exchange.row, i) - log(load(state.exchange.row_sums, i)))
        store(rows.marginal, i, log(load(state.problem.a, i)) - row_rate * (softmin - level))
    for start in range(0, m, BLOCK):
        j = block(problem, m, start)
        store(columns.marginal, j, log(load(state.problem.b, j)) - column_rate * load(columns.g, j))
    excess = _log_total(columns.marginal, problem, m) - _log_total(rows.marginal, problem, n)
    constant = excess / (column_rate + row_rate)
    for start in range(0, m, BLOCK):
        j = block(problem, m, start)
        store(columns.g, j, load(columns.g, j) + constant)
    write(state.scalars.level, problem, level + constant)
    return _set_marginals(state, problem, row_rate, column_rate)


@helper
def _log_total(logs: Pointer, problem: int, size: int) -> float:
    top, terms = real(-1e300), real(0)
    for start in range(0, size, BLOCK):
        j = block(problem, size, start)
        top = maximum(top, largest(load(logs, j), j))
    for start in range(0, size, BLOCK):
        j = block(problem, size, start)
        terms += total(exp(load(logs, j) - top), j)
    return top + log(terms)


@helper
def settle(state: State, problem: int) -> int:
    """Work out the plan's potentials, marginals and dual value. Its rows' sums are exact."""
    rows, columns, scalars = state.rows, state.columns, state.scalars
    eps, level = read(scalars.eps, problem), read(scalars.level, problem)
    x_rate, y_rate = (
        1 / read(state.problem.x_reach, problem),
        1 / read(state.problem.y_reach, problem),
    )
    given, mass, potential_mass, dual = real(0), real(0), real(0), real(0)
    for start in range(0, state.problem.n, BLOCK):
        i = block(problem, state.problem.n, start)
        a, sums = load(state.problem.a, i), load(rows.sums, i)
        f = (eps * (load(state.exchange.row, i) - log(sums)) - level) / (1 + eps * x_rate)
        marginal = a * exp(-x_rate * f)
        store(rows.potential, i, f)
        store(rows.marginal, i, marginal)
        store(rows.scaling, i, marginal / sums)
        given += total(a, i)
        mass += total(marginal, i)
        potential_mass += total(marginal * f, i)
        dual += total(a * saturated(f, x_rate), i)
    for start in range(0, state.problem.m, BLOCK):
        j = block(problem, state.problem.m, start)
        b, anchor = load(state.problem.b, j), load(columns.g, j)
        # One more exact half step, which also puts right the points too light to count so far.
        next_g = (anchor - eps * log(maximum(load(columns.sums, j), 1e-300))) / (1 + eps * y_rate)
        g, marginal = anchor + eps * load(columns.v, j), b * exp(-y_rate * next_g)
        store(columns.potential, j, next_g)
        store(columns.marginal, j, marginal)
        given += total(b, j)
        potential_mass += total(marginal * next_g, j)
        dual += total(b * saturated(g, y_rate), j)
    write(scalars.given_mass, problem, given / 2)
    write(scalars.mass, problem, mass)
    write(scalars.potential_mass, problem, potential_mass)
    write(scalars.dual, problem, dual + where(x_rate + y_rate > 0, eps * (given / 2 - mass), 0.0))
    set_measured_bands(state, problem)
    return where(state.goal.measured, MEASURING, CONVERGED)
