"""How far eps falls: to the caller's blur, or until the plan is sharp enough for its use.

Without a blur, eps must be small beside the cost, and beside sigma or else nearly every segment.
It is then sigma times a power of 2. So it scales with the data, and a small move of the points
leaves it unchanged.
"""

import math

from .._backends.protocol import MEASURED_BANDS
from .._compiled import helper
from .._compiled.primitives import (
    BLOCK,
    block,
    exp,
    floor,
    load,
    log,
    maximum,
    minimum,
    read,
    real,
    sqrt,
    total,
    where,
    write,
)
from .state import State

# A segment is resolved if it is this many times longer than eps sqrt(D). The root is there
# because distances concentrate: their spread is about their length over sqrt(D).
RESOLVED_LENGTH = 50.0
UNRESOLVED_MASS = 0.05
EPS_PER_RADIUS = 1 / 24
EPS_PER_REACH = 1 / 16
# At this eps, zero potentials are a fair guess even for the farthest point.
FIRST_EPS_PER_EXTENT = 1 / 16
# A segment of this many sigmas is long. The blur sends mass to partners that are far from each
# other too, noise cancels little of that, and it would take the value several percent above W1.
LONG_SIGMAS, EPS_PER_LONG_LENGTH = 10.0, 1 / 40
# A plan's segments are nearly all long if they fill all but this share of their first sigmas.
HEAD_SIGMAS, SHORT_MASS = 8.0, 0.05
# A point with many partners, as in a collapsed cloud, gains a few sigmas by letting its noise pick
# among them. Its segments must be longer, for that to be under 2.5% of them.
SIGMAS_PER_SQUARED_ENTROPY = 2.0
# Clouds that simple tests cannot tell apart by this share of their radius may be near copies.
NEAR_COPY = 1e-4
LOG_2 = math.log(2)
# The measured bands of a segment: all of it, enough to count as moving, enough to be resolved, and
# its first HEAD_SIGMAS.
WHOLE, MOVING, RESOLVED, HEAD = range(MEASURED_BANDS)


@helper
def cost_of(state: State, length: float) -> float:
    return where(state.problem.squared, length * length / 2, length)


@helper
def length_of(state: State, cost: float) -> float:
    return where(state.problem.squared, sqrt(2 * maximum(cost, 0.0)), cost)


@helper
def first_eps(state: State, problem: int) -> float:
    scales, blur = state.problem.scales, read(state.goal.blur, problem)
    extent = maximum(read(scales.radius, problem), read(scales.extent, problem))
    eps = FIRST_EPS_PER_EXTENT * cost_of(state, extent)
    return where(blur > 0, maximum(eps, blur), _round_down(state, problem, eps))


@helper
def shortcut_eps(state: State, problem: int) -> float:
    """Return a small eps that is worth a short try before the whole descent, or else 0.

    Near copies are matched at once at a tiny eps, but only slowly on the way there.
    """
    scales, blur = state.problem.scales, read(state.goal.blur, problem)
    gap = read(scales.least_cost, problem) + read(scales.resolution, problem)
    gap /= read(scales.mass, problem)
    near = gap < NEAR_COPY * read(scales.radius, problem)
    adaptive = where(near, _round_down(state, problem, gap / 4), 0.0)
    return where(blur > 0, where(state.goal.warm, blur, 0.0), adaptive)


@helper
def wanted_eps(state: State, problem: int) -> float:
    """Return where eps should end, in view of the measured plan."""
    scales, wanted = state.problem.scales, read(state.goal.blur, problem)
    if wanted == 0:
        eps, sigma = read(state.scalars.eps, problem), read(state.goal.sigma, problem)
        cost = read(state.scalars.cost, problem)
        length = cost / read(scales.mass, problem)
        wanted = minimum(_coarsest_eps(state, problem), state.goal.eps_per_cost * length)
        if length > LONG_SIGMAS * sigma:
            wanted = minimum(wanted, EPS_PER_LONG_LENGTH * length)
        if _may_hide_detail(state, problem) & (eps <= wanted):
            unresolved = _unresolved_share(state, problem)
            if unresolved > UNRESOLVED_MASS:
                wanted = maximum(eps / where(unresolved > 4 * UNRESOLVED_MASS, 4, 2), sigma / 2)
        distinct = cost > read(scales.resolution, problem)
        wanted = where(distinct, _round_down(state, problem, wanted), eps)
    return wanted  # type: ignore[no-any-return]


