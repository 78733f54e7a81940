"""Each noise as a filter on a row of cells."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..grid.loops import ORDER

# The cumulated deposit is the distribution function, blurred by a B-spline of one order less.
SPLINE_VARIANCE = (ORDER - 1) / 12


class NoiseFilter(NamedTuple):
    density: Callable[[Tensor, float], Tensor]  # up to a factor, from distances and the deviation
    cells_per_sigma: int
    radius: float  # in sigmas: the density is negligible from here on
    max_gap: float  # in sigmas: two points this far apart have no noticeable overlap


# The rougher the density, the more cells it takes for an error of 0.5% on nearly equal clouds.
NOISES = {
    "gaussian": NoiseFilter(lambda t, s: torch.exp(-((t / s) ** 2) / 2), 4, 6, 8),
    "laplace": NoiseFilter(lambda t, s: torch.exp(-math.sqrt(2) * t / s), 8, 9, 10),
    "uniform": NoiseFilter(lambda t, s: (math.sqrt(3) * s + 0.5 - t).clamp(0, 1), 48, 1.8, 3.75),
}


@cache
def filters(noise: NoiseFilter, device: torch.device) -> Tensor:
    """Return (2, taps): the noise less the spline's blur, and its derivative in log sigma."""
    radius = math.ceil(noise.radius * noise.cells_per_sigma)
    distances = torch.arange(-radius, radius + 1, dtype=torch.float64, device="cpu").abs()

    def taps(log_factor: float) -> Tensor:
        sigma = noise.cells_per_sigma * math.exp(log_factor)
        density = noise.density(distances, math.sqrt(sigma**2 - SPLINE_VARIANCE))
        return density / density.sum()

    step = 1e-5  # of a central difference
    both = torch.stack([taps(0), (taps(step) - taps(-step)) / (2 * step)])
    return both.to(device, non_blocking=True)
