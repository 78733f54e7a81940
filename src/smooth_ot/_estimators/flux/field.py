"""The flow of a plan, smoothed by the noise, and its averages over random probes.

The divergence of that field v is the difference of the smoothed densities. The integral of |v|
bounds their W1, and -v / |v| is the gradient of the critic.
"""

from __future__ import annotations

import math
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from ..._backends.protocol import Pairs, Segments
from ..._compiled import program
from ..._compiled.primitives import (
    BLOCK,
    Pointer,
    block,
    exp,
    gather,
    indices,
    load,
    maximum,
    minimum,
    read,
    real,
    scatter,
    store,
    total,
    where,
    write,
)
from ..._sampling import LAST_INDEX, accumulate, random_uniform, row_total, search
from ..._solver import Plan
from ..._tensors import normalise_, norms, take, weighted_sum
from ..noise import Noise
from .particles import Particles, draw_particles

VALUE_PROBES = 512
MIN_GRADIENT_PROBES = 256
# From this dimension on, a probe is dear enough to ask whether it is needed.
COSTLY_DIM = 32
# The first few probes give the value if their standard error is under this share of it.
PILOT_PROBES, PILOT_ERROR = 128, 0.015
# Sites that account for this share of the density at their own probes have no neighbours.
ISOLATED = 0.95
# A correction of the net flow by a smaller share is left out.
LEAST_SHARE = 0.01
# Further out, in sigmas, float32 loses the digits of a Gaussian's exponent.
FLOAT32_SIGMAS = 1000.0


class Field:
    """Positions are in sigmas, around the problem's origin."""

    def __init__(self, plan: Plan, sigma: Tensor, draws: int, noise: Noise, in_float64: bool):
        problem, self._draws, self._noise = plan.problem, draws, noise
        self._backend, self._triton = problem.backend, problem.backend.triton
        centred = problem.centred(torch.float64 if in_float64 else plan.dtype)
        self.points = centred / sigma.to(centred.dtype)[..., None]
        self._particles = particles = draw_particles(plan, sigma, draws, noise, centred.dtype)

        (problems, size, _), n = centred.shape, problem.x.shape[1]
        self._passed, self._length = torch.empty_like(particles.weights), torch.empty_like(sigma)
        lacking = centred.new_empty(problems, size)
        inputs = plan.rows.marginal, plan.columns.marginal, problem.scales.radius, sigma
        outputs = self._passed, self._length, lacking
        _total_flow_and_deficit(
            self._triton, problems, particles.number, particles, n, size - n, *inputs, *outputs
        )
        self._shift = None
        if self._triton or lacking.any():
            self._shift = weighted_sum(centred, lacking).clamp_(-1, 1)

    def integral(self) -> Tensor:
        """Return the integral of |v|: the particles' weight, times how well they agree."""
        # The second stream is taken even if it goes unused, or later draws would depend on that.
        count, streams = VALUE_PROBES * self._draws, [self._noise.new_stream() for _ in range(2)]
        if self.points.shape[2] < COSTLY_DIM:
            return self._length * self._coherence(count, streams[0]).mean(1, keepdim=True)
        first = PILOT_PROBES * self._draws
        mean, enough = torch.empty_like(self._length), self._new_flags()
        pilot = self._coherence(first, streams[0])
        _check_pilot_error(self._triton, len(mean), first, first, pilot, mean, enough)
        if self._triton or not enough.all():
            rest = self._coherence(count - first, streams[1]).mean(
                1, keepdim=True, dtype=mean.dtype
            )
            mean = mean.where(enough, rest.lerp_(mean, first / count))
        return self._length * mean

    def slopes(self, sites: Tensor, along_noise: bool) -> tuple[Tensor, Tensor | None]:
        """Return the mean of v / |v| at site + Z, and maybe that of its product with Z."""
        problems, size, dim = sites.shape
        repeats = self._draws * math.ceil(MIN_GRADIENT_PROBES / size)
        repeats += along_noise * (repeats % 2)  # that needs each site's noise and its opposite
        z = self._noise.antithetic(sites, repeats * size).unflatten(1, (repeats, size))
        probes = (z + sites[:, None]).flatten(1, 2)
        slopes = normalise_(self._means(probes))
        by_site = slopes.view_as(z)
        products = (by_site * z).sum(3).mean(1).double() if along_noise else None

        # Where the sites' noises overlap, the neighbours' probes help.
        sites = sites.contiguous()
        importance = self._pairs(probes, sites).log_sum(sites.new_zeros(problems, size)).neg_()
        if dim < COSTLY_DIM or not self._noise.gaussian:
            return self._pairs(sites, probes).mean(importance, slopes), products
        own, isolated = slopes if repeats == 1 else by_site.mean(1), self._new_flags()
        count = repeats * size
        _check_isolation(self._triton, problems, count, count, norms(z), importance, isolated)
        if self._triton or not isolated.all():
            own = own.where(
                isolated[..., None], self._pairs(sites, probes).mean(importance, slopes)
            )
        return own, products

    def _new_flags(self) -> Tensor:
        """On the host, flags can save work. A GPU does it anyway, as asking would take longer."""
        return torch.empty_like(self._length, dtype=torch.bool)

    def _pairs(self, x: Tensor, y: Tensor) -> Pairs:
        return self._backend.pairs(x, y, self._noise.law)

    def _coherence(self, count: int, stream: int) -> Tensor:
        """Return |v| over the particles' smoothed density, at probes drawn from that."""
        points, particles, noise = self.points, self._particles, self._noise
        problems = points.shape[0]
        ends = points.new_empty((problems * count, 2), dtype=torch.int64)
        shares = points.new_empty(ends.shape)
        inputs = particles.number, particles.segments, self._passed, noise.seeds, stream
        _pick_particles(self._triton, problems, count, *inputs, count, ends, shares)
        centres = embedding_bag(ends, points.flatten(0, 1), mode="sum", per_sample_weights=shares)
        probes = centres.view(problems, count, -1).add_(noise.antithetic(points, count, stream))
        return norms(self._means(probes))

    def _means(self, probes: Tensor) -> Tensor:
        """Return the mean direction of the particles around each probe."""
        _, segments, _, log_weights, _ = self._particles
        if self._backend.segment_mean is not None and self._noise.gaussian:
            means = self._backend.segment_mean(probes, self.points, log_weights, segments)
        else:
            positions, directions = self._positions_and_directions
            means = self._pairs(probes, positions).mean(log_weights, directions)
        return means if self._shift is None else means.add_(self._shift)

    @cached_property
    def _positions_and_directions(self) -> tuple[Tensor, Tensor]:
        ends, fractions, _ = self._particles.segments
        starts, stops = take(self.points, ends).unbind(2)
        return starts.lerp(stops, fractions[..., None]), normalise_(stops - starts)