@helper
def reached(eps: float, wanted: float) -> bool:
    """The powers of 2 come from `exp`, and are off in their last digits."""
    return eps <= wanted + 1e-9 * wanted


@helper
def set_measured_bands(state: State, problem: int) -> None:
    """A band of width 0 costs the kernel nothing."""
    scales, widths = state.problem.scales, state.exchange.bands.width
    needed = real((read(state.goal.blur, problem) == 0) & _may_hide_detail(state, problem))
    moving = read(scales.resolution, problem) / read(scales.mass, problem)
    resolved = RESOLVED_LENGTH * sqrt(real(state.problem.dim)) * read(state.scalars.eps, problem)
    write(
        widths, problem * MEASURED_BANDS + WHOLE, cost_of(state, 4 * read(scales.extent, problem))
    )
    write(widths, problem * MEASURED_BANDS + MOVING, needed * moving)
    write(widths, problem * MEASURED_BANDS + RESOLVED, needed * resolved)
    head = HEAD_SIGMAS * read(state.goal.sigma, problem)
    sharp = read(state.scalars.eps, problem) <= EPS_PER_LONG_LENGTH * 2 * read(
        scales.extent, problem
    )
    write(widths, problem * MEASURED_BANDS + HEAD, real(sharp) * head)


@helper
def has_long_segments(state: State, problem: int) -> bool:
    """Tell whether nearly all mass moves much further than both sigma and the blur."""
    scalars, sigma = state.scalars, read(state.goal.sigma, problem)
    mass, length = read(scalars.mass, problem), read(scalars.length, problem)
    # The entropy of a point's partners, at most, from the plan's relative entropy.
    given_mass, points = (
        read(scalars.given_mass, problem),
        maximum(state.problem.n, state.problem.m),
    )
    log_density = (
        (read(scalars.potential_mass, problem) - length) / read(scalars.eps, problem) / mass
    )
    entropy = log(points * mass / (given_mass * given_mass)) - log_density
    sigmas = maximum(SIGMAS_PER_SQUARED_ENTROPY * entropy * entropy, real(LONG_SIGMAS))
    long = (sigma > 0) & (length > sigmas * sigma * mass)
    sharp = reached(read(scalars.eps, problem) * mass, EPS_PER_LONG_LENGTH * length)
    filled = measured_length(state, problem, HEAD) >= (1 - SHORT_MASS) * HEAD_SIGMAS * sigma * mass
    return long & sharp & filled  # type: ignore[no-any-return]


@helper
def measured_length(state: State, problem: int, band: int) -> float:
    length, n = real(0), state.problem.n
    for start in range(0, n, BLOCK):
        i, in_band = block(problem, n, start), block(problem * MEASURED_BANDS + band, n, start)
        length += total(load(state.rows.scaling, i) * load(state.exchange.lengths, in_band), i)
    return length


@helper
def _coarsest_eps(state: State, problem: int) -> float:
    coarsest = EPS_PER_RADIUS * read(state.problem.scales.radius, problem)
    return minimum(coarsest, EPS_PER_REACH * read(state.problem.x_reach, problem))  # type: ignore[no-any-return]


@helper
def _may_hide_detail(state: State, problem: int) -> bool:
    """The cost cannot show structure much finer than eps, but those points' gradients need it."""
    eps, sigma = read(state.scalars.eps, problem), read(state.goal.sigma, problem)
    return reached(eps, _coarsest_eps(state, problem)) & (1.5 * eps > sigma)  # type: ignore[no-any-return]


@helper
def _unresolved_share(state: State, problem: int) -> float:
    """The share that moves at all, each part counted by how far it falls short of resolved."""
    widths, first = state.exchange.bands.width, problem * MEASURED_BANDS
    moving = measured_length(state, problem, MOVING) / read(widths, first + MOVING)
    resolved = measured_length(state, problem, RESOLVED) / read(widths, first + RESOLVED)
    return (moving - resolved) / read(state.problem.scales.mass, problem)  # type: ignore[no-any-return]


@helper
def _round_down(state: State, problem: int, eps: float) -> float:
    sigma = read(state.goal.sigma, problem)
    unit = where(sigma > 0, sigma, read(state.problem.scales.radius, problem))
    return unit * exp(LOG_2 * floor(log(eps / unit) / LOG_2 + 1e-9))  # type: ignore[no-any-return]
