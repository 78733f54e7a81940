"""The distance as a measurement: with an error bar and a bracket, and with no gradient."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

import torch

from .._estimators.bracket import Bracket, Measurement
from .._estimators.support import support
from .._evaluation.devices import prepared
from .._evaluation.options import Options, check_positive
from .._inputs import ArrayLike, Inputs, as_clouds, as_sigma, check_sigma, random_integers
from .._long_jobs import progress_bar

TOL = 1e-3
# Smaller clouds get more particles, whose noise would otherwise lift the value.
AMPLE_POINTS, MAX_DRAWS = 2000, 3


def measure(
    x: ArrayLike,
    y: ArrayLike,
    sigma: float,
    *,
    x_weights: ArrayLike | None = None,
    y_weights: ArrayLike | None = None,
    precision: float | None = None,
    noise: str = "gaussian",
    backend: str = "auto",
    generator: torch.Generator | None = None,
) -> Measurement:
    """Estimate the distance between two clouds, and bound it from both sides.

    `precision` asks for standard errors under that share of the value. The other arguments are
    those of `smooth_wasserstein`. The first axis always counts points.
    """
    weights = {"x_weights": x_weights, "y_weights": y_weights}
    return measure_curve(
        x,
        y,
        [sigma],
        **weights,
        precision=precision,
        noise=noise,
        backend=backend,
        generator=generator,
    )[0]


def measure_curve(
    x: ArrayLike,
    y: ArrayLike,
    sigmas: Iterable[float],
    *,
    x_weights: ArrayLike | None = None,
    y_weights: ArrayLike | None = None,
    precision: float | None = None,
    noise: str = "gaussian",
    backend: str = "auto",
    generator: torch.Generator | None = None,
) -> list[Measurement]:
    """`measure` at each of `sigmas`, which share one solve between the clouds."""
    options = Options(tol=TOL, backend=backend, noise=noise)
    options.require_plan()
    check_positive("precision", precision)
    levels = [sigma.item() if isinstance(sigma, torch.Tensor) else float(sigma) for sigma in sigmas]
    check_sigma(*levels)
    if not levels:
        raise ValueError("sigmas is empty. Give at least one.")
    seeds = random_integers(generator, 1, 1)
    with torch.inference_mode():
        clouds = as_clouds(Inputs(x, y, x_weights, y_weights, False))
        with prepared(clouds, as_sigma(max(levels), clouds.x), options) as (cleaned, request):
            if cleaned.valid is not None and not cleaned.valid:
                return [Measurement(*[math.nan] * 4)] * len(levels)
            if cleaned.equal is not None and cleaned.equal:
                return [Measurement(0.0, 0.0, 0.0, 0.0)] * len(levels)
            clouds, sizes = cleaned.clouds, cleaned.support_sizes
            clouds = support(clouds, sizes)[0] if sizes else clouds
            unit, least = 1 / cleaned.in_units(1.0).item(), cleaned.in_units(min(levels))
            draws = min(MAX_DRAWS, 1 + AMPLE_POINTS // (clouds.x.shape[1] + clouds.y.shape[1]))
            request = replace(request, sigma=least, seeds=seeds.to(least.device), draws=draws)
            with progress_bar("measure", "step") as bar:
                bracket = Bracket(clouds, request, precision, bar.update)
                found = [bracket.at(sigma / unit) for sigma in levels]
    return [Measurement(*(unit * number for number in one)) for one in found]
