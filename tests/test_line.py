"""The estimator for one dimension, against brute-force quadrature, SciPy and closed forms."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import norm, wasserstein_distance

from smooth_ot._estimators.common import Clouds, Estimate, Request, Wanted
from smooth_ot._estimators.line import line
from smooth_ot._evaluation.devices import select

from .full_rank_truths import on_a_line


def problem(x, y, sigma, a=None, b=None, noise="gaussian", dtype=torch.float64):
    """One problem as an estimator takes it, with all gradients wanted."""
    sites, points, weights = [], [], []
    for cloud, given in ((x, a), (y, b)):
        sites.append(torch.tensor(np.asarray(cloud), dtype=dtype).reshape(1, len(cloud), -1))
        own = torch.tensor(np.ones(len(cloud)) if given is None else given, dtype=torch.float64)
        weights.append(own[None] / own.sum())
        points.append(sites[-1].where(own[:, None] > 0, sites[-1][:, own.argmax()]))
    sigma = torch.tensor([[sigma]], dtype=torch.float64)
    empty = not all(part.all() for part in weights)
    backend, seeds = select("auto", sigma.device)[1], torch.zeros(1, 1, dtype=torch.int64)
    sites = tuple(sites) * empty or None
    request = Request(sigma, backend, Wanted(*[True] * 5), seeds, noise, sites=sites)
    return Clouds(*points, *weights), request


def batch(*problems):
    clouds, requests = zip(*problems, strict=True)
    sigma = torch.cat([request.sigma for request in requests])
    whole = replace(requests[0], sigma=sigma, seeds=0 * sigma.long())
    return Clouds(*map(torch.cat, zip(*clouds, strict=True))), whole


def row(estimate, index=0):
    """One problem's results, as NumPy arrays without their axes of size 1."""
    return Estimate(*(part[index].double().numpy(force=True).squeeze() for part in estimate))


def solve(*arguments, **options):
    with torch.inference_mode():
        return row(line(*problem(*arguments, **options)))


def error(found, true):
    return np.linalg.norm(found - true) / np.linalg.norm(true)


def gradient_error(found, true, weights):
    return np.linalg.norm(found - true) / np.linalg.norm(weights)


def centred(values):
    return values - values.mean()


def even(cloud):
    return np.full(len(cloud), 1 / len(cloud))


TEETH = np.arange(30.0)
KINDS = {
    "two samples": lambda r: (r.normal(size=60), r.normal(size=45), 0.2),
    "near copy": lambda r: (x := r.normal(size=60), x + 2e-7 * r.normal(size=60), 0.2),
    "heavy tails": lambda r: (*r.standard_cauchy((2, 40)), 0.3),
    "outlier": lambda r: (np.append(r.normal(size=39), 1e7), r.normal(size=40), 0.3),
    "shared outlier": lambda r: (*np.c_[r.normal(size=(2, 40)), [1e7, 1e7]], 0.3),
    "comb": lambda r: (TEETH, np.r_[TEETH - 0.5, TEETH + 0.5], 0.7),
    "wide noise": lambda r: (centred(r.normal(size=30)), centred(r.normal(0, 2, 30)), 1e3),
    "far from zero": lambda r: (*r.normal(1e4, 1, (2, 40)), 0.1),
}


@pytest.mark.parametrize("kind", KINDS)
def test_values_and_gradients_are_true(kind):
    x, y, sigma = KINDS[kind](np.random.default_rng(0))
    found = solve(x, y, sigma)
    value, in_x, _ = on_a_line(x, y, even(x), even(y), sigma)
    assert found.value == pytest.approx(value, rel=1e-3)
    assert gradient_error(found.x, in_x, even(x)) < 0.03
    assert gradient_error(found.y, on_a_line(y, x, even(y), even(x), sigma)[1], even(y)) < 0.03


@pytest.mark.parametrize("noise", ["gaussian", "laplace", "uniform"])
def test_each_noise_with_weights(noise):
    rng = np.random.default_rng(1)
    x, y, (a, b) = rng.normal(size=30), rng.normal(0, 1.5, 30), rng.dirichlet(np.ones(30), 2)
    found = solve(x, y, 0.4, a, b, noise)
    value, in_x, in_a = on_a_line(x, y, a, b, 0.4, noise, steps=100)
    above, below = (on_a_line(x, y, a, b, s, noise, steps=100)[0] for s in (0.41, 0.39))
    assert found.value == pytest.approx(value, rel=2e-3)
    assert found.sigma == pytest.approx((above - below) / 0.02, rel=0.03)
    assert error(found.x, in_x) < 0.02
    assert error(centred(found.a), centred(in_a)) < 0.01
    assert error(centred(found.b), centred(on_a_line(y, x, b, a, 0.4, noise)[2])) < 0.02


