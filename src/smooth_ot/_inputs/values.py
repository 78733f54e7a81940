"""Check the numbers, and make clean clouds of them: finite, and of a safe size.

One program looks at all of it, so that a GPU is waited for once.
"""

import math
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import NamedTuple

import torch
from torch import Tensor

from .._compiled import helper, program
from .._compiled.primitives import (
    BLOCK,
    Pointer,
    block,
    indices,
    integer,
    largest,
    load,
    maximum,
    read,
    real,
    store,
    total,
    where,
    write,
)
from .._estimators.common import Clouds
from .._tensors import dot, norms, take

# Clouds up to this large, or this many times smaller than 1, keep their unit.
SAFE_SIZE = 1e4
# Beside a sigma this many times larger than the data, the unit follows sigma.
WIDEST_NOISE = 1e9
# A point of weight zero this many units away is padding, like one that holds NaN.
FURTHEST_SITE, HUGE = 1e12, 1e300
# What can be found in one cloud's weights, as bits. Those for y come after those for x.
NEGATIVE, ALL_ZERO, SOME_ZERO, Y_SHIFT = 1, 2, 4, 3
# And what in the whole problem.
BAD_SIGMA, SMOOTH, UNSAFE = 64, 128, 256


@dataclass
class Cleaned:
    """Without reach, the weights sum to 1. A point of weight zero lies on one that has weight."""

    given: Clouds
    clouds: Clouds
    totals: Tensor  # (2, B, 1): the sums of the weights as they were given
    normalised: bool
    smooth: list[bool]  # whether each problem's sigma is above 0
    has_absent: bool
    y_places: Tensor  # whose place each point of y has, through the batch
    unit: Tensor | None = None  # the length that became 1: a power of 2, so no digit is lost
    valid: Tensor | None = None  # false for a problem with NaN or inf in it

    def in_units(self, length: Tensor | float, power: int = 1) -> Tensor:
        """Here and below, `power` is 2 for an area, such as the squared cost."""
        if not isinstance(length, Tensor):
            length = torch.full_like(self.totals[0], length)
        return length.contiguous() if self.unit is None else length / self.unit**power

    def from_units(self, lengths: Tensor, power: int = 1) -> Tensor:
        if self.unit is None or not power:
            return lengths
        return lengths * self.unit.view(-1, *[1] * (lengths.ndim - 1)) ** power

    def sites(self) -> tuple[Tensor, Tensor] | None:
        """Return the points' true places, if those of weight zero have been moved."""
        return (self._sites(False)[0], self._sites(True)[0]) if self.has_absent else None

    def weights_gradient(self, gradient: Tensor, of_y: bool, power: int) -> Tensor:
        """Undo the normalisation. A point that has no place is absent, and gets zero."""
        if self.normalised:
            gradient = (gradient - dot(self.clouds[2 + of_y], gradient)) / self.totals[int(of_y)]
        gradient = self.from_units(gradient, power)
        return gradient.where(self._sites(of_y)[1], 0) if self.has_absent else gradient

    def _sites(self, of_y: bool) -> tuple[Tensor, Tensor]:
        moved = self.clouds[of_y]
        places = (self.given[of_y] * self.in_units(1.0)[..., None]).to(moved.dtype)
        has_place = places.abs().amax(2) < FURTHEST_SITE
        return places.where(has_place[..., None], moved), has_place

    def nan_where_invalid(self, result: Tensor) -> Tensor:
        if self.valid is None:
            return result
        return result.where(self.valid.view(-1, *[1] * (result.ndim - 1)), torch.nan)


def check_sigma(*sigmas: float) -> None:
    for sigma in sigmas:
        if not 0 <= sigma < math.inf:
            raise ValueError(
                f"sigma must be finite and at least 0, not {sigma:g}. "
                "To learn it, learn its logarithm."
            )


class _Cloud(NamedTuple):
    size: int
    given_weights: Tensor
    norms: Tensor
    weights: Tensor
    totals: Tensor
    places: Tensor  # each point's own index in the batch, or for weight zero that of another


