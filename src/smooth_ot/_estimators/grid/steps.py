"""The least flow's iterations, as one program. `solver.py` has the equations.

An iteration is five steps. Each works either on slabs, which are slices across the first axis, or
on fibres, which run along it. So the tasks that share a problem meet only between launches.

    0  fibres  finish div(2u − z), and transform it to waves along the first axis
    1  slabs   transform along the other axes, solve for m, and transform back along them
    2  fibres  transform m back along the first axis, and differentiate it there
    3  slabs   differentiate m along the other axes, and update z
    4  slabs   shrink z to u, and start on div(2u − z)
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
    DIVERGENCE,
    FROM_WAVES,
    MINUS_DERIVATIVE,
    NUM_KINDS,
    PI,
    SMOOTH_FROM_WAVES,
    SMOOTH_TO_WAVES,
    TO_WAVES,
)
from .loops import apply_along, to_float32

# Near the limit of 2, where the iterations stop contracting. At 1.9 the critic oscillates.
RELAXATION = 1.7
# τ over the typical length of the first flow's vectors. With less, narrow flows converge slowly,
# and with more, faint ones do.
THRESHOLD_PER_LENGTH = 1.1
# A long, thin flow ends far stronger than it starts, so τ is multiplied by 1 + this times thinness.
THIN_FLOW_BOOST = 3.0
# z starts as the Poisson flow −∇(−Δ)⁻¹s, made longer by HEAD_START τ where it exceeds FAINT_FLOW τ.
# So the critic has a slope from the start, which an outlier's faint flow would be slow to build.
HEAD_START, FAINT_FLOW = 0.8, 0.003
# In earlier iterations the value can pause by chance, which would look like convergence.
MIN_ITERATIONS = 11
# Keeps 0/0 out of equal clouds, and is far below any flow of masses that sum to 1.
TINY = 1e-18

# A problem's fields, each a number for every cell.
WORK = 0  # the masses at first, and then div(2u − z) and its waves
SCRATCH = 1  # a transform that is half done, or |z|²
POTENTIAL = 2  # m from step 2 on; in step 1, more scratch space
SOURCE = 3  # the waves of s
INVERSE_LAPLACIAN = 4  # 1/|ω|²
POTENTIAL_WAVES = 5  # the waves of m
SHRINKAGE = 6  # the share of z that shrinking removes
VECTORS = 7  # z's D components start here. Those of −∇m follow, and give way to 2u − z.

# The sums over its cells that each task stores in an iteration.
M_DOT_SOURCE = 0  # m s
LAPLACIAN_DOT_SOURCE = 1  # −Δm s
FLOW_LENGTH = 2  # |u|
FLOW_DOT_DESCENT = 3  # −u·∇m
FIRST_LENGTH, FIRST_POWER = 4, 5  # |z| and |z|^(9/8) in the first iteration, which set τ
NUM_SUMS = 6

# A problem's results. DUAL is Σ f s, and WIDTH_RATE is Σ Δf s: the width's gradient over the width.
VALUE, INVERSE_THRESHOLD, DUAL, WIDTH_RATE, NUM_RESULTS = range(5)
NUM_STEPS = 5


class State(NamedTuple):
    fields: Pointer  # (B, VECTORS + 2D, cells), float32, zero at first but for the masses in WORK
    matrices: Pointer
    sizes: Pointer
    thinness: Pointer  # (B,)
    sums: Pointer  # (B, iterations + 1, NUM_SUMS, parts)
    last: Pointer  # (B,): the iteration at which each problem stops
    results: Pointer  # (B, NUM_RESULTS)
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
    task, descent = _task(state, number), VECTORS + state.dim
    for counted in range(first, stop):
        iteration, step = counted // NUM_STEPS, counted % NUM_STEPS
        last = read(state.last, task.problem)
        running, smoothing_critic = iteration <= last, iteration > state.iterations
        forward = where(iteration == 0, SMOOTH_TO_WAVES, TO_WAVES)
        back = where(smoothing_critic, SMOOTH_FROM_WAVES, FROM_WAVES)
        if (step == 0) & (task.part == 0) & (iteration > 0) & (iteration <= last + 1):
            _check_convergence(state, task, iteration - 1, last)
        if (step == 0) & running:
            if iteration > 0:
                _apply_matrix(state, task, 0, DIVERGENCE, WORK, descent, True)
            _apply_matrix(state, task, 0, forward, SCRATCH, WORK, False)
        if (step == 1) & running:
            _transform_slabs(state, task, forward, WORK, SCRATCH)
            if iteration == 0:
                _invert_laplacian(state, task)
            _solve_poisson(state, task, iteration)
        if (step == 1) & (running | smoothing_critic):
            _transform_slabs(state, task, back, SCRATCH, POTENTIAL_WAVES)
        if (step == 2) & (running | smoothing_critic):
            _apply_matrix(state, task, 0, back, POTENTIAL, SCRATCH, False)
        if (step == 2) & running:
            _apply_matrix(state, task, 0, MINUS_DERIVATIVE, descent, POTENTIAL, False)
        if (step == 3) & running:
            for axis in range(1, state.dim):
                _apply_matrix(state, task, axis, MINUS_DERIVATIVE, descent + axis, POTENTIAL, False)
            _update_z(state, task, iteration, last)
        if (step == 4) & (iteration < last):
            if iteration == 0:
                _add_head_start(state, task)
            _shrink_and_reflect(state, task, iteration)
            for axis in range(1, state.dim):
                _apply_matrix(state, task, axis, DIVERGENCE, WORK, descent + axis, axis > 1)


@helper
def _task(state: State, number: int) -> _Task:
    problem, part = number // state.parts, number % state.parts
    slabs, slab = _size(state, problem, 0), _stride(state, problem, 0)
    first, stop = slabs * part // state.parts, slabs * (part + 1) // state.parts
    base = problem * (VECTORS + 2 * state.dim) * state.cells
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
    """Return where a field starts."""
    start: int = task.base + integer(field) * state.cells
    return start


@helper
def _slabs(state: State, task: _Task, field: int) -> int:
    """Return where the task's own slabs of a field start."""
    return _field(state, task, field) + task.first


