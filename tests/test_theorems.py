"""What is proved of the distance, held against the estimates. Slack is for Monte Carlo noise."""

import math
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits

from smooth_ot import smooth_wasserstein, suggest_sigma

from . import truths
from .helpers import clouds, relative_error, seeded, value_and_gradient

seeds, dims = st.integers(0, 2**31), st.sampled_from([1, 2, 5, 40])
sigmas = st.floats(-2, 1).map(lambda power: 10**power)


def distance(x, y, sigma, **options):
    return smooth_wasserstein(x, y, sigma, draws=2, **options).item()


def random_clouds(seed, dim, count):
    torch.manual_seed(seed)
    sizes = torch.randint(1, 50, (count,))
    return [torch.randn(size, dim) * 2 * torch.rand(()) + torch.randn(dim) for size in sizes]


def w1(x, y):
    x, y = x.double().numpy(force=True), y.double().numpy(force=True)
    return truths.exact_w1(x, y, truths.uniform(x), truths.uniform(y)).value


@given(seeds, dims, sigmas)
def test_it_is_a_metric(seed, dim, sigma):
    x, y, z = random_clouds(seed, dim, 3)
    direct = distance(x, y, sigma)
    assert direct > 0
    assert distance(y, x, sigma) == pytest.approx(direct, rel=0.06)
    assert direct <= 1.03 * (distance(x, z, sigma) + distance(z, y, sigma))


@given(seeds, dims, sigmas)
def test_it_lies_between_the_gap_of_the_means_and_w1(seed, dim, sigma):
    x, y = random_clouds(seed, dim, 2)
    assert 0.98 * (x.mean(0) - y.mean(0)).norm() <= distance(x, y, sigma) <= 1.02 * w1(x, y)


@pytest.mark.parametrize("sigma", [0.2, 0.25, 0.3, 0.35])
def test_the_blur_does_not_lift_it_above_w1_in_many_dimensions(sigma):
    x, y = torch.rand(2, 700, 100)
    assert distance(x, y, sigma) <= 1.025 * w1(x, y)


def test_it_goes_to_zero_when_w1_does(estimator):
    x, noise = torch.randn(2, 50, 2)
    values = [
        distance(x, x + step * noise, 0.3, estimator=estimator) for step in (1, 1e-1, 1e-2, 1e-3)
    ]
    assert all(0 < later < earlier / 3 for earlier, later in pairwise(values))


@pytest.mark.parametrize(
    ("estimator", "dim"), [("auto", 1), ("auto", 2), ("flux", 2), ("flux", 30), ("samples", 2)]
)
def test_it_falls_with_sigma_from_w1_and_not_too_fast(estimator, dim):
    x, y = torch.randn(60, dim), 2 * torch.randn(50, dim)
    curve = [
        (sigma, distance(x, y, sigma, estimator=estimator)) for sigma in (0, 1e-3, 0.1, 0.5, 2, 8)
    ]
    assert [value for _, value in curve[:2]] == pytest.approx([w1(x, y)] * 2, rel=0.015)
    for (small, sharp), (large, smooth) in pairwise(curve):
        assert smooth <= 1.015 * sharp
        assert sharp <= 1.015 * smooth + 2 * dim * math.sqrt(large**2 - small**2)
    assert curve[-1][1] < 0.7 * curve[0][1]


@given(seeds, dims, st.sampled_from([0, 1e-3, 1, 1e3]))
def test_two_points_keep_their_distance_at_any_sigma(seed, dim, sigma):
    torch.manual_seed(seed)
    x, y = torch.randn(2, 1, dim)
    assert distance(x, y, sigma) == pytest.approx((x - y).norm().item(), rel=1e-4)


@pytest.mark.parametrize("sigma", [1e-3, 1, 1e3])
def test_two_points_keep_their_distance_with_samples(sigma):
    x, y = torch.tensor([[0.0, 0.0]]), torch.tensor([[3.0, 4.0]])
    assert distance(x, y, sigma, estimator="samples") == pytest.approx(5, rel=0.06)


