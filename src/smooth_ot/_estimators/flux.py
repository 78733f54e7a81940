"""The flux estimator: solve between the clean clouds, then inject the noise along the plan.

Smoothing the plan's flow gives a field v whose divergence is the difference of the smoothed
densities. The value is the integral of |v|, and -v / |v| is the gradient of the critic.
"""

import math

import torch
from torch import Tensor

from .._sinkhorn import Plan, Transport, solve
from .._tensors import divide, finite_log, inverse_cdf, norms, take, total
from .common import UNWANTED, Estimate, Request
from .noise import Noise
from .particles import Particles, scatter

# The blur's own flow cancels only on average, so it must not be much larger than the real one.
EPS_PER_COST = 1 / 3
VALUE_PROBES = 512
MIN_GRADIENT_PAIRS = 128
# Further out, in sigmas, float32 products lose the digits of a Gaussian's exponent.
FLOAT32_SIGMAS = 500.0


def flux(problem: Transport, request: Request, noise: Noise) -> Estimate:
    sigma, wanted, draws = request.sigma, request.wanted, request.draws
    plan = solve(problem, request.schedule(EPS_PER_COST), request.tol).plan
    too_wide = (problem.extent > FLOAT32_SIGMAS * sigma).any()
    dtype = torch.float64 if too_wide else plan.rows.other_scaling.dtype
    particles = scatter(plan, sigma, draws, noise, dtype)

    correction = _net_flow_error(plan, particles).to(dtype)

    # From here on, lengths are in sigmas.
    centres = particles.positions.div_(sigma)
    log_weights = finite_log(particles.weights).to(dtype)

    def mean_direction(probes: Tensor) -> Tensor:
        means = problem.backend(probes, centres).gaussian_mean(log_weights, particles.directions)
        return means + correction

    picked = inverse_cdf(particles.weights, noise.stratified(len(sigma), VALUE_PROBES * draws))
    probes = take(centres, picked)
    coherence = norms(mean_direction(probes.add_(noise.gaussian(*probes.shape))))
    value, factor = plan.penalise(total(particles.weights) * coherence.mean(1, keepdim=True))
    distinct = plan.cost > problem.resolution

    def gradients(points: Tensor, masses: Tensor) -> tuple[Tensor, Tensor]:
        """Differentiate the critic's mean over `points` + sigma Z, in the points and in sigma."""
        problems, size, dim = points.shape
        pairs = draws * math.ceil(MIN_GRADIENT_PAIRS / size)
        z = noise.gaussian(problems, pairs, size, dim)
        z = torch.cat([z, -z], 1)
        points = (points / sigma).to(dtype)
        probes = (points[:, None] + z).flatten(1, 2)
        means = mean_direction(probes)
        slopes = divide(means, norms(means))
        along_noise = torch.linalg.vecdot(slopes.view_as(z), z.to(dtype)).mean(1)[..., None]
        # Each point averages over all probes by importance, which helps where Gaussians overlap.
        log_density = problem.backend(probes, points).gaussian_log_sum(
            torch.zeros_like(points[..., :1])
        )
        mean_slopes = problem.backend(points, probes).gaussian_mean(-log_density, slopes)
        masses = masses * factor * distinct
        return masses * mean_slopes, total(masses * along_noise)

    x = y = x_through_noise = y_through_noise = UNWANTED
    if wanted.x or wanted.sigma:
        x, x_through_noise = gradients(problem.x, -plan.rows.marginal)
    if wanted.y or wanted.sigma:
        y, y_through_noise = gradients(problem.y, plan.columns.marginal)
    return Estimate(value * distinct, x, y, sigma=x_through_noise + y_through_noise)


def _net_flow_error(plan: Plan, particles: Particles) -> Tensor:
    """Return what each direction lacks for the particles to carry the gap between the means.

    At a large sigma that gap is the whole value, and it can be far below the sampling error.
    """
    problem, rows, columns = plan.problem, plan.rows.marginal, plan.columns.marginal
    exact = plan.mass * divide(columns, total(columns)).mT @ problem.y - rows.mT @ problem.x
    shares = divide(particles.weights, total(particles.weights)).to(particles.directions.dtype)
    return divide(exact, total(particles.weights)).clamp(-1, 1) - shares.mT @ particles.directions
