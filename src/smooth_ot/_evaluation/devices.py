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

from .._backends import PAIRS, keops_or_torch_pairs, load_triton
from .._backends.cpu import segment_mean
from .._backends.protocol import Backend
from .._backends.remote import RemotePairs
from .._backends.sharded import sharded
from .._errors import BackendError
from .._estimators.common import DEFAULT_TOL, Clouds, Request, Wanted
from .._inputs import Cleaned, Scope, clean
from .._tensors import send
from .options import Options
from .self_test import compare_triton_with_torch

CPU = torch.device("cpu")


@contextmanager
def prepared(
    clouds: Clouds, sigma: Tensor, options: Options, points: bool = True
) -> Iterator[tuple[Cleaned, Request]]:
    """Set up any call: move the clouds to where the solver runs, and clean them there.

    The request asks for no gradient, and its seeds are still to be set. Without `points`, the
    clouds are a matrix of costs and its transpose.
    """
    device, backend = select(options.own_backend, clouds.x.device, options.process_group)
    if device != clouds.x.device:
        clouds, sigma = Clouds(*(send(part, device) for part in clouds)), send(sigma, device)
    with without_autocast(device), without_autocast(CPU):
        longer_reach = float(max(options.reach or 0, options.y_reach or 0))
        scope = Scope(float(options.blur or 0), longer_reach, points)
        cleaned, p = clean(clouds, sigma, scope, backend.triton), options.p
        blur, reach, y_reach = (
            None if length is None else cleaned.in_units(float(length) ** p, p)
            for length in (options.blur, options.reach, options.y_reach)
        )
        sigma, tol = cleaned.in_units(sigma), options.tol or DEFAULT_TOL
        settings = options.noise, int(options.draws), tol, blur, reach, y_reach, int(p)
        yield cleaned, Request(sigma, backend, Wanted(), sigma, *settings)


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
    if triton:
        backend = Backend(PAIRS.get(name, PAIRS["triton"]), True)
    elif on_host and name in ("auto", "numba"):
        backend = Backend(PAIRS["numba"], False, segment_mean)
    else:
        backend = Backend(PAIRS.get(name, keops_or_torch_pairs), False)
    if group is not None:
        if name == "numba" and device.type != "cpu":
            raise ValueError('backend="numba" shares only CPU tensors. Use backend="auto".')
        backend = sharded(backend, group)
    if not (triton or on_host):
        backend = Backend(partial(RemotePairs, backend.pairs, device), False)
    return device if triton else CPU, backend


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
