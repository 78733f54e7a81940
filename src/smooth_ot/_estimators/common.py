"""What the estimators are asked, and what they answer."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .._sinkhorn import AdaptiveBlur, FixedBlur, Schedule


class Wanted(NamedTuple):
    """Which gradients to compute."""

    x: bool
    y: bool
    a: bool
    b: bool
    sigma: bool


# Stands for a gradient that nobody asked for.
UNWANTED = torch.zeros((), dtype=torch.float64, device="cpu")


class Estimate(NamedTuple):
    """A value per problem, and its gradients: those that were wanted, at least."""

    value: Tensor
    x: Tensor = UNWANTED
    y: Tensor = UNWANTED
    a: Tensor = UNWANTED
    b: Tensor = UNWANTED
    sigma: Tensor = UNWANTED


@dataclass(frozen=True)
class Request:
    sigma: Tensor  # (B, 1, 1)
    blur: Tensor | None  # (B, 1, 1)
    tol: float
    draws: int
    through_geomloss: bool
    wanted: Wanted

    def schedule(self, eps_per_cost: float) -> Schedule:
        if self.blur is None:
            return AdaptiveBlur(self.sigma, eps_per_cost)
        return FixedBlur(self.blur)
