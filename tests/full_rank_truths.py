"""Truths for the line and the grid, from SciPy, POT and closed forms. None uses our code."""

import numpy as np
import ot
from scipy.spatial.distance import cdist
from scipy.stats import laplace, ncx2, norm, uniform

LAWS = {"gaussian": norm, "laplace": laplace(0, 0.5**0.5), "uniform": uniform(-(3**0.5), 12**0.5)}


def on_a_line(x, y, a, b, sigma, noise="gaussian", steps=40, reach=9):
    """Return ∫|F − G| by brute force, and its gradients in x and, up to a constant, in a."""
    step, law = sigma / steps, LAWS[noise]
    centres = np.unique(np.round(np.concatenate([x, y]) / step))
    nodes = step * np.unique(centres[:, None] + np.arange(-reach * steps, reach * steps + 1))
    of_x = law.cdf((nodes[:, None] - x) / sigma)
    gap = of_x @ a - law.cdf((nodes[:, None] - y) / sigma) @ b
    gap, lengths = (gap[1:] + gap[:-1]) / 2, np.diff(nodes)
    signs = np.sign(gap) * (np.abs(gap) > 1e-14)
    in_weights = (signs * lengths) @ (of_x[1:] + of_x[:-1]) / 2
    return (signs * gap) @ lengths, -a * (signs @ np.diff(of_x, axis=0)), in_weights


def in_the_plane(x, y, a, b, sigma, spacing=0.5):
    """Transport the difference of the smoothed densities exactly, between nodes.

    Return the value, and its gradients in x and, up to a constant, in a.
    """
    points = np.concatenate([x, y])
    axes = [
        np.arange(low - 4.5 * sigma, high + 4.5 * sigma, spacing * sigma)
        for low, high in zip(points.min(0), points.max(0), strict=True)
    ]

    def gaussians(cloud):
        offsets = [(axis - cloud[:, [k]]) / sigma for k, axis in enumerate(axes)]
        shares = [spacing * norm.pdf(offset) for offset in offsets]
        return shares, [s * offset / sigma for s, offset in zip(shares, offsets, strict=True)]

    (of_x, slopes), (of_y, _) = gaussians(x), gaussians(y)
    gap = (of_x[0].T * a @ of_x[1] - of_y[0].T * b @ of_y[1]).ravel()
    nodes = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, 2)
    more, less = gap > 1e-5 * gap.max(), gap < 1e-5 * gap.min()
    surplus, deficit = gap[more] / gap[more].sum(), gap[less] / gap[less].sum()
    costs = cdist(nodes[more], nodes[less])
    cost, log = ot.emd2(surplus, deficit, costs, log=True, numItermax=10**8)
    critic = (cdist(nodes, nodes[less]) - log["v"]).min(1).reshape(len(axes[0]), -1)
    gradient = [(slopes[0] @ critic * of_x[1]).sum(1), (of_x[0] @ critic * slopes[1]).sum(1)]
    in_weights = (of_x[0] @ critic * of_x[1]).sum(1)
    return cost * gap[more].sum(), a[:, None] * np.stack(gradient, 1), in_weights


def between_spheres(inner, outer, dim, sigma):
    """The flow between concentric spheres is radial, so this is the W1 of the noisy radii."""
    radii = np.linspace(0, outer + 9 * sigma, 4001)
    near, far = (ncx2.cdf((radii / sigma) ** 2, dim, (r / sigma) ** 2) for r in (inner, outer))
    return np.trapezoid(near - far, radii)
