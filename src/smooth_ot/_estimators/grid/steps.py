"""The least flow's iterations, as one program. `solver.py` has the equations.

An iteration is five steps. Each works either on slabs, which are slices across the first axis, or
on fibres, which run along it. So the tasks that share a problem meet only between launches.
"""

from typing import NamedTuple

from ..._compiled import helper, program
from ..._compiled.lanes import NARROW
from ..._compiled.primitives import (
    BLOCK,
    Pointer,
    absolute,
    block,
    floor,
    gather,
    indices,
    integer,
    load,
    maximum,
    read,
    real,
    scatter,
    sqrt,
    total,
    where,
    write,
)
from .basis import (
    DESCENT,
    DIVERGENCE,
    FROM_WAVES,
    KINDS,
    PI,
    SMOOTH_FROM_WAVES,
    SMOOTH_TO_WAVES,
    TO_WAVES,
)
from .loops import apply_along, single

# Near the limit of 2, where the iterations stop contracting. At 1.9 the critic oscillates.
RELAXATION = 1.7
# τ over the typical length of the first flow's vectors. Less is slow for thin flows, and more for
# faint ones.
THRESHOLD = 1.1
# A thin flow ends far stronger than it starts. Its τ is larger by up to this many times.
THIN_THRESHOLD = 3.0
# z starts as the Poisson flow, made longer by this share of τ wherever it is above FAINT_FLOW τ.
# So the critic has a slope from the start, which an outlier's faint flow would be slow to build.
HEAD_START, FAINT_FLOW = 0.8, 0.003
# In fewer iterations, the value can pause by chance.
MIN_ITERATIONS = 11
# Keeps 0/0 out of equal clouds, and is far below any flow of masses that sum to 1.
TINY = 1e-18

# The fields. z's D components start at STATE. Those of −∇m follow, and give way to 2u − z.
WORK, HALF, SPARE, SOURCE, INVERSE, MULTIPLIER, SHRINKAGE, STATE = range(8)
# The sums that a task leaves in an iteration: m s, −Δm s, |u|, −u·∇m, and first |z| and |z|^(9/8).
PAIRING, CURVATURE, LENGTH, CROSS, FIRST_LENGTH, FIRST_POWER, SUMS = range(7)
# A problem's results. The last two are Σ f s and Σ Δf s.
VALUE, INVERSE_THRESHOLD, DUAL, WIDENING, RESULTS = range(5)
STEPS = 5


class State(NamedTuple):
    fields: Pointer  # (B, STATE + 2D, cells), float32, zero at first but for the masses in WORK
    matrices: Pointer
    sizes: Pointer
    thinness: Pointer  # (B,)
    sums: Pointer  # (B, iterations + 1, SUMS, parts)
    last: Pointer  # (B,): the iteration at which each problem stops
    results: Pointer  # (B, RESULTS)
    dim: int
    cells: int
    side: int
    parts: int  # the tasks of one problem
    iterations: int
    tolerance: float


class _Task(NamedTuple):
    problem: int
    part: int
    base: int  # where the problem's fields start
    slab: int  # the cells of one slab
    first: int  # the first cell of the task's slabs
    cells: int  # and their cells


