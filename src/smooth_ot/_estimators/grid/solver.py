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
from .steps import SHRINKAGE, SPARE, STATE, STEPS, WORK

# A task's part of all fields then stays in a core's cache, and fills a multiprocessor.
CELLS_PER_TASK = 2**13


class Solution(NamedTuple):
    value: Tensor  # (B, 1)
    critic: Tensor  # (B, cells), float32: the value's gradient in the masses
    width_gradient: Tensor  # (B, 1)
    state: steps.State

    def bounds(self) -> tuple[Tensor, Tensor]:
        """Return the dual value of the critic scaled to a slope of 1, and the length of a flow."""
        fields, results, dim = self.state.fields, self.state.results, self.state.dim
        z, descent = fields[:, STATE:].split(dim, 1)
        flow = torch.addcmul(descent, z, 1 - 2 * fields[:, SHRINKAGE, None])  # its divergence is s
        length = flow.square_().sum(1).sqrt_().sum(1, dtype=torch.float64)
        slope = descent.square().sum(1).amax(1).sqrt() * results[:, steps.INVERSE_THRESHOLD]
        return (results[:, steps.DUAL] / slope.clamp_min(steps.TINY))[:, None], length[:, None]


def numbers_held(grid: Grid) -> int:
    """Return the float32 numbers that `solve` holds for one problem."""
    dim = grid.sizes.shape[1]
    return (STATE + 2 * dim) * grid.cells + dim * basis.KINDS * grid.side**2


def solve(
    grid: Grid,
    masses: Tensor,
    widths: Tensor,
    thinness: Tensor,
    order: int,
    iterations: int,
    tolerance: float,
) -> Solution:
    """Move the signed `masses` (B, cells), after Gaussian noise of `widths` (B, 1) cells.

    The masses sum to 0, and their absolute values to about 1 unless all are 0. `order` is that of
    the B-spline that has blurred them already, or 0. A box has two axes or more, and its last size
    is a multiple of 8. A problem stops after `iterations`, or once its value seems to be within
    the relative `tolerance`. `thinness` (B, 1) is 0 but for flows that are long and thin, up to 1.
    """
    problems, dim = grid.sizes.shape
    parts = min(grid.side, math.ceil(grid.cells / CELLS_PER_TASK))
    state = steps.State(
        fields=masses.new_zeros(problems, STATE + 2 * dim, grid.cells, dtype=torch.float32),
        matrices=basis.matrices(grid, widths, order),
        sizes=grid.sizes,
        thinness=thinness,
        sums=widths.new_zeros(problems, iterations + 1, steps.SUMS, parts),
        last=grid.sizes.new_full((problems,), iterations),
        results=widths.new_zeros(problems, steps.RESULTS),
        dim=dim,
        cells=grid.cells,
        side=grid.side,
        parts=parts,
        iterations=iterations,
        tolerance=tolerance,
    )
    state.fields[:, WORK] = masses
    # An iteration's last two steps share a launch, except at first, where τ needs all tasks' sums.
    end = STEPS * (iterations + 1) + 3
    starts = [step for step in range(end) if step % STEPS < 4 or step == 4] if parts > 1 else [0]
    for first, stop in zip(starts, [*starts[1:], end], strict=True):
        steps.advance(grid.triton, problems * parts, grid.cells // parts, state, first, stop)
    value, inverse_threshold, _, widening = state.results.split(1, 1)
    critic = state.fields[:, SPARE] * inverse_threshold.float()
    return Solution(value, critic, widths * widening, state)
