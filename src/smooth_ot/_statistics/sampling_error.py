"""Stand-ins for the distance from a sample to its law, from the distances between its parts."""

import math

import torch
from torch import Tensor

from .geometry import centred, subsample
from .smoothing import Distance, Halves

# From this index on a tail has no variance. Following Hill's noisy estimate any further doubles
# the ball on lognormal data, for 2 points of coverage.
HEAVIEST_TAIL = 0.5
# An error is useless from this share of the points' distance from their mean. A useful one is
# within this factor of the error of the mean alone, which is the least at any sigma.
USELESS, USEFUL = 0.5, 2.0


def seen_errors(halves: Tensor, eighths: Tensor, size: int) -> Tensor:
    """Rescale the distances between random halves of a sample of that size.

    Two halves are twice as far apart as the sample is from its law where the distance falls as
    n^(-1/2), and about as far where it does not fall at all. Two eighths show which rate holds.
    """
    mean, spread = float(halves.mean()), float(halves.std(correction=0))
    ratio = max(float(eighths.mean()) / mean, 1) if mean else 1
    # Two halves always make up the whole sample, so they hide how it varies as a whole. Two eighths
    # are a quarter of it, drawn without replacement, and show 3 times that variance.
    shown = float(eighths.std(correction=0)) / math.sqrt(3)
    widening = max(shown / spread, 1) if spread else 1
    rate = min(math.log(ratio, (size // 2) / (size // 8)), 1 / 2)
    return (mean + widening * (halves - mean)) / math.pow(4, rate)


def radius(samples: list[Tensor], seen: list[Tensor], level: float) -> float:
    """Bound the sum of the errors. What the samples show and what they miss are independent."""
    shown = float(torch.stack(seen).sum(0).quantile(level, interpolation="higher"))
    return math.hypot(shown, *(_unseen_error(points, level) for points in samples))


def useful_sigma(points: Tensor, errors: Tensor, distance: Distance) -> float:
    """Return the sigma that would cure a useless error, or 0 if there is none to cure."""
    error, points = float(errors.mean()), centred(points).to(points.dtype)
    spread = float((points - points.mean(0)).square().sum(1).mean().sqrt())
    if error < max(USELESS * spread, 2 * USEFUL * spread / math.sqrt(len(points))):
        return 0.0
    halves = Halves([subsample(points, len(points))], distance)
    target = USEFUL * max(2 * spread / math.sqrt(len(points)), halves.least_distance())
    return halves.sigma_for(target, target / 10)


def _unseen_error(points: Tensor, level: float) -> float:
    """Return the cost of the part of the law that the sample may have missed altogether.

    With the chance 1 − level, n points all miss a region of mass log(1 / (1 − level)) / n, which
    no resampling shows. That mass is put beyond the furthest point, by the mean excess of a Pareto
    tail with Hill's estimate of the index.
    """
    radii = centred(points).norm(dim=1)
    radii = radii[radii > 0]
    furthest = radii.topk(min(len(radii), 1 + math.isqrt(len(points)))).values
    index = float(torch.log(furthest[:-1] / furthest[-1]).mean().nan_to_num(0))
    reach = float(furthest[0]) / (1 - min(index, HEAVIEST_TAIL))
    return -math.log1p(-level) / len(points) * reach
