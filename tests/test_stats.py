"""Tests and confidence sets, and the rates of the paper."""

import pickle
import re
from itertools import combinations

import numpy as np
import pytest
import torch
from scipy.stats import binom, kstest, lognorm, norm, permutation_test, wasserstein_distance

from smooth_ot import smooth_wasserstein, stats
from smooth_ot._api import resampling
from smooth_ot._statistics import entropic

from . import truths
from .helpers import LargestTensor, clouds, seeded


@pytest.mark.parametrize("sigma", [0.3, [0.1, 1.0], None])
def test_p_values_are_uniform_for_one_law(sigma):
    samples = torch.randn(160, 25, 3)
    ranks = [
        20 * stats.two_sample_test(one[:15], one[15:], sigma, n_resamples=19).pvalue
        for one in samples
    ]
    assert kstest((ranks - np.random.default_rng(0).random(160)) / 20, "uniform").pvalue > 0.01


def test_a_difference_is_found_at_the_sigma_that_shows_it(capsys):
    x, y = torch.randn(150, 1), torch.randint(2, (140, 1)) * 2.0 - 1  # the same mean and variance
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


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_few_splits_are_all_taken_and_ties_count_as_in_scipy(dtype):
    x, y = np.array([0.1, 0.2, 0.2, 0.6, 0.4]), np.array([0.3, 0.5, 0.7, 0.6])
    expected = permutation_test((x, y), wasserstein_distance, alternative="greater")
    result = stats.two_sample_test(x.astype(dtype), y.astype(dtype), 0)
    assert result.pvalue == pytest.approx(expected.pvalue)
    found = np.sort([result.statistic, *result.null_distribution])
    assert found == pytest.approx(np.sort(expected.null_distribution), abs=1e-6)


@pytest.mark.parametrize("sigma", [0, 0.3, 50, [0.1, 1], None])
@pytest.mark.parametrize("dim", [1, 2, 9])
def test_the_least_and_the_greatest_p_value(sigma, dim):
    x = torch.randn(3, dim)
    assert stats.two_sample_test(x, x + 100, sigma).pvalue == 0.1  # a split ties with its mirror
    x = torch.randn(20, dim)
    same = stats.two_sample_test(x, x.flip(0).repeat(2, 1), sigma, n_resamples=19)
    assert same.pvalue == 1
    assert same.statistic == 0 or not np.isscalar(sigma)


def test_each_split_of_equal_parts_ties_with_its_mirror():
    result = stats.two_sample_test(*torch.randn(2, 4, 2), 0.2)
    found = np.sort([result.statistic, *result.null_distribution])
    assert found[::2] == pytest.approx(found[1::2], rel=1e-12)


@pytest.mark.parametrize(("sigma", "error"), [(0, 0.08), (0.3, 0.2), (1, 0.25), (1000, 0.01)])
def test_the_null_distribution_follows_the_true_distances(sigma, error):
    """A plane in 12 dimensions, where the truth is that in the plane."""
    points, weights = np.random.default_rng(0).normal(size=(7, 2)), (np.ones(3) / 3, np.ones(4) / 4)
    parts = [(points[list(x)], np.delete(points, x, 0)) for x in combinations(range(7), 3)]
    if sigma == 0:
        expected = [truths.exact_w1(*pair, *weights).value for pair in parts]
    elif sigma == 1000:
        expected = [np.linalg.norm(x.mean(0) - y.mean(0)) for x, y in parts]
    else:
        expected = [truths._on_a_grid(*pair, *weights, sigma, 20).value for pair in parts]
    embedded = points @ np.linalg.qr(np.random.default_rng(1).normal(size=(12, 2)))[0].T
    result = stats.two_sample_test(embedded[:3], embedded[3:], sigma, rng=0)
    found = np.sort([result.statistic, *result.null_distribution])
    assert found == pytest.approx(np.sort(expected), rel=error)
    assert result.pvalue == pytest.approx(np.mean(np.array(expected) >= expected[0]), abs=0.1)


@pytest.mark.parametrize("sigma", [0.02, 0.3, 1, 10])
def test_the_seed_changes_only_which_permutations_are_drawn(sigma):
    x, y = torch.randn(2, 30, 100)
    found = np.array(
        [stats.two_sample_test(x, y, sigma, n_resamples=199, rng=seed).pvalue for seed in range(16)]
    )
    assert 0 < found.std() < 1.5 * np.sqrt(found.mean() * (1 - found.mean()) / 199)


def test_a_kernel_in_blocks_gives_the_same_test_in_linear_memory(monkeypatch):
    x, y = torch.randn(2, 200, 6)
    whole = stats.two_sample_test(x, y, [0.2, 1], n_resamples=19, rng=0)
    monkeypatch.setattr(resampling, "KERNEL_BYTES", 0)
    monkeypatch.setattr(entropic, "BLOCK_BYTES", 2**16)
    with LargestTensor() as largest:
        in_blocks = stats.two_sample_test(x, y, [0.2, 1], n_resamples=19, rng=0)
    assert in_blocks.null_distribution == pytest.approx(whole.null_distribution, abs=1e-6)
    assert largest.entries < 400**2 / 4


def test_a_large_cloud_in_the_plane_is_permuted_on_the_grid(monkeypatch):
    monkeypatch.setenv("SMOOTH_OT_MAX_PAIRS", "5e6")
    x, y = torch.randn(2, 1000, 2)
    result = stats.two_sample_test(x, y + torch.tensor([0.6, 0.8]), 1, n_resamples=9)
    assert (result.statistic, result.pvalue) == (pytest.approx(1, abs=0.1), 0.1)
    wide = torch.randn(2000, 8)
    with pytest.raises(ValueError, match="pairs of points"):
        stats.two_sample_test(*wide.chunk(2), 1, n_resamples=9)
    with pytest.raises(ValueError, match="pairs of points"):
        stats.confidence_radius(wide, 1, n_resamples=9)