@program
def advance(number: int, state: State, first: int, stop: int) -> None:
    """Run the steps from `first` to `stop`. After the last iteration, two smooth the critic."""
    task, descent = _task(state, number), STATE + state.dim
    for counted in range(first, stop):
        iteration, step = counted // STEPS, counted % STEPS
        last = read(state.last, task.problem)
        running, closing = iteration <= last, iteration > state.iterations
        forward = where(iteration == 0, SMOOTH_TO_WAVES, TO_WAVES)
        back = where(closing, SMOOTH_FROM_WAVES, FROM_WAVES)
        if (step == 0) & (task.part == 0) & (iteration > 0) & (iteration <= last + 1):
            _review(state, task, iteration - 1, last)
        if (step == 0) & running:
            if iteration > 0:
                _apply(state, task, 0, DIVERGENCE, WORK, descent, True)
            _apply(state, task, 0, forward, HALF, WORK, False)
        if (step == 1) & running:
            _transform_slabs(state, task, forward, WORK, HALF)
            if iteration == 0:
                _invert_laplacian(state, task)
            _solve_poisson(state, task, iteration)
        if (step == 1) & (running | closing):
            _transform_slabs(state, task, back, HALF, MULTIPLIER)
        if (step == 2) & (running | closing):
            _apply(state, task, 0, back, SPARE, HALF, False)
        if (step == 2) & running:
            _apply(state, task, 0, DESCENT, descent, SPARE, False)
        if (step == 3) & running:
            for axis in range(1, state.dim):
                _apply(state, task, axis, DESCENT, descent + axis, SPARE, False)
            _update(state, task, iteration, last)
        if (step == 4) & (iteration < last):
            if iteration == 0:
                _lengthen(state, task)
            _reflect(state, task, iteration)
            for axis in range(1, state.dim):
                _apply(state, task, axis, DIVERGENCE, WORK, descent + axis, axis > 1)


@helper
def _task(state: State, number: int) -> _Task:
    problem, part = number // state.parts, number % state.parts
    slabs, slab = _size(state, problem, 0), _stride(state, problem, 0)
    first, stop = slabs * part // state.parts, slabs * (part + 1) // state.parts
    base = problem * (STATE + 2 * state.dim) * state.cells
    return _Task(problem, part, base, slab, first * slab, (stop - first) * slab)


@helper
def _size(state: State, problem: int, axis: int) -> int:
    size: int = read(state.sizes, problem * state.dim + axis)
    return size


@helper
def _stride(state: State, problem: int, axis: int) -> int:
    stride = problem * 0 + 1  # an int64, as the sizes are
    for later in range(axis + 1, state.dim):
        stride *= _size(state, problem, later)
    return stride


@helper
def _field(state: State, task: _Task, field: int) -> int:
    """Return where a field starts. `_slabs` is where the task's own part of it does."""
    start: int = task.base + integer(field) * state.cells
    return start


@helper
def _slabs(state: State, task: _Task, field: int) -> int:
    return _field(state, task, field) + task.first


