"""The least flow on a grid: the minimum of Σ|v| over fields with div v = s, a smoothed source.

Douglas-Rachford splitting keeps a vector z for each cell, and has a threshold τ:

    u = z max(0, 1 − τ/|z|)           shrink
    m = (−Δ)⁻¹ (s − div(2u − z))      project, in the cosine basis
    z += RELAXATION (u − z − ∇m)

u tends to the flow, and f = m/τ to the critic. The value is the Lagrangian Σ|u| + Σ f (s − div u),
whose error is of the second order in theirs. Lengths are in cells.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from . import basis, steps
from .splines import Grid
from .steps import NUM_STEPS, POTENTIAL, SHRINKAGE, VECTORS, WORK

# With so many cells, a task's fields stay in a CPU core's cache, and fill a GPU's multiprocessor.
CELLS_PER_TASK = 2**13


class Solution(NamedTuple):
    value: Tensor  # (B, 1)
    critic: Tensor  # (B, cells), float32: the value's gradient in the masses
    width_gradient: Tensor  # (B, 1): in the noise's width
    state: steps.State

    def bounds(self) -> tuple[Tensor, Tensor]:
        """Return a lower and an upper bound, (B, 1) each.

        They are the dual value of the critic scaled to a slope of 1, and the length of a flow.
        """
        fields, results, dim = self.state.fields, self.state.results, self.state.dim
        z, descent = fields[:, VECTORS:].split(dim, 1)
        flow = torch.addcmul(descent, z, 1 - 2 * fields[:, SHRINKAGE, None])  # its divergence is s
        length = flow.square_().sum(1).sqrt_().sum(1, dtype=torch.float64)
        slope = descent.square().sum(1).amax(1).sqrt() * results[:, steps.INVERSE_THRESHOLD]
        return (results[:, steps.DUAL] / slope.clamp_min(steps.TINY))[:, None], length[:, None]


def numbers_held(grid: Grid) -> int:
    """Return the float32 numbers that `solve` holds for one problem."""
    dim = grid.sizes.shape[1]
    return (VECTORS + 2 * dim) * grid.cells + dim * basis.NUM_KINDS * grid.side**2


def solve(
    grid: Grid,
    masses: Tensor,
    widths: Tensor,
    thinness: Tensor,
    iterations: int,
    tolerance: float,
) -> Solution:
    """Move the signed `masses` (B, cells), after Gaussian noise of `widths` (B, 1) cells.

    The masses come from `splines.deposit`. They sum to 0, and their absolute values to about 1
    unless all are 0. A box has two axes or more, and its last size is a multiple of 8. A problem
    stops after `iterations`, or once its estimated relative error is under `tolerance`.
    `thinness` (B, 1) runs from 0 to 1, where all mass moves far in one direction.
    """
    problems, dim = grid.sizes.shape
    parts = min(grid.side, math.ceil(grid.cells / CELLS_PER_TASK))
    state = steps.State(
        fields=masses.new_zeros(problems, VECTORS + 2 * dim, grid.cells, dtype=torch.float32),
        matrices=basis.matrices(grid, widths),
        sizes=grid.sizes,
        thinness=thinness,
        sums=widths.new_zeros(problems, iterations + 1, steps.NUM_SUMS, parts),
        last=grid.sizes.new_full((problems,), iterations),
        results=widths.new_zeros(problems, steps.NUM_RESULTS),
        dim=dim,
        cells=grid.cells,
        side=grid.side,
        parts=parts,
        iterations=iterations,
        tolerance=tolerance,
    )
    state.fields[:, WORK] = masses
    # Tasks that share a problem can wait for each other only between launches.
    # An iteration's last two steps share a launch, except at first, where τ needs all tasks' sums.
    end = NUM_STEPS * (iterations + 1) + 3
    starts = [0]
    if parts > 1:
        starts = [step for step in range(end) if step % NUM_STEPS < 4 or step == 4]
    for first, stop in zip(starts, [*starts[1:], end], strict=True):
        steps.advance(grid.triton, problems * parts, grid.cells // parts, state, first, stop)
    value, inverse_threshold, _, width_rate = state.results.split(1, 1)
    critic = state.fields[:, POTENTIAL] * inverse_threshold.float()
    return Solution(value, critic, widths * width_rate, state)
