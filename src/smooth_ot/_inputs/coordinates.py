"""What the clouds of one call must share before they become floats: columns, and an origin."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .conversion import FLOAT64_INTEGERS, as_array, as_tensor, has_readable_values, mask_of


class Coordinates(NamedTuple):
    columns: list[Any] | None = None  # the names in the first table, if there is one
    # Integers beyond float64's digits, such as times in nanoseconds, are counted from this point.
    origin: Tensor | None = None

    @staticmethod
    def shared_by(*inputs: Any, batched: bool | None, movable: bool = True) -> "Coordinates":
        """Only `movable` inputs, whose differences are all that matters, may get an origin."""
        if all(isinstance(given, Tensor) and given.is_floating_point() for given in inputs):
            return Coordinates()
        clouds = [cloud for given in inputs for cloud in _parts(given, batched)]
        found = Coordinates(next(filter(None, map(_column_names, clouds)), None))
        for cloud in clouds if movable else ():
            integers = _huge_integers(found.apply("x", cloud, False))
            if integers is not None:
                # A batch in one array has two leading axes, and a list's clouds have one.
                leading = 2 if batched and any(cloud is given for given in inputs) else 1
                points = integers.flatten(0, min(leading, integers.ndim) - 1).double()
                middle = points.abs().argsort(0)[len(points) // 2]  # a tie goes to the huge ones
                return found._replace(origin=points.gather(0, middle[None])[0].cpu())
        return found

    def apply(self, name: str, given: Any, batched: bool | None) -> Any:
        if self.columns is None and self.origin is None:
            return given
        if batched and isinstance(given, list | tuple):
            return [self.apply(name, cloud, False) for cloud in given]
        if (names := _column_names(given)) and self.columns and names != self.columns:
            given = as_array(name, given)[:, _order(name, names, self.columns)]
        return given if self.origin is None else _from_origin(name, given, self.origin)


def _parts(given: Any, batched: bool | None) -> Iterator[Any]:
    yield from given if batched and isinstance(given, list | tuple) else [given]


def _column_names(table: Any) -> list[Any] | None:
    """Arrow has `column_names`. pandas and Polars have `columns`."""
    if isinstance(table, Tensor) or len(getattr(table, "shape", ())) != 2:
        return None
    return list(getattr(table, "column_names", getattr(table, "columns", ()))) or None


def _order(name: str, names: list[Any], wanted: list[Any]) -> list[int]:
    if Counter(names) != Counter(wanted) or len(set(names)) < len(names):
        raise ValueError(
            f"Columns are matched by name, but {name} has {names} where the first table has "
            f"{wanted}. Give both the same names, each once, or pass .to_numpy() to go by position."
        )
    places = {column: place for place, column in enumerate(names)}
    return [places[column] for column in wanted]


def _long_integers(cloud: Any) -> Tensor | None:
    if not isinstance(cloud, Tensor):
        if getattr(getattr(cloud, "dtype", None), "kind", "") == "f":
            return None
        try:
            cloud = torch.from_numpy(as_array("x", cloud))
        except (ValueError, RuntimeError, TypeError):  # converting it will name the fault
            return None
    return cloud if cloud.dtype in (torch.int64, torch.uint64) else None


def _huge_integers(cloud: Any) -> Tensor | None:
    integers = _long_integers(cloud)
    if integers is None or not has_readable_values(integers):
        return None
    return integers if (integers.double().abs() >= FLOAT64_INTEGERS).any() else None


def _from_origin(name: str, cloud: Any, origin: Tensor) -> Any:
    points = as_tensor(name, cloud, None).double()
    if points.shape[points.ndim - origin.ndim :] != origin.shape:
        return cloud  # its shape is refused later
    if (integers := _long_integers(cloud)) is None:
        points = points - origin.to(points.device)
    else:  # without their last 11 bits, the integers are exact in float64
        bits = integers.view(torch.int64).to(points.device)
        high, low = (bits & ~2047).view(integers.dtype).double(), bits & 2047
        points = high - origin.to(points.device) + low
    if isinstance(cloud, Tensor):
        return points
    return points.numpy() if (mask := mask_of(cloud)) is None else np.ma.array(points, mask=mask)
