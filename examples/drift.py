"""Watch a stream of embeddings for drift: test each window against a reference sample."""

import argparse

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA

from smooth_ot import stats

WINDOW, WINDOWS, FIRST_DRIFTED, LEVEL = 120, 10, 5, 0.01


def main(steps, output):
    images = np.random.default_rng(0).permutation(load_digits().images / 16)
    training, reference, stream = np.split(images, [300, 550])
    encoder = PCA(16).fit(training.reshape(-1, 64))  # stands for any model's embedding
    reference = encoder.transform(reference.reshape(-1, 64))

    results = []
    for index, window in enumerate(np.split(stream[: WINDOW * WINDOWS], WINDOWS)):
        smear = 0.12 * max(0, index + 1 - FIRST_DRIFTED)  # the scanner starts to slip
        window = (1 - smear) * window + smear * np.roll(window, 1, axis=2)
        embedded = encoder.transform(window.reshape(-1, 64))
        results.append(stats.two_sample_test(embedded, reference, n_resamples=steps, rng=index))

    pvalues, figure = [result.pvalue for result in results], Figure((6, 4), layout="constrained")
    axes = figure.subplots()
    axes.semilogy(pvalues, "o-")
    for index, result in enumerate(results):
        if result.pvalue <= LEVEL:  # which view of the data raised the alarm
            axes.annotate(result.view, (index, 1.3 * LEVEL), ha="center", rotation=90)
    axes.axhline(LEVEL, color="black", linestyle="--", label="alarm")
    axes.axvspan(FIRST_DRIFTED - 0.5, WINDOWS - 0.5, alpha=0.1, color="red", label="growing drift")
    axes.set(xlabel="window", ylabel="p-value")
    axes.legend()
    figure.savefig(output, dpi=90)
    return pvalues


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=399, help="permutations for each window")
    parser.add_argument("--output", default="drift.png")
    main(**vars(parser.parse_args()))
