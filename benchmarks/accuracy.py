"""Errors against true values and gradients, for two estimators and for the baseline."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from smooth_ot import smooth_wasserstein
from tests import cases

from . import recipes

samples = partial(smooth_wasserstein, estimator="samples")
PLOTTED_DIMS = 2, 8, 32, 256
COLUMNS = {
    "default, d = 2": (smooth_wasserstein, 2),
    "default, d = 256": (smooth_wasserstein, 256),
    "samples, d = 2": (samples, 2),
    "samples, d = 256": (samples, 256),
    "baseline, d = 2": (recipes.noisy, 2),
    "baseline, d = 256": (recipes.noisy, 256),
}


def print_row(name, errors, sign="+"):
    cells = (f"{value:{sign},.1%} / {gradient:.2f}" for value, gradient in errors)
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def plot(path):
    figure = Figure((5, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, loss in (
        ("add noise, call geomloss", recipes.noisy),
        ("smooth_ot", smooth_wasserstein),
    ):
        errors = [
            [abs(cases.errors(cases.load(case), loss, dim)[0]) for case in cases.ORDINARY]
            for dim in PLOTTED_DIMS
        ]
        lower, median, worst = 100 * np.quantile(errors, [0.25, 0.5, 1], axis=1)
        axes.loglog(PLOTTED_DIMS, median, "o-", label=name)
        axes.fill_between(PLOTTED_DIMS, lower, worst, alpha=0.2)
    axes.set(
        xlabel="dimension",
        ylabel="error of the value, %",
        title="Median, and lower quartile to worst",
    )
    axes.legend()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results"))
    out = parser.parse_args().out
    out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    print("Each cell: the value's relative error / the gradient's error\n")
    print(f"| Case | {' | '.join(COLUMNS)} |\n|---|{'---:|' * len(COLUMNS)}")
    for group in (cases.ORDINARY, cases.FULL_RANK, cases.ROTATIONAL):
        rows = [
            [cases.errors(cases.load(name), *column) for column in COLUMNS.values()]
            for name in group
        ]
        for name, row in zip(group, rows, strict=True):
            print_row(name, row)
        if group is cases.ORDINARY:
            print_row("**median of the above**", np.median(np.abs(rows), 0), sign="")
    plot(out / "accuracy.png")


if __name__ == "__main__":
    main()
