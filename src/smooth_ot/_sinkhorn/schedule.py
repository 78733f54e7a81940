"""How far eps falls: to the caller's blur, or until the plan is sharp enough for its use.

A schedule gives the `first` eps, the one that is `wanted` in view of a plan, and sometimes a
`shortcut`: a small eps that is worth a short try before the whole descent.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .._backends import Band
from .._tensors import total
from .transport import Plan, Transport

# A segment is resolved if it is this many times longer than eps sqrt(D). The root is there
# because distances concentrate: their spread is about their length over sqrt(D).
RESOLVED_LENGTH = 50.0
UNRESOLVED_MASS = 0.05
EPS_PER_RADIUS = 1 / 24
EPS_PER_REACH = 1 / 16
NEAR_COPY = 1e-4


def _start(problem: Transport) -> Tensor:
    """An eps at which zero potentials are a fair guess, even for the farthest point."""
    return torch.maximum(problem.radius, problem.extent) / 6


@dataclass
class FixedBlur:
    blur: Tensor

    def first(self, problem: Transport) -> Tensor:
        return torch.maximum(_start(problem), self.blur)

    def shortcut(self, problem: Transport, has_guess: bool) -> Tensor | None:
        return self.blur if has_guess else None

    def wanted(self, plan: Plan) -> Tensor:
        return self.blur


@dataclass
class AdaptiveBlur:
    """Stop where eps is small beside the cost, and beside sigma or else nearly every segment.

    eps is sigma times a power of 2. So it scales with the data, and a small move of the points
    leaves it unchanged.
    """

    sigma: Tensor
    eps_per_cost: float

    def first(self, problem: Transport) -> Tensor:
        return self._round_down(_start(problem), problem)

    def shortcut(self, problem: Transport, has_guess: bool) -> Tensor | None:
        """Near copies are matched at once at a tiny eps, but only slowly on the way there."""
        gap = (problem.least_cost + problem.resolution) / problem.mass
        return (
            self._round_down(gap / 4, problem) if (gap < NEAR_COPY * problem.radius).all() else None
        )

    def wanted(self, plan: Plan) -> Tensor:
        problem, eps = plan.problem, plan.eps
        wanted = torch.minimum(
            EPS_PER_RADIUS * problem.radius, self.eps_per_cost * plan.cost / problem.mass
        )
        if problem.reach is not None:
            wanted = torch.minimum(wanted, EPS_PER_REACH * problem.reach)
        # The cost cannot show structure much finer than eps, but those points' gradients need it.
        in_doubt = (eps <= wanted) & (eps > self.sigma / 2)
        if in_doubt.any():
            unresolved = _unresolved_mass(plan) / problem.mass
            finer = torch.where(unresolved > 4 * UNRESOLVED_MASS, eps / 4, eps / 2)
            too_coarse = in_doubt & (unresolved > UNRESOLVED_MASS)
            wanted = torch.where(too_coarse, finer.maximum(self.sigma / 2), wanted)
        return torch.where(plan.cost > problem.resolution, self._round_down(wanted, problem), eps)

    def _round_down(self, eps: Tensor, problem: Transport) -> Tensor:
        unit = self.sigma.where(self.sigma > 0, problem.radius)
        return unit * (eps / unit).log2().add(1e-9).floor().exp2()


Schedule = FixedBlur | AdaptiveBlur


def _unresolved_mass(plan: Plan) -> Tensor:
    """The mass that moves at all, each part counted by how far it falls short of resolved."""
    problem = plan.problem

    def mass_beyond(length: Tensor) -> Tensor:
        return total(plan.rows.lengths(Band(torch.zeros_like(length), length))) / length

    resolved = RESOLVED_LENGTH * math.sqrt(problem.x.shape[-1]) * plan.eps
    return mass_beyond(problem.resolution / problem.mass) - mass_beyond(resolved)
