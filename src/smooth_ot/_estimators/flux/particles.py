"""A plan's flow of mass, as weighted particles on its segments."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._backends.protocol import Band, Segments
from ..._compiled import program
from ..._compiled.primitives import (
    BLOCK,
    Pointer,
    block,
    floor,
    gather,
    indices,
    load,
    log,
    maximum,
    minimum,
    read,
    scatter,
    scatter_add,
    store,
    where,
)
from ..._sampling import random_uniform
from ..._solver import Plan
from ..noise import Noise
from ..slots import Slots, allot, new_slots, ranks

# Each cloud covers its own half of every segment. The part within this many sigmas of a point
# decides that point's gradient, so it has particles of its own however long the segment is.
NEAR_SIGMAS = 2.0
# In that part and beyond it, each point has one particle. These are the spare ones: how many
# for each point, and the least number in all.
SPARE = (1.0, 384), (0.25, 192)
GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class Particles(NamedTuple):
    number: int
    segments: Segments  # from x to y, whose points are numbered in one run; lengths in sigmas
    weights: Tensor  # (B, P): mass times length, which adds up to the plan's
    log_weights: Tensor  # in the dtype of the segments' fractions
    arrivals: Tensor  # (B, N + M): the mass that they bring to each point, less what they take


class _Group(NamedTuple):
    """The particles of one cloud in one band."""

    slots: Slots
    flows: Tensor  # (B, 2, size): each point's mass times length, in each band
    band: int
    of_y: bool
    first: int  # its place among all the particles
    seeds: Tensor
    stream: int


def draw_particles(
    plan: Plan, sigma: Tensor, draws: int, noise: Noise, dtype: torch.dtype
) -> Particles:
    problem, cut = plan.problem, 2 * NEAR_SIGMAS * sigma
    (problems, n), m, triton = problem.a.shape, problem.b.shape[1], problem.backend.triton
    numbers = [[draws * (k + max(int(share * k), least)) for share, least in SPARE] for k in (n, m)]
    shape = problems, sum(map(sum, numbers))
    lengths, weights = sigma.new_empty(2, *shape)
    fractions, log_weights = sigma.new_empty((2, *shape), dtype=dtype)
    segments = Segments(sigma.new_empty((*shape, 2), dtype=torch.int64), fractions, lengths)
    particles = Particles(
        shape[1], segments, weights, log_weights, sigma.new_zeros(problems, n + m)
    )

    bands = Band(torch.zeros_like(cut), cut), Band(cut, 2 * problem.scales.extent)
    both, first = Band(*(torch.cat(edges, 1) for edges in zip(*bands, strict=True))), 0
    for of_y, (side, masses) in enumerate([(plan.rows, problem.a), (plan.columns, problem.b)]):
        flows = side.kernel.lengths(side.other_scaling, both).mul_(side.scaling[:, None])
        for index, (band, number) in enumerate(zip(bands, numbers[of_y], strict=True)):
            slots, levels = new_slots(masses, number), sigma.new_empty(problems, number)
            group = _Group(slots, flows, index, bool(of_y), first, noise.seeds, noise.new_stream())
            _allot_particles(triton, problems, number, group, masses, levels)
            drawn = side.kernel.draw(side.other_scaling, band, slots.owner, levels)
            _place_particles(triton, problems, number, group, *drawn, band, sigma, n, m, particles)
            first += number
    return particles


@program
def _allot_particles(problem: int, group: _Group, masses: Pointer, levels: Pointer) -> None:
    """Each point's slots are a randomly shifted lattice: even in the partner, and along the way."""
    slots, seed = group.slots, read(group.seeds, problem)
    allot(problem, masses, group.flows, 2 * problem + group.band, slots)
    for start in range(0, slots.number, BLOCK):
        slot = block(problem, slots.number, start)
        rank, count = ranks(problem, slots, start, slot)
        shift = random_uniform(seed, group.stream, 2 * load(slots.owner, slot))
        store(levels, slot, (rank + shift) / count)


@program
def _place_particles(
    problem: int,
    group: _Group,
    partners: Pointer,
    lengths: Pointer,
    band: Band,
    sigma: Pointer,
    n: int,
    m: int,
    particles: Particles,
) -> None:
    slots, segments, seed = group.slots, particles.segments, read(group.seeds, problem)
    band_start, band_width = read(band.start, problem), read(band.width, problem)
    flows, per_sigma = (2 * problem + group.band) * slots.size, 1 / read(sigma, problem)
    for start in range(0, slots.number, BLOCK):
        slot = block(problem, slots.number, start)
        owner, partner, length = load(slots.owner, slot), load(partners, slot), load(lengths, slot)
        rank, count = ranks(problem, slots, start, slot)
        place = random_uniform(seed, group.stream, 2 * owner + 1) + GOLDEN_RATIO * rank
        within = minimum(maximum(length - band_start, 0.0), band_width)
        along = band_start + (place - floor(place)) * within
        fraction = where(along < length, along / (2 * length), 0.5)
        source = problem * (n + m) + where(group.of_y, partner, owner)
        target = problem * (n + m) + n + where(group.of_y, owner, partner)
        weight = gather(group.flows, flows + owner, slot) / (2 * count)
        mass = where(length > 0, weight / length, 0.0)

        at = problem * particles.number + group.first + indices(start)
        scatter(segments.ends, 2 * at, slot, source)
        scatter(segments.ends, 2 * at + 1, slot, target)
        scatter(segments.fractions, at, slot, where(group.of_y, 1 - fraction, fraction))
        scatter(segments.lengths, at, slot, length * per_sigma)
        scatter(particles.weights, at, slot, weight)
        scatter(particles.log_weights, at, slot, maximum(log(weight), -1e30))
        scatter_add(particles.arrivals, source, slot, -mass)
        scatter_add(particles.arrivals, target, slot, mass)
