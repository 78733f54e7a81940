"""The integral of |F − G| on cells a fraction of sigma long, where no gap is long."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compiled import helper, program
from ..._compiled.primitives import (
    BLOCK,
    Pointer,
    Values,
    absolute,
    block,
    gather,
    indices,
    minimum,
    read,
    real,
    scatter,
    total,
    where,
    write,
)
from ..contract import Request
from ..grid import splines
from ..grid.loops import ORDER
from .noises import NOISES, filters

# The cells of one task. They and their neighbours stay in a core's nearest cache.
STRETCH = 2048


class Integral(NamedTuple):
    """In cells. Each but the value is None unless a wanted gradient needs it."""

    value: Tensor  # (B, 1)
    slopes: Tensor | None  # (B, n): the smoothed critic's, at each point
    critic: Tensor | None  # (B, n)
    flat: Tensor | None  # (B, n − 1): the length between neighbours on which F = G
    log_sigma_gradient: Tensor | None  # (B, 1)


def integrate(
    gaps: Tensor, longest: float, weights: Tensor, rounding: Tensor, request: Request
) -> Integral:
    """Integrate for sorted points with signed `weights`, whose `gaps` add up to at most `longest`.

    F − G counts as 0 where it is within `rounding` (B, 1) of it.
    """
    wanted, triton = request.wanted, request.triton
    taps, widening = filters(NOISES[request.noise], gaps.device)
    # The filters leave out a radius at each end, and the noise needs another before that.
    margin = len(taps) + ORDER
    cells = int(longest) + 2 * margin
    sizes = torch.full_like(rounding, cells, dtype=torch.int64)
    grid = splines.Grid(sizes, cells, cells, triton)
    places = torch.nn.functional.pad(gaps, (1, 0), value=margin).cumsum(1)[..., None]

    # Entry k is for the place k + ½.
    cumulated = splines.deposit(grid, places, weights).cumsum_(1)
    difference = _filter(triton, cumulated, taps, torch.zeros_like(cumulated))
    parts = -(-cells // STRETCH)
    lengths = gaps.new_empty(len(gaps), parts)
    signs = torch.empty_like(cumulated) if wanted.sigma else cumulated
    _absolute(triton, lengths.numel(), STRETCH, difference, rounding, cells, parts, signs, lengths)

    slopes = critic = flat = in_sigma = None
    if wanted.sigma:
        in_sigma = _filter(triton, cumulated, widening, difference).mul_(signs).sum(1, True)
    if wanted.x or wanted.y or wanted.a or wanted.b:
        # The transposes of the filter and of the cumulated sum. The latter is one node behind.
        field, behind = _filter(triton, signs, -taps, difference).cumsum_(1), places - 1
        if wanted.x or wanted.y:
            slopes = splines.differentiate(grid, field, behind)[..., 0]
        if wanted.a or wanted.b:
            critic = splines.interpolate(grid, field, behind)
            flat = signs.eq_(0).cumsum_(1).gather(1, behind[..., 0].round().long()).diff()
    return Integral(lengths.sum(1, True), slopes, critic, flat, in_sigma)


def _filter(triton: bool, field: Tensor, taps: Tensor, out: Tensor) -> Tensor:
    """Convolve each row with symmetric taps, but for a radius at each end."""
    problems, cells = field.shape
    parts = -(-cells // STRETCH)
    _convolve(triton, problems * parts, STRETCH, field, taps, len(taps), cells, parts, out)
    return out


@program
def _convolve(
    task: int, field: Pointer, taps: Pointer, count: int, cells: int, parts: int, out: Pointer
) -> None:
    first, size = _stretch(task, parts, cells, count - 1)
    for start in range(0, size, BLOCK):
        j, at = block(0, size, start), first + indices(start)
        sums = real(at * 0)
        for tap in range(count):
            sums += read(taps, tap) * gather(field, at + tap, j)
        scatter(out, at + count // 2, j, sums)


@program
def _absolute(
    task: int,
    field: Pointer,
    rounding: Pointer,
    cells: int,
    parts: int,
    signs: Pointer,
    lengths: Pointer,
) -> None:
    """Integrate the field's absolute value, and find its mean sign in each cell."""
    first, size = _stretch(task, parts, cells, 0)
    row, zero, length = task // parts * cells, read(rounding, task // parts), real(0)
    for start in range(0, size, BLOCK):
        j, at = block(0, size, start), first + indices(start)
        own = gather(field, at, j)
        left, left_kink = _half_cell(own, gather(field, where(at > row, at - 1, at), j), zero)
        after = minimum(at + 1, row + cells - 1)
        right, right_kink = _half_cell(own, gather(field, after, j), zero)
        scatter(signs, at, j, (left + right) / 2)
        length += total(own * _sign(own, zero) + (left_kink + right_kink) / 2, j)
    write(lengths, task, length)


@helper
def _half_cell(own: Values, neighbour: Values, zero: float) -> Any:
    """Return the mean sign on the half of a cell toward a neighbour, and a kink's correction.

    A plain sum is nearly exact for a smooth function. At a root, a fraction t of the way to the
    neighbour, it misses the slope times t² − t + 1/6: the first Euler–Maclaurin term.
    """
    sign = _sign(own, zero)
    crossing = absolute(sign - _sign(neighbour, zero)) / 2  # a root on a node is half to each side
    slope = absolute(own) + absolute(neighbour)
    t = absolute(own) / where(crossing > 0, slope, real(1))
    mean = sign * where(crossing > 0, minimum(real(1), 4 * t - 1), real(1))
    return mean, crossing * slope * (t * t - t + 1 / 6)


@helper
def _sign(values: Values, zero: float) -> Values:
    return real(values > zero) - real(values < -zero)


@helper
def _stretch(task: int, parts: int, cells: int, left_out: int) -> tuple[int, int]:
    """Return a task's first cell and its number of cells."""
    start = task % parts * STRETCH
    return task // parts * cells + start, minimum(cells - left_out - start, STRETCH)
