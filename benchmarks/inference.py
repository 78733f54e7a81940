"""The permutation test's power, level, noise and speed, and the confidence sets' coverage."""

import argparse
import time
from functools import partial

import numpy as np
import scipy.stats
import torch

from smooth_ot import smooth_wasserstein, stats, suggest_sigma

from . import two_sample_tasks as tasks

RESAMPLES, LEVEL = 199, 0.05


def header(*names):
    print(f"\n| {' | '.join(names)} |\n|---|{'---:|' * (len(names) - 1)}")


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def kernel_test(kernel, x, y, rng, n_resamples=RESAMPLES):
    """A permutation test of a quadratic form, with one matrix product for all permutations."""
    pooled = torch.tensor(np.concatenate([x, y]))
    signs = np.repeat([1 / len(x), -1 / len(y)], [len(x), len(y)])
    signs = torch.tensor(np.array([signs, *(rng.permutation(signs) for _ in range(n_resamples))]))
    values = (signs @ kernel(torch.cdist(pooled, pooled)) * signs).sum(1)
    return float((values >= values[0]).double().mean())


def ours(x, y, rng, n_resamples=RESAMPLES, sigma=None):
    return stats.two_sample_test(x, y, sigma, n_resamples=n_resamples, rng=rng).pvalue


TESTS = {
    "No σ": ours,
    "Energy": partial(kernel_test, torch.neg),
    "MMD": partial(kernel_test, lambda r: torch.exp(-((r / r.median()) ** 2))),
}


def rejections(task, tests, trials, rng):
    pairs = (task(rng) for _ in range(trials))
    return np.mean([[test(x, y, rng) <= LEVEL for test in tests] for x, y in pairs], 0)


def power(trials, rng):
    groups = {"Held out": tasks.HELD_OUT, "Tuned on": tasks.TUNING, "One law": tasks.ONE_LAW}
    for title, group in groups.items():
        header(title, "Points a side", *TESTS)
        rates = []
        for name, task in group.items():
            rates.append(rejections(task, TESTS.values(), trials, rng))
            row(name, str(len(task(rng)[0])), *(f"{rate:.1%}" for rate in rates[-1]))
        row("**Mean**", "", *(f"**{rate:.1%}**" for rate in np.mean(rates, 0)))


def seeds(trials, rng):
    """On fixed data, independent permutations give p the variance p (1 - p) / resamples."""
    factors = (0, 1, 4, 8, 16, 64)
    header("Data", *(f"{factor}" for factor in factors), "No σ", "False alarms")
    for name, task in tasks.ONE_LAW.items():
        x, y = task(rng)
        suggested, cells = suggest_sigma(np.concatenate([x, y])), []
        for sigma in [*(factor * suggested for factor in factors), None]:
            found = np.array([ours(x, y, seed, sigma=sigma) for seed in range(trials // 10)])
            explained = np.sqrt(found.mean() * (1 - found.mean()) / RESAMPLES)
            cells.append(f"{found.std(ddof=1) / explained:.2f}")
        (alarms,) = rejections(task, [partial(ours, sigma=8 * suggested)], trials, rng)
        row(name, *cells, f"{alarms:.1%}")


def stand_in(trials, rng):
    """Compare the mean of the null distribution with that of the distances that it stands for."""
    factors = (0, 1, 4, 16, 64)
    header("Data", *(f"{factor}" for factor in factors))
    for name, task in {
        "Gaussian, 2-D": lambda rng: rng.normal(size=(2, 50, 2)),
        **tasks.ONE_LAW,
    }.items():
        pooled, cells = np.concatenate(task(rng)), []
        parts = np.split(np.array([rng.permutation(pooled) for _ in range(trials)]), 2, 1)
        for sigma in suggest_sigma(pooled) * np.array(factors):
            true = smooth_wasserstein(*parts, sigma, batched=True, reduction="none")
            null = stats.two_sample_test(*np.split(pooled, 2), sigma, rng=rng).null_distribution
            cells.append(f"{null.mean() / true.mean().item() - 1:+.0%}")
        row(name, *cells)


def speed(trials, rng):
    header("Points a side", "Dimensions", *TESTS, "Suggested σ", "16 times that")
    for n, dim in ((50, 8), (100, 384), (500, 2), (500, 64), (2000, 64), (5000, 64)):
        x, y = rng.normal(size=(2, n, dim))
        given = [partial(ours, sigma=factor * suggest_sigma(x)) for factor in (1, 16)]
        cells = []
        for test in [*TESTS.values(), *given * (n <= 2000)]:
            times = []
            for _ in range(3 if n <= 500 else 1):
                start = time.perf_counter()
                test(x, y, rng, n_resamples=999)
                times.append(time.perf_counter() - start)
            cells.append(f"{min(times):.3g}")
        row(f"{n:,}", str(dim), *cells)


LAWS = {
    "Lognormal(1.5)": scipy.stats.lognorm(1.5),
    "Bernoulli(0.05)": scipy.stats.bernoulli(0.05),
    "Normal": scipy.stats.norm(),
}


def distance_to_law(law, sigma, parts=2000):
    """Return the distance from a sample to the law, as a function: the integral of |F - G|."""
    atoms = law.ppf((np.arange(1000 * parts) + 0.5) / (1000 * parts)).reshape(parts, -1).mean(1)
    grid = sigma * np.sinh(np.linspace(-5, 11, 3000))
    of_law = scipy.stats.norm.cdf(grid[:, None], atoms, sigma).mean(1)
    return lambda x: np.trapezoid(
        abs(scipy.stats.norm.cdf(grid[:, None], x, sigma).mean(1) - of_law), grid
    )


def coverage(trials, rng):
    """Half of the intervals are between equal laws, and half between a law and its shift by 1."""
    columns = "Refused", "Ball covers", "Median radius", "Least that would do", "Interval covers"
    header("Law", "σ", *columns)
    for name, law in LAWS.items():
        for sigma in (0.1, 1.0):
            truth, balls, hits = distance_to_law(law, sigma), [], []
            for trial in range(2 * trials):
                (x, y), shift = law.rvs((2, 64), random_state=rng), trial % 2
                try:
                    balls.append((truth(x), stats.confidence_radius(x, sigma, rng=rng)))
                    low, high = stats.confidence_interval(x, y + shift, sigma, rng=rng)
                except ValueError:
                    continue
                hits.append(low <= shift <= high)
            errors, radii = np.transpose(balls)
            shares = 1 - len(balls) / (2 * trials), np.mean(errors <= radii)
            sizes = np.median(radii), np.quantile(errors, 0.95)
            cells = *(f"{share:.1%}" for share in shares), *(f"{size:.2g}" for size in sizes)
            row(name, f"{sigma:g}", *cells, f"{np.mean(hits):.1%}")


def run(description, *tables):
    by_name = {table.__name__: table for table in tables}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--tables", nargs="+", choices=by_name, default=list(by_name))
    parser.add_argument("--trials", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for name in args.tables:
        by_name[name](args.trials, np.random.default_rng(args.seed))


if __name__ == "__main__":
    run(__doc__, power, seeds, stand_in, speed, coverage)
