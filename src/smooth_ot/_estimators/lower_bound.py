"""Lower bounds by duality: any 1-Lipschitz critic gives one, if it is scored on fresh noise."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from .._solver import Critic, Plan, Transport, solve
from .._tensors import dot, scaled, take, weighted_sum
from .common import Request
from .noise import Noise
from .samples.pooling import Pool
from .samples.surpluses import surpluses

# A critic of the smoothed clouds is fitted along so many principal axes, if they are not flat.
MAX_AXES, FLAT = 3, 1e-4
LEAST_VARIANCE = 0.5  # with a smaller share, it would see too little
POOL_POINTS = 1000  # smaller clouds get more draws
EPS_PER_COST = 1 / 20
# On a CPU, the pairs of so many noisy points stay in cache.
POINTS_AT_ONCE = 2**11

Function = Callable[[Tensor], Tensor]  # of points around the problem's origin


def plan_critic(plan: Plan, origin: Tensor | float = 0.0) -> Function:
    """The two potentials are each off by the entropy, in opposite ways."""
    forward, backward = Critic.of(plan, plan.dtype), Critic.of(plan, plan.dtype, reverse=True)
    return lambda z: (forward.values(z + origin) - backward.values(z + origin)) / 2


def principal_axes(problem: Transport) -> Tensor | None:
    """Return a few axes (D, K) that hold much of the clouds' spread, if there are such."""
    points, weights = problem.centred(torch.float64), problem.weights / 2
    spread = scaled(points - weighted_sum(points, weights), weights.sqrt())[0]
    _, sizes, axes = torch.linalg.svd(spread, full_matrices=False)
    if sizes[:MAX_AXES].square().sum() < LEAST_VARIANCE * sizes.square().sum():
        return None
    principal: Tensor = axes[: max(1, int((sizes[:MAX_AXES] > FLAT * sizes[0]).sum()))].T
    return principal


def pool_critic(problem: Transport, axes: Tensor, request: Request, noise: Noise) -> Function:
    """Fit a critic between noisy copies of the points. The projection keeps it 1-Lipschitz."""
    points, size = problem.centred(torch.float64), problem.x.shape[1]
    flat = replace(problem, x=points[:, :size] @ axes, y=points[:, size:] @ axes)
    draws = min(4, max(1, POOL_POINTS // (flat.x.shape[1] + flat.y.shape[1])))
    pool = Pool(flat, request.sigma, draws, noise)
    (x_index, a), (y_index, b), _ = surpluses(*pool.masses.unbind(2))
    noisy = pool.noisy * request.sigma.item() + flat.origin
    x, y = take(noisy, x_index), take(noisy, y_index)
    pooled = replace(flat, x=x, y=y, a=a, b=b)
    critic = plan_critic(solve(pooled, request.schedule(EPS_PER_COST), 0.03, low_precision=True))
    return lambda z: critic(z @ axes)


def scores(
    critic: Function, shared: bool, problem: Transport, sigma: float, noise: Noise, count: int
) -> Tensor:
    """Return `count` independent estimates of E f(X + sigma Z) - E f(Y + sigma Z).

    Each takes some noise and then its opposite. Between near clouds, it mostly cancels if all
    points have one `shared` vector. Between others, it is better averaged over the points.
    """
    points, weights = problem.centred(torch.float64), problem.signed_weights
    size, at_once, gaps = weights.numel(), max(1, 16 * POINTS_AT_ONCE // weights.numel()), []
    for start in range(0, count, at_once):
        repeats = 2 * min(at_once, count - start)
        z = noise.antithetic(points, repeats * (1 if shared else size))
        noisy = points + sigma * z.reshape(repeats, -1, points.shape[2])
        parts = noisy.flatten(0, 1)[None].split(POINTS_AT_ONCE * (1 if points.is_cpu else 64), 1)
        values = torch.cat([critic(part) for part in parts], 1)
        gaps.append(dot(values.reshape(repeats, size), weights).reshape(2, -1).mean(0))
    return torch.cat(gaps)
