"""Check the numbers, and make clean clouds of them: finite, and of a safe size.

One program looks at all of it, so that a GPU is waited for once.
"""

import math
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_
from typing import NamedTuple

import torch
from torch import Tensor

from .._compiled import helper, program
from .._compiled.primitives import (
    BLOCK,
    Pointer,
    absolute,
    block,
    indices,
    integer,
    largest,
    load,
    maximum,
    minimum,
    read,
    real,
    store,
    total,
    where,
    write,
)
from .._estimators.common import Clouds
from .._tensors import dot, norms, take
from .equality import are_equal
from .far_groups import Groups, find_groups, move_groups

# Clouds up to this large, or this many times smaller than 1, keep their unit.
SAFE_SIZE = 1e4
# Beside a sigma this many times larger than the data, the unit follows sigma.
WIDEST_NOISE = 1e9
# A point of weight zero this many units away is padding, like one that holds NaN.
FURTHEST_SITE, HUGE = 1e12, 1e300
# A point this many sigmas or blurs from the origin may be a fill value.
FAR_POINT = 1e6
# Equal clouds have the same mean norm, up to the rounding of a float64 sum.
SUM_ROUNDING = 1e-11
# What can be found in one cloud's weights, as bits. Those for y come after those for x.
NEGATIVE, ALL_ZERO, SOME_ZERO, Y_SHIFT = 1, 2, 4, 3
# And what in the whole problem.
BAD_SIGMA, SMOOTH, UNSAFE, HAS_FAR_POINT, MAYBE_EQUAL = 64, 128, 256, 512, 1024


class Scope(NamedTuple):
    """What cleaning must know of the call."""

    blur: float = 0.0
    reach: float = 0.0  # the longer one, or 0 for balanced transport
    points: bool = True  # false for a matrix of costs and its transpose, in place of x and y


@dataclass
class Cleaned:
    """Without reach, the weights sum to 1. A point of weight zero lies on one that has weight."""

    given: Clouds
    clouds: Clouds
    totals: Tensor  # (2, B, 1): the sums of the weights as they were given
    normalised: bool
    smooth: list[bool]  # whether each problem's sigma is above 0
    # If any weight is zero: the most points that have weight in one x, and in one y.
    support_sizes: tuple[int, int] | None
    y_places: Tensor  # whose place each point of y has, through the batch
    unit: Tensor | None = None  # the length that became 1: a power of 2, so no digit is lost
    valid: Tensor | None = None  # false for a problem with NaN or inf in it
    equal: Tensor | None = None  # true for a problem whose two clouds are the same
    groups: dict[int, Groups] = field(default_factory=dict)  # for the problems that have far ones

    def place(self, points: Tensor) -> Tensor:
        """Carry any points (B, N, D) to where the clean clouds are, in float64."""
        return move_groups(points, self.groups) * self.in_units(1.0)[..., None]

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
        return (self._sites(False)[0], self._sites(True)[0]) if self.support_sizes else None

    def weights_gradient(self, gradient: Tensor, of_y: bool, power: int) -> Tensor:
        """Undo the normalisation. A point that has no place is absent, and gets zero."""
        if self.normalised:
            gradient = (gradient - dot(self.clouds[2 + of_y], gradient)) / self.totals[int(of_y)]
        gradient = self.from_units(gradient, power)
        return gradient.where(self._sites(of_y)[1], 0) if self.support_sizes else gradient

    def _sites(self, of_y: bool) -> tuple[Tensor, Tensor]:
        moved = self.clouds[of_y]
        places = self.place(self.given[of_y]).to(moved.dtype)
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


def clean(given: Clouds, sigma: Tensor, scope: Scope, triton: bool) -> Cleaned:
    x, y, a, b = given
    problems, totals, normalise = len(sigma), a.new_empty(2, len(sigma), 1), not scope.reach

    def with_room(points: Tensor, weights: Tensor, total: Tensor) -> _Cloud:
        weights = weights.contiguous()
        outputs = torch.empty_like(weights), total, torch.empty_like(weights, dtype=torch.int64)
        return _Cloud(weights.shape[1], weights, norms(points.contiguous()), *outputs)

    of_x, of_y = with_room(x, a, totals[0]), with_room(y, b, totals[1])
    found, size = a.new_empty((problems, 3), dtype=torch.int64), of_x.size + of_y.size
    _inspect(triton, problems, size, of_x, of_y, sigma.contiguous(), scope.blur, normalise, found)
    findings, x_counts, y_counts = zip(*found.tolist(), strict=True)
    for finding in dict.fromkeys(findings):
        _refuse(finding, sigma)
    smooth, anywhere = [bool(finding & SMOOTH) for finding in findings], reduce(or_, findings)
    x = take(x, of_x.places) if anywhere & SOME_ZERO else x
    y = take(y, of_y.places) if anywhere >> Y_SHIFT & SOME_ZERO else y
    sizes = (max(x_counts), max(y_counts)) if (anywhere | anywhere >> Y_SHIFT) & SOME_ZERO else None
    clouds = Clouds(x, y, of_x.weights, of_y.weights)
    cleaned = Cleaned(given, clouds, totals, normalise, smooth, sizes, of_y.places)
    if anywhere & MAYBE_EQUAL and scope.points:
        cleaned.equal = are_equal(clouds)
    if anywhere & HAS_FAR_POINT and scope.points:
        suspects = [problem for problem, bits in enumerate(findings) if bits & HAS_FAR_POINT]
        cleaned = _with_groups_together(cleaned, suspects, sigma, scope)
    return _in_safe_units(cleaned, sigma) if anywhere & UNSAFE or cleaned.groups else cleaned


