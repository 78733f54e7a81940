"""The samples estimator: inject the noise, then take the divergence of the noisy clouds."""

from .estimate import samples

__all__ = ["samples"]
