"""The primitives of `primitives.py`, as Triton compiles them. A block is (offsets, mask).

Several threads may hold one entry, and the next load may come from any thread. So each store
stands between two barriers, which the interpreter could not show to be missing.
"""

from typing import Any

import triton.language as tl

from .primitives import BLOCK, Block, Pointer, Values


def block(row: int, size: int, start: int) -> Block:
    places = indices(start)
    return tl.cast(row, tl.int64) * size + places, places < size


def indices(start: int) -> Values:
    return start + tl.arange(0, BLOCK)


def load(source: Pointer, j: Block) -> Values:
    return gather(source, j[0], j)


def store(target: Pointer, j: Block, values: Values) -> None:
    scatter(target, j[0], j, values)


def gather(source: Pointer, index: Values, j: Block) -> Values:
    return tl.load(source + index, mask=j[1], other=0)


def scatter(target: Pointer, index: Values, j: Block, values: Values) -> None:
    tl.debug_barrier()
    tl.store(target + index, values, mask=j[1])
    tl.debug_barrier()


def scatter_add(target: Pointer, index: Values, j: Block, values: Values) -> None:
    tl.debug_barrier()
    tl.atomic_add(target + index, values, mask=j[1], sem="relaxed")
    tl.debug_barrier()


def read(source: Pointer, index: int) -> Any:
    return tl.load(source + index)


def write(target: Pointer, index: int, value: Any) -> None:
    tl.debug_barrier()
    tl.store(target + index, value)
    tl.debug_barrier()


def total(values: Values, j: Block) -> Any:
    return tl.sum(tl.where(j[1], values, 0))


def largest(values: Values, j: Block) -> Any:
    return tl.max(tl.where(j[1], values, -float("inf")))


def running_total(values: Values, j: Block) -> Values:
    return tl.cumsum(tl.where(j[1], values, 0), 0)


def real(values: Values) -> Values:
    # Unlike a cast, a sum keeps all the digits of a constant.
    return tl.full((), 0, tl.float64) + values


def integer(values: Values) -> Values:
    return tl.cast(values, tl.int64)


def where(condition: Values, first: Values, second: Values) -> Values:
    return tl.where(condition, first, second)


def maximum(first: Values, second: Values) -> Values:
    return tl.where(first > second, first, second)


def minimum(first: Values, second: Values) -> Values:
    return tl.where(first < second, first, second)


def absolute(values: Values) -> Values:
    return tl.abs(values)


def floor(values: Values) -> Values:
    return tl.floor(values)


def sqrt(values: Values) -> Values:
    return tl.sqrt(values)


def log(values: Values) -> Values:
    return tl.log(values)


def exp(values: Values) -> Values:
    return tl.exp(values)
