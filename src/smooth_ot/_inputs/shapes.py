"""Bring any input to one layout, dtype and device."""

import math
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .._estimators.common import Clouds
from .._tensors import send
from .conversion import WITHOUT_FLOAT64, ArrayLike, as_tensor, mask_of
from .coordinates import Coordinates


class Inputs(NamedTuple):
    x: ArrayLike
    y: ArrayLike
    x_weights: ArrayLike | None
    y_weights: ArrayLike | None
    batched: bool | None


def input_device(*values: ArrayLike) -> torch.device | None:
    """Return the device of the first tensor, which is where the results go."""
    for value in values:
        first = value[0] if isinstance(value, list | tuple) and value else value
        if isinstance(first, Tensor):
            return first.device
    return None


def to_output(result: Tensor, device: torch.device | None) -> Tensor:
    """Send a result back to inputs that were moved to the host."""
    if device is None or result.device == device:
        return result
    narrow = device.type in WITHOUT_FLOAT64 and result.is_floating_point()
    return (result.float() if narrow else result).to(device)


def as_clouds(inputs: Inputs, coordinates: Coordinates | None = None) -> Clouds:
    """By default, the clouds may be moved together to keep the digits of huge integers."""
    if coordinates is None:
        coordinates = Coordinates.shared_by(inputs.x, inputs.y, batched=inputs.batched)
    return refuse_empty(as_shards(inputs, coordinates))


def in_place(inputs: Inputs) -> Coordinates:
    """Return the coordinates for clouds that must not be moved."""
    return Coordinates.shared_by(inputs.x, inputs.y, batched=inputs.batched, movable=False)


def as_shards(inputs: Inputs, coordinates: Coordinates) -> Clouds:
    """Return what may be only a part of the clouds, and so may be empty."""
    device = input_device(inputs.x, inputs.y)
    x, a = as_cloud("x", inputs.x, inputs.x_weights, inputs.batched, device, coordinates)
    y, b = as_cloud("y", inputs.y, inputs.y_weights, inputs.batched, device, coordinates)
    if x.shape[2] != y.shape[2]:
        raise ValueError(
            f"x has {x.shape[2]} numbers per point and y has {y.shape[2]}. Give both the same."
        )
    dtype, counts = torch.promote_types(x.dtype, y.dtype), (x.shape[0], y.shape[0])
    if counts[0] != counts[1]:
        if 1 not in counts:
            raise ValueError(
                f"x holds {len(x)} clouds and y holds {len(y)}. Give both the same, or one."
            )
        x, y, a, b = (part.expand(max(counts), *part.shape[1:]) for part in (x, y, a, b))
    return Clouds(x.to(dtype), y.to(dtype), a, b)


def as_cloud(
    name: str,
    given: ArrayLike,
    weights: ArrayLike | None,
    batched: bool | None,
    device: torch.device | None,
    coordinates: Coordinates | None = None,
) -> tuple[Tensor, Tensor]:
    """Return points (B, N, D) and weights (B, N). Padding and masked points have weight zero."""
    if coordinates is None:
        coordinates = Coordinates.shared_by(given, batched=batched)
    points = as_points(name, coordinates.apply(name, given, batched), batched, device)
    (problems, size, _), present = points.shape, _present(name, given, batched, points)
    if weights is None and present is None:
        return points, points.new_full((problems, size), 1 / max(size, 1), dtype=torch.float64)
    if weights is None and present is not None:
        return points, present / present.sum(1, keepdim=True).clamp(min=1)

    assert weights is not None
    name, sizes, device = f"{name}_weights", batched and _sizes(given), device or points.device
    if sizes and len(set(sizes)) > 1 and _sizes(weights) != sizes:
        raise ValueError(f"{name} must be a list with the clouds' lengths, {sizes}.")
    weights = (_padded if _sizes(weights) else as_tensor)(name, weights, device, 0)
    rows = weights.shape[0] if weights.ndim == 2 else 1
    fits = rows in (1, problems) or (batched and problems == 1)
    if weights.ndim not in (1, 2) or weights.shape[-1] != size or not fits:
        raise ValueError(
            f"{name} has shape {tuple(weights.shape)}. Give one weight for each of the {size} "
            "points: (points,), or (clouds, points) for a batch."
        )
    problems = max(problems, rows)
    weights = weights.double().expand(problems, size)
    weights = weights if present is None else weights.where(present > 0, 0)
    return points.expand(problems, -1, -1), weights


