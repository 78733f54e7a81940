"""Recover a thin ellipse from measurements whose Gaussian noise has a known size.

The model gets the same noise before it is compared with the data. Without that, the ellipse would
grow to explain the noise.
"""

import argparse

import torch
from matplotlib.figure import Figure
from tqdm import trange

from smooth_ot import SmoothWassersteinLoss

AXES, NOISE, POINTS = torch.tensor([1.0, 0.4]), 0.3, 5000


def ellipse(axes):
    angles = 2 * torch.pi * torch.rand(POINTS)
    return axes * torch.stack([angles.cos(), angles.sin()], 1)


def fit(data, noise, steps):
    axes, criterion = torch.full((2,), 0.7, requires_grad=True), SmoothWassersteinLoss(0.15)
    optimiser = torch.optim.Adam([axes], 0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in trange(steps):
        optimiser.zero_grad()
        criterion(ellipse(axes) + noise * torch.randn(POINTS, 2), data).backward()
        optimiser.step()
        schedule.step()
    return axes.detach()


def main(steps, output):
    torch.manual_seed(0)
    data = ellipse(AXES) + NOISE * torch.randn(POINTS, 2)
    fits = {"with the noise": fit(data, NOISE, steps), "ignoring it": fit(data, 0, steps)}

    figure, angles = Figure((6.5, 4.5), layout="constrained"), torch.linspace(0, 2 * torch.pi, 200)
    panel = figure.subplots()
    panel.scatter(*data.T, s=1, color="silver", label="measurements")
    for label, axes in fits.items():
        panel.plot(axes[0] * angles.cos(), axes[1] * angles.sin(), label=f"fitted {label}")
    panel.plot(AXES[0] * angles.cos(), AXES[1] * angles.sin(), "k:", label="true")
    panel.set(title="An ellipse fitted to noisy measurements", aspect="equal")
    panel.legend(markerscale=4)
    figure.savefig(output, dpi=90)
    return (fits["with the noise"] - AXES).abs().max().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--output", default="known_noise.png")
    main(**vars(parser.parse_args()))
