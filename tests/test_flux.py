"""Flux's wide route, the rule that chooses it, and flux's gradient in the weights."""

import math
from functools import cache, partial

import numpy as np
import pytest
import torch

from smooth_ot import smooth_wasserstein
from smooth_ot._estimators.common import Clouds, Request, Wanted
from smooth_ot._estimators.flux import estimate, route, wide_sampler
from smooth_ot._estimators.noise import Noise
from smooth_ot._evaluation import devices
from smooth_ot._solver import solve

from . import cases, truths
from .helpers import LargestTensor, relative_error, seeded, value_and_gradient

flux = partial(smooth_wasserstein, estimator="flux")


def embed(*clouds, dim=8):
    """Rotate clouds into more dimensions, which changes neither the value nor the gradients."""
    clouds = [torch.as_tensor(cloud).double() for cloud in clouds]
    basis = torch.linalg.qr(torch.randn(dim, clouds[0].shape[1], dtype=torch.float64))[0].T
    return [cloud @ basis for cloud in clouds]


def mean_of(call, calls=4):
    return sum(call() for _ in range(calls)) / calls


def turned(points, angle):
    cos, sin = math.cos(angle), math.sin(angle)
    return points @ np.array([[cos, sin], [-sin, cos]])


@cache
def plane(name):
    """Cases whose sharp plan turns in circles, so that particles read a third or more too high."""
    rng = np.random.default_rng(3)
    x = rng.random((150, 2)) - 0.5
    if name == "jittered":
        jitter = rng.normal(0, 0.004, x.shape)
        return cases.make(x, x + jitter - jitter.mean(0), 0.1)
    x = x[np.linalg.norm(x, axis=1) < 0.5]
    return cases.make(x, turned(x, 0.03) + 0.005 * (name == "turned and shifted"), 0.15)


@pytest.fixture
def shares(monkeypatch):
    """The wide route's share of each problem, in the last call."""
    found = []

    def choose_route(plan, request):
        chosen = route.choose_route(plan, request)
        found[:] = chosen.share.view(-1).tolist()
        return chosen

    monkeypatch.setattr(estimate, "choose_route", choose_route)
    return found


# The value and the gradient in the points


@pytest.mark.parametrize("dim", [5, 40])
@pytest.mark.parametrize("name", ["jittered", "turned", "turned and shifted"])
def test_flow_in_circles_is_not_counted(name, dim):
    value_error, gradient_error = cases.errors(plane(name), flux, dim)
    assert -0.05 < value_error < 0.15
    assert gradient_error < 0.3


def test_a_common_cloud_in_other_dimensions_changes_nothing():
    case, common = plane("jittered"), 0.05 * torch.randn(3, 20)
    x, y = (
        torch.cat([torch.tensor(cloud).float().repeat_interleave(3, 0), common.repeat(150, 1)], 1)
        for cloud in (case.x, case.y)
    )
    value = mean_of(lambda: flux(x, y, case.sigma))
    assert value.item() == pytest.approx(case.truth.value, rel=0.1)


def test_the_projection_keeps_a_true_flow_of_full_rank(shares):
    """A shell grows. With the anchors' functions alone, the value falls below a critic's score."""
    directions = torch.nn.functional.normalize(torch.randn(256, 64), dim=1)
    x, y, noise = 3 * directions, 3.2 * directions, torch.randn(32, 256, 64)

    def critic(z):
        """A soft maximum of unit slopes is 1-Lipschitz."""
        return 0.3 * (z @ directions.T / 0.3).logsumexp(-1).mean()

    value = mean_of(lambda: flux(x, y, 1.0))
    assert shares == [1]
    assert critic(y + noise) - critic(x + noise) < value < 0.75 * 0.2


def test_far_blocks_that_move_in_opposite_ways(shares):
    x, steps = torch.randn(256, 64), torch.zeros(256, 64)
    x[:128, 0] += 100
    steps[:128, 1], steps[128:, 1] = 1, -1
    value, gradient = value_and_gradient(flux, x, x + 0.5 * steps, 2.5)
    assert shares == [1]
    assert value.item() == pytest.approx(0.5, rel=0.04)
    assert relative_error(256 * gradient, -steps) < 0.2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("outlier", [False, True])
