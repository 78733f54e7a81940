"""From distances to a statistic and a p-value. Column 0 is the data, and the rest are resamples."""

from collections.abc import Sequence

import torch
from torch import Tensor

# Distances this close are ties: 100 roundings of the input, as in SciPy, or what our sums can lose.
ROUNDINGS, LEAST_TOLERANCE = 100, 1e-9
# With this factor in the exponent, the soft maximum still adds up views that agree.
SHARPNESS = 2.0


def with_exact_ties(distances: Tensor, points: Tensor) -> Tensor:
    """Set each distance that differs from the data's only by rounding equal to it."""
    # Only on a line do unlike splits often have one distance, but for the rounding of the points.
    dtype = points.dtype if points.shape[1] == 1 else distances.dtype
    tolerance = max(ROUNDINGS * torch.finfo(dtype).eps, LEAST_TOLERANCE)
    observed = distances[:, :1]
    return observed.where((distances - observed).abs() <= tolerance * observed, distances)


def standardised(distances: Tensor) -> Tensor:
    """Return each row's z-scores. The data counts as one more split, which keeps the test exact."""
    gaps = distances - distances[:, :1]  # so that a constant row gives exactly 0
    spreads = gaps.std(1, correction=0, keepdim=True)
    return (gaps - gaps.mean(1, keepdim=True)) / spreads.where(spreads > 0, 1)


def soft_maximum(scores: Tensor, weights: Sequence[float]) -> tuple[Tensor, int]:
    """Return the rows' weighted soft maximum, and the row that adds most to the data's."""
    terms = SHARPNESS * scores + (scores.new_tensor(weights)[:, None] / sum(weights)).log()
    combined = terms.logsumexp(0) / SHARPNESS
    tied = (scores == scores[:, :1]).all(0)  # exp may round one number in two ways
    return combined[0].where(tied, combined), int(terms[:, 0].argmax())


def anchored(stand_ins: Tensor, distance: float) -> Tensor:
    """Carry the data's stand-in to its `distance`, by a map that keeps the order and fixes 0."""
    observed = stand_ins[0]
    return torch.where(
        stand_ins < observed, distance * (stand_ins / observed), distance + (stand_ins - observed)
    )


def pvalue(statistics: Tensor) -> float:
    return int((statistics >= statistics[0]).sum()) / len(statistics)
