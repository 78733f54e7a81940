"""The Gaussian-smoothed 1-Wasserstein distance as a differentiable PyTorch loss."""

from ._errors import BackendError, ConvergenceWarning
from ._functional import sinkhorn_divergence, smooth_wasserstein
from ._loss import SmoothWassersteinLoss
from ._solution import Solution, sinkhorn
from ._suggest import suggest_sigma

__all__ = [
    "BackendError",
    "ConvergenceWarning",
    "SmoothWassersteinLoss",
    "Solution",
    "sinkhorn",
    "sinkhorn_divergence",
    "smooth_wasserstein",
    "suggest_sigma",
]
