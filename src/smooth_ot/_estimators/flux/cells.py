"""Merging the points of large clouds in few dimensions, where the grid cannot take them.

That is under `reach`, or where flux is asked for by name. The points in a cell become one at their
mean, which changes the smoothed cloud only in the second order.
"""

import torch
from torch import Tensor

from ..._tensors import norms
from ..common import Clouds, Estimate, Estimator, Request, joined, select

MAX_DIM, MIN_POINTS = 3, 8000
# A cell's length is at most these shares of sigma, of the clouds' radius and of `reach`.
PER_SIGMA, PER_RADIUS, PER_REACH = 0.7, 1 / 4, 1 / 10
# Cells along an axis, so that three such numbers fit one integer. Points beyond are not merged.
SIDE = 2**20


def with_cells(estimator: Estimator, clouds: Clouds, request: Request) -> Estimate:
    (problems, n, dim), m = clouds.x.shape, clouds.y.shape[1]
    suitable = request.noise == "gaussian" and request.sites is None
    if dim > MAX_DIM or n + m < MIN_POINTS or not suitable:
        return estimator(clouds, request)
    return joined([_merged(estimator, *select(clouds, request, [row])) for row in range(problems)])


def _merged(estimator: Estimator, clouds: Clouds, request: Request) -> Estimate:
    origin = clouds.y.median(1, keepdim=True).values
    points = [cloud.double() - origin for cloud in clouds[:2]]
    radius = norms(torch.cat(points, 1)).median().clamp(min=request.sigma / SIDE)
    length = torch.minimum(PER_SIGMA * request.sigma, PER_RADIUS * radius)
    if request.reach is not None:
        length = length.minimum(PER_REACH * request.reach)
    (x, a, x_cells), (y, b, y_cells) = map(_merge, points, clouds[2:], [length] * 2)
    found = estimator(Clouds(x.to(clouds.x.dtype), y.to(clouds.x.dtype), a, b), request)

    def in_points(
        gradient: Tensor | None, masses: Tensor, cells: Tensor, weights: Tensor
    ) -> Tensor | None:
        return (
            None
            if gradient is None
            else (gradient / masses[..., None])[:, cells] * weights[..., None]
        )

    return found._replace(
        x=in_points(found.x, a, x_cells, clouds.a),
        y=in_points(found.y, b, y_cells, clouds.b),
        a=None if found.a is None else found.a[:, x_cells],
        b=None if found.b is None else found.b[:, y_cells],
    )


def _merge(points: Tensor, weights: Tensor, length: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the cells' means and masses, and each point's cell."""
    places = (points[0] / length).floor_().add_(SIDE // 2)
    outside = ((places < 0) | (places >= SIDE)).any(1) & (weights[0] > 0)
    keys = (
        places.clamp_(0, SIDE - 1)
        .long()
        .mul_(SIDE ** torch.arange(points.shape[2], device=points.device))
    )
    own_keys = -1 - torch.arange(len(places), device=points.device)
    distinct, cells = own_keys.where(outside, keys.sum(1)).unique(return_inverse=True)
    masses = weights.new_zeros(1, len(distinct)).index_add_(1, cells, weights)
    moments = points.new_zeros(*masses.shape, points.shape[2])
    moments.index_add_(1, cells, points * weights[..., None])
    masses.clamp_(min=1e-30 * masses.max())
    return moments / masses[..., None], masses, cells
