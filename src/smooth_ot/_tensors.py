"""Small operations on tensors. B counts independent problems.

Points are (B, N, D). A number for each point is (B, N), and one for each problem (B, 1): both are
float64 unless they count.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Fields = TypeVar("Fields")

TINY = torch.finfo(torch.float64).tiny


def zeros(
    kind: Callable[..., Fields], like: Tensor, size: int, dtype: torch.dtype = torch.float64
) -> Fields:
    """Fill a named tuple with (B, size) tensors of zeros, in one operation."""
    names: Any = kind._fields  # type: ignore[attr-defined]
    return kind(*like.new_zeros((len(names), like.shape[0], size), dtype=dtype).unbind())


def send(values: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copy to a device. A blocking copy to a GPU would wait for all that is queued there."""
    if values.device == device and dtype is None:  # much quicker than asking `to`
        return values
    return values.to(device, dtype, non_blocking=device.type != "cpu")


def total(values: Tensor) -> Tensor:
    """Sum over each problem's points."""
    return values.sum(1, keepdim=True)


def dot(first: Tensor, second: Tensor) -> Tensor:
    return total(first * second)


def divide(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Divide by a non-negative number, with 0 / 0 = 0."""
    return numerator / denominator.clamp(min=TINY)


def finite_log(weights: Tensor) -> Tensor:
    """Take logs, with a huge negative number for 0: -inf gives NaN in a running soft maximum."""
    return weights.log().clamp_(min=-1e30)


def norms(vectors: Tensor) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(vectors, dim=-1)
    return lengths


def normalise_(vectors: Tensor) -> Tensor:
    """Scale to length 1. Those whose squares underflow stay shorter, and 0 stays 0."""
    lengths = norms(vectors).clamp_(min=torch.finfo(vectors.dtype).tiny ** 0.5)
    return vectors.div_(lengths[..., None])


def scaled(vectors: Tensor, factors: Tensor) -> Tensor:
    """Multiply by a number for each point or problem, and keep the vectors' dtype."""
    return vectors * factors.to(vectors.dtype)[..., None]


def scale_(vectors: Tensor, factors: Tensor) -> Tensor:
    """Do the same in place. On a CPU, clearing fresh memory takes longer than the products."""
    return vectors.mul_(factors.to(vectors.dtype)[..., None])


def rounds_products(matrix: Tensor) -> bool:
    """Tell whether the caller lets torch multiply this matrix in TF32 or bfloat16."""
    library = torch.backends.mkldnn if matrix.is_cpu else torch.backends.cuda
    return matrix.dtype == torch.float32 and library.matmul.fp32_precision not in ("ieee", "none")


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Multiply matrices to 16 bits or better, even where torch rounds its products."""
    if not rounds_products(left):
        return left @ right
    left_head, right_head = left.bfloat16().float(), right.bfloat16().float()
    return left_head @ right_head + (left_head @ (right - right_head) + (left - left_head) @ right)


def weighted_sum(points: Tensor, weights: Tensor) -> Tensor:
    """Return (B, 1, D)."""
    if rounds_products(points):
        return scaled(points, weights).sum(1, keepdim=True)
    return weights.to(points.dtype)[:, None] @ points


def take(values: Tensor, index: Tensor) -> Tensor:
    """Pick rows from `values` (B, N, ...), by an `index` (B, ...) that runs through the batch."""
    picked = values.flatten(0, 1).index_select(0, index.flatten())
    return picked.view(*index.shape, *values.shape[2:])


def flat_index(index: Tensor, size: int) -> Tensor:
    """Number the points `index` (B, P) through the whole batch, of `size` points a problem."""
    return index + torch.arange(0, len(index) * size, size, device=index.device)[:, None]
