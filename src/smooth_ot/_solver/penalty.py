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
def penalty(state: State, problem: int) -> tuple[float, float]:
    """Return a factor for the plan, and the price of the marginals of that multiple.

    The entropy shrinks an unbalanced plan, even between equal clouds. The factor undoes that: it
    makes the plan's length plus that price least.
    """
    given, scalars = state.problem, state.scalars
    reach, log_factor, price = read(given.reach, problem), real(0), real(0)
    if reach > 0:
        moved = read(scalars.mass, problem) + row_total(state.columns.marginal, problem, given.m)
        gain = read(scalars.potential_mass, problem) - read(scalars.length, problem)
        log_factor = minimum(maximum(gain / maximum(reach * moved, 1e-300), -500.0), 500.0)
        price = _entropy(given.a, state.rows.potential, problem, given.n, log_factor, reach)
        price += _entropy(given.b, state.columns.potential, problem, given.m, log_factor, reach)
    return exp(log_factor), reach * price


@helper
def _entropy(
    weights: Pointer, potential: Pointer, problem: int, size: int, log_factor: float, reach: float
) -> float:
    """Return KL(marginal | weights)."""
    entropy = real(0)
    for start in range(0, size, BLOCK):
        j = block(problem, size, start)
        log_ratio = log_factor - load(potential, j) / reach
        entropy += total(load(weights, j) * (log_ratio * exp(log_ratio) - expm1(log_ratio)), j)
    return entropy  # type: ignore[no-any-return]