def test_very_near_copies(dtype, outlier):
    rng, sigma = np.random.default_rng(0), 0.3
    x, jitter = rng.normal(size=(2, 100, 1))
    jitter -= jitter.mean()
    x[0] = 1e6 if outlier else x[0]
    jitter[0] = 0
    x, y = (torch.tensor(cloud, dtype=dtype) for cloud in (x, x + 1e-5 * sigma * jitter))
    truth = cases.make(*(cloud.double().numpy(force=True) for cloud in (x, y)), sigma).truth
    x, y = (torch.nn.functional.pad(cloud, (0, 5)) for cloud in (x, y.flip(0)))
    assert mean_of(lambda: flux(x, y, sigma)).item() == pytest.approx(truth.value, rel=0.1)


def test_equal_clouds_give_exactly_zero_in_any_order():
    x, weights, order = torch.rand(60, 5), torch.rand(60), torch.randperm(60)
    inputs = [part.clone().requires_grad_() for part in (x, x[order], torch.tensor(0.3), weights)]
    value = flux(*inputs[:3], x_weights=inputs[3], y_weights=weights[order])
    assert value == 0
    assert not any(gradient.any() for gradient in torch.autograd.grad(value, inputs))


def test_a_far_segment_counts_beside_short_ones(shares):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(100, 1))
    y = x + rng.normal(0, 0.2, x.shape)
    x[0], y[1] = -12, -12.5
    x[2], y[3] = 12, 13
    y[4], y[5] = 30, -30
    case = cases.make(x, y, 0.3)
    value_error, gradient_error = cases.errors(case, flux, 8)
    assert shares == [1]
    assert abs(value_error) < 0.04
    assert gradient_error < 0.2


@pytest.mark.parametrize("sigma", [0.03, 0.3])
def test_the_gradient_in_sigma(shares, sigma):
    rng = np.random.default_rng(0)
    x, y = (cloud - cloud.mean() for cloud in (rng.random((80, 1)), 1.3 * rng.random((70, 1))))
    above, below = (cases.make(x, y, factor * sigma).truth.value for factor in (1.02, 0.98))
    leaf = torch.tensor(sigma, requires_grad=True)
    flux(*embed(x, y), leaf, draws=8).backward()
    assert shares == [1]
    assert leaf.grad.item() == pytest.approx((above - below) / (0.04 * sigma), rel=0.1, abs=0.02)


def test_the_sampler_draws_fresh_values_under_a_true_bound():
    case, device = plane("jittered"), torch.empty(0).device
    clouds = Clouds(*(torch.as_tensor(part)[None] for part in (*embed(*case[:2]), case.a, case.b)))
    backend = devices.select("auto", device)[1]

    def sampler(sigma):
        sigma, seeds = torch.tensor([[sigma]]).double(), torch.tensor([[5]])
        request = Request(sigma, backend, Wanted(), seeds)
        plan = solve(request.transport(clouds), request.schedule(estimate.EPS_PER_COST), 0.01)
        return wide_sampler(plan, request, Noise(request))

    draw = sampler(case.sigma)
    values, bounds = torch.tensor([draw() for _ in range(8)]).T / case.truth.value
    assert len(set(values.tolist())) == 8
    assert values.mean() == pytest.approx(1, abs=0.08)
    assert max(values.mean(), 1) < bounds.mean() < 1.25
    assert sampler(1e-4) is None


# The rule


def test_what_stays_on_particles(shares, monkeypatch):
    x, y = torch.rand(2, 50, 5)
    flux(x, y, 0.3)
    assert shares == [1]
    for other, sigma, options in [
        (y, 0.3, {"noise": "laplace"}),
        (y, 0.3, {"noise": "uniform"}),
        (y, 0.3, {"reach": 5.0}),
        (y, 0.3, {"blur": 0.05}),
        (y, 0.02, {}),  # long segments
        (x + 0.1, 0.3, {}),  # a translation
        (x + 1e-3 * torch.randn_like(x), 0.005, {}),  # each point alone with its copy
    ]:
        flux(x, other, sigma, **options)
        assert shares == [0], (sigma, options)
    monkeypatch.setattr(route, "MAX_PAIRS", 50 * 49)
    flux(x, y, 0.3)
    assert shares == [0]


