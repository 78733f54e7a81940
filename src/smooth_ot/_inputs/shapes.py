"""Bring any input to one layout, dtype and device."""

import math
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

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
        if isinstance(value, Tensor):
            return value.device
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
    x, y, x_weights, y_weights, batched = inputs
    device = input_device(x, y)
    x, y = as_points("x", x, batched, device), as_points("y", y, batched, device)
    if x.shape[2] != y.shape[2]:
        raise ValueError(
            f"x has {x.shape[2]} numbers per point and y has {y.shape[2]}. Give both the same."
        )
    if len(x) != len(y):
        raise ValueError(f"x holds {len(x)} clouds and y holds {len(y)}. Give both the same.")
    dtype = torch.promote_types(x.dtype, y.dtype)
    a = _as_weights("x_weights", x_weights, x, device)
    b = _as_weights("y_weights", y_weights, y, device)
    return Clouds(x.to(dtype), y.to(dtype), a, b)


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
    """Return (B, N, D), with B = 1 unless `batched`."""
    points = as_tensor(name, points, device)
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


def _as_weights(
    name: str, weights: ArrayLike | None, points: Tensor, device: torch.device | None
) -> Tensor:
    problems, size, _ = points.shape
    if weights is None:
        return points.new_full((problems, size), 1 / max(size, 1), dtype=torch.float64)
    weights = as_tensor(name, weights, device or points.device)
    if weights.shape not in ((size,), (problems, size)):
        raise ValueError(
            f"{name} has shape {tuple(weights.shape)}. Give one weight for each of the {size} "
            "points: (points,), or (clouds, points) for a batch."
        )
    return weights.double().expand(problems, size)
