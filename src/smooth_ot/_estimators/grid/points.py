"""From clouds to masses on the grid, and from the critic back to the clouds' gradients."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..common import Clouds, Estimate, Request, joined
from . import solver, splines
from .boxes import Layout
from .empty_bins import weights_gradients
from .loops import ORDER
from .survey import EPSILON

# The float32 numbers of the problems that are solved together. A CPU reuses blocks of this size,
# where it would clear fresh pages for larger ones. A GPU wants few launches.
CPU_NUMBERS, GPU_NUMBERS = 2**22, 2**28
# The bounds hold for the discrete problem, and are widened by this share for the continuous one.
# It is twice the largest error measured with cells one sigma long, after convergence.
DISCRETISATION_ERROR = 0.02
# The value falls toward the means' gap no faster than this power of sigma: a wave that decays
# faster is below exp(−10). Without this limit, a translation would seem to gain from noise.
STEEPEST_DECAY = 20


def estimate(clouds: Clouds, request: Request, layout: Layout) -> Estimate:
    return joined([_estimate(clouds, request, rows, part) for rows, part in _chunks(layout)])


def bounds(request: Request, layout: Layout) -> tuple[Tensor, Tensor, Tensor]:
    """Return a lower bound, the value and an upper bound, each (B, 1).

    They are close only for a layout with the settings MEASURING.
    """
    brackets = []
    for rows, part in _chunks(layout):
        solution, mass = _solve(part, request.sigma[rows])
        lower, upper = solution.bounds()
        lower, upper = lower * (1 - DISCRETISATION_ERROR), upper * (1 + DISCRETISATION_ERROR)
        bracket = torch.cat([lower, solution.value, upper], 1) * mass * part.cell
        brackets.append(bracket.clamp_(part.mean_gap, part.rms_distance))
    lower, value, upper = torch.cat(brackets).split(1, 1)
    return lower, value.clamp(lower, upper), upper


def _estimate(clouds: Clouds, request: Request, rows: slice, layout: Layout) -> Estimate:
    wanted, sigma, count = request.wanted, request.sigma[rows], clouds.x.shape[1]
    solution, mass = _solve(layout, sigma)

    def in_points(cloud: slice) -> Tensor:
        slopes = splines.differentiate(layout.grid, solution.critic, layout.places[:, cloud])
        lengths = torch.linalg.vector_norm(slopes, dim=2, keepdim=True).clamp_min_(1)
        factors = layout.weights[:, cloud, None] / lengths  # the true critic's slope is at most 1
        return slopes.to(clouds.x.dtype).mul_(factors.to(clouds.x.dtype))

    value = (solution.value * mass * layout.cell).clamp_(layout.mean_gap, layout.rms_distance)
    a = b = in_sigma = None
    if wanted.sigma:
        steepest = (layout.mean_gap - value).mul_(STEEPEST_DECAY).div_(sigma)
        in_sigma = (solution.width_gradient * mass).clamp_min_(steepest).clamp_max_(0)
    if wanted.a or wanted.b:
        sites = torch.cat([cloud[rows] for cloud in request.sites], 1) if request.sites else None
        a, b = weights_gradients(layout, solution.critic, sites, count, request.backend)
    return Estimate(
        value=value,
        x=in_points(slice(count)) if wanted.x else None,
        y=in_points(slice(count, None)) if wanted.y else None,
        a=a if wanted.a else None,
        b=b if wanted.b else None,
        sigma=in_sigma,
    )


def _solve(layout: Layout, sigma: Tensor) -> tuple[solver.Solution, Tensor]:
    """Return the solution for masses scaled to sum to 1 in absolute value, and their true sum."""
    masses = splines.deposit(layout.grid, layout.places, layout.weights)
    mass = torch.linalg.vector_norm(masses, 1, 1, keepdim=True)
    # Equal clouds leave only rounding errors, and dividing by infinity clears those.
    masses /= torch.threshold(mass, EPSILON * (layout.weights.shape[1] + ORDER**2), torch.inf)
    limits, widths = (layout.settings.iterations, layout.settings.tolerance), sigma / layout.cell
    return solver.solve(layout.grid, masses, widths, layout.thinness, *limits), mass


def _chunks(layout: Layout) -> Iterator[tuple[slice, Layout]]:
    """Split a batch into parts of bounded memory."""
    grid = layout.grid
    max_numbers = GPU_NUMBERS if grid.triton else CPU_NUMBERS * torch.get_num_threads()
    problems, step = len(grid.sizes), max(1, max_numbers // solver.numbers_held(grid))
    if step >= problems:
        yield slice(None), layout
        return
    for first in range(0, problems, step):
        rows = slice(first, first + step)
        tensors = {k: v[rows] for k, v in layout._asdict().items() if isinstance(v, Tensor)}
        yield rows, layout._replace(grid=grid._replace(sizes=grid.sizes[rows]), **tensors)  # type: ignore[arg-type]
