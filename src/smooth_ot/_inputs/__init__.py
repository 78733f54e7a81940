"""The one place that checks and cleans what users pass in.

`shapes` needs no values, so torch's transforms can trace it. `values` runs inside the operator.
"""

from .randomness import random_integers
from .ranks import from_first_rank, gather_clouds
from .shapes import (
    WITHOUT_FLOAT64,
    ArrayLike,
    Inputs,
    as_cloud,
    as_clouds,
    as_points,
    as_sigma,
    as_tensor,
    input_device,
    to_output,
)
from .values import Cleaned, check_sigma, clean

__all__ = [
    "WITHOUT_FLOAT64",
    "ArrayLike",
    "Cleaned",
    "Inputs",
    "as_cloud",
    "as_clouds",
    "as_points",
    "as_sigma",
    "as_tensor",
    "check_sigma",
    "clean",
    "from_first_rank",
    "gather_clouds",
    "input_device",
    "random_integers",
    "to_output",
]
