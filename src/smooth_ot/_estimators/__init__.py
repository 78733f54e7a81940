"""From two clean clouds to a value and its gradients."""

from .common import Estimate, Request, Wanted
from .divergence import divergence
from .flux import flux
from .noise import Noise
from .samples import samples

__all__ = ["ESTIMATORS", "Estimate", "Noise", "Request", "Wanted", "divergence"]

ESTIMATORS = {"flux": flux, "samples": samples}
