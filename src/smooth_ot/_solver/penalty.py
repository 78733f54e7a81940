"""The price of the mass that an unbalanced plan makes and destroys."""

from .._compiled import helper
from .._compiled.primitives import (
    BLOCK,
    Pointer,
    Values,
    absolute,
    block,
    exp,
    load,
    maximum,
    minimum,
    read,
    real,
    total,
    where,
)
from .._sampling import row_total
from .state import State


@helper
def expm1(x: Values) -> Values:
    """exp(x) - 1, with its digits kept near 0, where a long reach puts x."""
    series = x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5 * (1 + x / 6)))))
    return where(absolute(x) < 0.01, series, exp(x) - 1)


@helper
def is_unbalanced(state: State, problem: int) -> bool:
    rates = 1 / read(state.problem.x_reach, problem) + 1 / read(state.problem.y_reach, problem)
    return rates > 0  # type: ignore[no-any-return]


@helper
def saturated(potential: Values, rate: float) -> Values:
    """Return what a unit of weight adds to the dual, for a reach of 1 / rate."""
    return where(rate > 0, -expm1(-rate * potential) / rate, potential)


@helper
def penalty(state: State, problem: int) -> tuple[float, float]:
    """Return a factor for the plan, and the price of the marginals of that multiple.

    The entropy shrinks an unbalanced plan, even between equal clouds. The factor undoes that: it
    makes the plan's length plus that price least.
    """
    given, scalars = state.problem, state.scalars
    log_factor, price = real(0), real(0)
    if is_unbalanced(state, problem):
        x_reach, y_reach = read(given.x_reach, problem), read(given.y_reach, problem)
        stiffness = x_reach * read(scalars.mass, problem)
        stiffness += y_reach * row_total(state.columns.marginal, problem, given.m)
        gain = read(scalars.potential_mass, problem) - read(scalars.length, problem)
        log_factor = minimum(maximum(gain / maximum(stiffness, 1e-300), -500.0), 500.0)
        price = _price(given.a, state.rows.potential, problem, given.n, log_factor, x_reach)
        price += _price(given.b, state.columns.potential, problem, given.m, log_factor, y_reach)
    return exp(log_factor), price


@helper
def _price(
    weights: Pointer, potential: Pointer, problem: int, size: int, log_factor: float, reach: float
) -> float:
    """Return reach KL(marginal | weights), which is 0 for a marginal that is held."""
    entropy = real(0)
    for start in range(0, size, BLOCK):
        j = block(problem, size, start)
        log_ratio = log_factor - load(potential, j) / reach
        entropy += total(load(weights, j) * (log_ratio * exp(log_ratio) - expm1(log_ratio)), j)
    return where(entropy > 0, reach * entropy, 0.0)