def test_repeating_every_point_keeps_the_route(shares):
    x = torch.rand(40, 6)
    y, seen = x + 0.01 * torch.randn_like(x), []
    for sigma in np.geomspace(0.04, 0.13, 12):
        flux(x, y, sigma)
        seen += shares
        flux(x.repeat(3, 1), y.repeat_interleave(2, 0), sigma)
        assert shares == pytest.approx(seen[-1:], abs=1e-6)
    assert (min(seen), max(seen)) == (0, 1)
    assert any(0 < share < 1 for share in seen)


def test_the_value_has_no_jump_between_the_routes(shares):
    """Here the routes differ by a third, and a step of sigma by 3% moves the truth by about 2%."""
    x, y = torch.randn(2, 100, 32)
    values, seen = [], []
    for sigma in np.geomspace(0.9, 1.75, 24):
        values.append(seeded(flux, x, y, sigma).item())
        seen += shares
    assert (seen[0], seen[-1]) == (0, 1)
    assert np.abs(np.diff(np.log(values))).max() < 0.09


@pytest.mark.parametrize("entries", [1, 2**30])
def test_a_problem_does_not_depend_on_its_batch_mates(shares, monkeypatch, entries):
    monkeypatch.setattr(estimate, "CPU_ENTRIES", entries)
    x, y = torch.rand(2, 4, 200, 5)
    sigmas = torch.tensor([0.3, 0.01, 0.055, 0.1])
    y[0] = x[0] + 0.01 * torch.randn(200, 5)

    def results(problems):
        """Evaluate a batch in which each problem has its own seed, wherever it stands."""
        weights = torch.full((len(problems), 200), 1 / 200, dtype=torch.float64)
        backend = devices.select("auto", x.device)[1]
        wanted, seeds = Wanted(*[True] * 5), torch.tensor(problems)[:, None]
        request = Request(sigmas[problems, None].double(), backend, wanted, seeds)
        clouds = Clouds(x[problems], y[problems], weights, weights)
        return estimate.flux(request.transport(clouds), request)

    together = results([0, 1, 2, 3])
    assert (shares[0], shares[1], shares[3]) == (1, 0, 1)
    assert 0 < shares[2] < 1
    for problems in ([0], [1], [2], [3, 0]):
        for whole, part in zip(together, results(problems), strict=True):
            assert relative_error(part, whole[problems]) < 0.01


# The gradient in the weights


def weights_gradients(x, y, a, b, sigma, **options):
    a, b = (torch.tensor(weights, dtype=torch.float64, requires_grad=True) for weights in (a, b))
    value = flux(x, y, sigma, x_weights=a, y_weights=b, **options)
    return [gradient.numpy(force=True) for gradient in torch.autograd.grad(value, [a, b])]


def weighted_error(found, truth, weights):
    return math.sqrt(weights @ (found - truth) ** 2 / (weights @ truth**2))


def true_gradient(x, y, a, b, sigma, noise="gaussian", step=1e-4):
    """In a, on a line, by one-sided differences."""

    def value(a):
        return truths.on_a_line(x, y, a / a.sum(), b, sigma, noise).value

    return (np.array([value(a + step * unit) for unit in np.eye(len(a))]) - value(a)) / step


@cache
def weighted_line():
    rng = np.random.default_rng(2)
    a, b = (weights / weights.sum() for weights in (rng.random(n) + 0.2 for n in (20, 25)))
    return rng.normal(size=(20, 1)), rng.normal(0.2, 2, (25, 1)), a, b


@pytest.mark.parametrize(
    ("sigma", "noise", "limit"),
    [
        (0.03, "gaussian", 0.05),
        (0.5, "gaussian", 0.2),
        (3, "gaussian", 0.2),
        (0.3, "laplace", 0.25),
        (0.3, "uniform", 0.25),
    ],
)
def test_the_gradients_in_the_weights(sigma, noise, limit):
    x, y, a, b = weighted_line()
    padded = (torch.nn.functional.pad(torch.tensor(cloud).float(), (0, 4)) for cloud in (x, y))
    in_a, in_b = weights_gradients(*padded, a, b, sigma, noise=noise, draws=2)
    assert weighted_error(in_a, true_gradient(x, y, a, b, sigma, noise), a) < limit
    assert weighted_error(in_b, true_gradient(y, x, b, a, sigma, noise), b) < limit


