"""What the solver decides after a round: to stop, to go on, to lower eps, or to try again.

The stopping rule: an error of the marginal is mass that has still to be moved. Taking it all
through the origin bounds what that costs, and this must be at most `tol` times the value. The
error must also be at most `tol` times the mass, for the sake of the gradients. For the squared
cost, the rule is the same in lengths: the value counts as the distance that would cost as much.
"""

from .._compiled import helper
from .._compiled.primitives import (
    BLOCK,
    block,
    load,
    maximum,
    minimum,
    read,
    real,
    sqrt,
    store,
    total,
    where,
    write,
)
from .penalty import penalty
from .schedule import (
    WHOLE,
    first_eps,
    has_long_segments,
    length_of,
    measured_length,
    reached,
    shortcut_eps,
    wanted_eps,
)
from .state import BEGINNING, CONVERGED, FAILED, NEEDS_FLOAT64, RESTARTING, STARTING, State
from .step import FLOAT32_PATIENCE, MAX_STEP, weighted_error

# The attempts. A shortcut goes straight to a small eps, but only briefly. A light, far point that
# the early stages left in the wrong place can hold up the last one: then they are done carefully.
SHORTCUT, ORDINARY, CAREFUL = 1, 2, 3
SHORTCUT_ITERATIONS, WARM_ITERATIONS = 100, 1000
EPS_RATIO = 4
# Early stages only prepare the next. The tolerance tightens with the square of eps, because mass
# that is still misrouted at a small eps takes some 1 / eps iterations to redirect.
COARSE_TOL, COARSE_SLOPE = 0.1, 10.0
# A careful attempt asks this share of the tolerance of them instead.
CAREFUL_SHARE = 0.01
# The value moves as the plan converges. Aiming this much lower mostly saves a second round.
MARGIN = 2.0
# What float32 can carry, as potentials over eps and as the marginals' relative error.
FLOAT32_RANGE, FLOAT32_ERROR, FLOAT64_ERROR = 1e4, 2e-6, 1e-14
# Sums over many equal points round one way, and this many times worse. A round that runs out of
# patience is assumed to have such points.
DUPLICATES_ERROR = 100


@helper
def begin_attempt(state: State, problem: int) -> int:
    goal, scales, counters, m = state.goal, state.problem.scales, state.counters, state.problem.m
    eps, phase = read(goal.blur, problem), RESTARTING
    if not goal.symmetric:
        attempt, eps = read(counters.attempt, problem) + 1, shortcut_eps(state, problem)
        limit = where(goal.warm, WARM_ITERATIONS, SHORTCUT_ITERATIONS)
        if (attempt > SHORTCUT) | (eps == 0):
            attempt, eps = maximum(attempt, ORDINARY), first_eps(state, problem)
            limit = (goal.max_iterations + attempt - ORDINARY) // 2
            for start in range(0, m, BLOCK):
                j = block(problem, m, start)
                store(state.columns.g, j, 0.0)
                store(state.columns.v, j, 0.0)
                store(state.columns.earlier_g, j, 0.0)
        mass = read(scales.mass, problem)
        write(counters.attempt, problem, attempt)
        write(counters.deadline, problem, read(counters.n_iters, problem) + limit)
        write(state.scalars.earlier_eps, problem, real(1e300))
        write(state.scalars.value_scale, problem, read(scales.radius, problem) * mass)
        phase = _begin_round(state, problem, eps, eps < 0, mass, RESTARTING)
    write(state.scalars.eps, problem, eps)
    return phase


@helper
def review(state: State, problem: int) -> int:
    scalars, counters = state.scalars, state.counters
    write(scalars.length, problem, measured_length(state, problem, WHOLE))
    factor, price = penalty(state, problem)
    cost, phase = factor * read(scalars.length, problem) + price, CONVERGED
    write(scalars.factor, problem, factor)
    write(scalars.price, problem, price)
    write(scalars.cost, problem, cost)
    if not state.goal.symmetric:
        eps, wanted = read(scalars.eps, problem), wanted_eps(state, problem)
        last, mass = reached(eps, wanted), read(scalars.mass, problem)
        estimate = where(last & state.goal.debiased, _debiased_scale(state, problem), cost)
        given_mass = read(state.problem.scales.mass, problem)
        estimate = given_mass * length_of(state, estimate / given_mass)
        # A rough plan can put the value near zero, so the scale comes down gradually.
        scale = maximum(estimate, read(scalars.value_scale, problem) / 16)
        write(scalars.value_scale, problem, scale)
        set_error_weights(state, problem, eps, last, estimate, mass, 1.0)
        error = weighted_error(state, problem) + 0 * estimate  # NaN if either is
        in_time = read(counters.n_iters, problem) < read(counters.deadline, problem)
        if (error <= 1) & last:
            phase = CONVERGED
            write(counters.long_segments, problem, where(has_long_segments(state, problem), 1, 0))
        elif (error == error) & in_time:
            phase = STARTING
            if error <= 1:
                eps, phase = maximum(wanted, eps / EPS_RATIO), RESTARTING
                _lower_eps(state, problem, eps)
            phase = _begin_round(state, problem, eps, reached(eps, wanted), mass, phase)
        else:
            phase = where(read(counters.attempt, problem) < CAREFUL, BEGINNING, FAILED)
    return phase


