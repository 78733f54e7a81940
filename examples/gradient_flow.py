"""Move a blob of points onto two moons by gradient descent, while sigma shrinks."""

import argparse

import torch
from matplotlib.figure import Figure
from sklearn.datasets import make_moons

from smooth_ot import SmoothWassersteinLoss

POINTS, SNAPSHOTS = 1000, 5


def main(steps, output):
    torch.manual_seed(0)
    target = torch.tensor(make_moons(POINTS, noise=0.04, random_state=0)[0], dtype=torch.float32)
    points = (0.2 * torch.randn(POINTS, 2) + torch.tensor([-1.0, 1.5])).requires_grad_()
    criterion, figure = SmoothWassersteinLoss(1.0), Figure((12, 2.4), layout="constrained")
    shown = dict(
        zip(
            (steps * index**2 // 16 for index in range(SNAPSHOTS)),
            figure.subplots(1, SNAPSHOTS, sharex=True, sharey=True),
            strict=True,
        )
    )
    for step in range(steps + 1):
        criterion.sigma = 0.3 * 0.05 ** (step / steps)
        loss = criterion(points, target)
        if step in shown:
            shown[step].scatter(*target.T, s=2, color="silver", label="target")
            shown[step].scatter(*points.detach().T, s=2, label="moving points")
            shown[step].set(title=f"step {step}: loss {loss.item():.3f}", aspect="equal")
        # No gradient is longer than the point's weight, 1 / POINTS, so none moves over 0.3 sigma.
        (gradient,) = torch.autograd.grad(loss, points)
        with torch.no_grad():
            points -= 0.3 * criterion.sigma * POINTS * gradient
    shown[steps].legend(markerscale=3)
    figure.savefig(output, dpi=90)
    return loss.item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--output", default="gradient_flow.png")
    main(**vars(parser.parse_args()))
