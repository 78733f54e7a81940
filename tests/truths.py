"""True values and gradients, from SciPy and POT alone."""

from typing import NamedTuple

import numpy as np
import ot
from scipy.spatial.distance import cdist
from scipy.special import kl_div, logsumexp
from scipy.stats import laplace, norm
from scipy.stats import uniform as flat


class Truth(NamedTuple):
    value: float
    gradient: np.ndarray  # in x


def uniform(points):
    return np.full(len(points), 1 / len(points))


def plan_gradient(plan, x, y):
    distances = cdist(x, y)
    weights = np.divide(plan, distances, out=np.zeros_like(plan), where=distances > 0)
    return weights.sum(1)[:, None] * x - weights @ y


def exact_w1(x, y, a, b):
    distances = cdist(x, y)
    plan = ot.emd(a, b, distances, numItermax=10**8)
    return Truth((plan * distances).sum(), plan_gradient(plan, x, y))


def smooth_w1(x, y, a, b, sigma):
    """For clouds in one or two dimensions."""
    return (_on_a_line if x.shape[1] == 1 else _on_a_grid)(x, y, a, b, sigma)


def on_a_line(x, y, a, b, sigma, noise):
    laws = {"laplace": laplace(0, 0.5**0.5), "uniform": flat(-(3**0.5), 12**0.5), "gaussian": norm}
    return _on_a_line(x, y, a, b, sigma, laws[noise])


def _on_a_line(x, y, a, b, sigma, law=norm):
    """Integrate |F - G|. The critic's slope is -sign(F - G)."""
    step = sigma / 32
    centres = np.unique(np.round(np.concatenate([x, y]) / step))
    grid = step * np.unique(centres[:, None] + np.arange(-224, 225))[:, None]
    x_cdfs = law.cdf((grid - x.T) / sigma)
    gap = x_cdfs @ a - law.cdf((grid - y.T) / sigma) @ b
    gap = (gap[1:] + gap[:-1]) / 2
    gradient = -a * (np.sign(gap) @ np.diff(x_cdfs, axis=0))
    return Truth(np.abs(gap) @ np.diff(grid[:, 0]), gradient[:, None])


def _on_a_grid(x, y, a, b, sigma, cells=56):
    """Transport the difference of the two densities exactly."""
    points = np.concatenate([x, y])
    axes = np.linspace(points.min(0) - 3.5 * sigma, points.max(0) + 3.5 * sigma, cells).T

    def gaussians(cloud):
        terms = np.exp(-(((axes[:, None] - cloud.T[..., None]) / sigma) ** 2) / 2)
        return terms / terms.sum(-1, keepdims=True)  # (axis, point, cell)

    of_x, of_y = gaussians(x), gaussians(y)
    gap = (of_x[0].T * a @ of_x[1] - of_y[0].T * b @ of_y[1]).ravel()
    grid = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, 2)
    more, less = gap > 1e-6 * gap.max(), gap < 1e-6 * gap.min()
    surplus, deficit = gap[more] / gap[more].sum(), gap[less] / gap[less].sum()
    cost, log = ot.emd2(surplus, deficit, cdist(grid[more], grid[less]), log=True, numItermax=10**8)
    critic = (cdist(grid, grid[less]) - log["v"]).min(1).reshape(cells, cells)
    slopes = of_x * (axes[:, None] - of_x @ axes[..., None]) / sigma**2
    gradient = [(slopes[0] @ critic * of_x[1]).sum(1), (of_x[0] @ critic * slopes[1]).sum(1)]
    return Truth(cost * gap[more].sum(), a[:, None] * np.stack(gradient, 1))


def costs_and_slopes(x, y, p):
    """Return the costs, and their gradients (N, M, D) in x."""
    distances, gaps = cdist(x, y), x[:, None] - y
    if p == 2:
        return distances**2 / 2, gaps
    return distances, gaps / np.where(distances > 0, distances, 1)[..., None]


def entropic_plan(x, y, a, b, blur, reach=None, p=1):
    costs, eps = costs_and_slopes(x, y, p)[0], blur**p
    reaches = np.broadcast_to(np.inf if reach is None else reach, 2) ** float(p)
    if x is y:  # alternating steps crawl on a symmetric problem
        f = np.zeros(len(x))
        for _ in range(80):
            f = (f - logsumexp(f - costs / eps, b=a, axis=1) / (1 + eps / reaches[0])) / 2
        return np.outer(a, a) * np.exp(f[:, None] + f - costs / eps)
    if reach is None:
        return ot.sinkhorn(a, b, costs, eps, numItermax=10**6, stopThr=1e-9)
    options = {"reg_type": "kl", "numItermax": 10**5, "stopThr": 1e-10}
    return ot.sinkhorn_unbalanced(a, b, costs, eps, tuple(reaches), **options)


def divergence(x, y, a, b, blur, reach=None, p=1):
    """The debiased divergence, from the primal costs of converged plans."""

    def solve(x, y, a, b, reaches):
        plan = entropic_plan(x, y, a, b, blur, None if reach is None else reaches, p)
        costs, slopes = costs_and_slopes(x, y, p)
        cost = (plan * costs).sum() + blur**p * kl_div(plan, np.outer(a, b)).sum()
        for side, marginal, weights in zip(
            reaches, (plan.sum(1), plan.sum(0)), (a, b), strict=True
        ):
            cost += side**p * kl_div(marginal, weights).sum() if side < np.inf else 0
        return Truth(cost, (plan[..., None] * slopes).sum(1))

    of_x, of_y = np.broadcast_to(np.inf if reach is None else reach, 2)
    across = solve(x, y, a, b, (of_x, of_y))
    own_x, own_y = solve(x, x, a, a, (of_x, of_x)), solve(y, y, b, b, (of_y, of_y))
    mass_gap = blur**p / 2 * (a.sum() - b.sum()) ** 2
    value = across.value - (own_x.value + own_y.value) / 2 + mass_gap
    return Truth(value, across.gradient - own_x.gradient)