def _present(name: str, given: Any, batched: bool | None, points: Tensor) -> Tensor | None:
    """Return 1 for each point (B, N) that is neither padding nor masked, or None if all are."""
    if batched and (sizes := _sizes(given)):
        each = [_present(name, cloud, False, points) for cloud in given]
        if len(set(sizes)) == 1 and all(flags is None for flags in each):
            return None
        ones = points.new_ones(max(sizes), dtype=torch.float64)
        rows = [ones[:k] if it is None else it[0] for k, it in zip(sizes, each, strict=True)]
        return pad_sequence(rows, True)
    if (mask := mask_of(given)) is None:
        return None
    present = 1 - as_points(name, mask, bool(batched)).amax(2).double()
    if not present.any(1).all():
        raise ValueError(f"All points of a cloud in {name} are masked. Give it at least one.")
    return send(present, points.device)


def _sizes(values: Any) -> list[int] | None:
    """Return the lengths of the arrays in a list, or None for anything else."""
    if isinstance(values, list | tuple) and values and _has_axes(values[0]):
        return [len(part) for part in values]
    return None


def _has_axes(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _padded(name: str, parts: Any, device: torch.device | None, fill: float) -> Tensor:
    tensors = [as_tensor(name, part, device, fill) for part in parts]
    if len(shapes := {tuple(tensor.shape[1:]) for tensor in tensors}) > 1:
        raise ValueError(f"The points of {name} have the shapes {shapes}. Give them one.")
    dtype = reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    return pad_sequence([tensor.to(dtype) for tensor in tensors], True, fill)


def refuse_empty(clouds: Clouds) -> Clouds:
    for name, points in zip("xy", clouds, strict=False):
        if not points.numel():
            raise ValueError(f"{name} is empty. Give it at least one point.")
    return clouds


def as_points(
    name: str, points: ArrayLike, batched: bool | None, device: torch.device | None = None
) -> Tensor:
    """Return (B, N, D), with B = 1 unless `batched`. A ragged batch is padded with NaN."""
    ragged = batched and _sizes(points)
    points = _padded(name, points, device, math.nan) if ragged else as_tensor(name, points, device)
    shape = tuple(points.shape)
    if batched is None and points.ndim == 3:
        raise ValueError(
            f"{name} has three axes, {shape}. Pass batched=True if it holds {shape[0]} clouds, "
            f"or batched=False if it holds {shape[0]} points."
        )
    if not batched:
        points = points[None]
    if points.ndim < 2:
        needed = "(clouds, points, ...)" if batched else "(points, ...)"
        raise ValueError(f"{name} has shape {shape}. Give it the axes {needed}.")
    if points.ndim == 3:
        return points
    return points.reshape(*points.shape[:2], math.prod(points.shape[2:]))


def as_sigma(sigma: ArrayLike, x: Tensor) -> Tensor:
    """Return (B, 1), in float64."""
    if isinstance(sigma, int | float):
        # As a product, the number is an input of a compiled graph and not a constant in it.
        return x.new_ones(len(x), 1, dtype=torch.float64) * sigma
    sigma = as_tensor("sigma", sigma, None)
    if sigma.numel() not in (1, len(x)):
        raise ValueError(
            f"sigma has shape {tuple(sigma.shape)}. Give one number, or one for each cloud."
        )
    return send(sigma, x.device, torch.float64).reshape(-1, 1).expand(len(x), 1)
