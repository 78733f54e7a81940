"""The costs of a tile of pairs, and sums of features over it. `on_triton.launch` compiles these."""

from typing import NamedTuple

import triton.language as tl

from ..._compiled.primitives import Pointer, Values
from ..protocol import DISTANCE, RAMP, SQUARE

DIFFERENCES, PRODUCTS, STORED = range(3)
# A launch replaces these constants. Their values here are those of a solve in one program.
SOURCE, ROWS, COLUMNS, FEATURES = STORED, 64, 64, 4
DIM, COST, SLOPE, FLAT = 0, DISTANCE, 0.0, 0.0

# In float32, a difference of products has too few good digits below this share of its terms.
CANCELLATION = 1e-3
# The least size of a matrix product.
TENSOR_CORE = 16


class Clouds(NamedTuple):
    x: Pointer  # (B, n, DIM)
    y: Pointer  # (B, m, DIM)
    n: int
    m: int
    stored: Pointer  # the costs, if that is their SOURCE
    row_stride: int
    column_stride: int
    centres: Pointer  # products are taken around this point, so that a transpose rounds alike
    centre_stride: int


def rows_of(task: int, size: int) -> tuple[int, Values]:
    """Return a task's problem and rows."""
    blocks = (size + ROWS - 1) // ROWS
    return task // blocks, (task % blocks).to(tl.int32) * ROWS + tl.arange(0, ROWS)  # type: ignore[attr-defined]


def load_own(values: Pointer, problem: int, size: int, index: Values, clouds: Clouds) -> Values:
    """Load numbers per point in the clouds' dtype, with 0 past the end."""
    numbers = tl.load(values + problem * size + index, mask=index < size, other=0)
    return numbers.to(clouds.x.dtype.element_ty)


def _points(points: Pointer, problem: int, size: int, index: Values, dim: int) -> Pointer:
    """Past the end, the last point repeats."""
    return points + (problem * size + tl.minimum(index, size - 1)) * dim


def _sum_over_axes(x: Pointer, y: Pointer) -> Values:
    sums = tl.zeros((ROWS, COLUMNS), x.dtype.element_ty)
    for axis in range(DIM):
        gaps = tl.load(x + axis)[:, None] - tl.load(y + axis)[None, :]
        if COST == RAMP:
            sums += SLOPE * tl.maximum(tl.abs(gaps) - FLAT, 0.0)
        else:
            sums += gaps * gaps
    return sums


def _squares_from_products(x: Pointer, y: Pointer, centre: Pointer) -> Values:
    products = tl.zeros((ROWS, COLUMNS), tl.float32)
    x_squares = tl.zeros((ROWS, TENSOR_CORE), tl.float32)
    y_squares = tl.zeros((TENSOR_CORE, COLUMNS), tl.float32)
    for first in range(0, DIM, TENSOR_CORE):
        axes = first + tl.arange(0, TENSOR_CORE)
        origin = tl.load(centre + axes, mask=axes < DIM, other=0)
        left = tl.load(x[:, None] + axes[None, :], axes[None, :] < DIM, 0) - origin[None, :]
        right = tl.load(y[None, :] + axes[:, None], axes[:, None] < DIM, 0) - origin[:, None]
        # Three passes over the tensor cores. One alone has the 10 bits of TF32.
        products = tl.dot(left, right, products, input_precision="tf32x3")
        x_squares += left * left
        y_squares += right * right
    outer = tl.sum(x_squares, 1)[:, None] + tl.sum(y_squares, 0)[None, :]
    squares = outer - 2 * products
    close = squares < outer * CANCELLATION
    if tl.max(close.to(tl.int32)) > 0:
        squares = tl.where(close, _sum_over_axes(x, y), squares)
    return squares


def tile_costs(clouds: Clouds, problem: int, rows: Values, columns: Values) -> Values:
    n, m = clouds.n, clouds.m
    if SOURCE == STORED:
        at = rows[:, None] * clouds.row_stride + columns[None, :] * clouds.column_stride
        inside = (rows[:, None] < n) & (columns[None, :] < m)
        costs = tl.load(clouds.stored + problem * n * m + at, mask=inside, other=0)
    else:
        x, y = _points(clouds.x, problem, n, rows, DIM), _points(clouds.y, problem, m, columns, DIM)
        if SOURCE == PRODUCTS:
            costs = _squares_from_products(x, y, clouds.centres + problem * clouds.centre_stride)
        else:
            costs = _sum_over_axes(x, y)
        if COST == DISTANCE:
            costs = tl.sqrt(costs)
        elif COST == SQUARE:
            costs /= 2
    return costs


def feature_axes() -> Values:
    """Return the features that this task adds up."""
    return tl.program_id(1) * FEATURES + tl.arange(0, FEATURES)


def load_features(values: Pointer, problem: int, size: int, index: Values, width: int) -> Values:
    axes = feature_axes()[None, :]
    return tl.load(_points(values, problem, size, index, width)[:, None] + axes, axes < width, 0)


def store_features(
    out: Pointer, problem: int, size: int, rows: Values, width: int, sums: Values
) -> None:
    axes = feature_axes()[None, :]
    inside = (rows[:, None] < size) & (axes < width)
    tl.store(_points(out, problem, size, rows, width)[:, None] + axes, sums, inside)


def combine(weights: Values, features: Values) -> Values:
    if FEATURES >= TENSOR_CORE:
        sums = tl.dot(weights, features, input_precision="tf32x3")
    else:
        sums = tl.sum(weights[:, :, None] * features[None, :, :], 1)
    return sums


def combine_gaps(
    weights: Values, costs: Values, clouds: Clouds, problem: int, rows: Values, columns: Values
) -> Values:
    """Return sum_j weights_ij (x_i - y_j). Close pairs have large weights, and must not cancel."""
    sums = tl.zeros((ROWS, FEATURES), weights.dtype)
    by_differences = True
    if FEATURES >= TENSOR_CORE:
        own = load_features(clouds.x, problem, clouds.n, rows, DIM)
        others = load_features(clouds.y, problem, clouds.m, columns, DIM)
        sums = tl.sum(weights, 1)[:, None] * own - combine(weights, others)
        limit = CANCELLATION * tl.max(tl.abs(own), 1)[:, None]
        close = (costs > 0) & (costs < (limit if COST == DISTANCE else limit * limit))
        by_differences = tl.max(close.to(tl.int32)) > 0
    if by_differences:
        x = _points(clouds.x, problem, clouds.n, rows, DIM)
        y = _points(clouds.y, problem, clouds.m, columns, DIM)
        first = tl.program_id(1) * FEATURES
        for axis in range(first, tl.minimum(first + FEATURES, DIM)):
            gaps = tl.load(x + axis)[:, None] - tl.load(y + axis)[None, :]
            sums = tl.where(feature_axes() == axis, tl.sum(weights * gaps, 1)[:, None], sums)
    return sums
