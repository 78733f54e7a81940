"""The one place that checks and cleans what users pass in.

`shapes` needs no values, so torch's transforms can trace it. `values` runs inside the operator.
"""

from .shapes import ArrayLike, Clouds, as_clouds, as_points, as_sigma, as_tensor
from .values import Cleaned, check_sigma, clean

__all__ = [
    "ArrayLike",
    "Cleaned",
    "Clouds",
    "as_clouds",
    "as_points",
    "as_sigma",
    "as_tensor",
    "check_sigma",
    "clean",
]
