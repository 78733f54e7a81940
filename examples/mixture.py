"""Minimum smooth distance estimation: fit a Gaussian mixture to fixed samples of growing size."""

import argparse

import numpy as np
import torch
from matplotlib.figure import Figure
from tqdm import tqdm

from smooth_ot import SmoothWassersteinLoss

MEANS = torch.tensor([[-2.0, 0.0], [2.0, -1.0], [0.5, 2.0]])
SPREADS = torch.tensor([[0.5], [0.8], [0.3]])
SIGMA, MODEL_POINTS = 0.5, 1500


def sample(means, spreads, size):
    """A third of the points come from each component."""
    return (means + spreads * torch.randn(size // 3, *means.shape)).flatten(0, 1)


def parameter_error(size, steps):
    data, criterion = sample(MEANS, SPREADS, size), SmoothWassersteinLoss(SIGMA)
    means, log_spreads = (MEANS / 4).requires_grad_(), torch.zeros(3, 1, requires_grad=True)
    optimiser = torch.optim.Adam([means, log_spreads], 0.15)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        optimiser.zero_grad()
        criterion(sample(means, log_spreads.exp(), MODEL_POINTS), data).backward()
        optimiser.step()
        schedule.step()
    return torch.cat([means - MEANS, log_spreads.exp() - SPREADS], 1).square().mean().sqrt().item()


def main(steps, output, sizes=(30, 120, 480, 1920), repeats=4):
    torch.manual_seed(0)
    errors = [
        np.mean([parameter_error(size, steps) for _ in range(repeats)]) for size in tqdm(sizes)
    ]
    slope = np.polyfit(np.log(sizes), np.log(errors), 1)[0]
    figure = Figure((5.5, 4), layout="constrained")
    axes = figure.subplots()
    axes.loglog(sizes, errors, "o-", label=f"measured: slope {slope:.2f}")
    axes.loglog(sizes, errors[0] * (np.array(sizes) / sizes[0]) ** -0.5, "k:", label="slope -1/2")
    axes.set(
        title="A mixture of three Gaussians, fitted to n points",
        xlabel="n",
        ylabel="root mean square error of the parameters",
    )
    axes.legend()
    figure.savefig(output, dpi=90)
    return slope


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--output", default="mixture.png")
    main(**vars(parser.parse_args()))
