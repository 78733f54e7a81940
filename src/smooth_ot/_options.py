"""The options that all public calls share, checked once."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from numbers import Integral

from torch import Tensor

from ._backends import BACKENDS
from ._estimators import ESTIMATORS

# geomloss takes some 10 / tol steps.
GEOMLOSS_MIN_TOL = 1e-4


@dataclass(frozen=True)
class Options:
    estimator: str = "flux"
    draws: int = 1
    blur: float | None = None
    tol: float | None = None
    reach: float | None = None
    backend: str = "auto"

    def __post_init__(self) -> None:
        check_choice("estimator", self.estimator, ESTIMATORS)
        check_choice("backend", self.backend, [*BACKENDS, "geomloss"])
        if not isinstance(self.draws, Integral) or self.draws < 1:
            raise ValueError(f"draws must be a whole number of at least 1, not {self.draws!r}.")
        for name, value in (("blur", self.blur), ("tol", self.tol), ("reach", self.reach)):
            if isinstance(value, Tensor) and value.requires_grad:
                raise NotImplementedError(f"There is no gradient in {name}. Pass a float.")
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be positive and finite, not {value}.")
        if self.backend == "geomloss" and self.tol is not None and self.tol < GEOMLOSS_MIN_TOL:
            raise ValueError(
                f'geomloss cannot reach a tol below {GEOMLOSS_MIN_TOL}. Use backend="auto".'
            )


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
