"""A plan's flow of mass, as weighted particles on its segments."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._backends import Band, Segments
from .._sinkhorn import Plan, Side
from .._tensors import divide, norms, take
from .noise import Noise
from .slots import allot

# Each cloud covers its own half of every segment. The part within this many sigmas of a point
# decides that point's gradient, so it has particles of its own however long the segment is.
NEAR_SIGMAS = 2.0
# In that part and beyond it, each point has one particle. These are the spare ones: how many
# for each point, and the least number in all.
NEAR, FAR = (1.0, 384), (0.25, 192)
GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class Particles(NamedTuple):
    segments: Segments  # from x to y
    weights: Tensor  # (B, P, 1): mass times length, which adds up to the plan's
    net_flow: Tensor  # (B, 1, D): the weighted sum of the directions


def scatter(plan: Plan, points: Tensor, sigma: Tensor, draws: int, noise: Noise) -> Particles:
    """`points` holds x and then y, in sigmas, which is also the unit of the segments."""
    problem, size = plan.problem, plan.problem.x.shape[1]
    cut = 2 * NEAR_SIGMAS * sigma
    near, far = Band(torch.zeros_like(cut), cut), Band(cut, 2 * problem.extent)
    groups = []
    for band, (per_point, least) in ((near, NEAR), (far, FAR)):
        for side, masses in ((plan.rows, problem.a), (plan.columns, problem.b)):
            count = draws * (masses.shape[1] + max(int(per_point * masses.shape[1]), least))
            owners, partners, places, weights = _draw(side, masses > 0, band, count, noise)
            from_x = side is plan.rows
            starts, ends = (owners, partners + size) if from_x else (partners, owners + size)
            gaps = take(points, ends).sub_(take(points, starts))
            lengths = norms(gaps)
            in_band = (sigma * lengths - band.start).clamp_(min=0).minimum(band.width)
            fractions = divide(band.start + places * in_band, 2 * sigma * lengths).clamp_(max=0.5)
            net_flow = (weights / lengths).where(lengths > 0, 0).to(gaps.dtype).mT @ gaps
            fractions = (fractions if from_x else 1 - fractions).to(gaps.dtype)
            groups.append((torch.cat([starts, ends], -1), fractions, lengths, weights, net_flow))
    ends, fractions, lengths, weights, net_flows = (
        torch.cat(field, 1) for field in zip(*groups, strict=True)
    )
    return Particles(Segments(ends, fractions, lengths), weights, net_flows.sum(1, keepdim=True))


def _draw(side: Side, present: Tensor, band: Band, count: int, noise: Noise) -> tuple[Tensor, ...]:
    """Return the particles' own points, partners, places in `band` and weights."""
    flows = side.lengths(band) / 2
    slots = allot(present, flows, count)
    per_point = torch.cat([noise.uniform(*flows.shape[:2], 2), slots.counts, flows], -1)
    level, place, siblings, flow = take(per_point, slots.owner).split(1, -1)
    # A randomly shifted lattice for each point: even in the partner and along the segment.
    partners = side.draw(band, slots.owner, (slots.rank + level) / siblings)
    return slots.owner, partners, place.add(slots.rank, alpha=GOLDEN_RATIO).frac_(), flow / siblings
