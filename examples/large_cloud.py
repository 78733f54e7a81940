"""Fit an affine map between two scans of a 3-D surface, of 200,000 points each."""

import argparse

import torch
from matplotlib.figure import Figure
from tqdm import trange

from smooth_ot import SmoothWassersteinLoss

MATRIX = torch.tensor([[1.2, 0.3, 0.0], [-0.2, 0.8, 0.3], [0.1, -0.3, 1.0]])
OFFSET = torch.tensor([0.8, -0.3, 0.4])


def scan(size):
    """A horn: three quarters of a ring whose tube widens."""
    along, around = torch.rand(2, size) * torch.tensor([[1.5], [2.0]]) * torch.pi
    tube = 0.1 + along / 12
    radius = 1 + tube * around.cos()
    return torch.stack([radius * along.cos(), radius * along.sin(), tube * around.sin()], 1)


def main(steps, output, points=200_000):
    torch.manual_seed(0)
    source, target = scan(points), scan(points) @ MATRIX.T + OFFSET
    matrix, offset = torch.eye(3, requires_grad=True), torch.zeros(3, requires_grad=True)
    optimiser = torch.optim.Adam([matrix, offset], 0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    criterion = SmoothWassersteinLoss(0.15)
    for _ in trange(steps):
        optimiser.zero_grad()
        criterion(source @ matrix.T + offset, target).backward()
        optimiser.step()
        schedule.step()

    error, figure = (matrix - MATRIX).abs().max().item(), Figure((8, 3.8), layout="constrained")
    clouds = {
        "Before": source,
        f"After: the matrix is off by {error:.3f}": source @ matrix.T + offset,
    }
    for axes, title in zip(
        figure.subplots(1, 2, subplot_kw={"projection": "3d"}), clouds, strict=True
    ):
        axes.scatter(*target[:4000].T, s=1, color="darkorange", label="target scan")
        axes.scatter(*clouds[title][:4000].detach().T, s=1, label="moving scan")
        axes.set(title=title, xticks=[], yticks=[], zticks=[], aspect="equal")
        axes.view_init(elev=55)
    figure.legend(handles=axes.collections, loc="lower center", markerscale=5)
    figure.savefig(output, dpi=90)
    return error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--output", default="large_cloud.png")
    main(**vars(parser.parse_args()))
