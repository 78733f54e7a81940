"""The two options that training needs."""

import math
from itertools import product

import pytest
import torch

from smooth_ot import sinkhorn_divergence, smooth_wasserstein

from .helpers import clouds, relative_error, seeded, value_and_gradient


@pytest.mark.parametrize("reach", [0.3, 2.0])
@pytest.mark.parametrize("mass", [1.0, 4.0])
def test_two_points_have_a_closed_form(backend, reach, mass):
    x, y = torch.tensor([[0.0, 0.0]]), torch.tensor([[0.6, 0.8]])
    options = {"x_weights": [mass], "reach": reach, "backend": backend}
    moved = math.sqrt(mass) * math.exp(-1 / (2 * reach))
    for estimator, slack in (("flux", 0.002), ("samples", 0.02)):
        value, gradient = value_and_gradient(
            smooth_wasserstein, x, y, 0.01, estimator=estimator, **options
        )
        assert value.item() == pytest.approx(reach * (mass + 1 - 2 * moved), rel=slack)
        assert relative_error(gradient, -moved * y) < 0.05


def test_it_tends_to_the_balanced_loss(any_loss):
    x, y = clouds()
    balanced = seeded(value_and_gradient, any_loss, x, y)
    found = [
        seeded(value_and_gradient, any_loss, x, y, reach=reach) for reach in (0.3, 3, 1e3, 1e9)
    ]
    assert found[0][0] < found[1][0] < found[2][0]
    for value, gradient in found[2:]:
        assert relative_error(value, balanced[0]) < 0.02
        assert relative_error(gradient, balanced[1]) < 0.25


def test_mass_out_of_reach_stays_put(any_loss):
    x, y = clouds()
    x[0] = 1000
    value, gradient = value_and_gradient(any_loss, x, y, reach=1.0)
    assert value < 2
    assert gradient[0].norm() < 1e-3 * gradient[1:].norm(dim=1).mean()


def test_a_tiny_reach_destroys_and_makes_everything():
    assert smooth_wasserstein(*clouds(), 0, reach=1e-9).item() == pytest.approx(2e-9, rel=0.02)


def test_equal_clouds_are_at_zero_under_reach(any_loss):
    x, weights = torch.randn(30, 2), torch.rand(30)
    value = any_loss(x, x.flip(0), x_weights=weights, y_weights=weights.flip(0), reach=0.5)
    assert value.item() == pytest.approx(0, abs=1e-6)


def test_split_follows_its_formula():
    x, y = clouds(2, 2)  # halves of one point, whichever way they fall
    across = sum((one - other).norm() for one, other in product(x, y)) / 4
    expected = across - (x.diff(dim=0).norm() + y.diff(dim=0).norm()) / 2
    assert smooth_wasserstein(x, y, 0.2, split=True).item() == pytest.approx(
        expected.item(), rel=1e-4
    )

    padded = torch.cat([torch.full((3, 2), torch.nan), x])
    found = sinkhorn_divergence(padded, y, 0.2, x_weights=[0, 0, 0, 1, 1], split=True)
    assert found.item() == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("reach", [None, 2.0])
def test_split_is_zero_on_average_for_one_law_even_if_sorted(reach):
    x, y = (cloud[..., None].sort(1).values for cloud in torch.randn(2, 300, 32))
    options = {"batched": True, "reach": reach}
    assert smooth_wasserstein(x, y, 0.1, split=True, **options).abs() < 0.1 * smooth_wasserstein(
        x, y, 0.1, **options
    )


def test_split_passes_gradcheck():
    inputs = [tensor.double().requires_grad_() for tensor in (*clouds(5, 4), torch.rand(5) + 0.2)]

    def loss(x, y, a):
        return seeded(sinkhorn_divergence, x, y, 0.3, x_weights=a, split=True, reach=1.0, tol=1e-9)

    assert torch.autograd.gradcheck(loss, inputs)


def test_split_reports_bad_input():
    x, y = clouds(3, 3)
    with pytest.raises(ValueError, match="two points in y"):
        smooth_wasserstein(x, y[:1], 0.1, split=True)
    with pytest.raises(ValueError, match="two with split=True"):
        smooth_wasserstein(x, y, 0.1, x_weights=[1, 0, 0], split=True)
    with pytest.raises(ValueError, match="y_weights has a negative"):
        smooth_wasserstein(x, y, 0.1, y_weights=[1, -1, 1], split=True)


def fitted_scale(dim, split, steps=120):
    scale = torch.tensor(0.7, requires_grad=True)
    optimiser, trail = torch.optim.Adam([scale], 0.02), []
    for _ in range(steps):
        optimiser.zero_grad()
        z, real = torch.randn(2, 128, dim)
        smooth_wasserstein(scale * z, real, 0.5, split=split).backward()
        optimiser.step()
        trail.append(scale.item())
    return sum(trail[steps // 2 :]) / (steps // 2)


@pytest.mark.parametrize("dim", [2, 32, 128])
def test_split_recovers_the_scale_of_a_gaussian(dim):
    assert fitted_scale(dim, split=True) == pytest.approx(1, abs=0.05)


def test_without_split_the_scale_shrinks():
    assert fitted_scale(32, split=False) < 0.7
