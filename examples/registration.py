"""Find the rigid motion between two noisy scans of a shape, which share no point."""

import argparse

import torch
from matplotlib.figure import Figure
from tqdm import trange

from smooth_ot import SmoothWassersteinLoss

TURN, SHIFT = torch.tensor([0.3, -0.5, 0.4]), torch.tensor([0.5, 0.2, -0.3])
SCANNER_NOISE = 0.03


def scan(size):
    """A bent tube that widens toward one end."""
    along, around = torch.rand(2, size) * torch.tensor([[1.3], [2.0]]) * torch.pi
    tube = 0.08 + along / 14
    radius = 1 + tube * around.cos()
    surface = [radius * along.cos(), 0.7 * radius * along.sin(), tube * around.sin() + along / 4]
    return torch.stack(surface, 1) + SCANNER_NOISE * torch.randn(size, 3)


def rotation(turn):
    """The rotation about the axis `turn`, by its length in radians."""
    return torch.linalg.matrix_exp(torch.linalg.cross(torch.eye(3), turn.expand(3, 3)))


def main(steps, output, points=20_000):
    torch.manual_seed(0)
    source, target = scan(points), scan(points) @ rotation(TURN).T + SHIFT
    turn, shift = torch.zeros(3, requires_grad=True), torch.zeros(3, requires_grad=True)
    optimiser = torch.optim.Adam([turn, shift], 0.08)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    criterion = SmoothWassersteinLoss(0.3)
    for step in trange(steps):
        criterion.sigma = 0.3 / 3 ** (step / steps)  # coarse at first, and then the details
        optimiser.zero_grad()
        criterion(source @ rotation(turn).T + shift, target).backward()
        optimiser.step()
        schedule.step()

    found = rotation(turn).detach()
    degrees = ((found.T @ rotation(TURN)).trace() / 2 - 0.5).clamp(max=1).acos().rad2deg().item()
    clouds = {
        "Before": source,
        f"After: {degrees:.1f}° from the true rotation": source @ found.T + shift,
    }
    figure = Figure((8, 3.8), layout="constrained")
    panels = figure.subplots(1, 2, subplot_kw={"projection": "3d"})
    for axes, (title, cloud) in zip(panels, clouds.items(), strict=True):
        axes.scatter(*target[:4000].T, s=1, color="darkorange", label="target scan")
        axes.scatter(*cloud[:4000].detach().T, s=1, label="moving scan")
        axes.set(title=title, xticks=[], yticks=[], zticks=[], aspect="equal")
        axes.view_init(elev=55)
    figure.legend(handles=axes.collections, loc="lower center", markerscale=5)
    figure.savefig(output, dpi=90)
    return degrees


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--output", default="registration.png")
    main(**vars(parser.parse_args()))
