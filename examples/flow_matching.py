"""Learn a flow from noise to two moons. Pairs from the plan make its paths nearly straight."""

import argparse

import torch
from matplotlib.figure import Figure
from sklearn.datasets import make_moons
from torch import nn
from tqdm import trange

from smooth_ot import sinkhorn, smooth_wasserstein

BATCH, EULER_STEPS = 256, 8


def main(steps, output):
    torch.manual_seed(0)
    data = 2 * torch.tensor(make_moons(5000, noise=0.05, random_state=0)[0]).float() - 1
    layers = nn.Linear(3, 128), nn.SiLU(), nn.Linear(128, 128), nn.SiLU(), nn.Linear(128, 2)
    velocity = nn.Sequential(*layers)
    optimiser = torch.optim.Adam(velocity.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in trange(steps):
        noise, real = torch.randn(BATCH, 2), data[torch.randint(len(data), (BATCH,))]
        i, j = sinkhorn(noise, real, blur=0.2, p=2).sample_pairs(BATCH)
        start, end, time = noise[i], real[j], torch.rand(BATCH, 1)
        predicted = velocity(torch.cat([start.lerp(end, time), time], 1))
        optimiser.zero_grad()
        (predicted - (end - start)).square().mean().backward()
        optimiser.step()
        schedule.step()

    path = [torch.randn(2000, 2)]
    with torch.no_grad():
        for step in range(EULER_STEPS):
            time = torch.full((2000, 1), (step + 0.5) / EULER_STEPS)
            path.append(path[-1] + velocity(torch.cat([path[-1], time], 1)) / EULER_STEPS)
    figure = Figure((6, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(*torch.stack(path)[:, :150].unbind(2), color="silver", linewidth=0.6, zorder=0)
    axes.scatter(*path[0][:150].T, s=6, color="gray", label="noise, where a path starts")
    axes.scatter(*path[-1].T, s=2, label="generated")
    axes.legend(markerscale=3)
    axes.set(title=f"Samples after {EULER_STEPS} Euler steps, and some paths", aspect="equal")
    figure.savefig(output, dpi=90)
    return smooth_wasserstein(path[-1], data, 0.1).item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--output", default="flow_matching.png")
    main(**vars(parser.parse_args()))
