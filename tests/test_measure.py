"""The bracket, the critic and the dual loss."""

import numpy as np
import pytest
import torch

from smooth_ot import dual_loss, measure, measure_curve, sinkhorn

from . import cases, truths
from .helpers import clouds, relative_error, seeded

GRID_ERROR = 0.004  # one of its truths is 0.2% under the gap between the means
NAMES = [*cases.ORDINARY, *cases.ROTATIONAL, "full rank 8, tiny noise"]


def measured(case, **options):
    return measure(case.x, case.y, case.sigma, x_weights=case.a, y_weights=case.b, **options)


@pytest.mark.parametrize("name", NAMES)
def test_the_bracket_holds_the_truth_and_is_narrow(name):
    case = cases.load(name)
    found, truth = measured(case), case.truth.value
    slack = found.standard_error + GRID_ERROR * truth
    assert found.low - slack <= truth <= found.high + slack
    assert found.high - found.low < 0.1 * truth


@pytest.mark.parametrize(("rank", "sigma"), [(2, 0.1), (3, 0.25), (5, 1.0)])
def test_data_of_low_rank_are_found_however_they_are_embedded(rank, sigma):
    """Both clouds have every point of a common cloud added, which leaves the distance as it is."""
    rng = np.random.default_rng(0)
    case, common = cases.make(*rng.random((2, 40, 2)), sigma), rng.random((rank - 1, rank - 2))
    basis = np.linalg.qr(rng.normal(size=(20, rank)))[0].T
    x, y = (
        np.c_[cloud.repeat(len(common), 0), np.tile(common, (40, 1))] @ basis + 3
        for cloud in case[:2]
    )
    found = measure(x.astype("float32"), y.astype("float32"), sigma)
    assert found.low <= case.truth.value <= found.high < 1.1 * found.low
    assert found.value == pytest.approx(case.truth.value, rel=0.02)


def test_equal_means_at_a_large_sigma_give_the_gap_of_the_covariances():
    x, y = (cloud - cloud.mean(0) for cloud in torch.randn(2, 200, 32))
    gap = x.T @ x / 200 - y.T @ y / 200
    bound = (torch.randn(10_000, 32) @ gap).norm(dim=1).mean().item() / (2 * 30)
    assert measure(x, y, 30).value == pytest.approx(bound, rel=0.06)


def test_the_standard_error_is_honest_and_can_be_refined():
    x, y = torch.rand(2, 12, 8)
    values, errors, *_ = np.array([measure(x, y, 0.3) for _ in range(12)]).T
    assert values.std() == pytest.approx(errors.mean(), rel=0.5)
    refined = measure(x, y, 0.3, precision=0.001)
    assert refined.standard_error <= 0.001 * refined.value < errors.mean()


def test_a_curve_starts_at_w1():
    x, y, a, b, *_ = cases.load("twice as wide")
    x, y, sigmas = x[:, :1], y[:, :1], [1.0, 0, 0.1, 3.0]
    curve = measure_curve(x, y, sigmas)
    for sigma, found in zip(sigmas, curve, strict=True):
        truth = truths.smooth_w1(x, y, a, b, sigma) if sigma else truths.exact_w1(x, y, a, b)
        assert found.value == pytest.approx(truth.value, rel=0.03)
        assert (1 - 1e-9) * found.low <= truth.value <= (1 + 1e-9) * found.high


def test_measure_takes_what_the_loss_takes():
    x, y = clouds()
    assert measure(x, x.flip(0), 0.3) == (0, 0, 0, 0)
    assert np.isnan(measure(x * torch.nan, y, 0.3)).all()
    assert measure([0.0], [3.0], 1.0) == pytest.approx((3, 0, 3, 3), abs=0.01)
    scaled = seeded(measure, 1e6 * x.requires_grad_(), 1e6 * y, 3e5, noise="laplace")
    assert np.array(scaled) / 1e6 == pytest.approx(
        seeded(measure, x, y, 0.3, noise="laplace"), rel=0.02, abs=1e-3
    )
    for change, message in [
        ({"sigma": -1}, "sigma must"),
        ({"precision": 0}, "precision must"),
        ({"backend": "geomloss"}, "no plan"),
    ]:
        with pytest.raises(ValueError, match=message):
            measure(x, y, **{"sigma": 0.3} | change)


def test_the_critic_extends_the_potential_and_is_1_lipschitz(backend):
    x, y = (cloud.double() for cloud in clouds())
    solution = sinkhorn(x, y, 0.01, tol=1e-6, backend=backend)
    torch.testing.assert_close(solution.critic(x), solution.f, rtol=0, atol=1e-5)
    z = 3 * torch.randn(200, 2, dtype=torch.float64)
    assert (torch.pdist(solution.critic(z)[:, None]) <= torch.pdist(z) + 1e-9).all()
    w1 = truths.exact_w1(
        x.numpy(force=True), y.numpy(force=True), truths.uniform(x), truths.uniform(y)
    ).value
    assert 0.98 * w1 < solution.critic(x).mean() - solution.critic(y).mean() <= w1
    assert torch.autograd.gradcheck(solution.critic, z[:3].requires_grad_())
    with pytest.raises(ValueError, match="one point of 2"):
        solution.critic(torch.ones(4, 3))


@pytest.mark.parametrize("noise", ["gaussian", "laplace", "uniform"])
def test_the_dual_loss_of_the_best_critic_is_the_distance(noise):
    x, y, sigma = torch.tensor([-1.0, 1.0], requires_grad=True), torch.zeros(1), 0.5
    truth = truths.on_a_line(
        np.array([[-1.0], [1.0]]), np.zeros((1, 1)), np.ones(2) / 2, np.ones(1), sigma, noise
    )
    value = dual_loss(torch.abs, x, y, sigma, draws=100_000, noise=noise)
    value.backward()
    assert value.item() == pytest.approx(truth.value, rel=0.02)
    assert relative_error(x.grad, truth.gradient[:, 0]) < 0.02


def test_the_dual_loss_keeps_the_shape_of_images():
    critic = torch.nn.Conv2d(3, 1, 4)
    dual_loss(critic, torch.randn(5, 3, 4, 4), torch.randn(7, 3, 4, 4) + 10, 0.1).backward()
    assert critic.weight.grad.mean().item() == pytest.approx(-10, rel=0.05)
    with pytest.raises(ValueError, match="one number for each"):
        dual_loss(torch.abs, *clouds(), 0.1)
