"""The distance between histograms, images or volumes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._evaluation.options import check_choice, check_count, check_positive
from .._inputs import ArrayLike, Coordinates, as_tensor, input_device, to_output
from .functional import REDUCTIONS, smooth_wasserstein

# Up to this many cells, a sigma too small for the grid can be left to the pairwise solver.
PAIRWISE_CELLS = 2**12


def smooth_wasserstein_grid(
    a: ArrayLike,
    b: ArrayLike,
    sigma: float | Tensor,
    *,
    dims: int = 2,
    spacing: float | Sequence[float] = 1.0,
    reduction: str = "mean",
) -> Tensor:
    """Return the smooth distance between two arrays of masses, with gradients in both.

    Each entry is a mass at the centre of its cell, and each array is divided by its sum.

    Args:
        a: Masses of at least 0. The last `dims` axes are the grid, and the others a batch.
        b: Masses on the same grid. The two batches broadcast.
        sigma: The noise's standard deviation, in the units of `spacing`.
        dims: 1 for histograms, 2 for images and 3 for volumes.
        spacing: The length of a cell, or one for each axis.
        reduction: "mean", "sum" or "none", over the batch.
    """
    check_count("dims", dims)
    check_choice("reduction", reduction, REDUCTIONS)
    device = input_device(a, b)
    b = Coordinates.shared_by(a, b, batched=False, movable=False).apply("b", b, False)
    first, second = as_tensor("a", a, device, masked=0), as_tensor("b", b, device, masked=0)
    shape = first.shape[-dims:]
    if min(first.ndim, second.ndim) < dims or second.shape[-dims:] != shape:
        raise ValueError(
            f"a has the shape {tuple(first.shape)} and b has {tuple(second.shape)}. Give both the "
            f"same last {dims} axes, or change dims."
        )
    lengths = torch.as_tensor(spacing, dtype=torch.float64, device="cpu").flatten().tolist()
    if len(lengths) not in (1, dims):
        raise ValueError(f"spacing has {len(lengths)} lengths. Give one, or one for each axis.")
    for length in lengths:
        check_positive("spacing", length)
    first, second = torch.broadcast_tensors(first, second)
    dtype, cells = torch.promote_types(first.dtype, second.dtype), math.prod(shape)
    axes = [
        length * torch.arange(size, dtype=dtype, device=first.device)
        for size, length in zip(shape, lengths * dims, strict=False)
    ]
    centres = torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).view(1, cells, dims)
    is_small = dims == 1 or cells <= PAIRWISE_CELLS
    if not is_small and (torch.as_tensor(sigma) == 0).any():
        raise ValueError(f"sigma is 0, which takes all pairs of the {cells:,} cells. Raise it.")
    try:
        values = smooth_wasserstein(
            centres,
            centres,
            sigma.flatten() if isinstance(sigma, Tensor) else sigma,
            x_weights=first.reshape(-1, cells),
            y_weights=second.reshape(-1, cells),
            estimator="auto" if is_small else "grid",
            batched=True,
            reduction=reduction,
        )
    except ValueError as error:
        raise ValueError(_in_own_words(str(error))) from None
    return to_output(values.view(first.shape[:-dims]) if reduction == "none" else values, device)


def _in_own_words(message: str) -> str:
    name = "b" if message.startswith("y_") else "a"
    if "negative" in message:
        return f"{name} has a negative entry, which is no mass. Use abs, softmax or clamp."
    if "all zero" in message:
        return f"{name} is empty: all entries of one of its grids are 0. Give it some mass."
    if message.startswith("estimator='grid'"):
        return "sigma is too small beside this many cells. Raise it, or pool the cells."
    return message
