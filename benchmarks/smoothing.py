"""What sigma changes: the distance between two halves, a test's power, and a trained generator."""

import warnings
from functools import partial

import numpy as np
import torch

from smooth_ot import SmoothWassersteinLoss, smooth_wasserstein, stats, suggest_sigma

from . import training
from . import two_sample_tasks as tasks
from .inference import header, ours, rejections, row, run

FACTORS = 0, 1, 4, 16, 64


def distances(trials, rng):
    """Between two samples of one law, all of the distance is sampling error."""
    ball = "95% ball at the suggested σ", "At smoothing=0.5"
    header("Data", *(f"{factor}" for factor in FACTORS[1:]), "smoothing=0.5 is", *ball)
    sets = {
        "Digits, 64-D": tasks.table("digits")[0] / 16,
        "Photo patches, 192-D": tasks.patches("china.jpg"),
        "Sentences, 384-D": tasks.sentences("general"),
    }
    warnings.filterwarnings("ignore", "sigma=.* is too small")
    for name, data in sets.items():
        x, y = tasks.halves(rng, data, 200)
        pooled = np.concatenate([x, y])
        suggested, halving = suggest_sigma(pooled), suggest_sigma(pooled, smoothing=0.5)
        plain, *smooth = (float(smooth_wasserstein(x, y, f * suggested)) for f in FACTORS)
        radii = (
            stats.confidence_radius(x, s, n_resamples=99, rng=rng) for s in (suggested, halving)
        )
        cells = *(f"{value / plain:.0%}" for value in smooth), f"{halving / suggested:.1f}"
        row(name, *cells, *(f"{radius:.2f}" for radius in radii))


def power(trials, rng):
    header("Task", *(f"{factor}" for factor in FACTORS))
    for name in (
        "Gaussian, 8-D, shifted",
        "Sentences, on networks",
        "Digits, 0 and 1 appear",
        "Breast cancer table, malignant cases",
    ):
        suggested = suggest_sigma(tasks.TUNING[name](rng)[0])
        tests = [partial(ours, sigma=factor * suggested) for factor in FACTORS]
        row(name, *(f"{rate:.0%}" for rate in rejections(tasks.TUNING[name], tests, trials, rng)))


def generators(trials, rng):
    """The digits of `benchmarks.training`, with `split`, for 10 seconds and three seeds."""
    torch.manual_seed(0)
    data, held_out = training.digits_data()
    header("σ", "Fréchet distance (range)", "Variance kept", "Steps")
    sigmas = {
        "0": 0.0,
        "Suggested": suggest_sigma(data),
        "smoothing=0.5": suggest_sigma(data, smoothing=0.5),
    }
    for name, sigma in sigmas.items():
        loss = SmoothWassersteinLoss(sigma, split=True)
        training.train(loss, data, 256, 1)  # compiles
        runs = [training.run(loss, data, held_out, 256, 10, seed) for seed in range(3)]
        _, frechet, variance, steps = np.transpose(runs)
        spread = f"{frechet.mean():.2f} ({frechet.min():.2f} to {frechet.max():.2f})"
        row(name, spread, f"{variance.mean():.0%}", f"{steps.mean():.0f}")


if __name__ == "__main__":
    run(__doc__, distances, power, generators)