def clean(given: Clouds, sigma: Tensor, normalise: bool, triton: bool) -> Cleaned:
    x, y, a, b = given
    problems, totals = len(sigma), a.new_empty(2, len(sigma), 1)

    def with_room(points: Tensor, weights: Tensor, total: Tensor) -> _Cloud:
        weights = weights.contiguous()
        outputs = torch.empty_like(weights), total, torch.empty_like(weights, dtype=torch.int64)
        return _Cloud(weights.shape[1], weights, norms(points).contiguous(), *outputs)

    of_x, of_y = with_room(x, a, totals[0]), with_room(y, b, totals[1])
    found, size = a.new_empty(problems, dtype=torch.int32), of_x.size + of_y.size
    _inspect(triton, problems, size, of_x, of_y, sigma.contiguous(), normalise, found)
    findings, a, b = found.tolist(), of_x.weights, of_y.weights
    for finding in dict.fromkeys(findings):
        _refuse(finding, sigma)
    smooth, anywhere = [bool(finding & SMOOTH) for finding in findings], reduce(or_, findings)
    x = take(x, of_x.places) if anywhere & SOME_ZERO else x
    y = take(y, of_y.places) if anywhere >> Y_SHIFT & SOME_ZERO else y
    has_absent = bool((anywhere | anywhere >> Y_SHIFT) & SOME_ZERO)
    cleaned = Cleaned(given, Clouds(x, y, a, b), totals, normalise, smooth, has_absent, of_y.places)
    return _in_safe_units(cleaned, sigma) if anywhere & UNSAFE else cleaned


def _in_safe_units(cleaned: Cleaned, sigma: Tensor) -> Cleaned:
    x, y, a, b = cleaned.clouds
    size = x.abs().amax((1, 2)).maximum(y.abs().amax((1, 2)))[:, None] + sigma / WIDEST_NOISE
    valid = size + cleaned.totals.sum(0) < math.inf
    size = size.where(valid & (size > 0), 1)
    unit = size / size.frexp().mantissa
    # With all its points in one place, a problem that is not valid is solved at once.
    x, y = ((points.where(valid[..., None], 0) / unit[..., None]).to(x.dtype) for points in (x, y))
    a, b = (weights.where(valid, 1 / weights.shape[1]) for weights in (a, b))
    return replace(cleaned, clouds=Clouds(x, y, a, b), unit=unit, valid=valid)


def _refuse(finding: int, sigma: Tensor) -> None:
    if finding & BAD_SIGMA:
        check_sigma(*sigma.flatten().tolist())
    for name, bits in (("x_weights", finding), ("y_weights", finding >> Y_SHIFT)):
        if bits & NEGATIVE:
            raise ValueError(f"{name} has a negative entry. Use abs, softmax or clamp.")
        if bits & ALL_ZERO:
            raise ValueError(
                f"{name} is all zero for a cloud. Give weight to a point, or two with split=True."
            )


@program
def _inspect(
    problem: int, x: _Cloud, y: _Cloud, sigmas: Pointer, normalise: bool, findings: Pointer
) -> None:
    sigma = read(sigmas, problem)
    in_x, x_size = _inspect_cloud(problem, x, normalise)
    in_y, y_size = _inspect_cloud(problem, y, normalise)
    size, found = x_size + y_size + sigma / WIDEST_NOISE, in_x | in_y << Y_SHIFT
    found |= where((size > 1 / SAFE_SIZE) & (size < SAFE_SIZE), 0, UNSAFE)
    found |= where((sigma >= 0) & (sigma < HUGE), 0, BAD_SIGMA) | where(sigma > 0, SMOOTH, 0)
    write(findings, problem, found)


@helper
def _inspect_cloud(problem: int, cloud: _Cloud, normalise: bool) -> tuple[int, float]:
    """Return what is found in the weights, and the points' size: NaN if anything is not finite."""
    whole, negative, absent, norms, last = real(0), real(0), real(0), real(0), real(0)
    for start in range(0, cloud.size, BLOCK):
        j = block(problem, cloud.size, start)
        weight = load(cloud.given_weights, j)
        whole += total(weight, j)
        negative += total(real(weight < 0), j)
        absent += total(real(weight == 0), j)
        norms += total(where(weight != 0, real(load(cloud.norms, j)), 0.0), j)
    write(cloud.totals, problem, whole)
    for start in range(0, cloud.size, BLOCK):
        j = block(problem, cloud.size, start)
        store(cloud.weights, j, load(cloud.given_weights, j) / where(normalise, whole, 1.0))
    for start in range(0, where(absent > 0, cloud.size, 0), BLOCK):
        j = block(problem, cloud.size, start)
        last = maximum(last, largest(real(indices(start) * (load(cloud.given_weights, j) != 0)), j))
    for start in range(0, cloud.size, BLOCK):
        j = block(problem, cloud.size, start)
        place = where(load(cloud.given_weights, j) != 0, integer(indices(start)), integer(last))
        store(cloud.places, j, problem * cloud.size + place)
    found = where(negative > 0, NEGATIVE, 0) | where(absent > 0, SOME_ZERO, 0)
    return found | where(absent == cloud.size, ALL_ZERO, 0), norms / (
        cloud.size - absent
    ) + 0 * whole
