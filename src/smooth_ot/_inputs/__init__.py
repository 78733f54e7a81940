"""The one place that checks and cleans what users pass in.

`shapes` needs no values, so torch's transforms can trace it. `values` runs inside the operator.
"""

from .conversion import WITHOUT_FLOAT64, ArrayLike, as_tensor
from .coordinates import Coordinates
from .equality import are_equal
from .randomness import random_integers
from .ranks import from_first_rank, gather_clouds
from .shapes import (
    Inputs,
    as_cloud,
    as_clouds,
    as_points,
    as_sigma,
    in_place,
    input_device,
    to_output,
)
from .values import Cleaned, Scope, check_sigma, clean

__all__ = [
    "WITHOUT_FLOAT64",
    "ArrayLike",
    "Cleaned",
    "Coordinates",
    "Inputs",
    "Scope",
    "are_equal",
    "as_cloud",
    "as_clouds",
    "as_points",
    "as_sigma",
    "as_tensor",
    "check_sigma",
    "clean",
    "from_first_rank",
    "gather_clouds",
    "in_place",
    "input_device",
    "random_integers",
    "to_output",
]
