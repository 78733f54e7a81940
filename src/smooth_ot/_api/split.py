"""The half-batch correction, which stops small batches from shrinking a generator's spread."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from .._estimators.common import Clouds
from .._tensors import TINY, send

# The halves x_1, x_2, y_1 and y_2 of each problem, and how the problems are grouped by shape.
GROUPS = ((0, 2), (0, 3), (1, 2), (1, 3)), ((0, 1),), ((2, 3),)
# One batch of all six problems has the least overhead, but computes gradients that are not needed.
# A CPU notices that where a half has more numbers than this.
ONE_BATCH_NUMBERS = 2**14

Halves = tuple[Tensor, ...]


def split_value(
    clouds: Clouds,
    sigma: Tensor,
    draw: Callable[..., Tensor],
    value: Callable[[Clouds, Tensor, Tensor], Tensor],
    on_gpu: bool,
) -> Tensor:
    """Return the mean of the four W(x_i, y_j), less W(x_1, x_2) / 2 and W(y_1, y_2) / 2."""
    problems, sizes = len(sigma), [(cloud.shape[1] + 1) // 2 for cloud in clouds[:2]]
    if on_gpu and max(sizes) <= 4 * min(sizes) + 512:  # padding costs less than two more calls
        sizes = [max(sizes)] * 2
    together = sizes[0] == sizes[1] and (
        on_gpu or problems * sizes[0] * clouds.x.shape[2] <= ONE_BATCH_NUMBERS
    )
    x, a = _filled_up("x", clouds.x, clouds.a, 2 * sizes[0])
    y, b = _filled_up("y", clouds.y, clouds.b, 2 * sizes[1])
    both = [(torch.cat([x, y]), torch.cat([a, b]))] if together else [(x, a), (y, b)]
    dealt = [_deal(points, weights, draw(*weights.shape), problems) for points, weights in both]
    points, weights = (sum(halves, ()) for halves in zip(*dealt, strict=True))
    groups = [GROUPS[0] + GROUPS[1] + GROUPS[2]] if together else GROUPS
    seeds, values = draw(6 * problems, 1).split([problems * len(group) for group in groups]), []
    for group, own_seeds in zip(groups, seeds, strict=True):
        fields = [
            torch.cat([halves[pair[side]] for pair in group])
            for halves in (points, weights)
            for side in (0, 1)
        ]
        values.append(value(Clouds(*fields), sigma.repeat(len(group), 1), own_seeds))
    whole = values[0] if together else torch.cat(values)
    across, within = whole.view(6, -1).split_with_sizes([4, 2])
    return across.mean(0) - within.mean(0)


def _filled_up(name: str, points: Tensor, weights: Tensor, size: int) -> tuple[Tensor, Tensor]:
    if points.shape[1] < 2:
        raise ValueError(f"split=True needs at least two points in {name}. Use split=False.")
    if missing := size - points.shape[1]:
        return pad(points, (0, 0, 0, missing)), pad(weights, (0, missing))
    return points, weights


def _deal(points: Tensor, weights: Tensor, keys: Tensor, problems: int) -> tuple[Halves, Halves]:
    """Deal the points that have weight in turn, and give each half the whole cloud's mass.

    The order is random, so that data sorted by class splits fairly.
    """
    order = send(keys, weights.device).where(weights != 0, -1).argsort(dim=1, descending=True)
    points = points.gather(1, order[..., None].expand_as(points)).unflatten(1, (-1, 2))
    # With absolute values in the sums, a negative weight stays negative, and is reported.
    halves = normalize(weights.gather(1, order).unflatten(1, (-1, 2)), 1, 1, TINY)
    halves = halves * torch.linalg.vector_norm(weights, 1, 1)[:, None, None]
    of_points, of_weights = (
        tuple(half for cloud in dealt.split(problems) for half in cloud.unbind(2))
        for dealt in (points, halves)
    )
    return of_points, of_weights
