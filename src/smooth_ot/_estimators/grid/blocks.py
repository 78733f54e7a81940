"""The functions of `loops.py`, as Triton compiles them."""

from typing import Any

import triton.language as tl

from ..._compiled.primitives import BLOCK, Pointer, Values
from .loops import ORDER

# A tile of a product has this many cells of each fibre. Most axes are a few times as long.
TILE = 32
# A tile of a stencil is its last two axes.
PLANE = ORDER * ORDER


def to_float32(values: Values) -> Values:
    return tl.cast(values, tl.float32)


def cosine(values: Values) -> Values:
    return tl.cos(values)


def apply_along(
    fields: Pointer, target: int, source: int, matrices: Pointer, fibres: Any, add: bool
) -> None:
    # Within a field or a matrix, offsets fit 32 bits, which take half the registers.
    size, stride = tl.cast(fibres[0], tl.int32), tl.cast(fibres[1], tl.int32)
    first, stop = tl.cast(fibres[2], tl.int32), tl.cast(fibres[3], tl.int32)
    matrix = matrices + fibres[4]
    tl.debug_barrier()
    for start in range(first, stop, BLOCK // 16):
        fibre = start + tl.arange(0, BLOCK // 16)[None, :]
        starts = fibre // stride * stride * (size - 1) + fibre
        for row in range(0, size, TILE):
            rows = row + tl.arange(0, TILE)[:, None]
            out, inside = fields + target + (starts + rows * stride), (rows < size) & (fibre < stop)
            sums = tl.load(out, mask=inside & add, other=0)
            for inner in range(0, size, TILE // 2):
                k = inner + tl.arange(0, TILE // 2)
                across, down = k[None, :], k[:, None]
                entries = matrix + (rows * size + across)
                left = tl.load(entries, mask=(rows < size) & (across < size), other=0)
                cells = fields + source + (starts + down * stride)
                right = tl.load(cells, mask=(down < size) & (fibre < stop), other=0)
                sums = tl.dot(left, right, sums, input_precision="ieee")
            tl.debug_barrier()
            tl.store(out, sums, mask=inside)
    tl.debug_barrier()


def spread_weights(stencils: Any, problem: int, first: int, stop: int, weights: Pointer) -> None:
    for start in range(first, stop, BLOCK // 32):
        point = start + tl.arange(0, BLOCK // 32)[:, None]
        inside, nodes, shares, area = _plane(stencils, problem, point, stop, -1)
        shares *= tl.load(weights + point, mask=point < stop, other=0)
        for layer in range(_layers(stencils)):
            node, share, _ = _axes(stencils, problem, point, stop, -1, layer, 0, stencils.dim - 2)
            tl.atomic_add(nodes + node * area, shares * share, mask=inside, sem="relaxed")


def sample_field(stencils: Any, problem: int, first: int, stop: int, axis: int, out: Any) -> None:
    target, axes = out
    for start in range(first, stop, BLOCK // 32):
        point, outer = start + tl.arange(0, BLOCK // 32)[:, None], stencils.dim - 2
        for k in range(axes):
            inside, nodes, shares, area = _plane(stencils, problem, point, stop, axis + k)
            sums = shares * 0
            for layer in range(_layers(stencils)):
                node, share, _ = _axes(stencils, problem, point, stop, axis + k, layer, 0, outer)
                sums += share * tl.load(nodes + node * area, mask=inside, other=0)
            values = tl.sum(sums * shares, 1, keep_dims=True)
            tl.store(target + point * axes + k, values, mask=point < stop)


def _layers(stencils: Any) -> Any:
    """Return the number of 8 by 8 planes in a stencil, which is 8^(D − 2)."""
    return 1 << 3 * tl.maximum(stencils.dim - 2, 0)


def _plane(stencils: Any, problem: int, point: Values, stop: int, derivative: int) -> Any:
    """Return the mask, the pointers and the shares along the last two axes, and their cells."""
    entry, dim = tl.arange(0, PLANE)[None, :], stencils.dim
    node, share, area = _axes(
        stencils, problem, point, stop, derivative, entry, tl.maximum(dim - 2, 0), dim
    )
    inside = (point < stop) & ((entry < ORDER) | (dim > 1))
    return inside, stencils.field + problem * stencils.cells + node, share, area


def _axes(
    stencils: Any,
    problem: int,
    point: Values,
    stop: int,
    derivative: int,
    entry: Values,
    low: int,
    high: int,
) -> Any:
    """Return the nodes and shares along the axes from `low` to `high`, and those axes' cells.

    The octal digits of `entry` count the stencil's nodes along each.
    """
    dtype: tl.constexpr = stencils.table.dtype.element_ty
    nodes = tl.cast(point + entry, tl.int64) * 0
    shares, cells = tl.cast(nodes + 1, dtype), tl.full((), 1, tl.int64)
    for axis in range(low, high):
        size = tl.load(stencils.sizes + problem * stencils.dim + axis)
        place = tl.load(stencils.places + point * stencils.dim + axis, mask=point < stop, other=0)
        place -= ORDER // 2 - 1
        node = tl.maximum(0, tl.minimum(tl.cast(place, tl.int64), size - ORDER))
        digit = (entry >> 3 * (high - 1 - axis)) % ORDER
        coefficients = stencils.table + tl.where(axis == derivative, PLANE, 0) + digit
        fraction, share = tl.cast(place - node, dtype), shares * 0
        for power in tl.static_range(ORDER):
            share = share * fraction + tl.load(coefficients + power * ORDER)
        nodes, shares, cells = nodes * size + node + digit, shares * share, cells * size
    return nodes, shares, cells
