"""SIMD for compiled code: `Lanes` is WIDTH floats, which LLVM keeps in the CPU's vector registers.

numba's own vectoriser holds no sums in registers across a loop, and has no vector exp.
The operators + - * / work lane by lane, with a number on either side too.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from .launch import helper

# The usual number of lanes, and a narrow one for the grid, whose rows are short.
WIDTH, NARROW = 32, 8
Array = npt.NDArray[Any]
Lanes = Any  # exists only in compiled code
DROPPED_BITS = 14
_FLOATS, _WORDS, _SHORTS = (
    ir.VectorType(element, WIDTH) for element in (ir.FloatType(), ir.IntType(32), ir.IntType(16))
)


class _LanesType(types.Type):
    def __init__(self, dtype: Any, width: int = WIDTH):
        self.dtype, self.width = dtype, width
        super().__init__(f"Lanes({dtype}, {width})")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: _LanesType):
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, lanes.width))  # type: ignore[no-untyped-call]


def _define(key: Any, count: int, result: Callable[..., Any], emit: Callable[..., Any]) -> None:
    """Give `key` a type, `result(*types)`, and a function that emits its code."""
    typers: dict[int, Any] = {
        1: lambda a: result(a),
        2: lambda a, b: result(a, b),
        3: lambda a, b, c: result(a, b, c),
    }
    type_callable(key)(lambda _: typers[count])
    if key.__module__ != "_operator":
        lower_builtin(key, types.VarArg(types.Any))(emit)
        return
    for pair in ((_LanesType, _LanesType), (_LanesType, types.Number), (types.Number, _LanesType)):
        lower_builtin(key, *pair)(emit)


def _builtin(count: int, result: Callable[..., Any]) -> Callable[..., Callable[..., Any]]:
    """Replace a function that emits code by the name under which compiled code calls it."""

    def decorate(emit: Callable[..., Any]) -> Callable[..., Any]:
        _define(emit, count, result, emit)
        return emit

    return decorate


def _first_lanes(*operands: Any) -> _LanesType | None:
    return next((operand for operand in operands if isinstance(operand, _LanesType)), None)


def _broadcast(context: Any, builder: Any, value: Any, given: Any, lanes: Any) -> Any:
    if given == lanes:
        return value
    vector, number = context.get_value_type(lanes), context.cast(builder, value, given, lanes.dtype)
    first = builder.insert_element(vector(ir.Undefined), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), lanes.width)(None))


def _operands(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    lanes = _first_lanes(*signature.args)
    pairs = zip(values, signature.args, strict=True)
    return [_broadcast(context, builder, value, given, lanes) for value, given in pairs]


def _llvm(builder: Any, name: str, result: Any, *inputs: Any, **flags: Any) -> Any:
    suffix = f"v{inputs[-1].type.count}{inputs[-1].type.element.intrinsic_name}"
    declared = ir.FunctionType(result, [value.type for value in inputs])
    function = cgutils.get_or_insert_function(builder.module, declared, f"llvm.{name}.{suffix}")
    return builder.call(function, inputs, **flags)


def _arithmetic(instruction: str) -> Callable[..., Any]:
    return lambda *call: getattr(call[1], instruction)(*_operands(*call), flags=["contract"])


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _prefix in ("", "i"):
        _define(getattr(operator, _prefix + _name), 2, _first_lanes, _arithmetic(_instruction))


def _address(context: Any, builder: Any, signature: Any, values: Any, width: int, step: int) -> Any:
    """The first two arguments are an array or a pointer, and an index in `step`s of numbers."""
    memory, start = signature.args[0], values[0]
    if isinstance(memory, types.Array):
        start = context.make_array(memory)(context, builder, start).data
    index = context.cast(builder, values[1], signature.args[1], types.intp)
    first = builder.gep(start, [builder.mul(index, index.type(step))])
    return builder.bitcast(
        first, context.get_value_type(_LanesType(memory.dtype, width)).as_pointer()
    )


@_builtin(2, lambda panel, row: _LanesType(panel.dtype))
def load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """load(panel, row): the lanes that start `row` times WIDTH numbers into a contiguous array."""
    return builder.load(_address(context, builder, signature, values, WIDTH, WIDTH), align=2)


@_builtin(3, lambda panel, row, lanes: types.none if lanes.dtype == panel.dtype else None)
def store(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """store(panel, row, lanes)."""
    builder.store(values[2], _address(context, builder, signature, values, WIDTH, WIDTH), align=2)
    return context.get_dummy_value()


@_builtin(2, lambda source, index: _LanesType(source.dtype, NARROW))
def load_narrow(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """load_narrow(source, index): NARROW numbers, from any place in an array or a tensor."""
    return builder.load(_address(context, builder, signature, values, NARROW, 1), align=4)


@_builtin(3, lambda target, index, lanes: types.none if lanes.dtype == target.dtype else None)
def store_narrow(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    builder.store(values[2], _address(context, builder, signature, values, NARROW, 1), align=4)
    return context.get_dummy_value()


@_builtin(2, lambda like, number: _LanesType(like.dtype, NARROW))
def full_narrow(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return full(context, builder, signature, values)


@_builtin(1, lambda lanes: _LanesType(types.uint16))
def shorten(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Round numbers in [0, 2) to 16 bits. With no sign and 7 of exponent, 9 are left for digits."""
    single = (
        values[0]
        if signature.args[0].dtype == types.float32
        else builder.fptrunc(values[0], _FLOATS)
    )
    rounded = builder.add(
        builder.bitcast(single, _WORDS), _WORDS([2 ** (DROPPED_BITS - 1)] * WIDTH)
    )
    return builder.trunc(builder.lshr(rounded, _WORDS([DROPPED_BITS] * WIDTH)), _SHORTS)


