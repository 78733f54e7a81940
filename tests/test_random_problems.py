"""Seeded problems of every kind: no NaN, no warning, and a value between the known bounds."""

import numpy as np
import ot
import pytest
import torch
from scipy.spatial.distance import cdist
from scipy.special import logsumexp
from scipy.stats import entropy

from smooth_ot import smooth_wasserstein

from . import truths

# One call's Monte Carlo error, which docs/reference.md states.
BELOW, ABOVE = 0.07, 0.05


def random_problem(seed):
    rng = np.random.default_rng(seed)

    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    dim, kind = (
        one_of(1, 1, 2, 2, 3, 8, 64),
        one_of("normal", "clusters", "scales", "tails", "integers", "copy", "outlier"),
    )
    method = one_of("auto", "auto", "flux", "samples", "divergence", "w1")
    sizes = (1, 2, 5, 30, 100, 200) + (700,) * (method in ("auto", "flux"))
    centres = rng.normal(size=(4, dim)) * one_of(3, 30, 1e3)

    def cloud(size):
        z, group = rng.normal(size=(size, dim)), rng.integers(4, size=size)
        z[0] *= 10.0 ** rng.integers(2, 9) if kind == "outlier" else 1
        return {
            "clusters": z + centres[group],
            "scales": z * 10.0 ** -group[:, None] + centres[group],
            "tails": rng.standard_cauchy(z.shape),
            "integers": (2 * z).round(),
        }.get(kind, z)

    def weights(size):
        uneven, sparse = np.exp(8 * rng.normal(size=size)), rng.random(size) < 0.5
        chosen = one_of(np.ones(size), np.ones(size), rng.random(size), uneven, 1.0 * sparse)
        chosen[-1] += not chosen.any()
        return chosen / chosen.sum()

    x, y = (
        cloud(one_of(*sizes)),
        cloud(one_of(*sizes)) * one_of(1, 1, 0.01, 3) + one_of(0, 0, 0.1, 100),
    )
    if kind == "copy":
        y = x + one_of(0, 1e-5, 1e-2) * rng.normal(size=one_of(x.shape, (1, dim)))
    scale, dtype = 10.0 ** rng.integers(-6, 7), one_of(torch.float32, torch.float32, torch.float64)
    options = {"sigma": 0.0, "x_weights": weights(len(x)), "y_weights": weights(len(y))}
    if method in ("auto", "flux", "samples"):
        options |= {"sigma": scale * one_of(1e-4, 0.01, 0.1, 1, 30), "estimator": method}
        options["noise"] = one_of(
            "gaussian", "gaussian", "gaussian", "gaussian", "laplace", "uniform"
        )
    if method == "divergence":
        options["blur"] = scale * one_of(1e-3, 0.05, 1, 100)
    if rng.random() < 0.25:
        options["reach"] = scale * one_of(0.01, 0.3, 3, 1e4)
        options["x_weights"] *= one_of(1, 1, 3, 100)
    return *(torch.tensor(scale * points, dtype=dtype) for points in (x, y)), options


def exact(x, y, a, b):
    """Return W1 between the normalised weights, its potentials, and all distances."""
    distances = cdist(x, y)
    unit = max(distances.max(), 1e-300)
    plan, log = ot.emd(a / a.sum(), b / b.sum(), distances / unit, numItermax=10**7, log=True)
    g = (distances - unit * log["u"][:, None])[a > 0].min(0)  # feasible, whatever the rounding
    return (plan * distances).sum(), (unit * log["u"], g), distances


def balanced_bounds(x, y, a, b, sigma, blur):
    w1, _, distances = exact(x, y, a, b)
    if blur is None:
        return np.linalg.norm(a @ x - b @ y) if sigma else w1, w1
    # Entropy lowers a self term by at most blur times its own, and a cost by Hoeffding's bound.
    own = [(w @ cdist(z, z) @ w, cdist(z, z).max()) for z, w in ((x, a), (y, b))]
    energy = a @ distances @ b - (own[0][0] + own[1][0]) / 2
    slack = max(distances.max(), own[0][1], own[1][1]) ** 2 / (8 * blur)
    return max(w1 - blur * (entropy(a) + entropy(b)) / 2, energy - slack, 0), min(
        w1, energy + slack
    )


