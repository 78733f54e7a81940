"""Carry labelled points to a shifted domain that has no labels, and classify there."""

import argparse

from matplotlib.figure import Figure
from sklearn.datasets import make_moons
from sklearn.neighbors import KNeighborsClassifier

from smooth_ot import sinkhorn


def main(output):
    source, labels = make_moons(500, noise=0.08, random_state=0)
    target, hidden_labels = make_moons(500, noise=0.08, random_state=1)
    target += [3.0, 1.0]
    moved = sinkhorn(source, target, blur=0.05, p=2).transform(source).numpy()
    predicted = KNeighborsClassifier().fit(moved, labels).predict(target)
    accuracy = (predicted == hidden_labels).mean()

    figure = Figure((7, 3.6), layout="constrained")
    axes = figure.subplots()
    for start, end in zip(source[:40], moved, strict=False):
        axes.plot(*zip(start, end, strict=True), color="silver", linewidth=0.6, zorder=0)
    axes.scatter(*source.T, c=labels, s=6, cmap="coolwarm")
    axes.scatter(*target.T, c=predicted, s=6, cmap="coolwarm")
    axes.text(-1.2, 1.8, "left: given labels")
    axes.text(3.2, -0.6, "right: predicted labels")
    axes.set(title=f"{accuracy:.1%} of the shifted points get the right label", aspect="equal")
    figure.savefig(output, dpi=90)
    return accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="adaptation.png")
    main(**vars(parser.parse_args()))
