"""What the estimators are asked, and what they answer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends.protocol import DISTANCE, SQUARE, Backend, Cost
from .._solver import Schedule, Transport
from .._tensors import send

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
    """Numbers for each problem are (B, 1). `blur` and the reaches are in the cost's units."""

    sigma: Tensor
    backend: Backend
    wanted: Wanted
    seeds: Tensor  # (B, 1)
    noise: str = "gaussian"
    draws: int = 1
    tol: float = DEFAULT_TOL
    blur: Tensor | None = None
    reach: Tensor | None = None
    y_reach: Tensor | None = None  # if it differs from that of x
    p: int = 1
    # If a weight is zero and its gradient is wanted: the true places of the points of x and of y.
    sites: tuple[Tensor, Tensor] | None = None
    # If a weight is zero: the most points that have weight in one x, and in one y.
    support_sizes: tuple[int, int] | None = None

    def __getitem__(self, index: Tensor) -> Request:
        """Return the request for some problems of the batch."""
        fields: Any = {name: it[index] for name, it in vars(self).items() if isinstance(it, Tensor)}
        sites = self.sites and (self.sites[0][index], self.sites[1][index])
        return replace(self, sites=sites, **fields)

    @property
    def triton(self) -> bool:
        return self.backend.triton

    def transport(self, clouds: Clouds) -> Transport:
        cost = Cost(DISTANCE if self.p == 1 else SQUARE)
        return Transport(*clouds, self.reach, self.backend, clouds.x.dtype, cost, self.y_reach)

    def schedule(self, eps_per_cost: float) -> Schedule:
        return Schedule(self.blur, self.sigma, eps_per_cost)


Estimator = Callable[[Clouds, Request], Estimate]


def select(clouds: Clouds, request: Request, rows: list[int]) -> tuple[Clouds, Request]:
    """Return some problems of a batch, in their order there."""
    if len(rows) == len(clouds.x):
        return clouds, request
    index = _indices(rows, clouds.x)
    return Clouds(*(part[index] for part in clouds)), request[index]


def joined(parts: list[Estimate], rows: list[int] | None = None) -> Estimate:
    """Make one batch of several. `rows` says which problem each of their rows is."""
    if len(parts) == 1:
        return parts[0]
    value, *gradients = zip(*parts, strict=True)
    order = slice(None) if rows is None else _indices(rows, value[0]).argsort()
    return Estimate(
        torch.cat(value)[order],
        *(None if any(it is None for it in each) else torch.cat(each)[order] for each in gradients),
    )


def by_groups(
    clouds: Clouds, request: Request, chosen: list[bool], first: Estimator, second: Estimator
) -> Estimate:
    """Estimate the `chosen` problems by `first`, and the others by `second`."""
    groups = [[row for row, flag in enumerate(chosen) if flag == kind] for kind in (True, False)]
    each = zip((first, second), groups, strict=True)
    parts = [estimator(*select(clouds, request, rows)) for estimator, rows in each if rows]
    return joined(parts, groups[0] + groups[1])


def _indices(rows: list[int], like: Tensor) -> Tensor:
    return send(torch.tensor(rows, device="cpu"), like.device)
