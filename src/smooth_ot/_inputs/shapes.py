"""Bring any input to one layout, dtype and device."""

import math
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .._estimators.common import Clouds
from .._tensors import send

ArrayLike = Tensor | npt.ArrayLike
# Tensors on these kinds of device go to the host first, as the solver needs float64.
WITHOUT_FLOAT64 = ("mps",)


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


def as_clouds(inputs: Inputs) -> Clouds:
    return refuse_empty(as_shards(inputs))


def as_shards(inputs: Inputs) -> Clouds:
    """Return what may be only a part of the clouds, and so may be empty."""
    device = input_device(inputs.x, inputs.y)
    x, a = as_cloud("x", inputs.x, inputs.x_weights, inputs.batched, device)
    y, b = as_cloud("y", inputs.y, inputs.y_weights, inputs.batched, device)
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
) -> tuple[Tensor, Tensor]:
    """Return points (B, N, D) and weights (B, N). A ragged batch is padded with absent points."""
    points = as_points(name, given, batched, device)
    (problems, size, _), device = points.shape, device or points.device
    name, sizes = f"{name}_weights", _sizes(given) if batched else None
    if sizes and len(set(sizes)) > 1:
        if weights is None:
            weights = [points.new_full((k,), 1 / max(k, 1), dtype=torch.float64) for k in sizes]
            device = points.device
        if _sizes(weights) != sizes:
            raise ValueError(f"{name} must be a list with the clouds' lengths, {sizes}.")
        return points, _padded(name, weights, device, 0).double()
    if weights is None:
        return points, points.new_full((problems, size), 1 / max(size, 1), dtype=torch.float64)
    weights = (
        _padded(name, weights, device, 0) if _sizes(weights) else as_tensor(name, weights, device)
    )
    rows = weights.shape[0] if weights.ndim == 2 else 1
    fits = rows in (1, problems) or (batched and problems == 1)
    if weights.ndim not in (1, 2) or weights.shape[-1] != size or not fits:
        raise ValueError(
            f"{name} has shape {tuple(weights.shape)}. Give one weight for each of the {size} "
            "points: (points,), or (clouds, points) for a batch."
        )
    problems = max(problems, rows)
    return points.expand(problems, -1, -1), weights.double().expand(problems, size)


def _sizes(values: Any) -> list[int] | None:
    """Return the lengths of the arrays in a list, or None for anything else."""
    if isinstance(values, list | tuple) and values and _has_axes(values[0]):
        return [len(part) for part in values]
    return None


def _has_axes(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _padded(name: str, parts: Any, device: torch.device | None, fill: float) -> Tensor:
    tensors = [as_tensor(name, part, device) for part in parts]
    if len(shapes := {tuple(tensor.shape[1:]) for tensor in tensors}) > 1:
        raise ValueError(f"The points of {name} have the shapes {shapes}. Give them one.")
    dtype = reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    return pad_sequence([tensor.to(dtype) for tensor in tensors], True, fill)


def refuse_empty(clouds: Clouds) -> Clouds:
    for name, points in zip("xy", clouds, strict=False):
        if not points.numel():
            raise ValueError(f"{name} is empty. Give it at least one point.")
    return clouds


def as_tensor(name: str, values: ArrayLike, device: torch.device | None) -> Tensor:
    """Return real numbers as float32 or float64, where the work for `device` is done.

    A tensor must be on that device already.
    """
    if not isinstance(values, Tensor):
        # A copy, as torch cannot share reversed or read-only arrays.
        values = torch.from_numpy(np.array(values, order="C"))
    elif device is not None and values.device != device:
        raise ValueError(
            f"{name} is on {values.device} but x is on {device}. Move one of them with .to()."
        )
    if values.is_complex():
        raise ValueError(f"{name} is complex. Convert it with torch.view_as_real.")
    device = device or values.device
    values = send(values, torch.device("cpu") if device.type in WITHOUT_FLOAT64 else device)
    return values.to(torch.promote_types(values.dtype, torch.float32))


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
