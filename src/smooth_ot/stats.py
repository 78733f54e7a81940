"""Tests and confidence sets that rest on the smooth distance, named as in `scipy.stats`.

Randomness comes from `generator`, or from `rng` (a seed or a NumPy generator), or else from
`torch.manual_seed`. The first axis of a sample counts its points.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from ._api.measure import measure
from ._api.resampling import Array, Resampler, Seed
from ._inputs import ArrayLike

__all__ = [
    "ConfidenceInterval",
    "TwoSampleResult",
    "concentration_bound",
    "confidence_interval",
    "confidence_radius",
    "two_sample_test",
]

MIN_POINTS = 16
RATE_RESAMPLES = 100


class TwoSampleResult(NamedTuple):
    """The outcome of `two_sample_test`.

    Attributes:
        statistic: The distance; with several sigmas, the largest of the standardised distances.
        pvalue: The share of the resamples, and the data itself, that score at least as high.
        null_distribution: The statistic of each resample.
        sigma: The sigma that gave the statistic.
    """

    statistic: float
    pvalue: float
    null_distribution: Array
    sigma: float


class ConfidenceInterval(NamedTuple):
    """The ends of an interval."""

    low: float
    high: float


def two_sample_test(
    x: ArrayLike,
    y: ArrayLike,
    sigma: float | Iterable[float],
    *,
    n_resamples: int = 999,
    noise: str = "gaussian",
    backend: str = "auto",
    progress: bool = False,
    rng: Seed = None,
    generator: torch.Generator | None = None,
) -> TwoSampleResult:
    """Test whether x and y have one law, by permutations.

    The p-value is valid at any sample size, as the data is scored just as its permutations are.
    With several sigmas, each one's distances are standardised and the largest counts, which needs
    no further correction. `progress` shows a bar.
    """
    sigmas = [float(one) for one in torch.as_tensor(sigma, dtype=torch.float64).detach().flatten()]
    if not sigmas:
        raise ValueError("sigma is empty. Give at least one.")
    resampler = Resampler(n_resamples, noise, backend, progress, rng, generator)
    pooled, size = resampler.pool(x, y)
    distances = resampler.distances(
        pooled, (size, len(pooled) - size), sigmas, n_resamples + 1, as_given=True
    )
    if len(sigmas) > 1:
        spreads = distances.std(1, keepdims=True)
        distances = (distances - distances.mean(1, keepdims=True)) / np.where(
            spreads > 0, spreads, 1
        )
    statistics = distances.max(0)
    pvalue = float((statistics >= statistics[0]).mean())
    return TwoSampleResult(
        float(statistics[0]), pvalue, statistics[1:], sigmas[distances[:, 0].argmax()]
    )


def confidence_radius(
    x: ArrayLike,
    sigma: float,
    *,
    confidence_level: float = 0.95,
    n_resamples: int = 499,
    noise: str = "gaussian",
    backend: str = "auto",
    progress: bool = False,
    rng: Seed = None,
    generator: torch.Generator | None = None,
) -> float:
    """Return the radius of a ball around the sample x that holds its law, in the smooth distance.

    This is a half-sample bootstrap. The usual one cannot see the space between the points, and
    its ball is too small wherever sigma is below their spacing.
    """
    _check_level(confidence_level)
    resampler = Resampler(n_resamples, noise, backend, progress, rng, generator)
    return _quantile(_sampling_errors("x", x, sigma, resampler), confidence_level)


def confidence_interval(
    x: ArrayLike,
    y: ArrayLike,
    sigma: float,
    *,
    confidence_level: float = 0.95,
    n_resamples: int = 499,
    noise: str = "gaussian",
    backend: str = "auto",
    progress: bool = False,
    rng: Seed = None,
    generator: torch.Generator | None = None,
) -> ConfidenceInterval:
    """Return an interval for the smooth distance between the laws of x and y.

    By the triangle inequality, the samples' distance is off by at most the sum of their distances
    to their laws. So the interval holds at and near equal laws too, but it is conservative.
    """
    _check_level(confidence_level)
    resampler = Resampler(n_resamples, noise, backend, progress, rng, generator)
    resampler.pool(x, y)
    errors = _sampling_errors("x", x, sigma, resampler) + _sampling_errors("y", y, sigma, resampler)
    radius = _quantile(errors, confidence_level)
    found = measure(x, y, sigma, noise=noise, backend=backend, generator=resampler.generator)
    return ConfidenceInterval(max(found.low - radius, 0.0), found.high + radius)


def concentration_bound(n: int, diameter: float, *, confidence_level: float = 0.95) -> float:
    """Return how far the distance from n points to their law can be from its own mean.

    For a law within a set of that diameter, it is further than t with a probability of at most
    2 exp(-2 n t^2 / diameter^2), at any sigma and in any dimension.
    """
    _check_level(confidence_level)
    if not (n >= 1 and diameter >= 0):
        raise ValueError(f"n must be at least 1 and diameter at least 0, not {n} and {diameter}.")
    return diameter * math.sqrt(math.log(2 / (1 - confidence_level)) / (2 * n))


def _sampling_errors(name: str, sample: ArrayLike, sigma: float, resampler: Resampler) -> Array:
    """Return stand-ins for the distance from the sample to its law.

    Two halves are twice that far apart where the distance falls as n^(-1/2), and about that far
    where it does not fall at all. Smaller parts show which rate holds.
    """
    points, count = resampler.points(name, sample), resampler.n_resamples
    if len(points) < MIN_POINTS:
        raise ValueError(f"{name} has {len(points)} points. Resampling needs {MIN_POINTS}.")
    half, eighth = len(points) // 2, len(points) // 8
    (halves,) = resampler.distances(points, (half, half), [sigma], count)
    (eighths,) = resampler.distances(points, (eighth, eighth), [sigma], RATE_RESAMPLES)
    ratio = max(eighths.mean() / halves.mean(), 1) if halves.any() else 1
    # Two halves always make up the whole sample, so they hide how it varies as a whole. Two eighths
    # are a quarter of it, drawn without replacement, and show 3 times that variance.
    widening = max(eighths.std() / math.sqrt(3) / halves.std(), 1) if halves.std() else 1
    halves = halves.mean() + widening * (halves - halves.mean())
    errors: Array = halves / 4 ** min(math.log(ratio, half / eighth), 1 / 2)
    return errors


def _quantile(errors: Array, level: float) -> float:
    return float(np.quantile(errors, level, method="higher"))


def _check_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"confidence_level must be between 0 and 1, not {level}.")
