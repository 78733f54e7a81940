"""Lower bounds by duality: any 1-Lipschitz critic gives one, if it is scored on fresh noise."""

import torch
from torch import Tensor

from .._solver import Critic, Plan
from .._tensors import dot
from .noise import Noise

# On a CPU, the pairs of so many noisy points stay in cache.
POINTS_AT_ONCE = 2**11


def scores(plan: Plan, sigma: float, noise: Noise, shared: bool, count: int) -> Tensor:
    """Return `count` independent estimates of E f(X + sigma Z) - E f(Y + sigma Z).

    f is the mean of the plan's two potentials, which are off by the entropy in opposite ways.
    Each estimate takes some noise and then its opposite. Between near clouds, it mostly cancels if
    all points have one `shared` vector. Between others, it is better averaged over the points.
    """
    forward, backward = Critic.of(plan, plan.dtype), Critic.of(plan, plan.dtype, reverse=True)
    problem = plan.problem
    points, weights = torch.cat([problem.x, problem.y], 1).double(), problem.signed_weights
    size, gaps = weights.numel(), []
    at_once = max(1, 16 * POINTS_AT_ONCE // size)
    for start in range(0, count, at_once):
        repeats = 2 * min(at_once, count - start)
        z = noise.antithetic(points, repeats * (1 if shared else size))
        noisy = points + sigma * z.reshape(repeats, -1, points.shape[2])
        parts = noisy.flatten(0, 1)[None].split(POINTS_AT_ONCE * (1 if points.is_cpu else 64), 1)
        values = torch.cat([forward.values(part) - backward.values(part) for part in parts], 1) / 2
        gaps.append(dot(values.view(repeats, size), weights).view(2, -1).mean(0))
    return torch.cat(gaps)
