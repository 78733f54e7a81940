"""Compiled code sees a tensor as a pointer, as Triton does.

numba's arrays count references, which makes a state of many fields slow to compile and to pass.
"""

from typing import Any

from numba import types
from numba.extending import NativeValue, models, register_model, typeof_impl, unbox
from torch import Tensor


class _Pointer(types.CPointer):
    """A type of our own, so that other users of numba keep their meaning of pointers."""


register_model(_Pointer)(models.PointerModel)


@typeof_impl.register(Tensor)
def _typeof(tensor: Tensor, context: Any) -> _Pointer:
    name = str(tensor.dtype).removeprefix("torch.").replace("bool", "uint8")
    return _Pointer(getattr(types, name))  # type: ignore[no-untyped-call]


@unbox(_Pointer)  # type: ignore[untyped-decorator]
def _unbox(pointer: _Pointer, tensor: Any, c: Any) -> Any:
    number = c.pyapi.call_method(tensor, "data_ptr")
    address = c.builder.bitcast(c.pyapi.long_as_voidptr(number), c.context.get_value_type(pointer))
    c.pyapi.decref(number)
    return NativeValue(address, is_error=c.pyapi.c_api_error())
