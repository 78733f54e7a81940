"""One rank of test_distributed.py: python -m tests.ranks RANK SIZE FOLDER."""

import sys
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

# torch would import this later, and it would then keep the group alive, which can abort at exit.
import torch.distributed.nn
from torch import nn

from smooth_ot import sinkhorn_divergence, smooth_wasserstein

from .helpers import LargestTensor, clouds, seeded

LOSSES = {
    "auto": partial(smooth_wasserstein),
    "flux": partial(smooth_wasserstein, estimator="flux"),
    "samples": partial(smooth_wasserstein, estimator="samples"),
    "split, reach": partial(smooth_wasserstein, split=True, reach=1.0),
    "keops": partial(smooth_wasserstein, estimator="flux", reach=3.0, backend="keops"),
    "divergence": lambda x, y, sigma, **options: sinkhorn_divergence(x, y, 0.1, **options) * sigma,
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.sigma = nn.Linear(2, 2), nn.Parameter(torch.tensor(0.3))

    def forward(self, z):
        return self.linear(z), self.sigma.clone()


def shard(points, group, cuts):
    if group is None:
        return points
    return points.tensor_split(cuts[: group.size() - 1])[group.rank()]


def measure(group):
    """Return the results for the whole batch, or for this rank's part of it."""
    torch.manual_seed(0)
    z, real = clouds(41, 30)
    weights = torch.rand(30)
    z, real, weights = (
        shard(z, group, [9, 30]),
        shard(real, group, [20, 20]),
        shard(weights, group, [20, 20]),
    )
    results = {}
    for name, loss in LOSSES.items():
        model = seeded(Model)
        wrapped = model if group is None else nn.parallel.DistributedDataParallel(model)
        fake, sigma = wrapped(z)
        torch.manual_seed(0 if group is None else group.rank())
        value = loss(fake, real, sigma, y_weights=weights, process_group=group)
        value.backward()
        results[name] = value.detach(), torch.cat([p.grad.flatten() for p in model.parameters()])

    x, y = (shard(cloud, group, [10, 20]) for cloud in seeded(clouds, 1200, 1200, 8))
    with LargestTensor() as largest:
        smooth_wasserstein(x.requires_grad_(), y, 0.1, backend="torch", process_group=group)
    results["largest"] = largest.entries

    # One point in all, so that most ranks have no row to work on.
    x, y = shard(torch.zeros(1, 2), group, [0, 0]), shard(torch.ones(1, 2), group, [1, 1])
    compiled = torch.compile(partial(smooth_wasserstein, process_group=group), backend="eager")
    results["one point"] = compiled(x, y, 0.3)
    return results


def disagreement(group):
    try:
        smooth_wasserstein(*clouds(dim=2 + group.rank()), 0.3, process_group=group)
    except ValueError as error:
        return str(error)


if __name__ == "__main__":
    rank, size, folder = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=240), size, rank)
    results = measure(dist.group.WORLD) | {"disagreement": disagreement(dist.group.WORLD)}
    torch.save(results, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
