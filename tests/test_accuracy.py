"""The estimators against true values and gradients."""

from functools import partial

import numpy as np
import pytest
import torch

from smooth_ot import smooth_wasserstein

from . import cases, truths
from .helpers import relative_error, value_and_gradient

flux = partial(smooth_wasserstein, estimator="flux")
samples = partial(smooth_wasserstein, estimator="samples")
FLAT = cases.ORDINARY | cases.ROTATIONAL


def assert_true(name, loss, dim, value_limit, gradient_limit):
    """Where the true gradient is small, a limit in units of the weights would let zero pass."""
    case = cases.load(name)
    value, gradient = errors = cases.errors(case, loss, dim)
    size = np.linalg.norm(case.truth.gradient) / np.linalg.norm(case.a)
    assert abs(value) <= value_limit, name
    assert gradient <= min(gradient_limit, size / 2), name
    return errors


@pytest.mark.parametrize("name", FLAT)
def test_the_default_is_true_in_the_datas_own_dimension(name):
    limits = (0.005, 0.05) if cases.load(name).x.shape[1] == 1 else (0.03, 0.15)
    if name == "three scales, plane":  # two thirds of its points are far apart, and go to flux
        limits = 0.03, 0.2
    assert_true(name, smooth_wasserstein, 1, *limits)


@pytest.mark.parametrize(
    ("loss", "dim"), [(flux, 2), (smooth_wasserstein, 16), (smooth_wasserstein, 256)]
)
def test_flux_is_true_in_any_dimension(loss, dim):
    values, gradients = np.abs([assert_true(name, loss, dim, 0.10, 0.35) for name in FLAT]).T
    assert np.median(values) <= 0.02
    assert np.median(gradients) <= 0.15


@pytest.mark.parametrize("name", cases.FULL_RANK)
def test_flux_is_true_for_full_rank_clouds(name):
    value, gradient = cases.errors(cases.load(name), smooth_wasserstein, 1)
    assert abs(value) <= 0.02
    assert gradient <= 0.35


@pytest.mark.parametrize("name", ["three scales", "three scales, unequal", "three scales, plane"])
def test_flux_gradient_holds_in_the_finest_cluster(name):
    case = cases.load(name)
    x = torch.tensor(case.x, requires_grad=True)
    # The bound is for the mean of four calls, as in cases.errors.
    (sum(flux(x, case.y, case.sigma, draws=4) for _ in range(4)) / 4).backward()
    assert relative_error(x.grad[:80], case.truth.gradient[:80]) <= 0.35


@pytest.mark.parametrize("name", FLAT)
def test_samples_is_true_in_the_plane(name):
    assert_true(name, samples, 2, 0.10, 0.35)


def test_samples_gradients_are_bounded_in_many_dimensions():
    case = cases.load("outlier")
    x, y = (torch.tensor(cloud).float() * torch.ones(256) / 16 for cloud in case[:2])
    assert value_and_gradient(samples, x, y, case.sigma)[1].norm(dim=1).max() <= 1.001 / len(x)


@pytest.mark.parametrize("dim", [1, 2, 3, 8])
def test_repeating_every_point_changes_nothing(dim):
    x, y = torch.rand(2, 60, dim)
    once, often = (
        torch.stack(
            [smooth_wasserstein(x.repeat(k, 1), y.repeat(k, 1), 0.2) for _ in range(8)]
        ).mean()
        for k in (1, 5)
    )
    assert often.item() == pytest.approx(once.item(), rel=1e-4 if dim <= 3 else 0.03)


def test_more_draws_bring_samples_closer():
    def error(draws):
        loss = partial(samples, draws=draws)
        names = ["twice as wide", "12 points", "jittered copy, plane"]
        return np.abs([cases.errors(cases.load(name), loss, 2, calls=2) for name in names]).mean(0)

    assert (error(4) < error(1)).all()


def test_more_draws_make_flux_less_noisy():
    x, y, *_ = cases.load("twice as wide")

    def spread(draws):
        return torch.stack([flux(x, y, 1.0, draws=draws) for _ in range(20)]).std()

    assert spread(9) < spread(1) / 2


def test_gradients_in_y_and_sigma_are_true(estimator):
    x, y, a, b, sigma, _ = cases.load("twice as wide")
    x, y = x[:, :1], y[:, :1]
    y_input, sigma_input = (
        torch.tensor(y, requires_grad=True),
        torch.tensor(sigma, requires_grad=True),
    )
    calls = [
        smooth_wasserstein(x, y_input, sigma_input, estimator=estimator, draws=4) for _ in range(4)
    ]
    torch.stack(calls).mean().backward()
    above, below = (truths.smooth_w1(x, y, a, b, sigma + step).value for step in (0.01, -0.01))
    assert sigma_input.grad.item() == pytest.approx((above - below) / 0.02, rel=0.2)
    assert relative_error(y_input.grad, truths.smooth_w1(y, x, b, a, sigma).gradient) < 0.2


@pytest.mark.parametrize("options", [{}, {"reach": 1.0, "tol": 1e-6}])
def test_samples_passes_gradcheck(options):
    inputs = torch.randn(4, 2), torch.randn(3, 2), torch.rand(4) + 0.2, torch.rand(3) + 0.2
    inputs = [tensor.double().requires_grad_() for tensor in (*inputs, torch.tensor(0.5))]

    def loss(x, y, a, b, sigma):
        generator = torch.Generator().manual_seed(0)
        return samples(x, y, sigma, x_weights=a, y_weights=b, generator=generator, **options)

    assert torch.autograd.gradcheck(loss, inputs)
    assert inputs[4].item() * torch.autograd.grad(loss(*inputs), inputs[4])[0] < -0.01
