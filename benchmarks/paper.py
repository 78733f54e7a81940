"""The experiment of Goldfeld and Greenewald, and plots of their theorems: rates.png, theorems.png.

The distance from n uniform points in the unit cube to their law falls at the rate of the distance
between two such samples, which is what is measured.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from smooth_ot import measure_curve, smooth_wasserstein, stats

from . import recipes

DIMS, SIGMAS, RECIPE_SIGMA = (5, 10, 100), (0, 0.1, 0.3, 1, 3), 3
SIZES = 2 ** np.arange(5, 11)


def distances(n, dim, sigma, repeats):
    x, y = torch.rand(2, repeats, n, dim)
    return smooth_wasserstein(x, y, sigma, batched=True, reduction="none").numpy()


def recipe(n, dim, sigma):
    return np.mean([recipes.noisy(*torch.rand(2, n, dim), sigma).item() for _ in range(3)])


def slope(sizes, values):
    return np.polyfit(np.log(sizes), np.log(values), 1)[0]


def rates(path, repeats):
    figure = Figure((13, 4.6), layout="constrained")
    columns = [f"σ = {sigma}" for sigma in SIGMAS] + [f"baseline, σ = {RECIPE_SIGMA}"]
    print(f"| d | −1/d | {' | '.join(columns)} |\n|{'---:|' * (2 + len(columns))}")
    for axes, dim in zip(figure.subplots(1, len(DIMS)), DIMS, strict=True):
        curves = [[distances(n, dim, sigma, repeats).mean() for n in SIZES] for sigma in SIGMAS]
        curves.append([recipe(n, dim, RECIPE_SIGMA) for n in SIZES])
        for name, values in zip(columns, curves, strict=True):
            style = "k--" if name.startswith("baseline") else "o-"
            axes.loglog(
                SIZES, values, style, markersize=3, label=f"{name}: {slope(SIZES, values):.2f}"
            )
        axes.set(title=f"d = {dim}", xlabel="n", ylabel="distance between two samples")
        axes.legend(
            title="fitted slope",
            fontsize=8,
            loc="upper center",
            bbox_to_anchor=(0.5, -0.15),
            ncols=3,
        )
        print(
            f"| {dim} | {-1 / dim:.2f} | {' | '.join(f'{slope(SIZES, c):.2f}' for c in curves)} |"
        )
    figure.savefig(path, dpi=100)


def theorems(path, dim=2, n=100):
    figure = Figure((13, 4), layout="constrained")
    falling, stable, concentrated = figure.subplots(1, 3)
    sigmas = np.array([0, *np.geomspace(0.003, 1, 16)])
    values, _, lows, highs = np.array(measure_curve(*torch.rand(2, n, dim), sigmas)).T
    falling.semilogx(sigmas[1:], values[1:], label="estimate")
    falling.fill_between(sigmas[1:], lows[1:], highs[1:], alpha=0.3, label="bracket")
    falling.axhline(values[0], color="black", linestyle="--", label="W1")
    falling.set(title="It falls continuously from W1", xlabel="σ")

    stable.loglog(sigmas[2:], (values[0] - values[2:]).clip(1e-5), label="W1 less the distance")
    stable.loglog(sigmas[2:], 2 * dim * sigmas[2:], "k--", label="bound: 2 d σ")
    stable.set(title="But not too fast", xlabel="σ")

    law = torch.rand(2000, dim).expand(500, -1, -1)
    errors = smooth_wasserstein(
        torch.rand(500, n, dim), law, 0.1, batched=True, reduction="none"
    ).numpy()
    levels = np.linspace(0.01, 0.99, 50)
    bounds = [
        stats.concentration_bound(n, math.sqrt(dim), confidence_level=level) for level in levels
    ]
    concentrated.loglog(
        np.quantile(abs(errors - errors.mean()), levels), 1 - levels, label="measured"
    )
    concentrated.loglog(bounds, 1 - levels, "k--", label="bound")
    concentrated.set(title="It concentrates", xlabel="t", ylabel="chance of being t from its mean")
    for axes in figure.axes:
        axes.legend()
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--repeats", type=int, default=16)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    rates(args.out / "rates.png", args.repeats)
    theorems(args.out / "theorems.png")


if __name__ == "__main__":
    main()