@pytest.mark.parametrize("sigma", [0, 1e-12])
def test_without_noise_it_is_scipys_distance(sigma):
    rng = np.random.default_rng(2)
    (x, y), (a, b) = rng.normal(size=(2, 20)), rng.dirichlet(np.ones(20), 2)
    found, true, nudges = (
        solve(x, y, sigma, a, b),
        wasserstein_distance(x, y, a, b),
        np.eye(20) / 1e7,
    )
    assert found.value == pytest.approx(true, rel=1e-9)
    in_x = np.array([wasserstein_distance(x + nudge, y, a, b) - true for nudge in nudges]) * 1e7
    in_b = np.array([wasserstein_distance(x, y, a, b + nudge) - true for nudge in nudges]) * 1e7
    assert error(found.x, in_x) < 0.02
    assert error(centred(found.b), centred(in_b)) < 1e-5


def test_points_at_one_place_share_its_gradient():
    found = solve([0.0, 0, 0, 0], [-1.0, 0, 2, 3], 0)
    np.testing.assert_allclose(found.x, [-1 / 16] * 4)
    np.testing.assert_allclose(found.y, [-0.25, 0, 0.25, 0.25])


@pytest.mark.parametrize("sigma", [0, 1e-3])
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ([1, 0, 0, 0, 0], [0, 0, 1, 0, 0]),
        ([0, 1, 0, 0, 0], [0, 0, 1, 0, 0]),
        ([1, 0, 0, 0, 3], [0, 1, 0, 3, 0]),
        ([0, 1, 0, 1, 0], [0, 1, 0, 1, 0]),
    ],
)
def test_an_empty_bin_gets_its_one_sided_derivative(a, b, sigma):
    bins, a, b = np.array([0.0, 1, 2, 4, 7]), np.divide(a, sum(a)), np.divide(b, sum(b))
    found, base = solve(bins, bins, sigma, a, b), wasserstein_distance(bins, bins, a, b)
    for empty in np.flatnonzero(a == 0):
        true = (wasserstein_distance(bins, bins, a + 1e-6 * np.eye(5)[empty], b) - base) * 1e6
        assert found.a[empty] - a @ found.a == pytest.approx(true, abs=1e-4 + 15 * sigma)


@pytest.mark.parametrize("sigma", [0, 0.1])
def test_equal_clouds_give_exactly_zero(sigma):
    rng = np.random.default_rng(3)
    x, a, order = rng.standard_cauchy(500), rng.random(500), np.tile(rng.permutation(500), 3)
    assert not any(part.any() for part in solve(x, x[order], sigma, a, a[order]))


@pytest.mark.parametrize("sigma", [0, 0.1])
def test_a_shared_far_point_costs_nothing(sigma):
    assert solve([0, 1e16], [10, 1e16], sigma).value == pytest.approx(5)


def test_wide_noise_sees_the_second_moments():
    assert solve([0.0], [-1.0, 1.0], 1e3).value * 1e3 == pytest.approx(norm.pdf(0), rel=1e-3)


def test_units_and_batch_mates_change_nothing():
    x, y = np.random.default_rng(4).normal(size=(2, 50))
    alone, units = solve(x, y, 0.1), (1e-6, 1e6)
    mates = [problem(x * unit, y * unit, 0.1 * unit) for unit in units]
    together = line(*batch(*mates, problem(x, y + 30, 0.01)))
    for index, unit in enumerate(units):
        assert row(together, index).value == pytest.approx(alone.value * unit, rel=1e-9)
        assert error(row(together, index).x, alone.x) < 1e-6


@pytest.mark.parametrize("backend", ["triton"])
def test_triton_is_true(backend):
    pytest.importorskip("triton")
    x, y = np.random.default_rng(5).normal(size=(2, 20))
    clouds, request = batch(problem(x, y + 9, 0.1), problem(x, y, 0.3))
    found = row(
        line(clouds, replace(request, backend=select("triton", request.sigma.device)[1])), 1
    )
    value, in_x, in_a = on_a_line(x, y, even(x), even(y), 0.3)
    assert found.value == pytest.approx(value, rel=1e-3)
    assert error(found.x, in_x) < 0.02
    assert error(centred(found.a), centred(in_a)) < 0.01
