"""The Gaussian-smoothed 1-Wasserstein distance as a differentiable PyTorch loss."""

from . import stats
from ._api.dual import dual_loss
from ._api.functional import sinkhorn_divergence, smooth_wasserstein
from ._api.images import smooth_wasserstein_grid
from ._api.measure import measure, measure_curve
from ._api.pairwise import pairwise_distances
from ._api.solution import Solution, sinkhorn
from ._api.suggest import suggest_sigma
from ._errors import BackendError, ConvergenceWarning
from ._estimators.bracket import Measurement
from ._loss import SmoothWassersteinLoss

__all__ = [
    "BackendError",
    "ConvergenceWarning",
    "Measurement",
    "SmoothWassersteinLoss",
    "Solution",
    "dual_loss",
    "measure",
    "measure_curve",
    "pairwise_distances",
    "sinkhorn",
    "sinkhorn_divergence",
    "smooth_wasserstein",
    "smooth_wasserstein_grid",
    "stats",
    "suggest_sigma",
]
