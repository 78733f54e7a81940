"""What the estimators are asked, and what they answer."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from .._backends.protocol import Backend
from .._solver import Schedule, Transport

DEFAULT_TOL = 0.01


class Clouds(NamedTuple):
    x: Tensor  # (B, N, D), float32 or float64
    y: Tensor  # (B, M, D), the same dtype
    a: Tensor  # (B, N), float64
    b: Tensor  # (B, M), float64


class Wanted(NamedTuple):
    """Which gradients to compute."""

    x: bool = False
    y: bool = False
    a: bool = False
    b: bool = False
    sigma: bool = False


class Estimate(NamedTuple):
    """A value per problem, and its gradients: those that were wanted, at least."""

    value: Tensor
    x: Tensor | None = None
    y: Tensor | None = None
    a: Tensor | None = None
    b: Tensor | None = None
    sigma: Tensor | None = None


def choose(problems: Tensor, first: Estimate, second: Estimate) -> Estimate:
    """Take the results of `first` for some problems, and those of `second` for the others."""

    def mix(one: Tensor | None, other: Tensor | None) -> Tensor | None:
        if one is None or other is None:
            return None
        return one.where(problems[..., None] if one.ndim == 3 else problems, other)

    return Estimate(first.value.where(problems, second.value), *map(mix, first[1:], second[1:]))


@dataclass(frozen=True)
class Request:
    """Lengths are (B, 1)."""

    sigma: Tensor
    backend: Backend
    wanted: Wanted
    seeds: Tensor  # (B, 1)
    noise: str = "gaussian"
    draws: int = 1
    tol: float = DEFAULT_TOL
    blur: Tensor | None = None
    reach: Tensor | None = None
    # If a weight is zero and its gradient is wanted: the true places of the points of x and of y.
    sites: tuple[Tensor, Tensor] | None = None

    def __getitem__(self, problems: Tensor) -> Request:
        """Return the request for some problems of the batch."""
        fields = {name: it[problems] for name, it in vars(self).items() if isinstance(it, Tensor)}
        sites = self.sites and (self.sites[0][problems], self.sites[1][problems])
        return replace(self, sites=sites, **fields)  # type: ignore[arg-type]

    @property
    def triton(self) -> bool:
        return self.backend.triton

    def transport(self, clouds: Clouds) -> Transport:
        return Transport(*clouds, self.reach, self.backend, clouds.x.dtype)

    def schedule(self, eps_per_cost: float) -> Schedule:
        return Schedule(self.blur, self.sigma, eps_per_cost)