@program
def _check_pilot_error(
    problem: int, size: int, coherence: Pointer, means: Pointer, enough: Pointer
) -> None:
    mean, squares = row_total(coherence, problem, size) / size, real(0)
    for start in range(0, size, BLOCK):
        j = block(problem, size, start)
        deviation = load(coherence, j) - mean
        squares += total(deviation * deviation, j)
    # The extra term stands for a rare place where all agree, which a pilot may miss.
    variance = (squares + (1 - mean) * (1 - mean)) / size
    write(means, problem, mean)
    write(enough, problem, variance <= PILOT_PROBES * PILOT_ERROR * PILOT_ERROR * mean * mean)


@program
def _check_isolation(
    problem: int, size: int, noise_lengths: Pointer, importance: Pointer, isolated: Pointer
) -> None:
    own_share = real(0)
    for start in range(0, size, BLOCK):
        j = block(problem, size, start)
        length = load(noise_lengths, j)
        own_share += total(exp(load(importance, j) - length * length / 2), j)
    write(isolated, problem, own_share > ISOLATED * size)


@program
def _total_flow_and_deficit(
    problem: int,
    particles: Particles,
    n: int,
    m: int,
    rows: Pointer,
    columns: Pointer,
    radius: Pointer,
    sigma: Pointer,
    passed: Pointer,
    lengths: Pointer,
    lacking: Pointer,
) -> None:
    """Add up the particles' weights, and find what they lack to bring each point its marginal.

    At a large sigma the gap between the means is the whole value, and it can be far below the
    sampling error. At a small one the error is local, and spreading it would only add noise.
    """
    length = accumulate(particles.weights, passed, problem, particles.number)
    write(lengths, problem, length)
    width = read(radius, problem) / (2 * read(sigma, problem))
    share = maximum(1 / (1 + width * width) - LEAST_SHARE, 0.0) / (1 - LEAST_SHARE)
    rate = minimum(share / maximum(length, 1e-300), 1e30)
    balance = row_total(rows, problem, n) / maximum(row_total(columns, problem, m), 1e-300)
    for start in range(0, n + m, BLOCK):
        j, place = block(problem, n + m, start), indices(start)
        leaving = gather(rows, problem * n + minimum(place, n - 1), j)
        arriving = balance * gather(columns, problem * m + maximum(place - n, 0), j)
        store(
            lacking, j, rate * (where(place < n, -leaving, arriving) - load(particles.arrivals, j))
        )


@program
def _pick_particles(
    problem: int,
    size: int,
    segments: Segments,
    passed: Pointer,
    seeds: Pointer,
    stream: int,
    count: int,
    ends: Pointer,
    shares: Pointer,
) -> None:
    """Pick a particle from each of `count` equal parts of the weight, as a mix of its two ends."""
    offset = random_uniform(read(seeds, problem), stream, LAST_INDEX)
    spacing = read(passed, (problem + 1) * size - 1) / count
    for start in range(0, count, BLOCK):
        j, at = block(problem, count, start), 2 * (problem * count + indices(start))
        picked = search(passed, problem, size, (real(indices(start)) + offset) * spacing, start, j)
        scatter(ends, at, j, gather(segments.ends, 2 * picked, j))
        scatter(ends, at + 1, j, gather(segments.ends, 2 * picked + 1, j))
        fraction = gather(segments.fractions, picked, j)
        scatter(shares, at, j, 1 - fraction)
        scatter(shares, at + 1, j, fraction)
