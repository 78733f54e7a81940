"""The half-batch correction, which stops small batches from shrinking a generator's spread."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._estimators.common import Clouds
from .._tensors import TINY, send

# The halves x_1, x_2, y_1 and y_2 of each problem, and how the problems are grouped by shape.
GROUPS = ((0, 2), (0, 3), (1, 2), (1, 3)), ((0, 1),), ((2, 3),)
# One batch of all six problems has the least overhead, but computes gradients that are not needed.
# A CPU notices that where a half has more numbers than this.
ONE_BATCH_NUMBERS = 2**14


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
    # Random halves, so that data sorted by class splits fairly.
    x_halves, a_halves = _halves("x", clouds.x, clouds.a, draw(*clouds.a.shape), sizes[0])
    y_halves, b_halves = _halves("y", clouds.y, clouds.b, draw(*clouds.b.shape), sizes[1])
    points, weights = x_halves + y_halves, a_halves + b_halves
    together = sizes[0] == sizes[1] and (on_gpu or points[0].numel() <= ONE_BATCH_NUMBERS)
    groups = [GROUPS[0] + GROUPS[1] + GROUPS[2]] if together else GROUPS
    seeds, values = draw(6 * problems, 1).split([problems * len(group) for group in groups]), []
    for group, own_seeds in zip(groups, seeds, strict=True):
        fields = [
            torch.cat([halves[pair[side]] for pair in group])
            for halves in (points, weights)
            for side in (0, 1)
        ]
        values.append(value(Clouds(*fields), sigma.repeat(len(group), 1), own_seeds))
    across, within = (values[0] if together else torch.cat(values)).view(6, -1).split([4, 2])
    return across.mean(0) - within.mean(0)


def _halves(
    name: str, points: Tensor, weights: Tensor, keys: Tensor, size: int
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """Deal the points that have weight in turn, and give each half the whole cloud's mass."""
    if points.shape[1] < 2:
        raise ValueError(f"split=True needs at least two points in {name}. Use split=False.")
    order = send(keys, weights.device).where(weights != 0, -1).argsort(dim=1, descending=True)
    dealt, missing = weights.gather(1, order), 2 * size - points.shape[1]
    if missing:  # absent points fill the halves up
        order, dealt = pad(order, (0, missing)), pad(dealt, (0, missing))
    points = points.gather(1, order[..., None].expand(-1, -1, points.shape[2]))
    dealt = dealt.unflatten(1, (size, 2))
    masses = dealt.abs().sum(1, keepdim=True)  # a negative weight stays negative, and is reported
    dealt = dealt / masses.clamp(min=TINY) * masses.sum(2, keepdim=True)
    return points.unflatten(1, (size, 2)).unbind(2), dealt.unbind(2)
