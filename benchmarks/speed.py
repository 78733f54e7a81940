"""Forward plus backward, beside the obvious recipe: add noise, then call geomloss's defaults."""

import argparse
import itertools
import statistics
import time
from functools import partial

import torch

from smooth_ot import SmoothWassersteinLoss, suggest_sigma

from . import recipes


def make_clouds(kind, size, dim, device):
    x, y = torch.randn(2, size, dim, device=device)
    if kind == "near":
        return x, y
    if kind == "far":
        return x / 2 + 1, y
    centres = torch.randn(8, dim, device=device)
    return [centres[torch.randint(8, (size,))] + cloud / 10 for cloud in (x, y)]


def seconds(loss, x, y):
    start = time.perf_counter()
    (gradient,) = torch.autograd.grad(loss(x, y), x)
    gradient.sum().item()  # waits for the device
    return time.perf_counter() - start


def median_times(losses, x, y, budget):
    """Time the losses in turn, after one round that is not counted."""
    first = sum(seconds(loss, x, y) for loss in losses)
    rounds = max(3, min(30, int(budget / first)))
    times = [[seconds(loss, x, y) for loss in losses] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[64, 256, 1024, 4096])
    parser.add_argument("--dims", type=int, nargs="+", default=[2, 64, 784])
    parser.add_argument("--budget", type=float, default=1.0, help="seconds for each small cell")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    kinds = ["near", "far", "clustered"]

    torch.manual_seed(0)
    print(f"{device}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    print("Each cell: our milliseconds / the recipe's (speed-up)\n")
    print(f"| n | d | {' | '.join(kinds)} |\n|{'---:|' * (2 + len(kinds))}")
    ratios = []
    for size, dim in itertools.product(args.sizes, args.dims):
        cells = []
        for kind in kinds:
            x, y = make_clouds(kind, size, dim, device)
            sigma = suggest_sigma(y)
            losses = SmoothWassersteinLoss(sigma).to(device), partial(recipes.noisy, sigma=sigma)
            ours, theirs = median_times(losses, x.requires_grad_(), y, args.budget)
            ratios.append(theirs / ours)
            cells.append(f"{1e3 * ours:.1f} / {1e3 * theirs:.1f} ({ratios[-1]:.1f}x)")
        print(f"| {size} | {dim} | {' | '.join(cells)} |", flush=True)
    print(f"\nGeometric mean of the speed-ups: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