@helper
def _apply_matrix(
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
    own, area = (task.problem * state.dim + axis) * NUM_KINDS, state.side * state.side
    stride = _stride(state, task.problem, axis)
    # Flipping the last bit of a kind gives its transpose.
    fibres = size, stride, first, stop, (own + kind) * area, (own + (kind ^ 1)) * area
    target, source = _field(state, task, target), _field(state, task, source)
    apply_along(state.fields, target, source, state.matrices, fibres, add)


@helper
def _transform_slabs(state: State, task: _Task, kind: int, target: int, source: int) -> None:
    """Apply a matrix along each axis but the first, to and fro between `target` and POTENTIAL."""
    for axis in range(1, state.dim):
        to_target = (state.dim - axis) % 2 == 1
        start = where(axis == 1, source, where(to_target, POTENTIAL, target))
        _apply_matrix(state, task, axis, kind, where(to_target, target, POTENTIAL), start, False)


@helper
def _invert_laplacian(state: State, task: _Task) -> None:
    """Store 1/|ω|², or 0 for the constant wave, and move the source out of WORK."""
    fields, inverse = state.fields, _slabs(state, task, INVERSE_LAPLACIAN)
    for axis in range(state.dim):
        size = real(_size(state, task.problem, axis))
        per_stride, per_size = 1 / real(_stride(state, task.problem, axis)), 1 / size
        for start in range(0, task.cells, BLOCK):
            j, at = block(0, task.cells, start), inverse + indices(start)
            # Integer division, in floats because a CPU has vectors of those.
            layer = floor((real(task.first + indices(start)) + 0.5) * per_stride)
            omega = PI * per_size * (layer - size * floor((layer + 0.5) * per_size))
            scatter(fields, at, j, gather(fields, at, j) + to_float32(omega * omega))
    work, source = _slabs(state, task, WORK), _slabs(state, task, SOURCE)
    for start in range(0, task.cells, BLOCK):
        j, i = block(0, task.cells, start), indices(start)
        squares = gather(fields, inverse + i, j)
        scatter(fields, inverse + i, j, where(squares > 0, to_float32(1) / squares, to_float32(0)))
        scatter(fields, source + i, j, gather(fields, work + i, j))
        scatter(fields, work + i, j, to_float32(0))


@helper
def _solve_poisson(state: State, task: _Task, iteration: int) -> None:
    """Set the waves of m from those of div(2u − z), which are in WORK."""
    fields, work, source = state.fields, _slabs(state, task, WORK), _slabs(state, task, SOURCE)
    inverse, m_waves = _slabs(state, task, INVERSE_LAPLACIAN), _slabs(state, task, POTENTIAL_WAVES)
    m_dot_source, laplacian_dot_source = real(0), real(0)
    for start in range(0, task.cells, BLOCK):
        j, i = block(0, task.cells, start), indices(start)
        source_waves = gather(fields, source + i, j)
        residual = source_waves - gather(fields, work + i, j)
        waves = residual * gather(fields, inverse + i, j)
        scatter(fields, m_waves + i, j, waves)
        m_dot_source += total(waves * source_waves, j)
        laplacian_dot_source += total(residual * source_waves, j)
    _store_sum(state, task, iteration, M_DOT_SOURCE, m_dot_source)
    _store_sum(state, task, iteration, LAPLACIAN_DOT_SOURCE, laplacian_dot_source)


@helper
def _update_z(state: State, task: _Task, iteration: int, last: int) -> None:
    """Move z, and put |z|² in SCRATCH. The last iteration leaves z as it is, for the bounds."""
    fields, squares = state.fields, _slabs(state, task, SCRATCH)
    shrinkage, flow_dot_descent = _slabs(state, task, SHRINKAGE), real(0)
    relaxation = to_float32(where(iteration == 0, 1.0, where(iteration < last, RELAXATION, 0.0)))
    for axis in range(state.dim):
        own = _slabs(state, task, VECTORS + axis)
        slope = _slabs(state, task, VECTORS + state.dim + axis)
        for start in range(0, task.cells, BLOCK):
            j, i = block(0, task.cells, start), indices(start)
            z, descent = gather(fields, own + i, j), gather(fields, slope + i, j)
            removed = z * gather(fields, shrinkage + i, j)  # z − u
            flow_dot_descent += total((z - removed) * descent, j)
            z += relaxation * (descent - removed)
            scatter(fields, own + i, j, z)
            before = gather(fields, squares + i, j) * to_float32(axis > 0)
            scatter(fields, squares + i, j, before + z * z)
    _store_sum(state, task, iteration, FLOW_DOT_DESCENT, flow_dot_descent)
    if iteration == 0:
        lengths, powers = real(0), real(0)
        for start in range(0, task.cells, BLOCK):
            j = block(0, task.cells, start)
            length = sqrt(gather(fields, squares + indices(start), j))
            lengths += total(length, j)
            powers += total(length * sqrt(sqrt(sqrt(length))), j)
        _store_sum(state, task, 0, FIRST_LENGTH, lengths)
        _store_sum(state, task, 0, FIRST_POWER, powers)


@helper
def _add_head_start(state: State, task: _Task) -> None:
    """Give z its head start, and its squared length too."""
    fields, threshold = state.fields, _threshold(state, task)
    squares, factors = _slabs(state, task, SCRATCH), _slabs(state, task, WORK)
    head_start, faint = to_float32(HEAD_START * threshold), to_float32(FAINT_FLOW * threshold)
    for start in range(0, task.cells, BLOCK):
        j, i = block(0, task.cells, start), indices(start)
        square = gather(fields, squares + i, j)
        factor = to_float32(1) + head_start / (sqrt(square) + faint)
        scatter(fields, factors + i, j, factor)
        scatter(fields, squares + i, j, square * factor * factor)
    for axis in range(state.dim):
        own = _slabs(state, task, VECTORS + axis)
        for start in range(0, task.cells, BLOCK):
            j, i = block(0, task.cells, start), indices(start)
            scatter(fields, own + i, j, gather(fields, own + i, j) * gather(fields, factors + i, j))


@helper
def _shrink_and_reflect(state: State, task: _Task, iteration: int) -> None:
    """Find the share of z that shrinking removes, and put 2u − z in the place of −∇m."""
    fields, squares = state.fields, _slabs(state, task, SCRATCH)
    shrinkage, threshold = _slabs(state, task, SHRINKAGE), to_float32(_threshold(state, task))
    lengths = real(0)
    for start in range(0, task.cells, BLOCK):
        j, i = block(0, task.cells, start), indices(start)
        length = maximum(sqrt(gather(fields, squares + i, j)), threshold)
        scatter(fields, shrinkage + i, j, threshold / length)
        lengths += total(length - threshold, j)
    _store_sum(state, task, iteration + 1, FLOW_LENGTH, lengths)
    for axis in range(state.dim):
        own = _slabs(state, task, VECTORS + axis)
        out = _slabs(state, task, VECTORS + state.dim + axis)
        for start in range(0, task.cells, BLOCK):
            j, i = block(0, task.cells, start), indices(start)
            factor = to_float32(1) - to_float32(2) * gather(fields, shrinkage + i, j)
            scatter(fields, out + i, j, factor * gather(fields, own + i, j))


@helper
def _check_convergence(state: State, task: _Task, iteration: int, last: int) -> None:
    """Record an iteration's results, and make the next one the last if they have settled."""
    results, threshold = task.problem * NUM_RESULTS, _threshold(state, task)
    dual = _total_sum(state, task, iteration, M_DOT_SOURCE) / threshold
    length = _total_sum(state, task, iteration, FLOW_LENGTH)
    slack = length - _total_sum(state, task, iteration, FLOW_DOT_DESCENT) / threshold
    # At worst the error falls as 1/iteration, which makes it the last change times the iteration.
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
    width_rate = -_total_sum(state, task, iteration, LAPLACIAN_DOT_SOURCE) / threshold
    write(state.results, results + WIDTH_RATE, width_rate)


@helper
def _threshold(state: State, task: _Task) -> float:
    """Return τ. A power mean of order 1/8 is nearly geometric, so faint flows count in it too."""
    lengths = _total_sum(state, task, 0, FIRST_LENGTH) + TINY
    mean = _total_sum(state, task, 0, FIRST_POWER) / lengths
    fourth = mean * mean * mean * mean
    factor = THRESHOLD_PER_LENGTH * (1 + THIN_FLOW_BOOST * read(state.thinness, task.problem))
    threshold: float = factor * fourth * fourth + TINY
    return threshold


@helper
def _store_sum(state: State, task: _Task, iteration: int, kind: int, value: float) -> None:
    write(state.sums, _sum_row(state, task, iteration, kind) * state.parts + task.part, value)


@helper
def _total_sum(state: State, task: _Task, iteration: int, kind: int) -> float:
    """Add up the partial sums of all the problem's tasks."""
    result: float = real(0)
    for start in range(0, state.parts, BLOCK):
        j = block(_sum_row(state, task, iteration, kind), state.parts, start)
        result += total(load(state.sums, j), j)
    return result


@helper
def _sum_row(state: State, task: _Task, iteration: int, kind: int) -> int:
    return (task.problem * (state.iterations + 1) + iteration) * NUM_SUMS + kind
