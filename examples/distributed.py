"""One loss over the batches of all ranks. Start it with:

torchrun --standalone --nproc-per-node 2 examples/distributed.py --output distributed.png
"""

import argparse
import os

import torch
import torch.distributed as dist

# torch would import this later, and it would then keep the group alive, which can abort at exit.
import torch.distributed.nn
from torch import nn

from smooth_ot import SmoothWassersteinLoss

STEPS, BATCH_PER_RANK = 100, 64


def train(device, output):
    torch.manual_seed(dist.get_rank())  # each rank draws its own points

    generator = nn.parallel.DistributedDataParallel(nn.Linear(2, 2).to(device))
    criterion = SmoothWassersteinLoss(0.1, process_group=dist.group.WORLD).to(device)
    optimiser = torch.optim.Adam(generator.parameters(), lr=0.05)
    for _ in range(STEPS):
        z, noise = torch.randn(2, BATCH_PER_RANK, 2, device=device)
        loss = criterion(generator(z), 2 + 0.5 * noise)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    if dist.get_rank() == 0:
        print(
            f"loss {loss.item():.2f}, mean {generator.module.bias.mean().item():.1f} (target 2.0)"
        )
        if output:
            z, noise = torch.randn(2, 1000, 2, device=device)
            draw(z.cpu(), generator.module(z).detach().cpu(), 2 + 0.5 * noise.cpu(), output)


def draw(latent, generated, data, output):
    from matplotlib.figure import Figure  # only the rank that draws needs it

    figure = Figure((5, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.scatter(*latent.T, s=2, color="silver", label="the generator's input")
    axes.scatter(*data.T, s=2, color="darkorange", label="data")
    axes.scatter(*generated.T, s=2, label="generated")
    axes.set(title=f"A linear generator, trained on {dist.get_world_size()} ranks", aspect="equal")
    axes.legend(markerscale=4)
    figure.savefig(output, dpi=90)


def main(output):
    on_cuda = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_cuda else "cpu")
    dist.init_process_group("nccl" if on_cuda else "gloo", device_id=device if on_cuda else None)
    # In a function, so that nothing holds on to the group when it is destroyed.
    train(device, output)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", help="where to save a picture, if one is wanted")
    main(**vars(parser.parse_args()))
