"""Clouds far beyond any cache: on a grid in three dimensions, and streamed in many."""

from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from scipy.stats import ncx2

from smooth_ot import SmoothWassersteinLoss, suggest_sigma
from smooth_ot._backends import protocol

from .. import recipes
from . import peers
from .backends import anchored
from .measure import record, side_by_side, with_gradient

RADII, SIGMA = (0.8, 1.0), 0.1  # sigma is 5% of the diameter
DENSE_POINTS, STREAMED_DIM, TIMED_ROWS = 5000, 64, 4096


def spheres(sizes, device, budget):
    """The flow between concentric spheres is radial, so the truth is the W1 of the radii."""
    torch.manual_seed(0)
    radii = np.linspace(0, 2, 4001)
    inner, outer = (ncx2.cdf((radii / SIGMA) ** 2, 3, (radius / SIGMA) ** 2) for radius in RADII)
    truth = np.trapezoid(inner - outer, radii)

    def step(loss, n):
        units = torch.nn.functional.normalize(torch.randn(2, n, 3, device=device), dim=-1)
        return with_gradient(loss, RADII[0] * units[0], RADII[1] * units[1])

    steps = {f"ours, n = {n:,}": step(SmoothWassersteinLoss(SIGMA), n) for n in sizes}
    next(iter(steps.values()))()
    if peers.installed("geomloss"):
        n = min(DENSE_POINTS, max(sizes) // 50)
        steps[f"geomloss, n = {n:,}"] = step(partial(recipes.noisy, sigma=SIGMA), n)
    for name, timing in side_by_side(steps, device, budget).items():
        yield {"case": f"spheres: {name}"} | record(timing, float(timing.result[0]) / truth - 1)


def streamed(n, device, budget):
    torch.manual_seed(0)
    x, y = torch.randn(2, n, STREAMED_DIM, device=device)
    step = with_gradient(SmoothWassersteinLoss(suggest_sigma(y)), x, y)
    timing = side_by_side({"ours": step}, device, budget)["ours"]
    yield {"case": f"d = {STREAMED_DIM}: ours, n = {n:,}"} | record(timing)

    sums = {}
    for name in ("numba" if x.is_cpu else "triton", "keops"):
        with patch.object(protocol, "CACHE_BYTES", 0):  # these few rows would fit
            sums[name] = partial(anchored(name, x[None, :TIMED_ROWS], y[None])[1], protocol.SWEEP)
        sums[name]()
    for name, timing in side_by_side(sums, device, budget).items():
        yield {"case": f"one sweep, {TIMED_ROWS:,} by {n:,}: {name}"} | record(timing)