@pytest.mark.parametrize(
    ("view", "size", "deviations", "change"),
    [
        ("coarse", 1000, [1] * 200, lambda y: y + 0.035),  # more points than cells
        ("radius", 100, [1] * 2, lambda y: 1.7 * y),
        ("standardised", 60, [1e-3] + [1] * 19, lambda y: y + 2e-3),
        ("axes", 100, [100, 10, 1], lambda y: y + torch.tensor([0, 0, 1.0])),
        ("spacing", 200, [1, 1], lambda y: (2 * y).round() / 2),
    ],
)
def test_without_a_sigma_each_view_finds_its_kind_of_difference(view, size, deviations, change):
    x, y = torch.randn(2, size, len(deviations)) * torch.tensor(deviations)
    # Turned, the short axis is in no column of its own.
    turn = torch.linalg.qr(torch.randn(3, 3)).Q if view == "axes" else torch.eye(len(deviations))
    result = stats.two_sample_test(x @ turn, change(y) @ turn, n_resamples=199)
    assert (result.view, result.pvalue) == (view, 0.005)


def test_without_a_sigma_the_result_scales_with_the_data_and_still_has_four_fields():
    x, y = (cloud.double() for cloud in clouds(dim=5))
    result = pickle.loads(pickle.dumps(stats.two_sample_test(x, y, n_resamples=49, rng=0)))
    statistic, pvalue, null, sigma = result
    assert pvalue == (1 + (null >= statistic).sum()) / 50
    moved = stats.two_sample_test(1e-6 * x + 1, 1e-6 * y + 1, n_resamples=49, rng=0)
    assert moved.null_distribution == pytest.approx(null, abs=1e-4)
    assert (moved.sigma, moved.view) == (pytest.approx(1e-6 * sigma), result.view)
    assert "view='coarse'" in repr(result)


def test_without_a_sigma_memory_is_linear():
    with LargestTensor() as largest:
        stats.two_sample_test(*torch.randn(2, 4000, 5), n_resamples=9)
    assert largest.entries < 8000**2 / 16


@pytest.mark.parametrize(
    "sigmas", [range(1, 3), {1, 2}, torch.tensor([1, 2]), np.array([[1.0, 2]]), iter([1, 2])]
)
def test_any_iterable_of_sigmas_is_as_a_list(sigmas, capsys):
    x, y = clouds()
    found, expected = (
        stats.two_sample_test(x, y, s, n_resamples=9, rng=0) for s in (sigmas, [1, 2])
    )
    assert np.array_equal(found.null_distribution, expected.null_distribution)
    assert not capsys.readouterr().err  # no bar, as this is no terminal


def test_the_ball_covers_a_heavy_tail():
    law, rng = lognorm(1.5), np.random.default_rng(0)
    atoms = law.ppf((np.arange(200_000) + 0.5) / 200_000).reshape(1000, -1).mean(1)
    samples = law.rvs((150, 64), random_state=rng)
    errors = np.array(
        [wasserstein_distance(x, atoms) for x in samples]
    )  # no less than at any sigma
    radii = np.array([stats.confidence_radius(x, 0.1, n_resamples=99, rng=rng) for x in samples])
    assert np.mean(errors <= radii) >= 0.92
    assert np.median(radii) < 2 * np.quantile(errors, 0.95)


def test_the_ball_covers_a_rare_event():
    """A sample is known by its count of ones, so coverage is a sum. Refusals count as misses."""
    counts = np.arange(1, 12)
    radii = [
        stats.confidence_radius(1.0 * (np.arange(64) < k), 0.1, n_resamples=99) for k in counts
    ]
    assert binom.pmf(counts, 64, 0.05) @ (abs(counts / 64 - 0.05) <= radii) > 0.95
    assert max(radii) < 0.2


def test_a_sigma_too_small_for_the_dimension_is_told_a_better_one(recwarn):
    x = torch.randn(100, 30)
    with pytest.warns(UserWarning, match="too small") as caught:
        wide = stats.confidence_radius(x, 0.05, n_resamples=19)
    sigma = float(re.search(r"sigma=(\S+) would", str(caught[0].message))[1])
    assert stats.confidence_radius(x, sigma, n_resamples=19) < wide / 3
    stats.confidence_radius(x[:, 0], 0.05, n_resamples=19)
    assert not recwarn


def test_the_ball_has_the_radius_of_the_true_quantile():
    grid, samples = np.linspace(-8, 8, 401), np.random.default_rng(0).normal(size=(300, 100))
    gaps = norm.cdf(grid[:, None, None], samples, 0.5).mean(-1).T - norm.cdf(grid, 0, 1.25**0.5)
    quantile = np.quantile(np.trapezoid(abs(gaps), grid), 0.9)
    radii = [
        stats.confidence_radius(x, 0.5, confidence_level=0.9, n_resamples=99) for x in samples[:6]
    ]
    assert 0.95 * quantile < np.mean(radii) < 1.3 * quantile


@pytest.mark.filterwarnings("ignore:sigma=0.05 is too small")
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
        (lambda x, y: stats.two_sample_test(x, y, noise="pink"), "noise must be"),
        (lambda x, y: stats.confidence_radius(0 * x, 0.1), "All points of x are equal"),
        (lambda x, y: stats.confidence_interval(x, 0 * x, 0.1), "All points of y are equal"),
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
