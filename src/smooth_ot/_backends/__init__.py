"""Pairwise reductions behind one small interface, in `protocol.py`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor

from .._errors import BackendError
from .cpu import NumbaPairs
from .keops import KeOpsPairs, works_on
from .protocol import Cost, Pairs, fits_cache
from .torch import TorchPairs

if TYPE_CHECKING:
    from .triton import TritonPairs

# KeOps and torch both spend D operations on a pair. KeOps is slow once they outgrow its registers.
KEOPS_MAX_DIM = 100


def triton_pairs(x: Tensor, y: Tensor, cost: Cost) -> Pairs:
    return load_triton()(x, y, cost)


def load_triton() -> type[TritonPairs]:
    try:
        from .triton import TritonPairs
    except ImportError as error:
        raise BackendError(
            f"Importing Triton failed with {error!r}. It comes with torch for CUDA on Linux."
        ) from error
    return TritonPairs


def keops_or_torch_pairs(x: Tensor, y: Tensor, cost: Cost) -> Pairs:
    """The choice for a GPU without Triton: torch while it can cache the costs and the kernel."""
    large = not fits_cache(x, y, 2 * x.dtype.itemsize)
    with_keops = large and x.shape[-1] <= KEOPS_MAX_DIM and works_on(x.device)
    return (KeOpsPairs if with_keops else TorchPairs)(x, y, cost)


PAIRS: dict[str, Callable[[Tensor, Tensor, Cost], Pairs]] = {
    "numba": NumbaPairs,
    "torch": TorchPairs,
    "keops": KeOpsPairs,
    "triton": triton_pairs,
}
