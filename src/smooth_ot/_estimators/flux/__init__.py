"""The flux estimator: solve between the clean clouds, then inject the noise along the plan.

`route` chooses between a sharp plan's long segments, `particles` on them, and the exact field
of a `wide_plan`. `critic` gives the gradient in the weights for all three.
"""

from .estimate import flux, wide_sampler

__all__ = ["flux", "wide_sampler"]
