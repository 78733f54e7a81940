"""All of an iteration but its two products with the kernel.

With f eliminated, the dual is a concave function of g, and a Sinkhorn step is a preconditioned
gradient step on it. L-BFGS accelerates those steps, within a trust radius.
"""

from .._compiled import helper
from .._compiled.primitives import (
    BLOCK,
    absolute,
    block,
    exp,
    largest,
    load,
    log,
    maximum,
    minimum,
    read,
    real,
    store,
    total,
    where,
    write,
)
from .lbfgs import inner, propose_step, remember
from .state import (
    AVERAGING,
    CONFIRMING,
    RESTARTING,
    SETTLING,
    STARTING,
    STEPPING,
    STEPPING_APPROXIMATELY,
    State,
)

MAX_STEP = 4.0
# Further from the anchor, entries that the kernel has floored would start to count.
MAX_DRIFT = 12.0
# A point that keeps less than this share of its mass is left where it is.
NEGLIGIBLE_MASS = 1e-15
# After this many iterations in one round, a review asks whether float32 is to blame.
FLOAT32_PATIENCE = 500
# A symmetric problem is solved to three quarters of its kernel's digits.
SINGLE_PRECISION, DOUBLE_PRECISION, MAX_AVERAGES = 2.0**-17.25, 2.0**-39, 100


@helper
def iterate(state: State, problem: int, phase: int) -> int:
    """Take in a sweep. Then propose a step, unless the round is over. Return the next phase."""
    counters, goal, m = state.counters, state.goal, state.problem.m
    _assess_trial(state, problem)
    accepted = phase < STEPPING
    if phase >= STEPPING:
        accepted = accept_step(state, problem)
    if accepted:
        _keep_trial(state, problem)

    drifted = real(0)
    for start in range(0, m, BLOCK):
        j = block(problem, m, start)
        drifted += total(real(absolute(load(state.columns.v, j)) > MAX_DRIFT), j)
    n_iters, round_iters = read(counters.n_iters, problem), read(counters.round_iters, problem)
    has_time = n_iters < read(counters.deadline, problem)
    patient = round_iters < where(goal.single, FLOAT32_PATIENCE, round_iters + 1)
    approximate = (phase == STARTING) | (phase == STEPPING_APPROXIMATELY)
    if drifted > 0:
        phase = RESTARTING
    elif (weighted_error(state, problem) > 1) & has_time & patient:
        propose_step(state, problem)
        clip_to_trust_region(state, problem)
        write(counters.n_iters, problem, n_iters + 1)
        write(counters.round_iters, problem, round_iters + 1)
        phase = where(approximate, STEPPING_APPROXIMATELY, STEPPING)
    else:
        phase = where(goal.confirm & (phase == STEPPING_APPROXIMATELY), CONFIRMING, SETTLING)
    return phase


@helper
def weighted_error(state: State, problem: int) -> float:
    """The stopping rule is that this is at most 1."""
    columns, error = state.columns, real(0)
    for start in range(0, state.problem.m, BLOCK):
        j = block(problem, state.problem.m, start)
        error += total(load(columns.error_weights, j) * absolute(load(columns.gradient, j)), j)
    return error


@helper
def set_trial(state: State, problem: int, phase: int) -> None:
    """Give the kernel b exp(v + step). Outside a step, that is at the present point."""
    columns, m = state.columns, state.problem.m
    if phase < STEPPING:
        for start in range(0, m, BLOCK):
            store(columns.step, block(problem, m, start), 0.0)
    for start in range(0, m, BLOCK):
        j = block(problem, m, start)
        scaling = exp(load(columns.v, j) + load(columns.step, j))
        store(columns.trial_scaling, j, scaling)
        store(state.exchange.scaling, j, load(state.problem.b, j) * scaling)


@helper
def _assess_trial(state: State, problem: int) -> None:
    columns, m = state.columns, state.problem.m
    exponent = read(state.scalars.unbalanced_exponent, problem)
    for start in range(0, m, BLOCK):
        j = block(problem, m, start)
        wanted = load(columns.target_marginal, j)
        if exponent > 0:
            wanted *= exp(-exponent * (load(columns.v, j) + load(columns.step, j)))
        actual = load(columns.trial_scaling, j) * load(state.exchange.column_sums, j)
        store(columns.trial_gradient, j, wanted - actual)


