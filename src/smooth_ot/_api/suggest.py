"""A starting value for sigma."""

import torch

from .._inputs import ArrayLike, as_cloud
from .._statistics.geometry import fixed_generator
from .._statistics.suggestions import sigma_by_neighbours, sigma_by_smoothing
from .resampling import Resampler


def suggest_sigma(
    data: ArrayLike, *, smoothing: float | None = None, batched: bool | None = None
) -> float:
    """Return a sigma that suits the data. The answer scales with them, and is not random.

    By default, the noise is a third as long as the distance between neighbours, which are the
    closest 5% of all pairs of points. That hardly depends on their number, outliers or duplicates.

    Args:
        data: The points. Those that hold NaN or inf are left out.
        smoothing: Return instead the sigma that takes this share off W1 between two random halves
            of the data, or of 2,048 of its points. No sigma takes the distance below the gap
            between the halves' means, and a share that would is refused.
        batched: Whether the first axis counts clouds. Only points of one cloud are then compared.
    """
    if smoothing is not None and not 0 <= smoothing < 1:
        raise ValueError(f"smoothing must be at least 0 and below 1, not {smoothing}.")
    with torch.no_grad():
        points, weights = as_cloud("data", data, None, batched, None)
        if smoothing is None:
            return sigma_by_neighbours(points, weights)
        resampler = Resampler(1, "gaussian", "auto", False, None, fixed_generator())
        return sigma_by_smoothing(points, weights, float(smoothing), resampler.distance)
