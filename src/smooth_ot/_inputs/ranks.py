"""Join the ranks' shards into whole clouds, the same on every rank."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._backends.sharded import all_gather
from .._estimators.common import Clouds
from .shapes import Inputs, as_shards, as_sigma, in_place, refuse_empty


def gather_clouds(inputs: Inputs, sigma: float | Tensor, group: dist.ProcessGroup) -> Clouds:
    """Ranks that disagree would hang in the solver, so all of them raise here instead."""
    shards = as_shards(inputs, in_place(inputs))
    x, y, sigma = shards.x, shards.y, as_sigma(sigma, shards.x)
    wanted = [torch.is_grad_enabled() and tensor.requires_grad for tensor in (*shards, sigma)]
    checked = {
        "the number of clouds": len(x),
        "the size of a point": x.shape[2],
        "the dtype": x.dtype.itemsize,
        "which inputs require grad": sum(flag << bit for bit, flag in enumerate(wanted)),
        "which weights are given": (inputs.x_weights is None) + 2 * (inputs.y_weights is None),
        "sigma": float(sigma.detach().sum().nan_to_num(-1)),
    }
    own = torch.tensor(
        [x.shape[1], y.shape[1], *checked.values()], dtype=torch.float64, device=x.device
    )
    x_sizes, y_sizes, *reports = torch.stack(all_gather(own, group), 1).tolist()
    for name, values in zip(checked, reports, strict=True):
        if len(set(values)) > 1:
            raise ValueError(f"The ranks of process_group differ in {name}. Make it the same.")
    sizes = (x_sizes, y_sizes, x_sizes, y_sizes)
    x, y, a, b = refuse_empty(Clouds(*map(_Gather.apply, shards, sizes, [group] * 4)))
    # Weights that were not given are equal in each shard, and must be so in the whole cloud.
    a = a.sign() / a.sign().sum(1, True) if inputs.x_weights is None else a
    b = b.sign() / b.sign().sum(1, True) if inputs.y_weights is None else b
    return Clouds(x, y, a, b)


def from_first_rank(values: Tensor, device: torch.device, group: dist.ProcessGroup) -> Tensor:
    values = values.to(device)  # NCCL takes no CPU tensors
    dist.broadcast(values, group=group, group_src=0)
    return values


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, sizes: list[float], group: dist.ProcessGroup) -> Tensor:
        ctx.start, ctx.size, ctx.ranks = int(sum(sizes[: group.rank()])), shard.shape[1], len(sizes)
        padded = torch.nn.functional.pad(
            shard, (0, 0) * (shard.ndim - 2) + (0, int(max(sizes)) - ctx.size)
        )
        parts = zip(all_gather(padded, group), sizes, strict=True)
        return torch.cat([part[:, : int(size)] for part, size in parts], 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        # DistributedDataParallel averages the ranks' gradients, and the shards' must add up.
        return ctx.ranks * gradient.narrow(1, ctx.start, ctx.size), None, None
