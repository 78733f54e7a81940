"""The solver, for one problem: take in what the kernel has answered, and ask the next thing.

An attempt lowers eps stage by stage. A stage anchors the kernel, and then has rounds of steps, each
of which ends with a measurement of the plan and a review. No decision needs the host.
"""

from typing import Any

from .._backends.cpu import serve
from .._backends.protocol import ANY_REQUEST, SWEEP
from .._compiled import helper, program
from .._compiled.primitives import read, write
from .review import begin_attempt, review
from .stage import match_masses, request_anchor, settle, take_anchor
from .state import (
    ANCHORING,
    AVERAGING,
    BEGINNING,
    HALTED,
    MATCHING_MASSES,
    MEASURING,
    RESTARTING,
    SETTLING,
    State,
)
from .step import average, iterate, set_trial


@helper
def advance(state: State, problem: int) -> None:
    phase = read(state.exchange.request, problem)
    if phase == ANCHORING:
        phase = take_anchor(state, problem)
    elif phase == MATCHING_MASSES:
        phase = match_masses(state, problem)
    elif phase == AVERAGING:
        phase = average(state, problem)
    elif phase == MEASURING:
        phase = review(state, problem)
    elif (phase & SWEEP) != 0:
        phase = iterate(state, problem, phase)

    # These phases wait for nothing.
    if phase == BEGINNING:
        phase = begin_attempt(state, problem)
    if phase == RESTARTING:
        phase = request_anchor(state, problem)
    if (phase == SETTLING) | ((phase & SWEEP) != 0):
        set_trial(state, problem, phase)
    if phase == SETTLING:
        phase = settle(state, problem)
    write(state.exchange.request, problem, phase)


@program
def advance_once(problem: int, state: State, served: int) -> None:
    """For a kernel that the host calls. A problem whose request was not `served` keeps waiting."""
    phase = read(state.exchange.request, problem)
    if (phase < HALTED) & ((phase & (ANY_REQUEST - served)) == 0):
        advance(state, problem)


@program
def advance_to_the_end(problem: int, state: State, kernel: Any, limit: int) -> None:
    """For a kernel that is compiled in. It returns after `limit` requests at the latest."""
    while (read(state.exchange.request, problem) < HALTED) & (limit > 0):
        serve(kernel, state.exchange, problem)
        advance(state, problem)
        limit -= 1
