"""What a program is written in, as numba compiles it. `blocks.py` has the same names for Triton.

A program goes through a problem's points a block at a time:

    error = real(0)
    for start in range(0, size, BLOCK):
        j = block(problem, size, start)
        gap = load(wanted, j) - load(actual, j)
        store(gradient, j, gap)
        error += total(absolute(gap), j)
    write(errors, problem, error)

Here a block is one point, and LLVM vectorises the loop. On a GPU it is a point for each thread.
"""

import math
from typing import Any, TypeVar

import numpy as np

from .launch import helper

TRITON_TWIN = "smooth_ot._compiled.blocks"
BLOCK = 1

Pointer = Any  # a tensor, as compiled code sees it
Block = Any  # which of its entries
Values = Any  # a number for each of them, or one for all
Number = TypeVar("Number", int, float)

_NODES = np.polynomial.chebyshev.chebpts1(12) / 2
_EXP2_COEFFICIENTS = tuple(np.linalg.solve(np.vander(_NODES), np.exp2(_NODES)).tolist())


@helper
def block(row: int, size: int, start: int) -> Block:
    """Return the entries from `start` on, in one row of a tensor of the shape (rows, size)."""
    return row * size + start


@helper
def indices(start: int) -> Values:
    """Return the places of those entries in their row."""
    return start


@helper
def load(source: Pointer, j: Block) -> Values:
    return source[j]


@helper
def store(target: Pointer, j: Block, values: Values) -> None:
    target[j] = values


@helper
def gather(source: Pointer, index: Values, j: Block) -> Values:
    """Load from a computed place for each entry of the block."""
    return source[index]


@helper
def scatter(target: Pointer, index: Values, j: Block, values: Values) -> None:
    target[index] = values


@helper
def scatter_add(target: Pointer, index: Values, j: Block, values: Values) -> None:
    """Places may repeat. On a CPU, no other task may add to the same ones."""
    target[index] += values


@helper
def read(source: Pointer, index: int) -> Any:
    """Return one number."""
    return source[index]


@helper
def write(target: Pointer, index: int, value: Any) -> None:
    target[index] = value


@helper
def total(values: float, j: Block) -> float:
    return values


@helper
def largest(values: float, j: Block) -> float:
    return values


@helper
def running_total(values: Values, j: Block) -> Values:
    """Return the sum up to each entry of the block, with that entry."""
    return values


@helper
def real(values: Values) -> float:
    return np.float64(values)


@helper
def integer(values: Values) -> Values:
    """Round toward zero, to int64."""
    return np.int64(values)


@helper
def where(condition: Values, first: Number, second: Number) -> Number:
    return first if condition else second


@helper
def maximum(first: Number, second: Number) -> Number:
    """If either is NaN, this and `minimum` return `second`."""
    return first if first > second else second


@helper
def minimum(first: Number, second: Number) -> Number:
    return first if first < second else second


@helper
def absolute(values: Values) -> Values:
    return abs(values)


@helper
def floor(values: Values) -> float:
    return np.floor(values)  # type: ignore[no-any-return]


@helper
def sqrt(values: Values) -> float:
    return math.sqrt(values)


@helper
def log(values: Values) -> float:
    return np.log(values)  # type: ignore[no-any-return]


@helper
def exp(values: Values) -> float:
    """A polynomial times a power of 2, because a call to the C library would not vectorise."""
    power = minimum(1020.0, maximum(-1020.0, values / math.log(2)))
    whole, result = np.rint(power), 0.0
    for coefficient in _EXP2_COEFFICIENTS:
        result = result * (power - whole) + coefficient
    return result * np.int64((np.int32(whole) + 1023) << 52).view(np.float64)
