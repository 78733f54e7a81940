"""L-BFGS directions for the dual, in the inner product with the weights b."""

from torch import Tensor

from .._compiled import helper
from .._compiled.primitives import (
    BLOCK,
    Pointer,
    block,
    load,
    maximum,
    read,
    real,
    store,
    total,
    where,
    write,
)
from .state import History, Problem, State

# A short memory is cheap and enough for most problems. One that is still going needs a long one.
SHORT_MEMORY, LONG_MEMORY, PATIENCE = 6, 100, 50
MAX_HISTORY = 2**26  # numbers in all the steps of a batch


def new_history(b: Tensor) -> History:
    slots = min(LONG_MEMORY, max(SHORT_MEMORY, MAX_HISTORY // b.numel()))
    return History(slots, *b.new_empty(2, slots, *b.shape), *b.new_empty(2, slots, len(b)))


@helper
def inner(
    given: Problem, problem: int, first: Pointer, first_row: int, second: Pointer, second_row: int
) -> float:
    result, m = real(0), given.m
    for start in range(0, m, BLOCK):
        j = block(problem, m, start)
        one, other = (
            load(first, block(first_row, m, start)),
            load(second, block(second_row, m, start)),
        )
        result += total(load(given.b, j) * one * other, j)
    return result


@helper
def _add(target: Pointer, problem: int, m: int, factor: float, source: Pointer, row: int) -> None:
    for start in range(0, m, BLOCK):
        j = block(problem, m, start)
        store(target, j, load(target, j) + factor * load(source, block(row, m, start)))


@helper
def remember(state: State, problem: int) -> float:
    """Note the step that was just tried, and return its curvature."""
    columns, history, given = state.columns, state.history, state.problem
    time, curvature = read(state.counters.round_iters, problem) - 1, real(0)
    row = time % history.slots * given.problems + problem
    for start in range(0, given.m, BLOCK):
        j, past = block(problem, given.m, start), block(row, given.m, start)
        step = load(columns.step, j)
        fall = load(columns.gradient, j) - load(columns.trial_gradient, j)
        store(history.steps, past, step)
        store(history.falls, past, fall)
        curvature += total(load(given.b, j) * step * fall, j)
    write(history.curvatures, row, curvature)
    return curvature


@helper
def propose_step(state: State, problem: int) -> None:
    """Apply the inverse Hessian to the gradient, by the two-loop recursion."""
    columns, history, given = state.columns, state.history, state.problem
    step, m, count = columns.step, given.m, read(state.counters.round_iters, problem)
    memory = where(count < PATIENCE, SHORT_MEMORY, history.slots)
    oldest, gain = maximum(read(state.counters.oldest, problem), count - memory), real(1)
    for start in range(0, m, BLOCK):
        j = block(problem, m, start)
        store(step, j, load(columns.gradient, j))
    for age in range(count - oldest):
        row = (count - 1 - age) % history.slots * given.problems + problem
        curvature = read(history.curvatures, row)
        if curvature > 0:  # rounding can leave a step without any
            coefficient = inner(given, problem, history.steps, row, step, problem) / curvature
            write(history.coefficients, row, coefficient)
            _add(step, problem, m, -coefficient, history.falls, row)
            if age == 0:
                norm = real(0)
                for start in range(0, m, BLOCK):
                    j, fall = block(problem, m, start), load(history.falls, block(row, m, start))
                    norm += total(
                        load(given.b, j) * load(columns.preconditioner, j) * fall * fall, j
                    )
                gain = curvature / norm
    for start in range(0, m, BLOCK):
        j = block(problem, m, start)
        store(step, j, gain * load(columns.preconditioner, j) * load(step, j))
    for time in range(oldest, count):
        row = time % history.slots * given.problems + problem
        curvature = read(history.curvatures, row)
        if curvature > 0:
            along = inner(given, problem, history.falls, row, step, problem) / curvature
            _add(step, problem, m, read(history.coefficients, row) - along, history.steps, row)