@_builtin(1, lambda lanes: _LanesType(types.float32))
def widen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Undo `shorten`."""
    words = builder.shl(builder.zext(values[0], _WORDS), _WORDS([DROPPED_BITS] * WIDTH))
    return builder.bitcast(words, _FLOATS)


@_builtin(2, lambda like, number: _LanesType(like.dtype))
def full(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """full(like, number): the number in each lane, in the dtype of an array or of other lanes."""
    return _broadcast(context, builder, values[1], signature.args[1], signature.return_type)


@_builtin(2, lambda lanes, index: lanes.dtype)
def lane(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """lane(lanes, index): one of the numbers."""
    return builder.extract_element(*values)


@_builtin(3, lambda lanes, index, number: lanes)
def with_lane(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """with_lane(lanes, index, number): a copy with one number replaced."""
    number = context.cast(builder, values[2], signature.args[2], signature.return_type.dtype)
    return builder.insert_element(values[0], number, values[1])


@_builtin(2, _first_lanes)
def maximum(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    first, second = _operands(context, builder, signature, values)
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


@_builtin(2, _first_lanes)
def minimum(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    first, second = _operands(context, builder, signature, values)
    return builder.select(builder.fcmp_ordered("<", first, second), first, second)


@_builtin(2, _first_lanes)
def quotient(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """quotient(first, second): first / second, or 0 where `second` is not positive."""
    first, second = _operands(context, builder, signature, values)
    positive = builder.fcmp_ordered(">", second, second.type(None))
    return builder.select(positive, builder.fdiv(first, second), second.type(None))


@_builtin(2, _first_lanes)
def drop_below(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """drop_below(lanes, limit): 0 in the lanes that are not above the limit."""
    lanes, limit = _operands(context, builder, signature, values)
    return builder.select(builder.fcmp_ordered(">", lanes, limit), lanes, lanes.type(None))


@_builtin(2, lambda first, second: types.int64)
def count_above(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    above = builder.fcmp_ordered(">", *_operands(context, builder, signature, values))
    return builder.ctpop(builder.zext(builder.bitcast(above, ir.IntType(WIDTH)), ir.IntType(64)))


@_builtin(1, _first_lanes)
def absolute(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return _llvm(builder, "fabs", values[0].type, values[0])


@_builtin(1, _first_lanes)
def sqrt(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return _llvm(builder, "sqrt", values[0].type, values[0])


@_builtin(1, lambda lanes: lanes.dtype)
def total(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    number = values[0].type.element
    return _llvm(
        builder, "vector.reduce.fadd", number, number(-0.0), values[0], fastmath=["reassoc"]
    )


@_builtin(1, _first_lanes)
def exp2(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """2 to a power for which the result is a normal number: a polynomial, times 2^(whole part)."""
    (powers,), bits = values, signature.return_type.dtype.bitwidth
    digits, degree = {32: (23, 5), 64: (52, 11)}[bits]
    floats, integers = powers.type, ir.VectorType(ir.IntType(bits), WIDTH)
    # Adding this rounds to a whole number, which then stands in the lowest bits.
    rounder = floats([1.5 * 2.0**digits] * WIDTH)
    rounded = builder.fadd(powers, rounder)
    fraction = builder.fsub(
        powers, _opaque(builder, builder.fsub(_opaque(builder, rounded), rounder))
    )
    nodes = np.polynomial.chebyshev.chebpts1(degree + 1) / 2
    highest, *rest = np.linalg.solve(np.vander(nodes), np.exp2(nodes)).tolist()
    result = floats([highest] * WIDTH)
    for coefficient in rest:
        result = _llvm(builder, "fmuladd", floats, result, fraction, floats([coefficient] * WIDTH))
    exponent = builder.shl(builder.bitcast(rounded, integers), integers([digits] * WIDTH))
    return builder.bitcast(builder.add(builder.bitcast(result, integers), exponent), floats)


def _opaque(builder: Any, value: Any) -> Any:
    """Keep the reordering of sums from undoing a rounding."""
    return _llvm(builder, "arithmetic.fence", value.type, value)


@helper
def read(like: Array, values: Array, first: int, factor: float) -> Lanes:
    """Return factor * values[first:], with the last one repeated where they run out."""
    lanes = full(like, 0)
    for index in range(WIDTH):
        lanes = with_lane(lanes, index, factor * values[min(first + index, len(values) - 1)])
    return lanes


@helper
def write(values: Array, first: int, lanes: Lanes, factor: float) -> None:
    for index in range(min(WIDTH, len(values) - first)):
        values[first + index] = factor * lane(lanes, index)
