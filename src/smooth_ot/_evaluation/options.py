"""The options that all public calls share, checked once."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .. import _geomloss
from .._backends import PAIRS
from .._estimators.noise import LAWS

Reach = float | tuple[float | None, float | None] | None
ESTIMATORS = "auto", "grid", "flux", "samples"
BACKENDS = "auto", *PAIRS, _geomloss.NAME


@dataclass(frozen=True)
class Options:
    estimator: str = "auto"
    draws: int = 1
    blur: float | None = None
    tol: float | None = None
    reach: float | None = None
    backend: str = "auto"
    noise: str = "gaussian"
    process_group: dist.ProcessGroup | None = None
    p: int = 1
    y_reach: float | None = None  # if it differs from that of x

    def __post_init__(self) -> None:
        check_choice("estimator", self.estimator, ESTIMATORS)
        check_choice("noise", self.noise, LAWS)
        check_choice("backend", self.backend, BACKENDS)
        check_count("draws", self.draws)
        if self.p not in (1, 2):
            raise ValueError(f"p must be 1 or 2, not {self.p!r}. For other powers, pass a cost.")
        if isinstance(self.reach, tuple | list):
            raise ValueError("Only sinkhorn and sinkhorn_divergence take a reach for each side.")
        numbers = [
            ("blur", self.blur),
            ("tol", self.tol),
            ("reach", self.reach),
            ("reach", self.y_reach),
        ]
        for name, value in numbers:
            if isinstance(value, Tensor) and value.requires_grad:
                raise NotImplementedError(f"There is no gradient in {name}. Pass a float.")
            if not (name == "reach" and self.y_reach is not None and value == math.inf):
                check_positive(name, value)
        if self.estimator == "grid" and self.reach is not None:
            raise ValueError('estimator="grid" cannot destroy mass, as reach asks. Use "auto".')
        if self.backend == _geomloss.NAME:
            _geomloss.check_options(
                self.tol, self.process_group is not None, self.y_reach is not None
            )

    @property
    def own_backend(self) -> str:
        """The back end for all that the library computes itself."""
        return "auto" if self.backend == _geomloss.NAME else self.backend

    def require_plan(self) -> None:
        if self.backend != self.own_backend:
            raise ValueError(
                f'backend="{self.backend}" gives no plan. It serves only sinkhorn_divergence and '
                'estimator="samples". Use backend="auto".'
            )

    def plain(self) -> tuple[Any, ...]:
        """The options that a custom operator can take: all but the process group."""
        first = self.estimator, self.draws, self.blur, self.tol, self.reach, self.backend
        return *first, self.noise, self.p, self.y_reach


def sinkhorn_options(
    blur: float,
    tol: float | None,
    reach: Reach,
    p: int,
    backend: str,
    group: dist.ProcessGroup | None = None,
) -> Options:
    if isinstance(reach, tuple | list) and len(reach) != 2:
        raise ValueError(f"reach must be one number, or one for x and one for y, not {reach!r}.")
    sides = reach if isinstance(reach, tuple | list) else (reach, reach)
    of_x, of_y = (math.inf if side is None else side for side in sides)
    return Options(
        blur=blur,
        tol=tol,
        reach=None if of_x == of_y == math.inf else of_x,
        backend=backend,
        process_group=group,
        p=p,
        y_reach=None if of_x == of_y else of_y,
    )


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_count(name: str, value: int) -> None:
    if not isinstance(value, Integral) or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")


def check_positive(name: str, value: float | None) -> None:
    if value is not None and not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value}.")