@helper
def _debiased_scale(state: State, problem: int) -> float:
    """Where a divergence is below eps it is quadratic in the clouds' gap, and so is its error."""
    scalars, scales = state.scalars, state.problem.scales
    value = maximum(read(scalars.dual, problem) - read(state.goal.self_terms, problem), 0.0)
    length = minimum(read(scalars.eps, problem), read(scales.radius, problem))
    quadratic = where(state.problem.squared, 0.0, sqrt(value * read(scales.mass, problem) * length))
    return minimum(maximum(value, quadratic), read(scalars.cost, problem))


@helper
def _lower_eps(state: State, problem: int, lower: float) -> None:
    """The potentials are nearly linear in eps, so extrapolating carries even slow modes along."""
    columns, scalars, m = state.columns, state.scalars, state.problem.m
    eps = read(scalars.eps, problem)
    ahead = (lower - eps) / (eps - read(scalars.earlier_eps, problem))
    for start in range(0, m, BLOCK):
        j = block(problem, m, start)
        g = load(columns.potential, j)
        store(columns.g, j, g + ahead * (g - load(columns.earlier_g, j)))
        store(columns.v, j, 0.0)
        store(columns.earlier_g, j, g)
    write(scalars.earlier_eps, problem, eps)
    write(scalars.eps, problem, lower)


@helper
def _begin_round(
    state: State, problem: int, eps: float, last: bool, mass: float, phase: int
) -> int:
    """Return `phase`, unless float32 cannot meet this round's tolerance."""
    counters, scale = state.counters, read(state.scalars.value_scale, problem)
    sensitivity = set_error_weights(state, problem, eps, last, scale, mass, MARGIN)
    slow = read(counters.round_iters, problem) >= FLOAT32_PATIENCE
    too_fine = FLOAT32_ERROR * sensitivity * where(slow, DUPLICATES_ERROR, 1) > 1
    # The potentials' slope is 1, or for the squared cost the distance that mass moves.
    scales = state.problem.scales
    slope = where(
        state.problem.squared,
        minimum(scale / read(scales.mass, problem), 4 * read(scales.extent, problem)),
        1.0,
    )
    too_wide = slope * read(scales.extent, problem) > FLOAT32_RANGE * eps
    write(counters.round_iters, problem, 0)
    write(counters.oldest, problem, 0)
    write(state.scalars.trust_radius, problem, MAX_STEP)
    return where(state.goal.single & (too_fine | too_wide), NEEDS_FLOAT64, phase)


@helper
def stage_tolerance(state: State, problem: int, eps: float, last: bool) -> float:
    factor = read(state.goal.tol_factor, problem)
    tol = real(state.goal.tol) * where(factor > 0, factor, 1.0)
    relative = length_of(state, eps) / read(state.problem.scales.radius, problem)
    coarse = maximum(minimum(COARSE_SLOPE * relative * relative, COARSE_TOL), tol / 2)
    careful = read(state.counters.attempt, problem) == CAREFUL
    return where(last, tol, where(careful, CAREFUL_SHARE * tol, coarse))


@helper
def set_error_weights(
    state: State, problem: int, eps: float, last: bool, value: float, mass: float, margin: float
) -> float:
    """Return their sum, without the margin."""
    given, weights = state.problem, state.columns.error_weights
    tol, whole = stage_tolerance(state, problem, eps, last), real(0)
    per_cost = 1 / (tol * (value + 100 * read(given.scales.resolution, problem)))
    per_mass = 1 / (tol * (mass + 1e-6 * read(given.scales.mass, problem)))
    for start in range(0, given.m, BLOCK):
        j = block(problem, given.m, start)
        weight = load(given.b, j) * maximum(load(given.y_distances, j) * per_cost, per_mass)
        store(weights, j, weight)
        whole += total(weight, j)
    attainable = 1 / maximum(FLOAT64_ERROR * whole, 1.0)
    for start in range(0, given.m, BLOCK):
        j = block(problem, given.m, start)
        store(weights, j, load(weights, j) * (attainable * margin))
    return attainable * whole
