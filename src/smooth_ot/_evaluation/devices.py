"""Where a call runs, and on which back end."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._backends import PAIRS, keops_or_torch_pairs, load_triton, triton_pairs
from .._backends.protocol import Backend
from .._backends.remote import RemotePairs
from .._backends.sharded import ShardedPairs
from .._errors import BackendError
from .._estimators.common import Clouds
from .._inputs import Cleaned, clean
from .._tensors import send
from .options import Options
from .self_test import compare_triton_with_torch

CPU = torch.device("cpu")


@contextmanager
def prepared(clouds: Clouds, sigma: Tensor, options: Options) -> Iterator[tuple[Cleaned, Backend]]:
    """Set up any call: move the clouds to where the solver runs, and clean them there."""
    device, backend = select(options.own_backend, clouds.x.device, options.process_group)
    if device != clouds.x.device:
        clouds, sigma = Clouds(*(send(part, device) for part in clouds)), send(sigma, device)
    with without_autocast(device), without_autocast(CPU):
        yield clean(clouds, sigma, options.reach is None, backend.triton), backend


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Entering an autocast block is slow, even to turn off what is not on."""
    on = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if on else nullcontext()


def select(
    name: str, device: torch.device, group: dist.ProcessGroup | None = None
) -> tuple[torch.device, Backend]:
    """Return the solver's device and the back end, for inputs on `device`."""
    on_host = device.type == "cpu" or name == "numba"
    if name == "triton":
        load_triton().check(device)
    triton = name == "triton" or (not on_host and _trusts_triton(device))
    automatic = triton_pairs if triton else PAIRS["numba"] if on_host else keops_or_torch_pairs
    pairs = PAIRS.get(name, automatic)
    if group is not None:
        if name == "numba" and device.type != "cpu":
            raise ValueError('backend="numba" shares only CPU tensors. Use backend="auto".')
        pairs = partial(ShardedPairs, pairs, group)
    if triton or on_host:
        return device if triton else CPU, Backend(pairs, triton)
    return CPU, Backend(partial(RemotePairs, pairs, device), False)


@cache
def _trusts_triton(device: torch.device) -> bool:
    try:
        load_triton().check(device)
        compare_triton_with_torch(device)
    except torch.OutOfMemoryError:  # that says nothing of Triton, so ask again next time
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, BackendError) else f"It failed with {error!r}."
        warnings.warn(
            f"smooth_ot does not use Triton on {device}, so its solver steps on the host, which "
            f"is slower. {cause}",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True