def _with_groups_together(
    cleaned: Cleaned, suspects: list[int], sigma: Tensor, scope: Scope
) -> Cleaned:
    destroys, sigmas = 0 < scope.reach < math.inf, sigma.flatten().tolist()
    length = max(scope.blur, scope.reach if destroys else 0)
    groups, size = {}, cleaned.clouds.x.shape[1]
    for problem in suspects:
        alone = Clouds(*(part[problem, None] for part in cleaned.clouds))
        if found := find_groups(alone, max(length, sigmas[problem]), scope.blur > 0, destroys):
            groups[problem] = found
    x = move_groups(cleaned.clouds.x, groups, slice(size))
    y = move_groups(cleaned.clouds.y, groups, slice(size, None))
    return replace(cleaned, clouds=cleaned.clouds._replace(x=x, y=y), groups=groups)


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
    problem: int,
    x: _Cloud,
    y: _Cloud,
    sigmas: Pointer,
    blur: float,
    normalise: bool,
    findings: Pointer,
) -> None:
    """Write the bits of what is found, and the numbers of points with weight in x and in y."""
    sigma = read(sigmas, problem)
    in_x, x_count = _inspect_weights(problem, x, normalise)
    in_y, y_count = _inspect_weights(problem, y, normalise)
    x_mean, x_least, x_most = _inspect_norms(problem, x)
    y_mean, y_least, y_most = _inspect_norms(problem, y)
    most, found = maximum(x_most, y_most), in_x | in_y << Y_SHIFT
    size = most + sigma / WIDEST_NOISE + 0 * (x_mean + y_mean)  # NaN if anything is not finite
    found |= where((size > 1 / SAFE_SIZE) & (size < SAFE_SIZE), 0, UNSAFE)
    found |= where((sigma >= 0) & (sigma < HUGE), 0, BAD_SIGMA) | where(sigma > 0, SMOOTH, 0)
    detail = where(sigma + blur > 0, sigma + blur, minimum(x_least, y_least))
    found |= where(most > FAR_POINT * detail, HAS_FAR_POINT, 0)
    found |= where(absolute(x_mean - y_mean) > SUM_ROUNDING * x_mean, 0, MAYBE_EQUAL)
    write(findings, 3 * problem, integer(found))
    write(findings, 3 * problem + 1, integer(x_count))
    write(findings, 3 * problem + 2, integer(y_count))


@helper
def _inspect_weights(problem: int, cloud: _Cloud, normalise: bool) -> tuple[int, float]:
    """Fill in the cloud's outputs. Return what is found, and the number of points with weight."""
    whole, negative, absent, last = real(0), real(0), real(0), real(0)
    for start in range(0, cloud.size, BLOCK):
        j = block(problem, cloud.size, start)
        weight = load(cloud.given_weights, j)
        whole += total(weight, j)
        negative += total(real(weight < 0), j)
        absent += total(real(weight == 0), j)
    write(cloud.totals, problem, whole)
    for start in range(0, where(absent > 0, cloud.size, 0), BLOCK):
        j = block(problem, cloud.size, start)
        last = maximum(last, largest(real(indices(start) * (load(cloud.given_weights, j) != 0)), j))
    for start in range(0, cloud.size, BLOCK):
        j = block(problem, cloud.size, start)
        weight = load(cloud.given_weights, j)
        store(cloud.weights, j, weight / where(normalise, whole, 1.0))
        place = where(weight != 0, integer(indices(start)), integer(last))
        store(cloud.places, j, problem * cloud.size + place)
    found = where(negative > 0, NEGATIVE, 0) | where(absent > 0, SOME_ZERO, 0)
    return found | where(absent == cloud.size, ALL_ZERO, 0), cloud.size - absent


@helper
def _inspect_norms(problem: int, cloud: _Cloud) -> tuple[float, float, float]:
    """Return the weighted sum of the norms, the least above 0 (or 1 if less), and the largest."""
    mean, least, most = real(0), real(1), real(0)
    for start in range(0, cloud.size, BLOCK):
        j = block(problem, cloud.size, start)
        weight = load(cloud.weights, j)
        norm = where(weight != 0, real(load(cloud.norms, j)), 0.0)
        mean += total(weight * norm, j)
        least = minimum(least, -largest(-where(norm > 0, norm, 1.0), j))
        most = maximum(most, largest(norm, j))
    return mean, least, most
