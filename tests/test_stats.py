"""Tests and confidence sets, and the rates of the paper."""

import numpy as np
import pytest
import torch
from scipy.stats import binom, kstest, norm

from smooth_ot import smooth_wasserstein, stats

from .helpers import clouds, seeded


@pytest.mark.parametrize("sigma", [0.3, [0.1, 1.0]])
def test_p_values_are_uniform_for_one_law(sigma):
    samples = torch.randn(160, 25, 3)
    ranks = [
        20 * stats.two_sample_test(one[:15], one[15:], sigma, n_resamples=19).pvalue
        for one in samples
    ]
    assert kstest((ranks - np.random.default_rng(0).random(160)) / 20, "uniform").pvalue > 0.01


def test_a_difference_is_found_at_the_sigma_that_shows_it(capsys):
    x, y = torch.randn(90, 1), torch.randint(2, (80, 1)) * 2.0 - 1  # the same mean and variance
    result = stats.two_sample_test(
        x - x.mean(), y - y.mean(), [0.05, 30], n_resamples=99, progress=True
    )
    assert (result.pvalue, result.sigma, result.null_distribution.shape) == (0.01, 0.05, (99,))
    assert "100/100" in capsys.readouterr().err


def test_the_statistic_is_the_distance_and_a_seed_repeats_it():
    x, y = clouds()
    first, second = (
        stats.two_sample_test(x.numpy(force=True), y, 0.2, n_resamples=9, rng=3) for _ in "12"
    )
    assert first.statistic == pytest.approx(smooth_wasserstein(x, y, 0.2).item(), rel=0.03)
    assert np.array_equal(first.null_distribution, second.null_distribution)
    assert seeded(stats.confidence_radius, x, 0.2) == seeded(stats.confidence_radius, x, 0.2)
    assert stats.two_sample_test(torch.ones(5), torch.ones(4), [0.1, 1], n_resamples=9).pvalue == 1


def test_the_ball_has_the_radius_of_the_true_quantile():
    grid, samples = np.linspace(-8, 8, 401), np.random.default_rng(0).normal(size=(300, 100))
    gaps = norm.cdf(grid[:, None, None], samples, 0.5).mean(-1).T - norm.cdf(grid, 0, 1.25**0.5)
    quantile = np.quantile(np.trapezoid(abs(gaps), grid), 0.9)
    radii = [
        stats.confidence_radius(x, 0.5, confidence_level=0.9, n_resamples=99) for x in samples[:6]
    ]
    assert 0.95 * quantile < np.mean(radii) < 1.3 * quantile


def test_the_ball_holds_the_law_where_the_points_are_far_apart():
    samples, law = torch.randn(30, 64, 30), torch.randn(3000, 30)
    ratios = [
        stats.confidence_radius(x, 0.05, n_resamples=49) / smooth_wasserstein(x, law, 0.05).item()
        for x in samples
    ]
    assert sum(ratio < 1 for ratio in ratios) <= binom.ppf(0.99, len(ratios), 0.05)
    assert max(ratios) < 1.3


@pytest.mark.parametrize("shift", [0.0, 3.0])
def test_the_interval_holds_the_length_of_a_translation(shift):
    x, y = torch.randn(2, 200, 2)
    low, high = stats.confidence_interval(
        x, y + shift * torch.tensor([0.6, 0.8]), 0.5, n_resamples=49
    )
    assert low <= shift <= high < low + 1.3


def test_the_concentration_bound_inverts_its_tail():
    bound = stats.concentration_bound(50, 3.0, confidence_level=0.9)
    assert 2 * np.exp(-2 * bound**2 * 50 / 9) == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, y: stats.two_sample_test(x, y * torch.nan, 0.1), "y holds NaN"),
        (lambda x, y: stats.two_sample_test(x, y, []), "sigma is empty"),
        (lambda x, y: stats.two_sample_test(x, y, -1), "sigma must be"),
        (lambda x, y: stats.two_sample_test(x, y, 0.1, n_resamples=0), "n_resamples must"),
        (lambda x, y: stats.confidence_interval(x, y, 0.1, n_resamples=2), "y has 15 points"),
        (lambda x, y: stats.confidence_radius(x, 0.1, confidence_level=95), "between 0 and 1"),
        (lambda x, y: stats.concentration_bound(0, 1.0), "n must be"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(*clouds())


@pytest.mark.parametrize("dim", [5, 10, 100])
def test_smoothing_restores_the_parametric_rate(dim):
    def slope(sigma, repeats):
        small, large = (
            smooth_wasserstein(*torch.rand(2, repeats, n, dim), sigma, batched=True)
            for n in (32, 256)
        )
        return (large / small).log().item() / np.log(8)

    assert slope(3, 32) == pytest.approx(-0.5, abs=0.1)
    assert slope(0, 4) == pytest.approx(-1 / dim, abs=0.05)
