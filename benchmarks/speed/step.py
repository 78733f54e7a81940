"""The default loss against the obvious approach: add noise, then call geomloss."""

import itertools
from functools import partial

import numpy as np
import torch

from smooth_ot import SmoothWassersteinLoss, suggest_sigma

from .. import recipes
from . import data, peers
from .measure import record, side_by_side, with_gradient

WIDE = 10
EXACT_MAX_POINTS, TRUTH_GRID = 4096, 56
# Beyond this many pairs times coordinates, one call of the recipe takes many minutes.
RECIPE_MAX_WORK = {"cpu": 2e10, "cuda": 3e12}
OUR_MAX_WORK = 1e12  # unless the grid helps


def run(sizes, device, budget, dims=data.DIMS, wide=(False,)):
    for cell in data.grid(sizes, dims, wide):
        if cell.n**2 * cell.d > OUR_MAX_WORK and cell.d > 3:
            continue
        x, y = data.clouds(cell, device)
        sigma = suggest_sigma(y) * (WIDE if cell.wide else 1)
        losses, (default, *_) = {"ours": SmoothWassersteinLoss(sigma)}, peers.geomloss_backends(x)
        if peers.installed("geomloss") and cell.n**2 * cell.d <= RECIPE_MAX_WORK[device.type]:
            for backend in peers.geomloss_backends(x):
                name = "geomloss" if backend == default else f"geomloss {backend}"
                losses[name] = partial(recipes.noisy, sigma=sigma, backend=backend)
        if peers.installed("POT") and cell.n <= EXACT_MAX_POINTS and x.is_cpu:
            losses["POT exact"] = _exact_w1
        for name, loss in losses.items():
            if (name, default, cell.d) not in _compiled:
                with_gradient(loss, x[:200], y[:200])()
                _compiled.add((name, default, cell.d))
        steps = {name: with_gradient(loss, x, y) for name, loss in losses.items()}
        if cell.n <= EXACT_MAX_POINTS:  # each route compiles when it is first taken
            steps["ours"]()
        timings = side_by_side(steps, device, budget)
        w1 = float(timings["POT exact"].result[0]) if "POT exact" in timings else np.inf
        bounds = _bounds(x.cpu().double().numpy(), y.cpu().double().numpy(), sigma, w1)
        sides = {
            name: record(timing, _outside(timing, *bounds)) for name, timing in timings.items()
        }
        yield cell._asdict() | {"sigma": sigma, "bounds": bounds, "sides": sides}


def batches(shapes, dims, device, budget):
    """Each shape is a number of problems, and their points a side."""
    for (problems, n), (index, d) in itertools.product(shapes, enumerate(dims)):
        cell = data.Cell(problems * n, d, data.KINDS[(index + problems) % 3], False, False)
        x, y = (cloud.view(problems, n, d) for cloud in data.clouds(cell, device))
        sigma = suggest_sigma(y, batched=True)
        losses = {
            "ours": SmoothWassersteinLoss(sigma, batched=True),
            "geomloss": lambda x, y, sigma=sigma: recipes.noisy(x, y, sigma).mean(),
        }
        steps = {name: with_gradient(loss, x, y) for name, loss in losses.items()}
        steps["ours"]()
        low = float((x.mean(1) - y.mean(1)).norm(dim=1).mean())
        sides = {
            name: record(timing, _outside(timing, low, np.inf))
            for name, timing in side_by_side(steps, device, budget).items()
        }
        yield cell._asdict() | {"problems": problems, "sigma": sigma, "sides": sides}


_compiled = set()


def _exact_w1(x, y):
    import ot

    weights = x.new_full((len(x),), 1 / len(x), dtype=torch.float64)
    return ot.emd2(weights, weights, torch.cdist(x.double(), y.double()), numItermax=10**9)


def _bounds(x, y, sigma, w1):
    """The true value where a grid can resolve sigma. Else the gap between the means, and W1."""
    span = np.ptp(np.concatenate([x, y]), axis=0).max() + 7 * sigma
    if x.shape[1] == 2 and span / TRUTH_GRID <= sigma and w1 < np.inf:
        from tests import truths

        return [truths.smooth_w1(x, y, truths.uniform(x), truths.uniform(y), sigma).value] * 2
    return [float(np.linalg.norm(x.mean(0) - y.mean(0))), w1]


def _outside(timing, low, high):
    """The least relative error that the bounds allow."""
    value = float(timing.result[0])
    return value / min(max(value, low), high) - 1
