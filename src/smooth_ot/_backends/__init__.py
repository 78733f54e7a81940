"""Pairwise reductions behind one small interface, and the choice among its implementations."""

from __future__ import annotations

from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from .keops_backend import KeOpsPairs
from .keops_runtime import works_on
from .protocol import Backend, Band, Kernel, Pairs, Segments
from .sharded import ShardedPairs, all_gather
from .torch_backend import TorchPairs, fits_cache

__all__ = [
    "BACKENDS",
    "Backend",
    "Band",
    "Kernel",
    "Pairs",
    "Segments",
    "all_gather",
    "rounds_products",
    "select",
]

# KeOps spends D operations on each pair, where torch has a matrix product.
KEOPS_MAX_DIM = 16


def choose(x: Tensor, y: Tensor) -> Backend:
    large = not fits_cache(x, y, torch.float32)
    if x.is_cuda and large and x.shape[-1] <= KEOPS_MAX_DIM and works_on(x.device):
        return KeOpsPairs
    return TorchPairs


def rounds_products(device: torch.device) -> bool:
    """Tell whether the program lets float32 matrix products run in TF32 or bfloat16."""
    library = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return library.matmul.fp32_precision not in ("ieee", "none")


BACKENDS: dict[str, Backend] = {
    "auto": lambda x, y: choose(x, y)(x, y),
    "torch": TorchPairs,
    "keops": KeOpsPairs,
}


def select(name: str, group: dist.ProcessGroup | None = None) -> Backend:
    return BACKENDS[name] if group is None else partial(ShardedPairs, BACKENDS[name], group)
