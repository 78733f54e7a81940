"""The value and gradients from a pool of noisy points, within the bounds that W1 has."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..._solver import Transport
from ..._tensors import divide, dot, normalise_, norms, scaled, take, total
from ..common import Estimate, Request, Wanted, choose
from ..divergence import divergence
from ..noise import Noise
from .pooling import Pool
from .surpluses import surpluses

# W1 without noise is an upper bound, and the gap between the means a lower one. W1 has a rougher
# gradient, so a bound replaces only a value that is beyond it by this factor.
BOUND_MARGIN = 1.05
# W1 also takes over where sigma is this small beside it, as the pool's gradient is then rounding.
NEGLIGIBLE_SIGMA = 1e-6
# With a tighter tolerance, the caller wants the exact derivative, so it is not clipped.
EXACT_TOL = 1e-4

Divergence = Callable[[Transport, Request], Estimate]


def samples(problem: Transport, request: Request, solve_divergence: Divergence) -> Estimate:
    """Noisy clouds lie too far apart in high dimensions, so W1, an upper bound, caps the value."""
    noisy, scales = _between_noisy_clouds(problem, request, solve_divergence), problem.scales
    cap = divergence(problem, replace(request, blur=None))
    negligible = request.sigma * scales.mass < NEGLIGIBLE_SIGMA * cap.value
    estimate = choose(negligible | (BOUND_MARGIN * cap.value < noisy.value), cap, noisy)
    if request.tol >= EXACT_TOL:
        estimate = _clip_gradients(estimate, problem)
    if problem.reach is not None:
        return estimate
    # The pool can miss the thin slivers in which similar clouds differ under uniform noise.
    floor = _gap_between_means(problem)
    return choose(BOUND_MARGIN * estimate.value + scales.resolution < floor.value, floor, estimate)


def _clip_gradients(estimate: Estimate, problem: Transport) -> Estimate:
    """A point's true gradient is no longer than the mass that it moves. A sparse pool's can be."""

    def clipped(gradient: Tensor | None, own: Tensor, other: Tensor) -> Tensor | None:
        if gradient is None:
            return None
        max_length = own if problem.reach is None else own.maximum((own * total(other)).sqrt())
        return scaled(gradient, divide(max_length, norms(gradient).double()).clamp_(max=1))

    a, b = problem.a, problem.b
    return estimate._replace(x=clipped(estimate.x, a, b), y=clipped(estimate.y, b, a))


def _gap_between_means(problem: Transport) -> Estimate:
    gap, size = problem.mean_gap(torch.float64), problem.x.shape[1]
    value = norms(gap)
    direction = normalise_(gap)
    critic = (problem.centred(torch.float64) * direction).sum(2)
    x, y = scaled(direction, problem.signed_weights).tensor_split([size], 1)
    return Estimate(value, x, y, critic[:, :size], -critic[:, size:], 0 * value)


def _between_noisy_clouds(
    problem: Transport, request: Request, solve_divergence: Divergence
) -> Estimate:
    noise = Noise(request)
    pool = Pool(problem, request.sigma, request.draws, noise)
    size, points, noisy = problem.x.shape[1], pool.points, pool.noisy
    sigma, (p, q) = request.sigma[..., None], pool.masses.movedim(2, 0).contiguous()

    wants = any(request.wanted)
    inner = replace(request, wanted=Wanted(wants, wants, wants, wants, wants), sites=None)
    on_pool = replace(problem, x=noisy * sigma, y=noisy * sigma, a=p, b=q)
    # Under reach the common mass stays, as it changes the price of the rest.
    found = (
        _between_surpluses(on_pool, inner, solve_divergence)
        if problem.reach is None
        else solve_divergence(on_pool, inner)
    )
    # Here and below, `in_x` is the gradient in x. `in_blur` is that in sigma through the blur.
    value, in_x, in_y, in_p, in_q, in_blur = found
    if in_x is None or in_y is None or in_p is None or in_q is None or in_blur is None:
        return Estimate(value)

    in_masses = torch.stack([in_p, in_q], 2)
    if noise.gaussian:
        # The chain rule, through noisy = point + sigma z and through the pool's weights.
        points_gradient, in_weights, noisy_gradient = pool.backward(in_masses)
        in_noisy = in_x + in_y + noisy_gradient / sigma
        through_units = _dot(points_gradient, points) + _dot(noisy_gradient, noisy)
        in_sigma = _dot(in_noisy, pool.z) - through_units / request.sigma
        owners = pool.owner[..., None].expand_as(in_noisy)
        in_points = (points_gradient / sigma).scatter_add_(1, owners, in_noisy)
    else:
        # Those weights have kinks or jumps. By duality, each point averages the critic's slope.
        if problem.reach is None:
            x_slopes = _per_mass(in_x + in_y, p - q)
            y_slopes = -x_slopes
        else:
            x_slopes, y_slopes = _per_mass(in_x, p), _per_mass(in_y, q)
        slopes = torch.cat(
            [pool.mean_over_pool(x_slopes)[:, :size], pool.mean_over_pool(y_slopes)[:, size:]], 1
        )
        in_points, in_weights = scaled(slopes, problem.weights), pool.mean_over_pool(in_masses)
        in_sigma = _dot(in_x + in_y, noisy) - _dot(in_points, points)
    in_a, in_b = in_weights[:, :size, 0], in_weights[:, size:, 1]
    if request.sites is not None:
        x_sites, y_sites = ((sites.double() - problem.origin) / sigma for sites in request.sites)
        unit = request.sigma if problem.reach is None else None
        in_a = in_a.where(problem.a > 0, pool.extend(in_p, x_sites, unit))
        in_b = in_b.where(problem.b > 0, pool.extend(in_q, y_sites, unit))
    return Estimate(value, in_points[:, :size], in_points[:, size:], in_a, in_b, in_blur + in_sigma)


def _between_surpluses(
    on_pool: Transport, request: Request, solve_divergence: Divergence
) -> Estimate:
    """Move only what one smoothed cloud has more of than the other. W1 depends on nothing else."""
    (x_index, a), (y_index, b), moved = surpluses(on_pool.a, on_pool.b)
    x, y = take(on_pool.x, x_index), take(on_pool.x, y_index)
    value, in_x, in_y, f, g, in_blur = solve_divergence(
        replace(on_pool, x=x, y=y, a=a, b=b), request
    )
    if in_x is None or in_y is None or f is None or g is None or in_blur is None:
        return Estimate(moved * value)

    def to_pool(index: Tensor, values: Tensor) -> Tensor:
        out = values.new_zeros(*on_pool.a.shape, *values.shape[2:])
        out.flatten(0, 1).index_add_(0, index.flatten(), values.flatten(0, 1))
        return out

    def critic(index: Tensor, shares: Tensor, potential: Tensor) -> Tensor:
        """Differentiate in one side's surplus, which changes both its shares and `moved`."""
        slope = potential - dot(shares, potential) + value / 2
        return to_pool(index, slope * (shares > 0) * (moved > 0))

    in_gap = critic(x_index, a, f) - critic(y_index, b, g)
    in_x, in_y = to_pool(x_index, scaled(in_x, moved)), to_pool(y_index, scaled(in_y, moved))
    return Estimate(moved * value, in_x, in_y, in_gap, -in_gap, moved * in_blur)


def _per_mass(gradient: Tensor, masses: Tensor) -> Tensor:
    """A debiased critic's slope is at most 2. A mass that is only rounding could give more."""
    slopes = (gradient / masses[..., None]).nan_to_num_(0, 0, 0)
    return slopes / norms(slopes).div_(2).clamp_(min=1)[..., None]


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return dot(first.flatten(1), second.flatten(1))