@given(seeds, dims, sigmas, st.integers(-3, 2))
def test_a_translation_costs_its_length(seed, dim, sigma, power):
    (x,) = random_clouds(seed, dim, 1)
    shift = 10.0**power * torch.nn.functional.normalize(torch.randn(dim), dim=0)
    assert distance(x, x + shift, sigma) == pytest.approx(10.0**power, rel=0.03)


def test_a_vanishing_sigma_gives_w1_and_its_gradient(estimator):
    x, y = (cloud.double() for cloud in clouds())
    truth = truths.exact_w1(
        x.numpy(force=True), y.numpy(force=True), truths.uniform(x), truths.uniform(y)
    )
    value, gradient = value_and_gradient(
        smooth_wasserstein, x, y, 1e-12, estimator=estimator, draws=4
    )
    assert value.item() == pytest.approx(truth.value, rel=0.01)
    assert relative_error(gradient, truth.gradient) < 0.3


def test_moving_both_clouds_changes_nothing(any_loss):
    x, y = (cloud.double() for cloud in clouds())
    torch.testing.assert_close(
        seeded(any_loss, x + 1e4, y + 1e4), seeded(any_loss, x, y), rtol=1e-4, atol=0
    )


@given(seeds, dims, sigmas, st.floats(-6, 6))
def test_it_scales_with_the_data(seed, dim, sigma, power):
    x, y = random_clouds(seed, dim, 2)
    scale = 10**power
    scaled = seeded(distance, scale * x, scale * y, scale * sigma)
    assert scaled == pytest.approx(scale * seeded(distance, x, y, sigma), rel=0.005)


@given(seeds, dims, sigmas, st.sampled_from(["auto", "flux", "samples"]))
def test_a_shuffled_copy_is_at_zero(seed, dim, sigma, estimator):
    (x,) = random_clouds(seed, dim, 1)
    weights, order = torch.rand(len(x)), torch.randperm(len(x))
    options = {"x_weights": weights, "y_weights": weights[order], "estimator": estimator}
    assert distance(x, x[order], sigma, **options) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("estimator", ["flux", "samples"])
def test_the_seed_alone_decides_the_result(estimator):
    x, y = clouds()
    call = partial(value_and_gradient, smooth_wasserstein, x, y, 0.5, estimator=estimator)
    torch.testing.assert_close(seeded(call), seeded(call), rtol=0, atol=0)
    assert not torch.equal(call()[1], call()[1])

    state = torch.get_rng_state()
    first, second = (call(generator=torch.Generator().manual_seed(5)) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("sigma", [0.1, 0.3, 1.0])
def test_real_digits_are_closer_to_real_digits_than_the_mean_image(sigma):
    digits = np.random.default_rng(0).permutation(load_digits().data / 16)
    real, other = digits[:256], digits[256:512]
    mean_image = np.tile(digits.mean(0), (256, 1))
    assert distance(other, real, sigma) < 0.9 * distance(mean_image, real, sigma)


def test_suggested_sigma_follows_the_scale_and_not_the_accidents():
    data = torch.randn(3000, 2)
    # The distance between two standard normal points in the plane is sqrt(2) times a Rayleigh.
    expected = math.sqrt(-4 * math.log(0.95)) / (3 * math.sqrt(2))
    messy = torch.cat([data[:300], data[:300], torch.full((1, 2), 1e8)])
    assert suggest_sigma(data) == pytest.approx(expected, rel=0.1)
    assert suggest_sigma(messy.numpy(force=True)) == pytest.approx(expected, rel=0.15)
    assert suggest_sigma(1e-6 * data) == pytest.approx(1e-6 * suggest_sigma(data), rel=1e-4)
    with pytest.raises(ValueError, match="two different"):
        suggest_sigma(torch.ones(5, 2))
