"""Train a small generator on scikit-learn's digits, and draw its samples and its loss curve."""

import argparse

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn
from tqdm import trange

from smooth_ot import SmoothWassersteinLoss, suggest_sigma

LATENT, HIDDEN = 16, 256


def train(digits, steps, batch, backend):
    generator = nn.Sequential(
        nn.Linear(LATENT, HIDDEN),
        nn.LeakyReLU(0.2),
        nn.Linear(HIDDEN, HIDDEN),
        nn.LeakyReLU(0.2),
        nn.Linear(HIDDEN, digits.shape[1]),
        nn.Sigmoid(),
    ).to(digits.device)
    criterion = SmoothWassersteinLoss(suggest_sigma(digits), split=True, backend=backend)
    criterion.to(digits.device)
    optimiser = torch.optim.Adam(generator.parameters(), lr=4e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)

    losses = []
    for _ in trange(steps, desc="training"):
        real = digits[torch.randint(len(digits), (batch,), device=digits.device)]
        loss = criterion(generator(torch.randn(batch, LATENT, device=digits.device)), real)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        losses.append(loss.detach())  # reading it in each step would make a GPU wait
    return generator, torch.stack(losses).tolist()


def draw(real, generated, losses, path):
    figure = Figure(figsize=(10, 3.5), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    for axes, images, title in ((left, real, "Real"), (middle, generated, "Generated")):
        tiles = nn.functional.pad(images.view(8, 8, 8, 8), (1, 1, 1, 1))
        axes.imshow(tiles.transpose(1, 2).reshape(80, 80).cpu(), cmap="gray_r", vmin=0, vmax=1)
        axes.set(title=title)
        axes.set_axis_off()
    right.plot(losses, linewidth=0.6)
    right.set(title="Training loss, with split=True", xlabel="step", ylabel="smooth W1")
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2500)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--backend", default="auto", help="or triton, keops, torch or numba")
    parser.add_argument("--output", default="digits.png")
    args = parser.parse_args()

    torch.manual_seed(0)
    digits = torch.tensor(load_digits().data / 16, dtype=torch.float32, device=args.device)
    generator, losses = train(digits, args.steps, args.batch, args.backend)
    with torch.no_grad():
        generated = generator(torch.randn(64, LATENT, device=args.device))
    draw(digits[torch.randperm(len(digits))[:64]], generated, losses, args.output)
    print(f"The loss went from {losses[0]:.4f} to {losses[-1]:.4f}. Wrote {args.output}")


if __name__ == "__main__":
    main()
