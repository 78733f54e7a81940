"""The permutation test's false alarms, power and speed, and the coverage of the confidence sets."""

import argparse
import time

import numpy as np
import ot
import torch
from scipy.spatial.distance import cdist
from scipy.stats import norm
from sklearn.datasets import load_digits

from smooth_ot import stats, suggest_sigma
from tests import truths

from . import recipes

SIZE, RESAMPLES, LEVEL, WIDE = 40, 59, 0.05, 4
DIGITS, LABELS = load_digits(return_X_y=True)


def digits(rng, share):
    """In the second sample, `share` of the images are of the digits 0 and 1 on top of chance."""
    order = rng.permutation(len(DIGITS))
    first, rest = order[: 2 * SIZE], order[2 * SIZE :]
    count = rng.binomial(SIZE, share)
    first[:count] = rest[LABELS[rest] < 2][:count]
    return np.split(DIGITS[first] / 16, 2)


def gaussians(rng, shift=0.0, scale=1.0):
    x, y = rng.normal(size=(2, SIZE, 8))
    return x, scale * y + shift


SCENARIOS = {
    "one law: Gaussian": gaussians,
    "one law: digits": lambda rng: digits(rng, 0),
    "digits, 35% more of 0 and 1": lambda rng: digits(rng, 0.35),
    "Gaussian, shifted by 0.25": lambda rng: gaussians(rng, shift=0.25),
    "Gaussian, 1.3 times as wide": lambda rng: gaussians(rng, scale=1.3),
}


def rival_pvalues(x, y, rng):
    pooled = np.concatenate([x, y])
    distances, uniform = cdist(pooled, pooled), truths.uniform(x)
    orders = [np.arange(2 * SIZE), *(rng.permutation(2 * SIZE) for _ in range(RESAMPLES))]
    signs = np.where(np.argsort(orders) < SIZE, 1.0, -1.0)
    kernel = np.exp(-((distances / np.median(distances)) ** 2))
    statistics = {
        "energy": -((signs @ distances) * signs).sum(1),
        "Gaussian MMD": ((signs @ kernel) * signs).sum(1),
        "exact W1": np.array(
            [ot.emd2(uniform, uniform, distances[o[:SIZE]][:, o[SIZE:]]) for o in orders]
        ),
    }
    return {name: (values >= values[0]).mean() for name, values in statistics.items()}


def rejections(scenario, trials, rng):
    rows = []
    for _ in range(trials):
        x, y = (cloud.astype(np.float32) for cloud in scenario(rng))
        sigma = suggest_sigma(np.concatenate([x, y]))
        ours = {
            "suggested σ": sigma,
            f"{WIDE} times that": WIDE * sigma,
            "both": [sigma, WIDE * sigma],
        }
        tests = {
            name: stats.two_sample_test(x, y, value, n_resamples=RESAMPLES, rng=rng)
            for name, value in ours.items()
        }
        rows.append({name: test.pvalue for name, test in tests.items()} | rival_pvalues(x, y, rng))
    return {name: np.mean([row[name] <= LEVEL for row in rows]) for name in rows[0]}


def coverage(trials, rng, sigma=0.5, options=(("confidence_level", 0.9), ("n_resamples", 59))):
    """Normal samples on a line, where the distance to the law is an integral of |F - G|."""
    grid, hits = np.linspace(-8, 8, 801), []
    for trial in range(trials):
        (x, y), shift = rng.normal(size=(2, 64)).astype(np.float32), trial % 2
        gap = norm.cdf(grid[:, None], x, sigma).mean(1) - norm.cdf(grid, 0, np.hypot(1, sigma))
        radius = stats.confidence_radius(x, sigma, rng=rng, **dict(options))
        low, high = stats.confidence_interval(x, y + shift, sigma, rng=rng, **dict(options))
        hits.append((np.trapezoid(abs(gap), grid) <= radius, low <= shift <= high, high - low))
    ball, interval, width = np.mean(hits, 0)
    print(f"At 90%, the ball covers {ball:.1%}, and an interval {width:.2f} wide {interval:.1%}.")


def speed():
    for n, dim in ((64, 2), (100, 64), (500, 64)):
        pooled, count = torch.randn(2 * n, dim), 20_000 // n
        stats.two_sample_test(*pooled.chunk(2), 0.3, n_resamples=2)
        start = time.perf_counter()
        stats.two_sample_test(*pooled.chunk(2), 0.3, n_resamples=count)
        middle = time.perf_counter()
        for _ in range(count + 1):
            recipes.noisy(*pooled[torch.randperm(2 * n)].chunk(2), 0.3)
        ratio = (time.perf_counter() - middle) / (middle - start)
        print(f"n = {n}, d = {dim}: {ratio:.1f} times faster than a loop over geomloss.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100, help="coverage gets five times as many")
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    for index, (name, scenario) in enumerate(SCENARIOS.items()):
        rates = rejections(scenario, args.trials, rng)
        if not index:
            print(f"| Samples | Trials | {' | '.join(rates)} |\n|---|{'---:|' * (1 + len(rates))}")
        print(
            f"| {name} | {args.trials} | {' | '.join(f'{rate:.1%}' for rate in rates.values())} |",
            flush=True,
        )
    coverage(5 * args.trials, rng)
    recipes.plain(*torch.randn(2, 5, 2))
    speed()


if __name__ == "__main__":
    main()
