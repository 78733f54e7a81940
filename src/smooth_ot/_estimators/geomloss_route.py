"""The divergence from geomloss's `SamplesLoss`, for matching numbers published with it."""

import torch
from torch import Tensor

from .._sinkhorn import Transport
from .common import Estimate

# geomloss floors distances at 1e-4, whatever their unit. In this unit the floor does no harm.
EXTENT = 1e5


def through_geomloss(problem: Transport, eps: Tensor, tol: float) -> Estimate:
    """geomloss takes one step for each eps, so a slower fall of eps stands in for a tolerance."""
    each = [_one_problem(problem, index, float(blur), tol) for index, blur in enumerate(eps)]
    return Estimate(*(torch.stack(field) for field in zip(*each, strict=True)))


def _one_problem(problem: Transport, index: int, blur: float, tol: float) -> list[Tensor]:
    from geomloss import SamplesLoss

    extent = max(float(problem.extent[index]), blur)
    zoom = EXTENT / extent
    reach = None if problem.reach is None else float(problem.reach[index])
    loss = SamplesLoss(
        "sinkhorn",
        p=1,
        blur=zoom * blur,
        reach=reach and zoom * reach,
        diameter=2 * EXTENT,
        scaling=1 - tol / 2,
    )
    # These also restore the caller's grad mode, which SamplesLoss changes.
    with torch.inference_mode(False), torch.enable_grad():
        inputs = [
            t[index].clone().requires_grad_() for t in (problem.x, problem.y, problem.a, problem.b)
        ]
        x, y, a, b = inputs
        value = loss(a[:, 0], zoom * x, b[:, 0], zoom * y) / zoom
        gradients = torch.autograd.grad(value, inputs)
    # geomloss's backward pass has reach + blur / 2 where the derivative has reach + blur.
    correction = 1 if reach is None else (reach + blur) / (reach + blur / 2)
    return [value.detach().view(1, 1), *(correction * gradient for gradient in gradients)]
