"""The flux estimator: solve between the clean clouds, then inject the noise along the plan.

Smoothing the plan's flow gives a field v whose divergence is the difference of the smoothed
densities. The value is the integral of |v|, and -v / |v| is the gradient of the critic.
"""

import math

import torch
from torch import Tensor

from .._backends import Backend
from .._sinkhorn import Plan, Transport, solve
from .._tensors import divide, finite_log, inverse_cdf, norms, total
from .common import UNWANTED, Estimate, Request
from .noise import Noise
from .particles import Particles, scatter

# The blur's own flow cancels only on average, so it must not be much larger than the real one.
EPS_PER_COST = 1 / 3
VALUE_PROBES = 512
MIN_GRADIENT_PROBES = 256
# Further out, in sigmas, float32 products lose the digits of a Gaussian's exponent.
FLOAT32_SIGMAS = 1000.0


def flux(problem: Transport, request: Request, noise: Noise) -> Estimate:
    sigma, wanted, draws = request.sigma, request.wanted, request.draws
    plan = solve(problem, request.schedule(EPS_PER_COST), request.tol).plan
    too_wide = (problem.extent > FLOAT32_SIGMAS * sigma).any()
    dtype = torch.float64 if too_wide else plan.rows.other_scaling.dtype
    # From here on, positions are in sigmas.
    points = torch.cat([problem.x, problem.y], 1).div_(sigma).to(dtype)
    particles = scatter(plan, points, sigma, draws, noise)
    clouds = points.split([problem.x.shape[1], problem.y.shape[1]], 1)

    # The field is probed around particles for the value, and around a cloud for its gradient.
    picked = inverse_cdf(particles.weights, noise.stratified(len(sigma), VALUE_PROBES * draws))
    centres = [particles.segments.positions(points, picked)]
    for cloud, is_wanted in zip(clouds, (wanted.x, wanted.y), strict=True):
        # The gradient in sigma needs each point's noise and its opposite.
        repeats = draws * math.ceil(MIN_GRADIENT_PROBES / cloud.shape[1])
        repeats = repeats + repeats % 2 if wanted.sigma else repeats * is_wanted
        centres.append(cloud.repeat(1, repeats, 1))
    noises = [noise.antithetic(*centre.shape) for centre in centres]
    probes = [centre.add_(z) for centre, z in zip(centres, noises, strict=True)]
    field = problem.backend(torch.cat(probes, 1), points)
    means = field.segment_mean(finite_log(particles.weights).to(dtype), particles.segments)
    means = means.add_(_net_flow_error(plan, particles, sigma)).split(
        [z.shape[1] for z in noises], 1
    )

    coherence = norms(means[0]).mean(1, keepdim=True)
    value, factor = plan.penalise(total(particles.weights) * coherence)
    distinct = plan.cost > problem.resolution
    gradients, in_sigma = [UNWANTED, UNWANTED], UNWANTED
    for index, masses in enumerate((-plan.rows.marginal, plan.columns.marginal)):
        masses, z, cloud = masses * factor * distinct, noises[index + 1], clouds[index]
        slopes = divide(means[index + 1], norms(means[index + 1]))
        if wanted[index]:
            gradients[index] = masses * _around(cloud, probes[index + 1], slopes, problem.backend)
        if wanted.sigma:
            along_noise = (slopes * z).sum(-1).view(len(sigma), -1, cloud.shape[1]).mean(1)
            in_sigma = in_sigma + total(masses * along_noise[..., None])
    return Estimate(value * distinct, gradients[0], gradients[1], sigma=in_sigma)


def _around(cloud: Tensor, probes: Tensor, values: Tensor, backend: Backend) -> Tensor:
    """Average over each point's Gaussian. Where they overlap, the neighbours' probes help."""
    log_density = backend(probes, cloud).gaussian_log_sum(torch.zeros_like(cloud[..., :1]))
    return backend(cloud, probes).gaussian_mean(-log_density, values)


def _net_flow_error(plan: Plan, particles: Particles, sigma: Tensor) -> Tensor:
    """Return what each direction lacks for the particles to carry the gap between the means.

    At a large sigma that gap is the whole value, and it can be far below the sampling error.
    At a small one the error is local, and spreading it over the whole cloud would only add noise.
    """
    problem, rows, columns = plan.problem, plan.rows.marginal, plan.columns.marginal
    exact = plan.mass * divide(columns, total(columns)).mT @ problem.y - rows.mT @ problem.x
    error = divide(exact - particles.net_flow, total(particles.weights))
    share = 1 / (1 + (problem.radius / (2 * sigma)).square())
    return (share * error.clamp_(-1, 1)).to(particles.net_flow.dtype)
