"""Count what a training step asks of a GPU, on a simulated one. It needs Triton, but no GPU."""

import os
from functools import partial

os.environ["TRITON_INTERPRET"] = "1"

import torch

from smooth_ot import sinkhorn_divergence, smooth_wasserstein
from tests.simulated_device import DEVICE, SimulatedDevice

POINTS = 32  # up to a thousand points, the counts hardly depend on their number


def steps():
    """Yield each step's name, its loss, its dimension, and how far y is from a copy of x."""
    loss = partial(smooth_wasserstein, sigma=0.3, backend="triton")
    yield "The line", loss, 1, None
    yield "The grid, in 2-D", loss, 2, None
    yield "Flux with long segments, in 64-D", partial(loss, sigma=0.1), 64, None
    yield "Flux with particles, in 64-D", partial(loss, sigma=0.4), 64, None
    yield (
        "The same with `split` and `reach`",
        partial(loss, sigma=0.4, split=True, reach=3.0),
        64,
        None,
    )
    yield "Flux's wide route, in 8-D", loss, 8, 0.03
    yield "The same with `split`", partial(loss, sigma=1.0, split=True), 8, None
    weights = torch.ones(POINTS).to(DEVICE).requires_grad_()
    yield (
        "Flux with gradients in the weights",
        partial(loss, sigma=0.4, x_weights=weights),
        64,
        None,
    )
    yield (
        "`sinkhorn_divergence`",
        partial(sinkhorn_divergence, blur=0.1, backend="triton"),
        64,
        None,
    )


def main():
    torch.manual_seed(0)
    print("| Step | Launches | Waits |\n|---|---:|---:|")
    with SimulatedDevice() as gpu:
        for name, loss, dim, jitter in steps():
            x, y = torch.rand(2, POINTS, dim)
            y = y if jitter is None else x + jitter * torch.randn_like(x)
            x, y = x.to(DEVICE).requires_grad_(), y.to(DEVICE)
            gpu.reset()
            torch.autograd.grad(loss(x, y), x)
            print(f"| {name} | {gpu.launches} | {gpu.waits} |", flush=True)


if __name__ == "__main__":
    main()
