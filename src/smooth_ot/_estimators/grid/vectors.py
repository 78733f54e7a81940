"""Eight numbers in a CPU's vector registers, at any address.

Eight is a row of a spline's stencil, and divides a grid's rows with little waste. The 32 numbers
of `_compiled.lanes` do neither.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 8


class _Vector(types.Type):
    def __init__(self, dtype: Any):
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector):
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, LANES))  # type: ignore[no-untyped-call]


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """The first two arguments are a pointer or an array, and an index."""
    memory, start = signature.args[0], values[0]
    if isinstance(memory, types.Array):
        start = context.make_array(memory)(context, builder, start).data
    vector = context.get_value_type(_Vector(memory.dtype))
    return builder.bitcast(builder.gep(start, [values[1]]), vector.as_pointer())


def _call(builder: Any, name: str, result: Any, *inputs: Any, **flags: Any) -> Any:
    suffix = f"v{LANES}{inputs[-1].type.element.intrinsic_name}"
    declared = ir.FunctionType(result, [value.type for value in inputs])
    function = cgutils.get_or_insert_function(builder.module, declared, f"llvm.{name}.{suffix}")
    return builder.call(function, inputs, **flags)


def _load(typing: Any, source: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values), align=4)

    return _Vector(source.dtype)(source, types.int64), emit


def _store(typing: Any, target: Any, index: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[2], _address(context, builder, signature, values), align=4)
        return context.get_dummy_value()

    return types.none(target, types.int64, _Vector(target.dtype)), emit


def _repeat(typing: Any, like: Any, number: Any) -> Any:
    """The number in each lane, in the dtype of a pointer, an array or a vector."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        empty, index = context.get_value_type(signature.return_type)(None), ir.IntType(32)
        cast = context.cast(builder, values[1], number, like.dtype)
        first = builder.insert_element(empty, cast, index(0))
        return builder.shuffle_vector(first, first, ir.VectorType(index, LANES)(None))

    return _Vector(like.dtype)(like, number), emit


def _lane(typing: Any, vector: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_element(*values)

    return vector.dtype(vector, types.int64), emit


def _multiply_add(typing: Any, first: Any, second: Any, addend: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _call(builder, "fmuladd", values[0].type, *values)

    return first(first, first, first), emit


def _total(typing: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        number = values[0].type.element
        start = number(-0.0)
        return _call(builder, "vector.reduce.fadd", number, start, *values, fastmath=["reassoc"])

    return vector.dtype(vector), emit


load: Any = intrinsic(_load)
store: Any = intrinsic(_store)
repeat: Any = intrinsic(_repeat)
lane: Any = intrinsic(_lane)
multiply_add: Any = intrinsic(_multiply_add)
total: Any = intrinsic(_total)
