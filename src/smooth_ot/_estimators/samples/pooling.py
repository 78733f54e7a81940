"""Two smoothed clouds as two sets of weights on one pool of noisy points.

Every point spreads its weight over the whole pool, by its noise's importance weights, scaled
to sum to 1. So no mass appears or vanishes in any region. An error there, however small, would
have to cross the gaps between clusters, and could outweigh the whole distance.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._solver import Transport
from ..._tensors import TINY, finite_log, flat_index, norms, take
from ..c_transform import c_transform
from ..noise import Noise
from ..slots import allot_by_weight, new_slots

# Each point has a pair of opposite draws. Further pairs are shared out by weight: this many for
# each point, but at least MIN_EXTRA in all.
EXTRA_SHARE, MIN_EXTRA = 0.25, 384


class Pool:
    """`noisy` (B, S, D) holds `points[owner] + z`, in sigmas around the problem's origin."""

    def __init__(self, problem: Transport, sigma: Tensor, draws: int, noise: Noise):
        backend, size = problem.backend, problem.weights.shape[1]
        self.points = points = problem.centred(torch.float64) / sigma[..., None]
        pairs = draws * (size + max(int(EXTRA_SHARE * size), MIN_EXTRA))
        slots = new_slots(problem.weights, pairs)
        allot_by_weight(backend.triton, len(points), pairs, problem.weights, slots)
        self.owner, counts = slots.owner.tile(2), pad(slots.ends, (1, 0)).diff()
        self.z = noise.antithetic(points, 2 * pairs)
        if noise.gaussian:  # at a large sigma, an error in this variance would go into the value
            self.z /= self.z.square().mean(1, keepdim=True).sqrt()
        self.noisy = noisy = take(points, flat_index(self.owner, size)) + self.z

        self._to_pool = backend.pairs(noisy, points, noise.law)
        self._to_points = backend.pairs(points, noisy, noise.law)
        self._backend, self._law = backend, noise.law
        self._log_counts = finite_log(counts)
        self._log_importance = -self._to_pool.log_sum(self._log_counts)
        self._totals = (counts * self._to_points.log_sum(self._log_importance).exp())[..., None]
        weights = torch.cat(
            [pad(problem.a[..., None], (0, 1)), pad(problem.b[..., None], (1, 0))], 1
        )
        # (B, N + M, 2), with a column for each cloud.
        self._scaled_weights = weights / self._totals.clamp(min=TINY)
        self.masses = self._mean_over_points(self._scaled_weights)  # (B, S, 2)

    def backward(self, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Carry a gradient in `masses` to the points, weights and noisy points, for a Gaussian."""
        scaled_weights, points, noisy = self._scaled_weights, self.points, self.noisy
        weights_gradient = self.mean_over_pool(gradient)
        # The gradient in the exponent -|noisy_k - point_i|^2 / 2 is softmax_ki (left_k . right_i).
        offsets = (scaled_weights * weights_gradient).sum(-1, keepdim=True)
        row_means = (gradient * self.masses).sum(-1, keepdim=True) - self._mean_over_points(offsets)
        left = torch.cat([gradient, torch.ones_like(row_means), row_means], -1)
        right = torch.cat([scaled_weights, -offsets, -torch.ones_like(offsets)], -1)
        noisy_moments = self._mean_over_points(_moments(right, points))
        points_moments = self.mean_over_pool(_moments(left, noisy))
        noisy_gradient = _weighted_offsets(left, noisy, noisy_moments)
        points_gradient = _weighted_offsets(right, points, points_moments)
        return self._totals * points_gradient, weights_gradient, noisy_gradient

    def extend(self, critic: Tensor, sites: Tensor, sigma: Tensor | None) -> Tensor:
        """Average a critic (B, S) around any sites.

        With `sigma`, mass at a site outside the pool goes straight to where it costs least.
        """
        values = torch.cat([critic[..., None], self.noisy], 2)
        means = self._backend.pairs(sites, self.noisy, self._law).mean(self._log_importance, values)
        if sigma is None:
            return means[..., 0]
        straight = sigma * c_transform(self._backend, sites, self.noisy, -critic / sigma)
        return straight.where(norms(sites - means[..., 1:]) > 1, means[..., 0])

    def _mean_over_points(self, values: Tensor) -> Tensor:
        """For each noisy point, average `values` over the points that could have drawn it."""
        return self._to_pool.mean(self._log_counts, values)

    def mean_over_pool(self, values: Tensor) -> Tensor:
        """For each point, average `values` on the pool over its noise, by importance sampling."""
        return self._to_points.mean(self._log_importance, values)


def _moments(factors: Tensor, positions: Tensor) -> Tensor:
    """Multiply each factor by (position, 1)."""
    extended = pad(positions, (0, 1), value=1.0)
    return (factors[..., None] * extended[..., None, :]).flatten(2)


def _weighted_offsets(factors: Tensor, positions: Tensor, moments: Tensor) -> Tensor:
    """Sum (factors . other factors) (other position - position), from the others' moments."""
    sums = (factors[..., None] * torch.unflatten(moments, 2, (factors.shape[-1], -1))).sum(2)
    return sums[..., :-1] - sums[..., -1:] * positions
