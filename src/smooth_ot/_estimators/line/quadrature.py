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

# So many cells and their neighbours stay in a core's nearest cache.
CELLS_PER_TASK = 2048


class Integral:
    """The integral and its gradients, in cells, for sorted points with signed `weights`.

    The points' `gaps` add up to at most `total_cells`. F − G counts as 0 within `rounding` (B, 1).
    """

    def __init__(
        self, gaps: Tensor, total_cells: float, weights: Tensor, rounding: Tensor, request: Request
    ):
        triton = request.triton
        self._taps, sigma_derivative = filters(NOISES[request.noise], gaps.device)
        # The filter leaves out its radius at each end, and the noise needs another before that.
        margin = len(sigma_derivative) + ORDER
        cells = int(total_cells) + 2 * margin
        sizes = torch.full_like(rounding, cells, dtype=torch.int64)
        self._grid = splines.Grid(sizes, cells, cells, triton)
        places = torch.nn.functional.pad(gaps, (1, 0), value=margin).cumsum(1)[..., None]
        self._critic_places = places - 1  # the critic is a running sum, which lags by one node

        # Entry k is for the place k + ½. Long lines take much memory, so fields are reused.
        cumulated = splines.deposit(self._grid, places, weights).cumsum_(1)
        self._scratch = difference = _filter(
            triton, cumulated, self._taps, torch.zeros_like(cumulated)
        )
        self._signs = signs = torch.empty_like(cumulated) if request.wanted.sigma else cumulated
        parts = -(-cells // CELLS_PER_TASK)
        lengths = gaps.new_empty(len(gaps), parts)
        arguments = difference, rounding, cells, parts, signs, lengths
        _integrate_absolute(triton, lengths.numel(), CELLS_PER_TASK, *arguments)
        self.value = lengths.sum(1, True)
        self.log_sigma_gradient = torch.zeros_like(self.value)
        if request.wanted.sigma:
            change = _filter(triton, cumulated, sigma_derivative, self._scratch)
            self.log_sigma_gradient = change.mul_(signs).sum(1, True)

    def critic(self) -> Tensor:
        """Return the smoothed critic (B, n) at the points."""
        return splines.interpolate(self._grid, self._critic, self._critic_places)

    def slopes(self) -> Tensor:
        return splines.differentiate(self._grid, self._critic, self._critic_places)[..., 0]

    def flowless_lengths(self) -> Tensor:
        """Return the length (B, n − 1) between neighbours on which F = G."""
        nodes = self._critic_places[..., 0].round().long()
        return self._signs.eq(0).cumsum(1).gather(1, nodes).diff()

    @cached_property
    def _critic(self) -> Tensor:
        """Pass the signs back through the transposes of the filter and of the running sum."""
        return _filter(self._grid.triton, self._signs, -self._taps, self._scratch).cumsum_(1)


def _filter(triton: bool, field: Tensor, taps: Tensor, out: Tensor) -> Tensor:
    """Convolve each row with symmetric taps, but for a radius at each end."""
    problems, cells = field.shape
    parts = -(-cells // CELLS_PER_TASK)
    _convolve(triton, problems * parts, CELLS_PER_TASK, field, taps, len(taps), cells, parts, out)
    return out


@program
def _convolve(
    task: int, field: Pointer, taps: Pointer, count: int, cells: int, parts: int, out: Pointer
) -> None:
    first, size = _task_cells(task, parts, cells, count - 1)
    for start in range(0, size, BLOCK):
        j, at = block(0, size, start), first + indices(start)
        sums = real(at * 0)
        for tap in range(count):
            sums += read(taps, tap) * gather(field, at + tap, j)
        scatter(out, at + count // 2, j, sums)


@program
def _integrate_absolute(
    task: int,
    field: Pointer,
    rounding: Pointer,
    cells: int,
    parts: int,
    signs: Pointer,
    lengths: Pointer,
) -> None:
    """Integrate the field's absolute value, and find its mean sign in each cell."""
    first, size = _task_cells(task, parts, cells, 0)
    row, rounding_error, length = task // parts * cells, read(rounding, task // parts), real(0)
    for start in range(0, size, BLOCK):
        j, at = block(0, size, start), first + indices(start)
        own = gather(field, at, j)
        before = where(at > row, at - 1, at)
        left, left_kink = _half_cell(own, gather(field, before, j), rounding_error)
        after = minimum(at + 1, row + cells - 1)
        right, right_kink = _half_cell(own, gather(field, after, j), rounding_error)
        scatter(signs, at, j, (left + right) / 2)
        length += total(own * _sign(own, rounding_error) + (left_kink + right_kink) / 2, j)
    write(lengths, task, length)


@helper
def _half_cell(own: Values, neighbour: Values, rounding_error: float) -> Any:
    """Return the mean sign on the half of a cell toward a neighbour, and a kink's correction.

    A plain sum is nearly exact for a smooth function. At a root, a fraction t of the way to the
    neighbour, it misses the slope times t² − t + 1/6: the first Euler-Maclaurin term.
    """
    sign = _sign(own, rounding_error)
    # A root on a node counts half to each side.
    crossing = absolute(sign - _sign(neighbour, rounding_error)) / 2
    slope = absolute(own) + absolute(neighbour)
    t = absolute(own) / where(crossing > 0, slope, real(1))
    mean = sign * where(crossing > 0, minimum(real(1), 4 * t - 1), real(1))
    return mean, crossing * slope * (t * t - t + 1 / 6)


@helper
def _sign(values: Values, rounding_error: float) -> Values:
    return real(values > rounding_error) - real(values < -rounding_error)


@helper
def _task_cells(task: int, parts: int, cells: int, left_out: int) -> tuple[int, int]:
    """Return a task's first cell and its number of cells."""
    start = task % parts * CELLS_PER_TASK
    return task // parts * cells + start, minimum(cells - left_out - start, CELLS_PER_TASK)
