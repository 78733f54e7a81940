"""What an estimator takes and returns."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Clouds(NamedTuple):
    x: Tensor  # (B, N, D)
    y: Tensor  # (B, M, D)
    a: Tensor  # (B, N), float64
    b: Tensor  # (B, M), float64


class Wanted(NamedTuple):
    x: bool
    y: bool
    a: bool
    b: bool
    sigma: bool


@dataclass(frozen=True)
class Request:
    sigma: Tensor  # (B, 1), float64
    wanted: Wanted
    noise: str = "gaussian"
    triton: bool = False
    sites: tuple[Tensor, Tensor] | None = None


class Estimate(NamedTuple):
    value: Tensor  # (B, 1), float64
    x: Tensor | None = None
    y: Tensor | None = None
    a: Tensor | None = None
    b: Tensor | None = None
    sigma: Tensor | None = None
