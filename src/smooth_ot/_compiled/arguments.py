"""How arguments reach numba's code: as one row of 64-bit words, which it reads where it needs them.

A tensor is a pointer to its first number, as in Triton. A named tuple is a pointer into the row.
numba's own way copies every field into every call, which is several times slower to compile.
"""

import struct
import zlib
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import lower_getattr_generic, models, register_model

WORD = ir.IntType(64)
TUPLE: Any = types.BaseTuple
_NUMBERS = {int: types.int64, float: types.float64, bool: types.boolean}
_as_double, _as_word = struct.Struct("d").pack, struct.Struct("q").unpack


def pack(values: tuple[Any, ...], words: list[int]) -> tuple[Hashable, ...]:
    """Append the values to `words`, and return their kinds, on which code is specialised."""
    kinds: list[Hashable] = [type(values)]
    for value in values:
        kind: Any = type(value)
        if kind is int or kind is bool:
            words.append(value)
        elif issubclass(kind, tuple):
            kind = pack(value, words)
        elif kind is float:
            words += _as_word(_as_double(value))
        elif kind is np.ndarray and value.flags.c_contiguous:
            words += value.ctypes.data, *value.shape
            kind = value.dtype, value.ndim
        elif kind is not np.ndarray and value.is_contiguous():
            words.append(value.data_ptr())
            kind = value.dtype
        else:
            raise ValueError("Compiled code takes only contiguous tensors and arrays.")
        kinds.append(kind)
    return tuple(kinds)


class Fields(types.Type):
    """The type of a named tuple in compiled code."""

    def __init__(self, name: str, members: dict[str, Any]):
        self.members = members
        # numba tells types apart by their names.
        super().__init__(f"{name}({', '.join(f'{key}: {it}' for key, it in members.items())})")

    @property
    def mangling_args(self) -> tuple[str, tuple[()]]:
        return f"Fields{zlib.crc32(self.name.encode())}", ()


@register_model(Fields)
class _FieldsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, fields: Fields):
        super().__init__(manager, fields, WORD.as_pointer())  # type: ignore[no-untyped-call]


def numba_type(kind: Any) -> Any:
    if isinstance(kind, torch.dtype):
        name = str(kind).removeprefix("torch.").replace("bool", "uint8")
        return types.CPointer(getattr(types, name))
    if not isinstance(kind, tuple):
        return _NUMBERS[kind]
    if isinstance(kind[0], np.dtype):
        return types.Array(from_dtype(kind[0]), kind[1], "C")
    container, members = kind[0], [numba_type(member) for member in kind[1:]]
    if container is tuple:
        return types.Tuple(members)
    return Fields(container.__name__, dict(zip(container._fields, members, strict=True)))


def _size(given: Any) -> int:
    if isinstance(given, Fields):
        return sum(_size(member) for member in given.members.values())
    if isinstance(given, TUPLE):
        return sum(_size(member) for member in given)
    return 1 + given.ndim if isinstance(given, types.Array) else 1


def unpack(context: Any, builder: Any, given: Any, row: Any, start: int) -> Any:
    """Emit the code that reads a value of the `given` type, from the word `start` on."""

    def word(offset: int, dtype: Any = WORD) -> Any:
        address = builder.bitcast(builder.gep(row, [WORD(start + offset)]), dtype.as_pointer())
        loaded = builder.load(address)
        # No store changes the row, so LLVM may lift the load out of a loop, and vectorise that.
        loaded.set_metadata("invariant.load", builder.module.add_metadata([]))
        return loaded

    if isinstance(given, Fields):
        return builder.gep(row, [WORD(start)])
    if isinstance(given, TUPLE):
        starts = np.cumsum([start, *map(_size, given)]).tolist()
        parts = [
            unpack(context, builder, it, row, at) for it, at in zip(given, starts, strict=False)
        ]
        return context.make_tuple(builder, given, parts)
    if isinstance(given, types.Array):
        array, element = (
            context.make_array(given)(context, builder),
            context.get_data_type(given.dtype),
        )
        shape, strides = (
            [word(1 + k) for k in range(given.ndim)],
            [WORD(context.get_abi_sizeof(element))],
        )
        for length in shape[:0:-1]:
            strides.insert(0, builder.mul(length, strides[0]))
        layout = {"shape": shape, "strides": strides, "itemsize": strides[-1]}
        context.populate_array(array, data=word(0, element.as_pointer()), meminfo=None, **layout)
        return array._getvalue()
    if given == types.boolean:
        return cgutils.is_not_null(builder, word(0))
    return word(0, context.get_value_type(given))


@infer_getattr
class _FieldTypes(AttributeTemplate):
    key = Fields

    def generic_resolve(self, fields: Fields, name: str) -> Any:  # type: ignore[override]
        return fields.members.get(name)


@lower_getattr_generic(Fields)  # type: ignore[untyped-decorator]
def _read_field(context: Any, builder: Any, fields: Fields, row: Any, name: str) -> Any:
    before = list(fields.members.values())[: list(fields.members).index(name)]
    return unpack(context, builder, fields.members[name], row, sum(map(_size, before)))
