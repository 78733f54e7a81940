"""Loading KeOps and launching its reductions safely. Nothing is imported before first use."""

import os
import re
import threading
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor

from ..._errors import BackendError
from . import pip_toolkit

Symbolic = Any  # pykeops has no type annotations

# On a GPU, a block keeps at least one point's numbers in this much shared memory.
SHARED_BYTES = 48 * 2**10

_compiled: set[str] = set()
# KeOps keeps the arguments of a call on an object that all threads share.
_launching = threading.Lock()


def _cache_folder() -> Path:
    default = f"~/.cache/keops{version('keopscore')}"
    return Path(os.environ.get("KEOPS_CACHE_FOLDER", default)).expanduser()


@contextmanager
def compiling(what: str) -> Iterator[None]:
    """Let one process at a time build `what`, as KeOps's cache has no lock. Explain a failure."""
    if what in _compiled:
        yield
        return
    try:
        folder = _cache_folder()
        lock = FileLock(folder / f"smooth_ot-{zlib.crc32(what.encode()):08x}.lock")
        with lock, pip_toolkit.in_use(folder):
            yield
        _compiled.add(what)
    except Exception as error:
        raise BackendError(
            f"KeOps failed with {error!r}. It needs pykeops, g++, a writable and undamaged cache "
            "(set KEOPS_CACHE_FOLDER to a new folder) and, for CUDA tensors, NVRTC with headers. "
            'backend="torch" needs none of them.'
        ) from error


@cache
def load_keops() -> Any:
    """Import KeOps where it can see pip's CUDA libraries, and return its LazyTensor."""
    with compiling("import"):
        from pykeops.torch import LazyTensor
    return LazyTensor


def variable(values: Tensor, axis: int) -> Symbolic:
    """Index the points of a whole batch, (B, N, F), by i (axis 0) or by j (axis 1)."""
    return load_keops()(values.flatten(0, 1).contiguous(), axis=axis)


def reduce(
    formula: Symbolic, reduction: str, x: Tensor, y: Tensor, other: Symbolic = None
) -> Tensor:
    """For each point of `x`, reduce `formula` over the points of `y` in the same problem."""
    backend = _keops_backend(x)
    ranges = _diagonal_blocks(x, y) if len(x) > 1 else None  # ranges pick a slower kernel
    # KeOps's chunked code, for a GPU and many dimensions, rejects the ramp's formula.
    routine = formula.reduction(reduction, other, dim=1, call=False, enable_chunks=False)
    if backend != "CPU":
        _check_width(routine.callfun.formula, x.dtype)
    key = f"{routine.callfun.formula} {x.dtype} {x.device} {ranges is None}"
    if x.is_cuda:  # KeOps launches on the null stream, which does not wait for side streams
        torch.cuda.current_stream(x.device).synchronize()
    # KeOps makes its own device the current one, and leaves it so.
    device = torch.cuda.device(x.device) if x.is_cuda else nullcontext()
    with _launching, device, compiling(key):
        result: Tensor = routine(backend=backend, ranges=ranges)
    return result.view(*x.shape[:2], -1)


def _keops_backend(x: Tensor) -> str:
    """KeOps's own "auto" ignores the tensors' device."""
    if not x.is_cuda:
        return "CPU"
    from pykeops.config import gpu_available

    if not gpu_available:
        raise BackendError(
            "KeOps found no CUDA when it was first imported, which geomloss does too. "
            f'{pip_toolkit.remedy(_cache_folder())} backend="torch" needs none of that.'
        )
    return "GPU_1D"


def _check_width(formula: str, dtype: torch.dtype) -> None:
    """With too many numbers for each j, KeOps would divide by a block size of zero."""
    width = sum(int(size) for _, size in set(re.findall(r"Var\((\d+),(\d+),1\)", formula)))
    if width * dtype.itemsize > SHARED_BYTES:
        raise BackendError(
            f"On a GPU, KeOps holds at most {SHARED_BYTES // dtype.itemsize} numbers for a point, "
            f'and this needs {width}. Use backend="auto".'
        )


def _diagonal_blocks(x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
    """Describe a batch as KeOps ranges. Its batch axes fail on clouds of one point."""
    ends = torch.arange(1, len(x) + 1, device=x.device)
    blocks = torch.stack([ends - 1, ends], 1)
    rows, columns = blocks * x.shape[1], blocks * y.shape[1]
    return rows, ends, columns, columns, ends, rows


@cache
def works_on(device: torch.device) -> bool:
    """Try a real reduction: after a failed build, KeOps still reports CUDA as available."""
    ones = torch.ones(1, 2, 1, dtype=torch.float32, device=device)
    try:
        if not reduce(variable(ones, 0) * variable(ones, 1), "Sum", ones, ones).eq(2).all():
            raise BackendError("KeOps gave a wrong sum.")
    except BackendError as error:
        message = f"Large problems on {device} run on torch, which is slower. {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False
    return True
