"""Loading KeOps and launching its reductions safely. Nothing is imported before first use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor

from .._errors import BackendError

Symbolic = Any  # pykeops has no type annotations

_compiled: set[tuple[object, ...]] = set()


@contextmanager
def _compiling() -> Iterator[None]:
    """Take turns at KeOps's cache, which has no lock of its own, and explain a failure."""
    try:
        default = f"~/.cache/keops{version('keopscore')}"
        folder = Path(os.environ.get("KEOPS_CACHE_FOLDER", default)).expanduser()
        with FileLock(folder / "smooth_ot.lock"):
            yield
    except Exception as error:
        raise BackendError(
            f"KeOps failed with {error!r}. It needs pykeops, g++, a writable and undamaged cache "
            "(set KEOPS_CACHE_FOLDER to a new folder) and, for CUDA tensors, the CUDA toolkit. "
            'backend="torch" needs none of them.'
        ) from error


@cache
def _lazy_tensor() -> Any:
    with _compiling():
        from pykeops.torch import LazyTensor
    return LazyTensor


def variable(values: Tensor, axis: int) -> Symbolic:
    """Index `values` (B, N, F) by i (axis 0) or by j (axis 1)."""
    values = values.contiguous()
    if len(values) == 1:  # any batch axis picks a slower KeOps kernel
        return _lazy_tensor()(values[0], axis=axis)
    return _lazy_tensor()(values.unsqueeze(2 - axis))


def reduce(formula: Symbolic, reduction: str, x: Tensor, other: Symbolic = None) -> Tensor:
    """Reduce `formula` over j, for each point of `x`."""
    # KeOps's own "auto" ignores the tensors' device.
    backend = "GPU_1D" if x.is_cuda else "CPU"
    if x.is_cuda:  # KeOps launches on the null stream, which does not wait for side streams
        torch.cuda.current_stream(x.device).synchronize()
    routine = formula.reduction(reduction, other, dim=formula.nbatchdims + 1, call=False)
    key = (routine.callfun.formula, x.dtype, backend, len(x) == 1)
    with nullcontext() if key in _compiled else _compiling():
        result: Tensor = routine(backend=backend)
    _compiled.add(key)
    return result.view(*x.shape[:2], -1)


@cache
def works_on(device: torch.device) -> bool:
    """Try a real reduction: after a failed build, KeOps still reports CUDA as available."""
    ones = torch.ones(1, 2, 1, device=device)
    try:
        return bool(reduce(variable(ones, 0) * variable(ones, 1), "Sum", ones).eq(2).all())
    except BackendError:
        return False
