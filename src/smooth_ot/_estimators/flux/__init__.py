"""The flux estimator: solve between the clean clouds, then inject the noise along the plan."""

from .estimate import flux

__all__ = ["flux"]
