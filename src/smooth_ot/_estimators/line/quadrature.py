"""The integral of |F − G| on cells a fraction of sigma long, where no gap is long."""

from functools import cached_property
from typing import Any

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
from ..common import Request
from ..grid import splines
from ..grid.loops import ORDER
from .noises import NOISES, filters

# The cells of one task. They and their neighbours stay in a core's nearest cache.
STRETCH = 2048


class Integral:
    """The integral and its gradients, in cells, for sorted points with signed `weights`.

    The points' `gaps` add up to at most `longest`. F − G counts as 0 within `rounding` (B, 1).
    """

    def __init__(
        self, gaps: Tensor, longest: float, weights: Tensor, rounding: Tensor, request: Request
    ):
        triton, (self._taps, widening) = request.triton, filters(NOISES[request.noise], gaps.device)
        # The filter leaves out its radius at each end, and the noise needs another before that.
        margin = len(widening) + ORDER
        cells = int(longest) + 2 * margin
        sizes = torch.full_like(rounding, cells, dtype=torch.int64)
        self._grid = splines.Grid(sizes, cells, cells, triton)
        places = torch.nn.functional.pad(gaps, (1, 0), value=margin).cumsum(1)[..., None]
        self._behind = places - 1

        # Entry k is for the place k + ½. Long lines take much memory, so fields are reused.
        cumulated = splines.deposit(self._grid, places, weights).cumsum_(1)
        self._spare = difference = _filter(
            triton, cumulated, self._taps, torch.zeros_like(cumulated)
        )
        self._signs = signs = torch.empty_like(cumulated) if request.wanted.sigma else cumulated
        parts = -(-cells // STRETCH)
        lengths = gaps.new_empty(len(gaps), parts)
        _absolute(
            triton, lengths.numel(), STRETCH, difference, rounding, cells, parts, signs, lengths
        )
        self.value = lengths.sum(1, True)
        self.log_sigma_gradient = torch.zeros_like(self.value)
        if request.wanted.sigma:
            change = _filter(triton, cumulated, widening, self._spare)
            self.log_sigma_gradient = change.mul_(signs).sum(1, True)

    def critic(self) -> Tensor:
        """Return the smoothed critic (B, n) at the points."""
        return splines.interpolate(self._grid, self._critic, self._behind)

    def slopes(self) -> Tensor:
        return splines.differentiate(self._grid, self._critic, self._behind)[..., 0]

    def flat(self) -> Tensor:
        """Return the length (B, n − 1) between neighbours on which F = G."""
        return self._signs.eq(0).cumsum(1).gather(1, self._behind[..., 0].round().long()).diff()

    @cached_property
    def _critic(self) -> Tensor:
        """The transposes of the filter and of the cumulated sum, which is one node behind."""
        return _filter(self._grid.triton, self._signs, -self._taps, self._spare).cumsum_(1)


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
    neighbour, it misses the slope times t² − t + 1/6: the first Euler-Maclaurin term.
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