def unbalanced_bounds(x, y, a, b, sigma, reach, marginals_follow_noise):
    """Scaling the balanced plan is one way to pay. Any pair of potentials gives a lower bound."""
    w1, potentials, _ = exact(x, y, a, b)

    def price(log_a, log_b):  # of keeping the geometric mean of two masses
        kept = (log_a + log_b - np.log(a.sum() * b.sum())) / 2
        hellinger = (a.sum() ** 0.5 - b.sum() ** 0.5) ** 2
        return reach * (hellinger - 2 * (a.sum() * b.sum()) ** 0.5 * np.expm1(min(kept, 0)))

    if sigma:  # noise leaves a linear critic as it is
        gap = a @ x / a.sum() - b @ y / b.sum()
        direction = gap / max(np.linalg.norm(gap), 1e-300) * (not marginals_follow_noise)
        potentials = (x - x[-1]) @ direction, (x[-1] - y) @ direction
    logs = [
        logsumexp(-f[w > 0] / reach, b=w[w > 0]) for f, w in zip(potentials, (a, b), strict=True)
    ]
    return price(*logs), price(np.log(a.sum()) - w1 / reach, np.log(b.sum()))


def check(seed):
    x, y, options = random_problem(seed)
    torch.manual_seed(seed)
    value = smooth_wasserstein(x.requires_grad_(), y, **options)
    value.backward()
    a, b, sigma = options["x_weights"], options["y_weights"], options["sigma"]
    reach, blur = options.get("reach"), options.get("blur")
    points = [cloud.detach().double().numpy(force=True) for cloud in (x, y)]
    rounding = 1e-12 * (cdist(*points).max() + (reach or 0) * a.sum())
    if reach and blur:  # nothing simple bounds it, so it is held to a far tighter solve
        low = high = smooth_wasserstein(x.detach().double(), y, **options, tol=1e-5).item()
    elif reach:
        low, high = unbalanced_bounds(
            *points, a, b, sigma, reach, options.get("estimator") == "samples"
        )
    else:
        low, high = balanced_bounds(*points, a, b, sigma, blur)
    assert (1 - BELOW) * low - rounding <= value.item() <= (1 + ABOVE) * high + rounding, (
        seed,
        low,
        value.item(),
        high,
    )
    assert x.grad.isfinite().all(), seed
    if not reach and options.get("estimator") != "samples":
        slope = 1 if sigma else 2  # a divergence's is the difference of two means of unit vectors
        assert (x.grad.double().norm(dim=1).numpy(force=True) <= 1.01 * slope * a + 1e-40).all(), (
            seed
        )


@pytest.mark.parametrize("first", range(0, 2000, 250))
def test_random_problems(first):
    for seed in range(first, first + 250):
        check(seed)


def awkward_pair(seed):
    """Return two clouds, and sigma. The clouds are mostly near copies with wide ranges."""
    rng = np.random.default_rng([seed, 1])
    size, dim = rng.choice([3, 20, 60, 150]), rng.choice([1, 2, 2, 3, 5, 8, 40])
    z = rng.normal(size=(size, dim))
    x = [
        z,
        np.exp(3 * z),
        rng.standard_cauchy(z.shape),
        z + 1000 * rng.integers(2, size=(size, 1)),
        z[rng.integers(1 + size // 5, size=size)],
    ][rng.integers(5)]
    step = rng.choice([1e-4, 1e-2, 1.0])
    y = [
        x + step * rng.normal(size=x.shape),
        x + step * rng.normal(size=dim) / dim**0.5,
        x + step * rng.normal(size=x.shape) * (rng.random((size, 1)) < 0.2),
        x[rng.integers(size, size=size + 7)],
    ][rng.integers(4)]
    scale, dtype = 10.0 ** rng.integers(-6, 7), [torch.float32, torch.float64][rng.integers(2)]
    clouds = (torch.tensor(scale * points, dtype=dtype) for points in (x, rng.permutation(y)))
    return *clouds, scale * rng.choice([0, 1e-3, 0.03, 1, 1, 10])


def check_default(seed):
    x, y, sigma = awkward_pair(seed)
    torch.manual_seed(seed)
    value, sigma = smooth_wasserstein(x, y, float(sigma)).item(), float(sigma)
    x, y = (cloud.double().numpy(force=True) for cloud in (x, y))
    a, b = truths.uniform(x), truths.uniform(y)
    low, high = balanced_bounds(x, y, a, b, sigma, None)
    # Noise moves each cloud by at most its mean length, and a projection is never further apart.
    low = max(low, high - 2 * sigma * x.shape[1] ** 0.5)
    if sigma and len(x) <= 20:
        low = max(low, on_first_axis := truths.smooth_w1(x[:, :1], y[:, :1], a, b, sigma).value)
        high = on_first_axis if x.shape[1] == 1 else high
    rounding = 1e-12 * cdist(x, y).max() + 1e-14 * abs(x).max()  # of the bounds themselves
    assert (1 - BELOW) * low - rounding <= value <= (1 + ABOVE) * high + rounding, (seed, low, high)


@pytest.mark.parametrize("first", range(0, 2000, 250))
def test_default_calls_converge_on_awkward_clouds(first):
    for seed in range(first, first + 250):
        check_default(seed)
