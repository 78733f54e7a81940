"""A plan's flow of mass, as weighted particles on its segments."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._backends import Band
from .._sinkhorn import Plan, Side
from .._tensors import divide, norms, take
from .noise import Noise
from .slots import allot

# Each cloud covers its own half of every segment. The part within this many sigmas of a point
# decides that point's gradient, so it has particles of its own however long the segment is.
NEAR_SIGMAS = 2.0
NEAR_PER_POINT, FAR_PER_POINT = 3, 2
MIN_POINTS = 128
GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class Particles(NamedTuple):
    positions: Tensor  # (B, P, D)
    directions: Tensor  # (B, P, D): unit vectors, from x to y
    weights: Tensor  # (B, P, 1): mass times length, which adds up to the plan's


def scatter(plan: Plan, sigma: Tensor, draws: int, noise: Noise, dtype: torch.dtype) -> Particles:
    problem = plan.problem
    x, y, cut = problem.x.to(dtype), problem.y.to(dtype), 2 * NEAR_SIGMAS * sigma
    near = Band(torch.zeros_like(cut), cut), NEAR_PER_POINT * draws
    far = Band(cut, 2 * problem.extent), FAR_PER_POINT * draws
    groups = []
    for band, per_point in (near, far):
        forward = _on_halves(plan.rows, x, y, problem.a > 0, band, per_point, noise)
        backward = _on_halves(plan.columns, y, x, problem.b > 0, band, per_point, noise)
        backward.directions.neg_()
        groups += [forward, backward]
    return Particles(*(torch.cat(field, 1) for field in zip(*groups, strict=True)))


def _on_halves(
    side: Side,
    own: Tensor,
    other: Tensor,
    present: Tensor,
    band: Band,
    per_point: int,
    noise: Noise,
) -> Particles:
    """Cover the first half of each segment that leaves `own`, as far as `band` says."""
    flows = side.lengths(band) / 2
    slots = allot(present, flows, per_point * max(own.shape[1], MIN_POINTS))
    per_point_numbers = torch.cat([noise.uniform(*own.shape[:2], 2), slots.counts, flows], -1)
    level, place, count, flow = take(per_point_numbers, slots.owner).split(1, -1)

    # A randomly shifted lattice for each point: even in the partner and along the segment.
    partners = side.draw(band, slots.owner, (slots.rank + level) / count)
    fractions = (place + GOLDEN_RATIO * slots.rank).frac()
    starts = take(own, slots.owner)
    segments = take(other, partners).sub_(starts)
    lengths = norms(segments)
    directions = divide(segments, lengths)
    distances = (
        band.start + fractions * (lengths - band.start).clamp(min=0).minimum(band.width)
    ) / 2
    return Particles(starts.addcmul_(directions, distances.to(own.dtype)), directions, flow / count)
