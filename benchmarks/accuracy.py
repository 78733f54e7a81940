"""Errors against true values and gradients, for both estimators and for the obvious recipe."""

from functools import partial

import numpy as np
import torch

from smooth_ot import smooth_wasserstein
from tests import cases

from . import recipes

samples = partial(smooth_wasserstein, estimator="samples")
COLUMNS = {
    "flux, d = 2": (smooth_wasserstein, 2),
    "flux, d = 256": (smooth_wasserstein, 256),
    "samples, d = 2": (samples, 2),
    "samples, d = 256": (samples, 256),
    "recipe, d = 2": (recipes.noisy, 2),
    "recipe, d = 256": (recipes.noisy, 256),
}


def print_row(name, errors, sign="+"):
    cells = (f"{value:{sign},.1%} / {gradient:.2f}" for value, gradient in errors)
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main():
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


if __name__ == "__main__":
    main()
