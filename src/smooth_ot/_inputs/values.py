"""Check the numbers, and make a clean problem of them: finite, centred and of unit size."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._backends import Backend, rounds_products
from .._sinkhorn import Transport
from .._tensors import norms, take, total
from .shapes import Clouds


@dataclass
class Cleaned:
    problem: Transport
    unit: Tensor  # the length that became 1
    a_total: Tensor  # what the weights were divided by
    b_total: Tensor
    validity: Tensor  # 1, or NaN for a problem with NaN or inf in it

    def weights_gradient(self, gradient: Tensor, weights: Tensor, divisor: Tensor) -> Tensor:
        """Undo the normalisation of `weights`. A point of weight zero is absent, and gets zero."""
        if self.problem.reach is None:
            gradient = gradient - total(weights * gradient)
        return (gradient * self.unit / divisor).where(weights > 0, 0)


def check_sigma(sigma: Tensor) -> None:
    if not ((sigma >= 0) & (sigma < torch.inf)).all():
        raise ValueError(
            f"sigma must be finite and at least 0, not {float(sigma.detach().min()):g}. "
            "To learn it, learn its logarithm."
        )


def clean(clouds: Clouds, sigma: Tensor | float, reach: float | None, backend: Backend) -> Cleaned:
    x, y, a, b = clouds
    weights = torch.cat([a, b], 1)
    if not (weights > 0).all():
        _check_weights(a, b)
        x, y = onto_heaviest(x, a), onto_heaviest(y, b)
    points = torch.cat([x, y], 1).double()
    finite = (points.sum((1, 2), keepdim=True) + total(weights)).isfinite()
    if not finite.all():  # all in one place is solved at once
        points, a, b = points.where(finite, 0), a.where(finite, 1), b.where(finite, 1)
    a_total, b_total = total(a), total(b)

    # The point nearest the mean, as the mean itself can be far from every point.
    mean = torch.cat([a / a_total, b / b_total], 1).mT @ points / 2
    points -= take(points, norms(points - mean).argmin(1, keepdim=True))
    unit = norms(points).amax(1, keepdim=True) + sigma
    unit = unit.where(unit > 0, 1)
    x, y = points.div_(unit).split([x.shape[1], y.shape[1]], 1)

    if reach is not None:
        a_total = b_total = torch.ones_like(unit)
    dtype = torch.float64 if rounds_products(x.device) else clouds.x.dtype
    scaled_reach = None if reach is None else reach / unit
    problem = Transport(x, y, a / a_total, b / b_total, scaled_reach, backend, dtype)
    return Cleaned(problem, unit, a_total, b_total, torch.ones_like(unit).where(finite, torch.nan))


def onto_heaviest(values: Tensor, weights: Tensor) -> Tensor:
    """Give the points of weight zero the values of the heaviest point."""
    return values.where(weights != 0, take(values, weights.argmax(1, keepdim=True)))


def _check_weights(a: Tensor, b: Tensor) -> None:
    def refuse(in_a: Tensor, in_b: Tensor, fault: str) -> None:
        # By problem first: split's last problems have halves of y in x's place, and the reverse.
        if len(found := torch.cat([in_a, in_b], 1).nonzero()):
            raise ValueError(f"{'xy'[found[0, 1]]}_weights {fault}")

    refuse((a < 0).any(1), (b < 0).any(1), "has a negative entry. Use abs, softmax or clamp.")
    remedy = "Give weight to a point, or two with split=True."
    refuse((a == 0).all(1), (b == 0).all(1), f"is all zero for a cloud. {remedy}")
