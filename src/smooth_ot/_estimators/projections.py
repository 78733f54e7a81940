"""Bounds from the clouds' principal axes, along which the line and the grid can measure them.

Projecting cannot raise the distance, and Gaussian noise stays Gaussian. Putting the points back
raises it by at most how far they move, which is nothing for data of low rank.
"""

import math
from functools import cached_property

import torch
from torch import Tensor

from .._solver import Transport
from .._tensors import dot, norms, scaled, weighted_sum
from . import grid
from .common import Clouds, Request
from .line import line

# An axis with a smaller share of the largest spread is rounding.
FLAT = 1e-5
# Where the data have more axes, a grid gives only a lower bound, and must be cheap.
PARTIAL_AXES = 3
PARTIAL = grid.MEASURING._replace(cheap_cells=1e4, allowances={2: 2e7, 3: 2e7})
# The projected value stands if the other axes could add no more than this share to it.
LEFT_OUT = 0.01
# Several times the largest error that the line's quadrature has shown for Gaussian noise.
LINE_ERROR = 1e-3


class Projections:
    def __init__(self, problem: Transport):
        self._problem = problem

    def bounds(self, request: Request) -> tuple[float, float | None, float]:
        """Return a lower bound, the value if the axes hold all of it, and an upper bound."""
        if request.noise != "gaussian":
            return 0.0, None, math.inf
        problem, (centred, axes) = self._problem, self._axes
        rank = axes.shape[1]
        first = rank if rank <= grid.MAX_DIM else PARTIAL_AXES
        for count in [first, *range(min(first - 1, PARTIAL_AXES), 0, -1)] if request.sigma else [1]:
            flat = centred @ axes[:, :count]
            x, y = flat.tensor_split([problem.x.shape[1]], 1)
            if found := _bounds(Clouds(x, y, problem.a, problem.b), request, count == rank):
                break
        assert found  # the line takes any clouds
        moved = 0.0
        if count < centred.shape[2]:
            moved = dot(problem.weights, norms(centred - flat @ axes[:, :count].T)).item()
        return found[0], found[1] if moved <= LEFT_OUT * found[1] else None, found[2] + moved

    @cached_property
    def _axes(self) -> tuple[Tensor, Tensor]:
        """Return the points around their mean, and the axes (D, rank) that are not flat."""
        points, weights = self._problem.centred(torch.float64), self._problem.weights / 2
        centred = points - weighted_sum(points, weights)
        _, sizes, axes = torch.linalg.svd(scaled(centred, weights.sqrt())[0], full_matrices=False)
        return centred, axes[: max(1, int((sizes > FLAT * sizes[0]).sum()))].T


def _bounds(clouds: Clouds, request: Request, whole: bool) -> tuple[float, ...] | None:
    if clouds.x.shape[2] == 1:
        value = line(clouds, request).value.item()
        error = LINE_ERROR * value if request.sigma else 0.0
        return value - error, value, value + error
    layout = grid.layout(clouds, request, grid.MEASURING if whole else PARTIAL)
    return layout and tuple(bound.item() for bound in grid.bounds(request, layout))
