"""Two large images, beside the other libraries' solvers for grids.

Those have the squared cost and no noise, so each side's error is against its own closed form.
"""

import math
import warnings

import torch

from smooth_ot import smooth_wasserstein_grid

from . import peers
from .measure import record, side_by_side, with_gradient

SIGMA, WIDTHS = 2.0, (0.05, 0.11)  # in pixels, and as shares of a side
POT_BLUR, POT_ITERATIONS = 0.02, 100


def run(size, device, budget):
    """The images are concentric Gaussians."""
    squares = (torch.arange(size, device=device) - size / 2).square()
    widths = [size * share for share in WIDTHS]
    a, b = (torch.exp(-(squares[:, None] + squares) / (2 * width**2)) + 1e-12 for width in widths)
    a, b = a / a.sum(), b / b.sum()
    inner, outer = (math.hypot(width, SIGMA) for width in widths)
    half_square = (WIDTHS[1] - WIDTHS[0]) ** 2  # half of W2^2, on the unit square
    sides = {
        "ours": (
            lambda a, b: smooth_wasserstein_grid(a, b, SIGMA),
            (outer - inner) * (math.pi / 2) ** 0.5,
        )
    }
    if peers.installed("geomloss"):
        sides["geomloss, sinkhorn_divergence for images"] = _geomloss, half_square
    if peers.installed("POT"):
        sides["POT's convolutions, forward only"] = _pot, half_square
    steps = {name: with_gradient(loss, a, b) for name, (loss, _) in sides.items()}
    with warnings.catch_warnings(action="ignore"):
        for name, step in list(steps.items()):
            try:
                step()
            except Exception as error:
                print(f"{name} is skipped: {error!r}")
                del steps[name]
        for name, timing in side_by_side(steps, device, budget).items():
            error = float(timing.result[0]) / sides[name][1] - 1
            yield {"case": f"{size} by {size}: {name}"} | record(timing, error)


def _geomloss(a, b):
    from geomloss import sinkhorn_divergence

    return sinkhorn_divergence(a[None, None], b[None, None]).sum()


def _pot(a, b):
    """POT's solver for images finds a barycentre, by the iterations that a distance would take.

    It is timed with no real backward pass, as autograd would hold every iteration in memory.
    """
    import ot

    both = torch.stack([a, b]).detach().double()
    centre = ot.bregman.convolutional_barycenter2d_debiased(
        both, 2 * POT_BLUR**2, numItermax=POT_ITERATIONS
    )
    squares = torch.linspace(-0.5, 0.5, len(a), device=a.device).square()
    width = ((centre * (squares[:, None] + squares)).sum() / 2).sqrt()
    return (2 * (width - WIDTHS[0])) ** 2 + 0 * a.sum()