@pytest.mark.parametrize(("dim", "sigma"), [(5, 0.6), (64, 2.5)])
def test_the_critic_of_a_small_translation_is_linear(dim, sigma):
    """The sharp plan only pairs the points off, so its potentials know nothing of this."""
    x, direction = torch.randn(200, dim), torch.nn.functional.normalize(torch.randn(dim), dim=0)
    a, truth = truths.uniform(x), ((x.mean(0) - x) @ direction).numpy(force=True)
    in_a, _ = weights_gradients(x, x + 0.2 * sigma * direction, a, a, sigma)
    assert weighted_error(in_a, truth, a) < 0.2


@pytest.mark.parametrize("sigma", [1e-3, 0.5, 10])
def test_an_empty_bin_gets_its_one_sided_derivative(sigma):
    bins = torch.arange(3.0)[:, None]
    in_a, in_b = weights_gradients(bins, bins, [1, 0, 0], [0, 0, 1], sigma)
    assert in_a == pytest.approx([0, -1, -2], abs=0.02)
    assert in_b == pytest.approx([-2, -1, 0], abs=0.02)


@pytest.mark.parametrize("sigma", [0.05, 0.4])
def test_empty_bins_among_the_points_and_far_from_them(sigma):
    x, y, a, b = weighted_line()
    x, a = np.concatenate([x, [[-1.1], [0.1], [0.8], [-30], [50]]]), np.append(a, np.zeros(5))
    in_a, _ = weights_gradients(*embed(x, y), a, b, sigma)
    truth = true_gradient(x, y, a, b, sigma)
    assert in_a[-5:-2] == pytest.approx(truth[-5:-2], abs=0.05 + sigma / 2)
    # Out there the difference quotient itself moves by some sigmas with the size of its step.
    assert in_a[-2:] == pytest.approx(truth[-2:], abs=5 * sigma)


@pytest.mark.parametrize("mass", [1.0, 4.0])
def test_the_weights_of_two_points_under_reach(mass):
    """The value is reach (a + b - 2 sqrt(a b) exp(-distance / 2 reach)) at any sigma."""
    x, y, reach = torch.zeros(1, 2), torch.tensor([[0.6, 0.8]]), 2.0
    moved = math.sqrt(mass) * math.exp(-1 / (2 * reach))
    in_a, in_b = weights_gradients(x, y, [mass], [1], 0.3, reach=reach)
    assert (*in_a, *in_b) == pytest.approx((reach * (1 - moved / mass), reach * (1 - moved)), 0.01)


def test_an_empty_bin_beside_destroyed_mass_has_a_finite_gradient():
    points = torch.tensor([[0.0], [1000.0]])
    _, in_b = weights_gradients(points, points + 0.1, [1, 1], [1, 0], 0.01, reach=0.5)
    assert -math.inf < in_b[1] < -1e6


@pytest.mark.parametrize(("sigma", "reach"), [(0.02, 1.0), (1.0, 1.0), (1.0, 5.0)])
def test_the_weights_under_reach_follow_the_value(sigma, reach):
    x, y, a, b = weighted_line()
    (x_points, y_points), options = embed(x, y), {"reach": reach, "draws": 8, "tol": 1e-4}
    in_a, in_b = weights_gradients(x_points, y_points, a, b, sigma, **options)
    for of_a, of_b in [(a, 0 * b), (0 * a, b * np.cos(y[:, 0]))]:
        above, below = (
            seeded(
                flux,
                x_points,
                y_points,
                sigma,
                x_weights=a + h * of_a,
                y_weights=b + h * of_b,
                **options,
            )
            for h in (0.1, -0.1)
        )
        assert in_a @ of_a + in_b @ of_b == pytest.approx((above - below).item() / 0.2, rel=0.15)


