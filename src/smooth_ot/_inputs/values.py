"""Check the numbers, and make clean clouds of them: finite, and of a safe size.

One program looks at all of it, so that a GPU is waited for once.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .._compiled import helper, program
from .._compiled.primitives import (
    BLOCK,
    Pointer,
    block,
    load,
    read,
    real,
    store,
    total,
    where,
    write,
)
from .._estimators.common import Clouds
from .._tensors import dot

# Clouds with a norm up to this large, or this many times smaller than 1, keep their unit.
SAFE_SIZE = 1e5
# Beside a sigma this many times larger than the data, the unit follows sigma.
WIDEST_NOISE = 1e9
# A point of weight zero this many units away is padding, like one that holds NaN.
FURTHEST_SITE = 1e12
# What can be found in one cloud's weights, as bits. Those for y come after those for x.
NEGATIVE, ALL_ZERO, IRREGULAR, Y_SHIFT = 1, 2, 4, 3
BAD_SIGMA, SMOOTH = 64, 128


@dataclass
class Cleaned:
    """Without reach, the weights sum to 1. A point of weight zero lies on one that has weight."""

    given: Clouds
    clouds: Clouds
    totals: Tensor  # (2, B, 1): the sums of the weights as they were given
    normalised: bool
    smooth: list[bool]  # whether each problem's sigma is above 0
    unit: Tensor | None = None  # the length that became 1: a power of 2, so no digit is lost
    valid: Tensor | None = None  # false for a problem with NaN or inf in it

    def in_units(self, length: Tensor | float) -> Tensor:
        if not isinstance(length, Tensor):
            length = torch.full_like(self.totals[0], length)
        return length.contiguous() if self.unit is None else length / self.unit

    def from_units(self, lengths: Tensor) -> Tensor:
        return lengths if self.unit is None else lengths * self.unit

    def sites(self) -> tuple[Tensor, Tensor] | None:
        """Return the points' true places, if those of weight zero may have been moved."""
        return None if self.unit is None else (self._sites(False)[0], self._sites(True)[0])

    def weights_gradient(self, gradient: Tensor, of_y: bool) -> Tensor:
        """Undo the normalisation. A point that has no place is absent, and gets zero."""
        if self.normalised:
            gradient = (gradient - dot(self.clouds[2 + of_y], gradient)) / self.totals[int(of_y)]
        if self.unit is None:
            return gradient
        return (gradient * self.unit).where(self._sites(of_y)[1], 0)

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


def clean(given: Clouds, sigma: Tensor, normalise: bool, triton: bool) -> Cleaned:
    x, y, a, b = given
    (problems, n), m = a.shape, b.shape[1]
    inputs = n, a.contiguous(), m, b.contiguous(), sigma.contiguous()
    sizes = [torch.linalg.vector_norm(cloud, dim=(1, 2)).double() for cloud in (x, y)]
    a, b, totals = a.new_empty(problems, n), a.new_empty(problems, m), a.new_empty(2, problems, 1)
    found = a.new_empty(problems, dtype=torch.int32)
    _inspect(triton, problems, n + m, *inputs, *sizes, normalise, a, b, *totals, found)
    findings = found.tolist()
    for finding in dict.fromkeys(findings):
        _refuse(finding, sigma)
    smooth = [bool(finding & SMOOTH) for finding in findings]
    if not any(finding & (IRREGULAR | IRREGULAR << Y_SHIFT) for finding in findings):
        return Cleaned(given, Clouds(x, y, a, b), totals, normalise, smooth)

    points = torch.cat([onto_heaviest(x, a), onto_heaviest(y, b)], 1)
    size = points.abs().amax((1, 2))[:, None].add(sigma, alpha=1 / WIDEST_NOISE)
    valid = (size + totals.sum(0)) < math.inf
    size = size.where(valid & (size > 0), 1)
    unit = size / size.frexp().mantissa
    # With all its points in one place, a problem that is not valid is solved at once.
    points = (points.where(valid[..., None], 0) / unit[..., None]).to(x.dtype)
    clouds = Clouds(points[:, :n], points[:, n:], a.where(valid, 1 / n), b.where(valid, 1 / m))
    return Cleaned(given, clouds, totals, normalise, smooth, unit, valid)


def onto_heaviest(values: Tensor, weights: Tensor) -> Tensor:
    """Give the points of weight zero the values (B, N, F) of the heaviest point."""
    heaviest = weights.argmax(1)[:, None, None].expand(-1, 1, values.shape[2])
    return values.where(weights[..., None] != 0, values.gather(1, heaviest))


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
    n: int,
    a: Pointer,
    m: int,
    b: Pointer,
    sigmas: Pointer,
    x_norms: Pointer,
    y_norms: Pointer,
    normalise: bool,
    clean_a: Pointer,
    clean_b: Pointer,
    a_totals: Pointer,
    b_totals: Pointer,
    findings: Pointer,
) -> None:
    sigma = read(sigmas, problem)
    size = read(x_norms, problem) + read(y_norms, problem) + sigma / WIDEST_NOISE
    found = _inspect_weights(problem, n, a, normalise, clean_a, a_totals)
    found |= _inspect_weights(problem, m, b, normalise, clean_b, b_totals) << Y_SHIFT
    found |= where((size > 1 / SAFE_SIZE) & (size < SAFE_SIZE), 0, IRREGULAR)
    found |= where((sigma >= 0) & (sigma < 1e300), 0, BAD_SIGMA) | where(sigma > 0, SMOOTH, 0)
    write(findings, problem, found)


@helper
def _inspect_weights(
    problem: int, size: int, weights: Pointer, normalise: bool, out: Pointer, totals: Pointer
) -> int:
    whole, negative, absent = real(0), real(0), real(0)
    for start in range(0, size, BLOCK):
        j = block(problem, size, start)
        weight = load(weights, j)
        whole += total(weight, j)
        negative += total(real(weight < 0), j)
        absent += total(real(weight == 0), j)
    write(totals, problem, whole)
    divisor = where(normalise, whole, 1.0)
    for start in range(0, size, BLOCK):
        j = block(problem, size, start)
        store(out, j, load(weights, j) / divisor)
    regular = (absent == 0) & (whole < 1e300)
    found = where(negative > 0, NEGATIVE, 0) | where(absent == size, ALL_ZERO, 0)
    return found | where(regular, 0, IRREGULAR)  # type: ignore[no-any-return]
