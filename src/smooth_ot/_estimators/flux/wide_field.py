"""The smoothed flow of a wide plan, summed exactly at random probes.

With g the Gaussian, a point c = (1 - t) x + t y of a segment has
g(z - c) = g(z - x)^(1 - t) g(z - y)^t exp(t (1 - t) |x - y|^2 / 2). So the sum over all segments is
a few matrix products.
"""

import torch
from torch import Tensor

from ..._backends.protocol import LOG2_E
from ..._tensors import matmul, normalise_, norms, scaled
from ..noise import Noise
from .probes import FITTED, draw_probes
from .projection import project, soft_nearest
from .wide_plan import LOG_FLOOR, NODE, STUB, WidePlan

# Flows above this many times the median, such as an outlier's, must not steer the projection.
CAP = 3.0
# Where the flow is under this share of its mean, the fit has not looked, and its direction stays.
UNSEEN = 0.01
# Keeps a quotient finite where there is no flow at all.
TINY = 1e-30


class WideField:
    """One draw of the probes. Each new one on the same `plan` and `noise` is independent.

    Attributes:
        bound: The integral of |v|, (B, 1). Its mean is an upper bound on the distance.
        value: The same without the flow that turns in circles. It may err on either side.
    """

    def __init__(self, plan: WidePlan, noise: Noise):
        self._plan, self._probes = plan, draw_probes(plan, noise)
        # Only ratios at one probe matter, so its largest Gaussian is made 1.
        logs = plan.distances(self._probes.places, plan.points).square_().mul_(-0.5)
        logs -= logs.amax(2, keepdim=True)
        field, self._gaussians, self._density = self._sum_segments(logs)

        # Each probe's part of the integral.
        parts = norms(field)[..., None].div_(self._density).clamp_(min=TINY)
        self._directions = normalise_(field)
        median = parts.sort(1).values[:, parts.shape[1] // 2, None]
        capped = parts.minimum(CAP * median)
        kept = self._project(logs[:, :FITTED], parts, capped[:, :FITTED])

        integral = parts.sum(1) if plan.far is None else parts.sum(1).add_(plan.far.length)
        self.bound = integral * plan.sigma
        value = self.bound.addcmul((kept - 1).mul_(capped.sum(1)), plan.sigma)
        self.value = value.clamp_(plan.problem.scales.mean_gap, plan.sharp_cost)

    def directions(self) -> Tensor:
        """Return the mean of v / |v| over each point's noise, (B, N + M, D)."""
        importance = self._gaussians / self._density
        totals = importance.sum(1).clamp_(min=TINY)
        return matmul(importance.mT, self._directions).div_(totals[..., None])

    def sigma_gradient(self) -> Tensor:
        """Return the mean of -Z . v / |v| at x + Z, less that at y + Z.

        Both clouds use all probes, so that near copies cancel. Z has mean 0, so the plan's own
        direction at each point may be taken from v / |v|. That leaves nothing on a lone segment.
        """
        plan, places, solved = self._plan, self._probes.places, self._plan.solved
        points, signed = plan.points, plan.problem.signed_weights
        importance = self._gaussians / self._density
        masses = importance * signed.to(points.dtype)[:, None]
        at_probes = (places * masses.sum(2, keepdim=True)).sub_(matmul(masses, points))
        at_points = matmul(importance.mT, places).sub_(scaled(points, importance.sum(1)))
        # These are weighted, and point away from the other cloud.
        own = torch.cat([solved.rows.directions(), solved.columns.directions()], 1)[..., :-1]
        both = (at_probes * self._directions).sum((1, 2)) + (at_points * own).sum((1, 2))
        return both.neg_().double()[:, None]

    def _sum_segments(self, logs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return, at each probe: the field, the points' Gaussians, and the density of probes."""
        plan, rates, n = self._plan, self._probes.rates, self._plan.lengths.shape[1]
        strong, weak = _power(logs, 1 - NODE), _power(logs, NODE)

        def through_plan(factors: Tensor) -> Tensor:
            """Sum the partners' factors, for each point."""
            of_x, of_y = factors.tensor_split([n], 2)
            return torch.cat([matmul(of_y, plan.near.mT), matmul(of_x, plan.near)], 2)

        # For each point, the mass of its segments times the Gaussian of the nearer node, or both.
        nearer = through_plan(weak).mul_(strong)
        both = through_plan(strong).mul_(weak).add_(nearer)
        gaussians = strong.mul_(weak)
        halves = plan.points / 2
        halves[:, :n].neg_()
        field = matmul(both, halves)
        if plan.far is not None:
            field.add_(matmul(gaussians, plan.far.flows), alpha=STUB)
            nearer.addcmul_(gaussians, plan.far.masses[:, None])
        return field, gaussians, matmul(nearer, rates[..., None]).clamp_(min=TINY)

    def _project(self, logs: Tensor, parts: Tensor, capped: Tensor) -> Tensor:
        """Replace the first probes' directions, and return the share of their flow that is left."""
        plan, probes, n = self._plan, self._probes, self._plan.lengths.shape[1]
        # The plan's kernel is about the root of a Gaussian, which extends its potentials to z.
        logits = plan.log_scalings[:, None].add(logs, alpha=0.5)
        from_x, to_y = (
            matmul(soft_nearest(part), cloud)
            for part, cloud in zip(
                logits.tensor_split([n], 2), plan.points.tensor_split([n], 1), strict=True
            )
        )
        pull = to_y.sub_(from_x).mul_(capped / parts[:, :FITTED])

        weights, seen = capped / capped.sum(1, keepdim=True), self._directions[:, :FITTED]
        fit = project(
            probes.places[:, :FITTED], weights, seen, probes.anchors, pull, plan.distances
        ).mul_(weights)
        kept = norms(fit).sum(1, keepdim=True)
        normalise_(seen.mul_(UNSEEN / FITTED).add_(fit))
        return kept


def _power(logs: Tensor, power: float) -> Tensor:
    """Return exp(power logs), or 0 if that is negligible. On a CPU, exp2 is faster than exp."""
    floor = LOG2_E * LOG_FLOOR[logs.dtype]
    return torch.threshold_(logs * (LOG2_E * power), floor, -torch.inf).exp2_()
