"""Turn arrays, tables and lists into tensors of real numbers, without losing a digit."""

from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from .._tensors import send

ArrayLike = Tensor | npt.ArrayLike
# Tensors on these kinds of device go to the host first, as the solver needs float64.
WITHOUT_FLOAT64 = ("mps",)
# Whole numbers up to these sizes are exact.
FLOAT32_INTEGERS, FLOAT64_INTEGERS = 2**24, 2**53

DATES = "dates or durations. Divide their differences by the unit of sigma, such as one second"
TEXT = "text. Drop it, encode it, or parse it with .astype(float)"
# What NumPy's kinds of dtype hold, if not real numbers, and the remedy.
NOT_NUMBERS = {
    **dict.fromkeys("Mm", DATES),
    **dict.fromkeys("SUT", TEXT),
    "V": "records. Convert them with numpy.lib.recfunctions.structured_to_unstructured",
}


def as_tensor(
    name: str, values: ArrayLike, device: torch.device | None, masked: float = np.nan
) -> Tensor:
    """Return float32 or float64, where the work for `device` is done.

    A tensor must be on that device already. The masked entries of a masked array become `masked`.
    """
    if isinstance(values, list | tuple) and values and all(map(torch.is_tensor, values)):
        values = torch.stack(list(values))
    if not isinstance(values, Tensor):
        mask, values = mask_of(values), torch.from_numpy(as_array(name, values))
        if mask is not None:
            values = _as_floats(values).masked_fill(torch.from_numpy(mask), masked)
    elif device is not None and values.device != device:
        raise ValueError(
            f"{name} is on {values.device} but x is on {device}. Move one of them with .to()."
        )
    if values.is_complex():
        raise ValueError(f"{name} is complex. Convert it with torch.view_as_real.")
    if values.layout != torch.strided:
        raise ValueError(f"{name} is sparse. Convert it with .to_dense().")
    device = device or values.device
    return _as_floats(
        send(values, torch.device("cpu") if device.type in WITHOUT_FLOAT64 else device)
    )


def as_array(name: str, values: Any) -> npt.NDArray[Any]:
    """Return a copy that torch can share: numeric, contiguous and in the machine's byte order."""
    if hasattr(values, "toarray"):
        raise ValueError(f"{name} is a sparse matrix. Convert it with .toarray().")
    try:
        array = np.asarray(values)
        if array.dtype == object:  # as from a table of mixed or nullable columns
            missing = values.isna() if hasattr(values, "isna") else False
            array = np.array(np.where(missing, np.nan, array).tolist())
        if array.dtype == object or array.dtype == np.longdouble:
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} is not an array of numbers: {str(error).rstrip('.')}. For a list of clouds "
            f"of unlike sizes, pass batched=True. It may also hold {DATES}. Or it may hold {TEXT}."
        ) from None
    if array.dtype.kind in NOT_NUMBERS:
        raise ValueError(f"{name} holds {NOT_NUMBERS[array.dtype.kind]}.")
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def mask_of(values: Any) -> npt.NDArray[np.bool_] | None:
    if isinstance(values, list | tuple) and any(map(np.ma.isMaskedArray, values)):
        values = np.ma.array(values)
    return np.ma.getmaskarray(values).copy() if isinstance(values, np.ma.MaskedArray) else None


def has_readable_values(values: Tensor) -> bool:
    """torch.compile and torch.vmap allow no branch on a tensor's values."""
    return not torch.compiler.is_compiling() and torch.func.debug_unwrap(values) is values


def _as_floats(values: Tensor) -> Tensor:
    """Integers become float32, which is twice as fast, only if it holds them exactly."""
    if values.is_floating_point() or values.dtype.itemsize <= 2:
        return values if values.dtype == torch.float64 else values.float()
    wide = values.double()
    small = has_readable_values(values) and bool((wide.abs() <= FLOAT32_INTEGERS).all())
    return wide.float() if small else wide
