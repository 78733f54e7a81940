"""Tests and confidence sets that rest on the smooth distance, named as in `scipy.stats`.

Randomness comes from `generator`, or from `rng` (a seed or a NumPy generator), or else from
`torch.manual_seed`. The first axis of a sample counts its points. A long job shows a progress bar
on a terminal. `progress=True` shows it anywhere, and `progress=False` hides it.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from ._api.measure import measure
from ._api.resampling import Resampler, Seed, one_sample, two_samples
from ._inputs import ArrayLike, check_sigma
from ._statistics import evidence, sampling_error
from ._statistics.splits import Splits
from ._statistics.views import views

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


class _TwoSampleFields(NamedTuple):
    statistic: float
    pvalue: float
    null_distribution: npt.NDArray[np.float64]
    sigma: float


class TwoSampleResult(_TwoSampleFields):
    """The outcome of `two_sample_test`. As a tuple, it holds the first four attributes.

    Attributes:
        statistic: The distance. With several sigmas it is the largest of the standardised
            distances, and with none it is their weighted soft maximum over the views.
        pvalue: The share of the resamples, and the data itself, that score at least as high.
        null_distribution: The statistic of each resample.
        sigma: The sigma that added most to the statistic, in the units of its view.
        view: What that sigma was applied to. It is "points" if sigma was given, and otherwise
            "coarse", "fine", "standardised", "axes", "radius" or "spacing".
    """

    view: str = "points"

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, view={self.view!r})"


class ConfidenceInterval(NamedTuple):
    """The ends of an interval."""

    low: float
    high: float


def two_sample_test(
    x: ArrayLike,
    y: ArrayLike,
    sigma: float | Iterable[float] | None = None,
    *,
    n_resamples: int = 999,
    noise: str = "gaussian",
    backend: str = "auto",
    progress: bool | None = None,
    rng: Seed = None,
    generator: torch.Generator | None = None,
) -> TwoSampleResult:
    """Test whether x and y have one law, by permutations.

    The p-value is valid at any sample size, as the data is scored just as its permutations are.
    Where there are no more than `n_resamples` other ways to split the points, each is taken once.

    Without `sigma`, the test combines six views of the pooled points, each with a sigma of its
    own. With several, each one's distances are standardised and the largest counts. Neither needs
    a further correction. Above one dimension, the splits are ranked by a stand-in for the distance
    that has no Monte Carlo noise, and that is the same for each law of `noise`.
    """
    sigmas = None if sigma is None else _as_sigmas(sigma)
    resampler = Resampler(n_resamples, noise, backend, progress, rng, generator)
    x, y = two_samples(x, y)
    splits = Splits(x, y, n_resamples, resampler.shuffler)
    if sigmas is None:
        names, scales, weights, scorers = zip(*views(splits), strict=True)
        distances = evidence.with_exact_ties(resampler.scores(splits, scorers), x)
        statistics, best = evidence.soft_maximum(evidence.standardised(distances), weights)
        return _result(statistics, scales[best], names[best])
    distances = resampler.scores(splits, resampler.scorers(splits, sigmas))
    distances = evidence.with_exact_ties(distances, x)
    if len(sigmas) > 1:
        statistics, rows = evidence.standardised(distances).max(0)
        return _result(statistics, sigmas[int(rows[0])])
    statistics = distances[0]
    if statistics[0] and not resampler.is_linear(splits.points, sigmas[0]):
        distance = float(resampler.distance(x[None], y[None], sigmas[0]))
        statistics = evidence.anchored(statistics, distance)
    return _result(statistics, sigmas[0])


def confidence_radius(
    x: ArrayLike,
    sigma: float,
    *,
    confidence_level: float = 0.95,
    n_resamples: int = 499,
    noise: str = "gaussian",
    backend: str = "auto",
    progress: bool | None = None,
    rng: Seed = None,
    generator: torch.Generator | None = None,
) -> float:
    """Return the radius of a ball around the sample x that holds its law, in the smooth distance.

    This is a half-sample bootstrap. The usual one cannot see the space between the points, and
    its ball is too small wherever sigma is below their spacing. The ball also allows for a tail
    that the sample has missed. Fewer than 16 points, or points that are all equal, are refused. A
    warning names a larger sigma if this one is too small to give a useful ball.
    """
    _check_level(confidence_level)
    resampler = Resampler(n_resamples, noise, backend, progress, rng, generator)
    return _radius({"x": one_sample("x", x)}, float(sigma), confidence_level, resampler)


def confidence_interval(
    x: ArrayLike,
    y: ArrayLike,
    sigma: float,
    *,
    confidence_level: float = 0.95,
    n_resamples: int = 499,
    noise: str = "gaussian",
    backend: str = "auto",
    progress: bool | None = None,
    rng: Seed = None,
    generator: torch.Generator | None = None,
) -> ConfidenceInterval:
    """Return an interval for the smooth distance between the laws of x and y.

    By the triangle inequality, the samples' distance is off by at most the sum of their distances
    to their laws. So the interval holds at and near equal laws too, but it is conservative. It
    refuses and warns as `confidence_radius` does.
    """
    _check_level(confidence_level)
    resampler = Resampler(n_resamples, noise, backend, progress, rng, generator)
    x, y = two_samples(x, y)
    radius = _radius({"x": x, "y": y}, float(sigma), confidence_level, resampler)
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


def _as_sigmas(sigma: float | Iterable[float]) -> list[float]:
    if isinstance(sigma, Tensor | np.ndarray):
        sigma = sigma.flatten().tolist()
    sigmas = [float(one) for one in sigma] if isinstance(sigma, Iterable) else [float(sigma)]
    if not sigmas:
        raise ValueError("sigma is empty. Give at least one, or None to have them chosen.")
    check_sigma(*sigmas)
    return sigmas


def _result(statistics: Tensor, sigma: float, view: str = "points") -> TwoSampleResult:
    null_distribution = statistics[1:].numpy(force=True)
    result = TwoSampleResult(
        float(statistics[0]), evidence.pvalue(statistics), null_distribution, sigma
    )
    result.view = view
    return result


def _radius(samples: dict[str, Tensor], sigma: float, level: float, resampler: Resampler) -> float:
    """Return a bound, at that level, on the sum of the samples' distances to their laws."""
    check_sigma(sigma)
    for name, points in samples.items():
        if len(points) < MIN_POINTS:
            raise ValueError(f"{name} has {len(points)} points. Resampling needs {MIN_POINTS}.")
        if (points == points[0]).all():
            raise ValueError(
                f"All points of {name} are equal, so they cannot show how far their law spreads. "
                "Collect more points."
            )
    seen, better_sigmas = [], []
    for points in samples.values():
        halves = resampler.between_parts(points, len(points) // 2, sigma, resampler.n_resamples)
        eighths = resampler.between_parts(points, len(points) // 8, sigma, RATE_RESAMPLES)
        seen.append(sampling_error.seen_errors(halves, eighths, len(points)))
        better_sigmas.append(sampling_error.useful_sigma(points, seen[-1], resampler.distance))
    if max(better_sigmas) > sigma:
        warnings.warn(
            f"sigma={sigma:.3g} is too small for data of this dimension: the sampling error is of "
            f"the size of the data's own spread. sigma={max(better_sigmas):.2g} would give a "
            "useful confidence set.",
            stacklevel=3,
        )
    return sampling_error.radius(list(samples.values()), seen, level)


def _check_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"confidence_level must be between 0 and 1, not {level}.")