@helper
def _apply(
    state: State, task: _Task, axis: int, kind: int, target: int, source: int, add: bool
) -> None:
    """Apply a matrix along one axis, to the task's fibres of the first axis or to its slabs."""
    size, vectors = _size(state, task.problem, axis), task.slab // NARROW
    first = where(axis == 0, vectors * task.part // state.parts * NARROW, task.first // size)
    stop = where(
        axis == 0,
        vectors * (task.part + 1) // state.parts * NARROW,
        (task.first + task.cells) // size,
    )
    own, area = (task.problem * state.dim + axis) * KINDS, state.side * state.side
    stride = _stride(state, task.problem, axis)
    fibres = size, stride, first, stop, (own + kind) * area, (own + (kind ^ 1)) * area
    target, source = _field(state, task, target), _field(state, task, source)
    apply_along(state.fields, target, source, state.matrices, fibres, add)


@helper
def _transform_slabs(state: State, task: _Task, kind: int, target: int, source: int) -> None:
    """Apply a matrix along each axis but the first, to and fro between `target` and SPARE."""
    for axis in range(1, state.dim):
        to_target = (state.dim - axis) % 2 == 1
        start = where(axis == 1, source, where(to_target, SPARE, target))
        _apply(state, task, axis, kind, where(to_target, target, SPARE), start, False)


@helper
def _invert_laplacian(state: State, task: _Task) -> None:
    """Set INVERSE to 1/|ω|², or 0 for the constant wave, and move the source out of WORK."""
    fields, inverse = state.fields, _slabs(state, task, INVERSE)
    for axis in range(state.dim):
        size = real(_size(state, task.problem, axis))
        per_stride, per_size = 1 / real(_stride(state, task.problem, axis)), 1 / size
        for start in range(0, task.cells, BLOCK):
            j, at = block(0, task.cells, start), inverse + indices(start)
            # Integer division, in floats because a CPU has vectors of those.
            layer = floor((real(task.first + indices(start)) + 0.5) * per_stride)
            omega = PI * per_size * (layer - size * floor((layer + 0.5) * per_size))
            scatter(fields, at, j, gather(fields, at, j) + single(omega * omega))
    work, source = _slabs(state, task, WORK), _slabs(state, task, SOURCE)
    for start in range(0, task.cells, BLOCK):
        j, i = block(0, task.cells, start), indices(start)
        squares = gather(fields, inverse + i, j)
        scatter(fields, inverse + i, j, where(squares > 0, single(1) / squares, single(0)))
        scatter(fields, source + i, j, gather(fields, work + i, j))
        scatter(fields, work + i, j, single(0))


@helper
def _solve_poisson(state: State, task: _Task, iteration: int) -> None:
    """Set the waves of m from those of div(2u − z), which are in WORK."""
    fields, work, source = state.fields, _slabs(state, task, WORK), _slabs(state, task, SOURCE)
    inverse, multiplier = _slabs(state, task, INVERSE), _slabs(state, task, MULTIPLIER)
    pairing, curvature = real(0), real(0)
    for start in range(0, task.cells, BLOCK):
        j, i = block(0, task.cells, start), indices(start)
        wanted = gather(fields, source + i, j)
        residual = wanted - gather(fields, work + i, j)
        waves = residual * gather(fields, inverse + i, j)
        scatter(fields, multiplier + i, j, waves)
        pairing += total(waves * wanted, j)
        curvature += total(residual * wanted, j)
    _leave(state, task, iteration, PAIRING, pairing)
    _leave(state, task, iteration, CURVATURE, curvature)


@helper
def _update(state: State, task: _Task, iteration: int, last: int) -> None:
    """Move z, and put its squared length in HALF. The last iteration leaves z for the bounds."""
    fields, squares = state.fields, _slabs(state, task, HALF)
    shrinkage, cross = _slabs(state, task, SHRINKAGE), real(0)
    relaxation = single(where(iteration == 0, 1.0, where(iteration < last, RELAXATION, 0.0)))
    for axis in range(state.dim):
        own, slope = (
            _slabs(state, task, STATE + axis),
            _slabs(state, task, STATE + state.dim + axis),
        )
        for start in range(0, task.cells, BLOCK):
            j, i = block(0, task.cells, start), indices(start)
            z, descent = gather(fields, own + i, j), gather(fields, slope + i, j)
            removed = z * gather(fields, shrinkage + i, j)  # z − u
            cross += total((z - removed) * descent, j)
            z += relaxation * (descent - removed)
            scatter(fields, own + i, j, z)
            before = gather(fields, squares + i, j) * single(axis > 0)
            scatter(fields, squares + i, j, before + z * z)
    _leave(state, task, iteration, CROSS, cross)
    if iteration == 0:
        lengths, powers = real(0), real(0)
        for start in range(0, task.cells, BLOCK):
            j = block(0, task.cells, start)
            length = sqrt(gather(fields, squares + indices(start), j))
            lengths += total(length, j)
            powers += total(length * sqrt(sqrt(sqrt(length))), j)
        _leave(state, task, 0, FIRST_LENGTH, lengths)
        _leave(state, task, 0, FIRST_POWER, powers)


@helper
def _lengthen(state: State, task: _Task) -> None:
    """Give z its head start, and its squared length too."""
    fields, threshold = state.fields, _threshold(state, task)
    squares, factors = _slabs(state, task, HALF), _slabs(state, task, WORK)
    head_start, faint = single(HEAD_START * threshold), single(FAINT_FLOW * threshold)
    for start in range(0, task.cells, BLOCK):
        j, i = block(0, task.cells, start), indices(start)
        square = gather(fields, squares + i, j)
        factor = single(1) + head_start / (sqrt(square) + faint)
        scatter(fields, factors + i, j, factor)
        scatter(fields, squares + i, j, square * factor * factor)
    for axis in range(state.dim):
        own = _slabs(state, task, STATE + axis)
        for start in range(0, task.cells, BLOCK):
            j, i = block(0, task.cells, start), indices(start)
            scatter(fields, own + i, j, gather(fields, own + i, j) * gather(fields, factors + i, j))


@helper
def _reflect(state: State, task: _Task, iteration: int) -> None:
    """Find the share of z that shrinking removes, and put 2u − z in the place of −∇m."""
    fields, squares = state.fields, _slabs(state, task, HALF)
    shrinkage, threshold = _slabs(state, task, SHRINKAGE), single(_threshold(state, task))
    lengths = real(0)
    for start in range(0, task.cells, BLOCK):
        j, i = block(0, task.cells, start), indices(start)
        length = maximum(sqrt(gather(fields, squares + i, j)), threshold)
        scatter(fields, shrinkage + i, j, threshold / length)
        lengths += total(length - threshold, j)
    _leave(state, task, iteration + 1, LENGTH, lengths)
    for axis in range(state.dim):
        own, out = _slabs(state, task, STATE + axis), _slabs(state, task, STATE + state.dim + axis)
        for start in range(0, task.cells, BLOCK):
            j, i = block(0, task.cells, start), indices(start)
            factor = single(1) - single(2) * gather(fields, shrinkage + i, j)
            scatter(fields, out + i, j, factor * gather(fields, own + i, j))


@helper
def _review(state: State, task: _Task, iteration: int, last: int) -> None:
    """Record an iteration's results, and make the next one the last if they have settled."""
    results, threshold = task.problem * RESULTS, _threshold(state, task)
    dual = _sum(state, task, iteration, PAIRING) / threshold
    slack = _sum(state, task, iteration, LENGTH) - _sum(state, task, iteration, CROSS) / threshold
    # Where it is slow the error falls as 1/iteration, and so is the last change times the count.
    value, allowed = dual + slack, state.tolerance * (dual + slack)
    error = iteration * (read(state.results, results + VALUE) - value)
    if (absolute(error) < allowed) & (iteration + 1 >= MIN_ITERATIONS) & (iteration < last):
        write(state.last, task.problem, iteration + 1)
    if iteration == state.iterations:  # a thin flow is still narrowing, so extrapolate
        value -= maximum(error - allowed, real(0))
    write(state.results, results + VALUE, value)
    write(state.results, results + INVERSE_THRESHOLD, 1 / threshold)
    write(state.results, results + DUAL, dual)
    # Noise multiplies a wave by exp(−width² ω²/2), so this times the width is its gradient.
    write(state.results, results + WIDENING, -_sum(state, task, iteration, CURVATURE) / threshold)


@helper
def _threshold(state: State, task: _Task) -> float:
    """Return τ. The mean of the power 1/8 is nearly geometric, and so fair to faint flows."""
    mean = _sum(state, task, 0, FIRST_POWER) / (_sum(state, task, 0, FIRST_LENGTH) + TINY)
    fourth = mean * mean * mean * mean
    factor = THRESHOLD * (1 + THIN_THRESHOLD * read(state.thinness, task.problem))
    threshold: float = factor * fourth * fourth + TINY
    return threshold


@helper
def _leave(state: State, task: _Task, iteration: int, kind: int, value: float) -> None:
    write(state.sums, _row(state, task, iteration, kind) * state.parts + task.part, value)


@helper
def _sum(state: State, task: _Task, iteration: int, kind: int) -> float:
    """Add up what all of the problem's tasks have left."""
    result: float = real(0)
    for start in range(0, state.parts, BLOCK):
        j = block(_row(state, task, iteration, kind), state.parts, start)
        result += total(load(state.sums, j), j)
    return result


@helper
def _row(state: State, task: _Task, iteration: int, kind: int) -> int:
    return (task.problem * (state.iterations + 1) + iteration) * SUMS + kind