@helper
def accept_step(state: State, problem: int) -> bool:
    """Tell whether the step raised the dual, and adapt the trust radius."""
    columns, radius = state.columns, read(state.scalars.trust_radius, problem)
    # The rise by the trapezoid rule. The dual's two values would lose it in rounding.
    slope = inner(state.problem, problem, columns.step, problem, columns.gradient, problem)
    accepted = 2 * slope - remember(state, problem) >= 0
    if accepted:
        radius *= 2
    else:
        radius = _longest_step(state, problem) / 3
        if slope <= 0:  # the history points downhill
            write(state.counters.oldest, problem, read(state.counters.round_iters, problem))
    write(state.scalars.trust_radius, problem, radius)
    return accepted


@helper
def _keep_trial(state: State, problem: int) -> None:
    columns, m = state.columns, state.problem.m
    stiffness = 1 + read(state.scalars.unbalanced_exponent, problem)
    _keep_sums(state, problem)
    for start in range(0, m, BLOCK):
        j = block(problem, m, start)
        store(columns.v, j, load(columns.v, j) + load(columns.step, j))
    for start in range(0, m, BLOCK):
        j = block(problem, m, start)
        gradient = load(columns.trial_gradient, j)
        both = gradient + 2 * load(columns.trial_scaling, j) * load(columns.sums, j)
        store(columns.gradient, j, gradient)
        # A plain step is then 2 tanh(s / 2), for Sinkhorn's s = log(wanted / actual).
        store(columns.preconditioner, j, 2 / (stiffness * maximum(both, NEGLIGIBLE_MASS)))


@helper
def _keep_sums(state: State, problem: int) -> None:
    for start in range(0, state.problem.n, BLOCK):
        i = block(problem, state.problem.n, start)
        store(state.rows.sums, i, load(state.exchange.row_sums, i))
    for start in range(0, state.problem.m, BLOCK):
        j = block(problem, state.problem.m, start)
        store(state.columns.sums, j, load(state.exchange.column_sums, j))


@helper
def clip_to_trust_region(state: State, problem: int) -> None:
    steps, m = state.columns.step, state.problem.m
    limit = MAX_STEP / (1 + read(state.scalars.unbalanced_exponent, problem))
    radius, beyond = minimum(read(state.scalars.trust_radius, problem), limit), real(0)
    write(state.scalars.trust_radius, problem, radius)
    for start in range(0, m, BLOCK):
        j = block(problem, m, start)
        step = load(steps, j)
        # Point by point, so that one of no weight cannot hold back the others. NaN becomes 0.
        step = where(step == step, minimum(maximum(step, -limit), limit), 0.0)
        store(steps, j, step)
        beyond += total(real(absolute(step) > radius), j)
    if beyond > 0:
        shrink = radius / _longest_step(state, problem)
        for start in range(0, m, BLOCK):
            j = block(problem, m, start)
            store(steps, j, shrink * load(steps, j))


@helper
def _longest_step(state: State, problem: int) -> float:
    longest = real(0)
    for start in range(0, state.problem.m, BLOCK):
        j = block(problem, state.problem.m, start)
        longest = maximum(longest, largest(absolute(load(state.columns.step, j)), j))
    return longest


@helper
def average(state: State, problem: int) -> int:
    """Iterate for a cloud against itself, by moving g part of the way to f.

    Such a plan's eigenvalues lie in [0, 1], so a share of 2/3 divides the error by 3 or more.
    """
    columns, exchange, m = state.columns, state.exchange, state.problem.m
    eps, level = read(state.scalars.eps, problem), read(state.scalars.level, problem)
    damping, count = -read(exchange.power, problem), read(state.counters.n_iters, problem)
    for start in range(0, m, BLOCK):
        j = block(problem, m, start)
        f = damping * (eps * (load(exchange.row, j) - log(load(exchange.row_sums, j))) - level)
        store(columns.step, j, (f - load(columns.g, j)) / eps - load(columns.v, j))
    precision = where(state.goal.single, SINGLE_PRECISION, DOUBLE_PRECISION)
    unfinished = (_longest_step(state, problem) > precision) & (count < MAX_AVERAGES)
    if unfinished:
        share = where(count > 0, real(2 / 3), 1 / 2)  # a half solves a diagonal kernel at once
        for start in range(0, m, BLOCK):
            j = block(problem, m, start)
            store(columns.v, j, load(columns.v, j) + share * load(columns.step, j))
        write(state.counters.n_iters, problem, count + 1)
    _keep_sums(state, problem)
    return where(unfinished, AVERAGING, SETTLING)
