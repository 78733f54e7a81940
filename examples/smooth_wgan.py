"""Train a smooth WGAN: a critic network raises the dual loss, and a generator lowers it."""

import argparse

import torch
from matplotlib.figure import Figure
from sklearn.datasets import make_moons
from torch import nn
from tqdm import trange

from smooth_ot import dual_loss, measure

SIGMA, BATCH, LATENT, CRITIC_STEPS, PENALTY = 0.05, 256, 4, 3, 1.0


def network(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


def excess_slope(critic, fake, real):
    """A penalty that keeps the critic about 1-Lipschitz, where the noisy mass moves."""
    between = fake.lerp(real, torch.rand(BATCH, 1)) + SIGMA * torch.randn_like(real)
    (slopes,) = torch.autograd.grad(
        critic(between.requires_grad_()).sum(), between, create_graph=True
    )
    return (slopes.norm(dim=1) - 1).relu().square().mean()


def main(steps, output):
    torch.manual_seed(0)
    data = torch.tensor(make_moons(5000, noise=0.05, random_state=0)[0], dtype=torch.float32)
    generator, critic = network(LATENT, 2), network(2, 1)
    for_generator = torch.optim.Adam(generator.parameters(), 1e-3, (0.5, 0.9))
    for_critic = torch.optim.Adam(critic.parameters(), 3e-3, (0.5, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(for_generator, steps)
    for _ in trange(steps):
        for _ in range(CRITIC_STEPS):
            fake, real = (
                generator(torch.randn(BATCH, LATENT)).detach(),
                data[torch.randint(len(data), (BATCH,))],
            )
            for_critic.zero_grad()
            (
                PENALTY * excess_slope(critic, fake, real) - dual_loss(critic, fake, real, SIGMA)
            ).backward()
            for_critic.step()
        for_generator.zero_grad()
        dual_loss(critic, generator(torch.randn(BATCH, LATENT)), real, SIGMA).backward()
        for_generator.step()
        schedule.step()

    fake = generator(torch.randn(2000, LATENT)).detach()
    distance, figure = measure(fake, data, SIGMA).value, Figure((6, 4), layout="constrained")
    axes = figure.subplots()
    axes.scatter(*data.T, s=2, color="silver", label="data")
    axes.scatter(*fake.T, s=2, label="generated")
    axes.legend(markerscale=4)
    axes.set(title=f"Smooth W1 to the data: {distance:.3f}", aspect="equal")
    figure.savefig(output, dpi=90)
    return distance


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--output", default="smooth_wgan.png")
    main(**vars(parser.parse_args()))