@pytest.mark.cpu_only
def test_large_clouds_get_their_weights_gradient_in_linear_memory(streaming, monkeypatch):
    monkeypatch.setattr(route, "MAX_PAIRS", 0)
    x, y = torch.rand(1500, 2), torch.rand(1500, 2) + torch.tensor([3.0, 0])
    a = truths.uniform(x)
    with LargestTensor() as largest:
        in_a, _ = weights_gradients(x, y, a, a, 0.1)
    assert largest.entries < 1500**2 / 5
    assert weighted_error(in_a, (x[:, 0].mean() - x[:, 0]).numpy(), a) < 0.1


# Devices


def test_it_ignores_the_default_dtype():
    x, y = torch.rand(2, 40, 5)
    expected = seeded(value_and_gradient, flux, x, y, 0.3)
    torch.set_default_dtype(torch.float64)
    try:
        found = seeded(value_and_gradient, flux, x, y, 0.3)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.fixture(params=["ieee", "tf32"])
def precision(request):
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, request.param
    yield request.param
    matmul.fp32_precision = before


@pytest.mark.cpu_only
def test_a_gpu_keeps_to_its_budget_and_gives_the_cpus_result(monkeypatch, shares, precision):
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("the simulated device needs Triton's interpreter")
    from .simulated_device import DEVICE, SimulatedDevice

    monkeypatch.setattr(devices, "_trusts_triton", lambda device: True)
    x, y = torch.rand(2, 6, 5)
    weights = torch.tensor([0.0, 1, 1, 1, 1, 1]) if precision == "tf32" else None

    def step(x, y, weights):
        leaves = [it.detach().requires_grad_() for it in (x, weights) if it is not None]
        value = seeded(flux, leaves[0], y, 0.4, x_weights=None if weights is None else leaves[1])
        return value.detach(), *torch.autograd.grad(value, leaves)

    with SimulatedDevice() as gpu:
        inputs = [it if it is None else it.to(DEVICE) for it in (x, y, weights)]
        gpu.reset()
        found = step(*inputs)
    assert gpu.float64_products == 0
    if precision == "ieee":
        assert gpu.launches <= 200
        assert gpu.waits <= 4 + 1  # and the one of `shares`
    assert shares == [1]
    for there, here in zip(found, step(x, y, weights), strict=True):
        assert relative_error(there.inner, here) < 0.02


def test_long_segments_need_no_draws_and_give_the_true_value_and_gradients():
    """A point between two others, whose noise takes it part of the way to one of them."""
    axis, sigma = torch.ones(9) / 3, torch.tensor(0.1, requires_grad=True)
    x, y = torch.zeros(1, 1) * axis, torch.tensor([[-2.0], [2.0]]) * axis
    value = smooth_wasserstein(x, y.requires_grad_(), sigma)
    value.backward()
    assert value == smooth_wasserstein(x, y, sigma)
    assert value.item() == pytest.approx(2 - 0.1 * (2 / torch.pi) ** 0.5, rel=1e-3)
    assert sigma.grad.item() == pytest.approx(-((2 / torch.pi) ** 0.5), rel=1e-3)
    assert (y.grad @ axis).tolist() == pytest.approx([-0.5, 0.5], rel=1e-3)


def test_long_and_short_segments_share_a_batch():
    x, y = torch.randn(2, 40, 8).expand(2, -1, -1, -1).unbind(1)
    sigmas = torch.tensor([0.03, 0.4])
    together = smooth_wasserstein(x, y, sigmas, batched=True, reduction="none")
    assert together[0].item() == pytest.approx(smooth_wasserstein(x[0], y[0], 0.03).item(), 1e-4)
    assert together[1].item() == pytest.approx(smooth_wasserstein(x[0], y[0], 0.4).item(), 0.04)


def test_a_collapsed_cloud_gains_more_from_its_noise_than_long_segments_would_show():
    """Each noise vector goes to the partner that it points at most, among 200 orthogonal ones."""
    partners, noise = 12 * torch.eye(200), torch.randn(2000, 200)
    # The critic max_j z_j has slope 1, so the distance is at least 12 less this.
    head_start = noise.amax(1).mean()
    value = smooth_wasserstein(torch.zeros(1, 200), partners, 1.0)
    assert 12 - head_start < value < 12 - 0.6 * head_start
