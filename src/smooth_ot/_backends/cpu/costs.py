"""The costs of all pairs, a tile at a time.

In few dimensions they come from differences. In many, a matrix product is several times faster.
It cancels for close pairs, so those are done again from differences.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..._compiled import helper, parallel, parts_for
from ..._compiled.lanes import (
    NARROW,
    WIDTH,
    Array,
    absolute,
    count_above,
    full,
    load,
    maximum,
    read,
    sqrt,
    store,
)
from ..._tensors import norms, rounds_products
from ..protocol import DISTANCE, RAMP, Cost
from .panels import Tile, costs_of, count_panels, new_panel, share_of

# From this many coordinates or features on, a matrix product beats a loop, if there are enough
# multiplications to pay for setting it up.
MANY_DIMENSIONS, LEAST_PRODUCT = 32, 2**21
# A pair is close if its squared distance is under this share of its squared norms. The product
# then leaves fewer than five of float32's digits.
CLOSE = 1 / 128
# A tile that is not kept has about this many pairs, and stays in the CPU's last cache.
TILE_PAIRS = 2**20
# But it has this many panels for each thread: a pair for the 16-bit kernel, and more for a product.
LEAST_PANELS, LEAST_PRODUCT_PANELS = 2, 4


def new_panels(dtype: torch.dtype, *shape: int) -> Array:
    """Unlike NumPy, torch starts its memory on a cache line."""
    return torch.empty(*shape, WIDTH, dtype=dtype, device="cpu").numpy()


def suits_products(x: Tensor, values: Tensor) -> bool:
    """For a sum over all pairs of the points x and the rows of `values`."""
    large = values.shape[2] >= MANY_DIMENSIONS and x.shape[1] * values.numel() >= LEAST_PRODUCT
    return large and not rounds_products(values)


class Costs:
    """For clouds x (B, N, D) and y (B, M, D). With `keep`, they are computed only once."""

    def __init__(self, x: Tensor, y: Tensor, cost: Cost, keep: bool = False):
        self.x, self.y, self.cost, self.arrays = x, y, cost, (x.numpy(), y.numpy())
        self.by_products = suits_products(x, y) and cost.kind != RAMP
        self._shape = problems, panels, size = x.shape[0], count_panels(x.shape[1]), y.shape[1]

        least = LEAST_PRODUCT_PANELS if self.by_products else LEAST_PANELS
        step = max(least * torch.get_num_threads(), TILE_PAIRS // (2 * WIDTH * size) * 2)
        together = max(1, step // panels)
        # Each tile's first problem, its problems, its first panel and its panels.
        self._spans = [
            (problem, min(together, problems - problem), panel, min(step, panels - panel))
            for problem in range(0, problems, together)
            for panel in range(0, panels, step)
        ]
        self.kept = _tile(new_panels(self.x.dtype, *self._shape), 0, 0) if keep else None
        for tile in self.tiles() if keep else ():
            self._fill(tile)

    @cached_property
    def T(self) -> "Costs":
        """The same costs from the other cloud, with the same rounding if they are kept."""
        other = Costs(self.y, self.x, self.cost)
        if self.by_products:
            other.centred, other.norms = self.centred[::-1], self.norms[::-1]
        if self.kept is not None and self.x.shape[2] >= MANY_DIMENSIONS:
            other.kept = tile = _tile(new_panels(self.x.dtype, *other._shape), 0, 0)
            _transpose(len(tile.costs) * tile.parts, tile.costs.size, tile, self.kept.costs)
        return other

    @cached_property
    def centred(self) -> tuple[Tensor, ...]:
        """x and y around the mean of some of y, each filled up to whole panels."""
        centre = self.y[:, :: -(-self.y.shape[1] // WIDTH)].mean(1, keepdim=True)

        def centred(points: Tensor) -> Tensor:
            problems, size, dim = points.shape
            if size % WIDTH == 0:
                return points - centre
            out = points.new_empty(problems, WIDTH * count_panels(size), dim)
            out[:, size:] = torch.sub(points, centre, out=out[:, :size])[:, -1:]
            return out

        return centred(self.x), centred(self.y)

    @cached_property
    def norms(self) -> tuple[Array, ...]:
        return tuple(norms(points).numpy() for points in self.centred)

    def tiles(self, filled: bool = True) -> Iterator[Tile]:
        """Unless the costs are kept, each tile overwrites the one before."""
        if self.kept is not None:
            for problem, problems, panel, panels in self._spans:
                part = self.kept.costs[problem : problem + problems, panel : panel + panels]
                yield _tile(part, problem, panel)
            return
        memory = new_panels(self.x.dtype, *self._spans[0][1::2], self._shape[2])
        for problem, problems, panel, panels in self._spans:
            tile = _tile(memory[:problems, :panels], problem, panel)
            if filled:
                self._fill(tile)
            yield tile

    def _fill(self, tile: Tile) -> None:
        tasks, (x, y) = len(tile.costs) * tile.parts, self.arrays
        if not self.by_products:
            work = tile.costs.size * (1 + x.shape[2] // NARROW)  # an operation takes several lanes
            _from_differences(tasks, work, tile, x, y, self.cost)
            return
        problems, rows = extent_of(tile)
        products = self.centred[1][problems, : y.shape[1]].bmm(self.centred[0][problems, rows].mT)
        _from_products(tasks, tile.costs.size, tile, x, y, self.cost, products.numpy(), *self.norms)


def extent_of(tile: Tile) -> tuple[slice, slice]:
    """Return its problems and its points of x."""
    (problems, panels), problem, panel = tile.costs.shape[:2], tile.first_problem, tile.first_panel
    return slice(problem, problem + problems), slice(WIDTH * panel, WIDTH * (panel + panels))


def _tile(costs: Array, problem: int, panel: int) -> Tile:
    return Tile(costs, problem, panel, parts_for(*costs.shape[:2]))


@parallel
def _from_differences(task: int, tile: Tile, x: Array, y: Array, cost: Cost) -> None:
    problem, start, stop = share_of(task, tile)
    packed, others = new_panel(x.shape[2], x), y[problem]
    for panel in range(start, stop):
        out = costs_of(tile, problem, panel)
        for axis in range(len(packed)):
            store(packed, axis, read(packed, x[problem, :, axis], panel * WIDTH, 1.0))
        for j in range(len(out)):
            total = full(out, 0)
            if cost.kind == RAMP:
                for axis in range(len(packed)):
                    total += maximum(absolute(load(packed, axis) - others[j, axis]) - cost.flat, 0)
            else:
                for axis in range(len(packed)):
                    gap = load(packed, axis) - others[j, axis]
                    total += gap * gap
            store(out, j, total)
        _finish(out, cost)


@parallel
def _from_products(
    task: int,
    tile: Tile,
    x: Array,
    y: Array,
    cost: Cost,
    products: Array,
    x_norms: Array,
    y_norms: Array,
) -> None:
    problem, start, stop = share_of(task, tile)
    own_products, panels = products[problem - tile.first_problem], tile.costs.shape[1]
    for panel in range(start, stop):
        out, own = costs_of(tile, problem, panel), load(x_norms[problem], panel)
        for j in range(len(out)):
            both = own * own + y_norms[problem, j] * y_norms[problem, j]
            squares = both - 2 * load(own_products, j * panels + panel - tile.first_panel)
            store(out, j, squares)
            for index in range(WIDTH if count_above(CLOSE * both, squares) else 0):
                i = panel * WIDTH + index
                if out[j, index] < CLOSE * (x_norms[problem, i] ** 2 + y_norms[problem, j] ** 2):
                    out[j, index] = _square(x[problem, min(i, x.shape[1] - 1)], y[problem, j])
        _finish(out, cost)


@helper
def _square(first: Array, second: Array) -> float:
    total = first[0] - first[0]  # 0, in their dtype
    for axis in range(len(first)):
        gap = first[axis] - second[axis]
        total += gap * gap
    return total  # type: ignore[no-any-return]


@helper
def _finish(sums: Array, cost: Cost) -> None:
    """Turn the sums over the coordinates into costs."""
    factor = cost.slope if cost.kind == RAMP else 0.5
    for j in range(len(sums)):
        store(sums, j, sqrt(load(sums, j)) if cost.kind == DISTANCE else factor * load(sums, j))


@parallel
def _transpose(task: int, tile: Tile, source: Array) -> None:
    problem, start, stop = share_of(task, tile)
    for panel in range(start, stop):
        out = costs_of(tile, problem, panel)
        for other in range(source.shape[1]):
            block = out[other * WIDTH : (other + 1) * WIDTH]
            for index in range(WIDTH):
                row = source[
                    problem, other, np.uintp(min(panel * WIDTH + index, source.shape[2] - 1))
                ]
                for j in range(len(block)):
                    block[j, index] = row[j]
