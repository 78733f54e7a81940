"""The divergence from geomloss's `SamplesLoss`, for matching numbers published with it."""

import warnings
from contextlib import nullcontext, suppress
from dataclasses import replace

import torch
from torch import Tensor

from ._backends.keops import compiling, load_keops
from ._backends.protocol import SQUARE
from ._errors import BackendError, ConvergenceWarning
from ._estimators.common import Estimate, Request
from ._estimators.divergence import sharp_plan
from ._solver import Transport

NAME = "geomloss"
# geomloss takes some 10 / tol steps.
MIN_TOL = 1e-4
# With more pairs, geomloss turns to KeOps.
DENSE_PAIRS = 5000**2
# geomloss floors distances at 1e-4, whatever their unit. In this unit the floor does no harm.
EXTENT = 1e5
# geomloss takes one step for each eps and tests nothing. So eps falls ever more slowly, until
# the answer holds still.
SCALINGS = [1 - 0.04 / 4**level for level in range(6)]


def check_options(tol: float | None, shared: bool, two_reaches: bool) -> None:
    if two_reaches:
        raise ValueError('geomloss has one reach for both sides. Use backend="auto".')
    if tol is not None and tol < MIN_TOL:
        raise ValueError(f'geomloss cannot reach a tol below {MIN_TOL}. Use backend="auto".')
    if shared:
        raise ValueError('geomloss cannot share work in a process_group. Use backend="auto".')


def divergence(problem: Transport, request: Request) -> Estimate:
    eps = sharp_plan(problem, request).eps if request.blur is None else request.blur
    if request.sites is not None:
        problem = replace(problem, x=request.sites[0], y=request.sites[1])
    each = [_converged(problem, *own, request.tol) for own in enumerate(eps.view(-1).tolist())]
    return Estimate(*map(torch.stack, zip(*each, strict=True)))._replace(sigma=0 * eps)


def _converged(problem: Transport, index: int, eps: float, tol: float) -> list[Tensor]:
    before = _run(problem, index, eps, SCALINGS[0])
    # The value, then the points' gradients: each with its tolerance and its rounding error.
    rounding = problem.scales.resolution[index].item(), 1e-6 * problem.a[index].norm().item()
    limits = [(tol, rounding[0]), (5 * tol, rounding[1]), (5 * tol, rounding[1])]
    for scaling in SCALINGS[1:]:
        after = _run(problem, index, eps, scaling)
        checks = zip(before, after, limits, strict=False)
        if all(
            (new - old).norm() <= share * new.norm() + floor for old, new, (share, floor) in checks
        ):
            return after
        before = after
    warnings.warn(
        f'geomloss did not reach tol={tol:g}. Raise blur or tol, or use backend="auto".',
        ConvergenceWarning,
        stacklevel=2,
    )
    return before


def _run(problem: Transport, index: int, eps: float, scaling: float) -> list[Tensor]:
    """Return the value, and its gradients in x, y, a and b."""
    with suppress(BackendError):  # geomloss imports KeOps, but can do without it
        load_keops()
    from geomloss import SamplesLoss

    p = 2 if problem.cost.kind == SQUARE else 1
    zoom = EXTENT / max(problem.scales.extent[index].item(), eps ** (1 / p))
    reach = None if problem.reach is None else problem.reach[index].item()
    loss = SamplesLoss(
        "sinkhorn",
        p=p,
        blur=zoom * eps ** (1 / p),
        reach=reach and zoom * reach ** (1 / p),
        diameter=2 * EXTENT,
        scaling=scaling,
    )
    (_, n, dim), m = problem.x.shape, problem.y.shape[1]
    formulas = f"geomloss {dim} {problem.x.device}"
    # The two modes also restore the caller's grad mode, which SamplesLoss changes.
    with (
        compiling(formulas) if n * m > DENSE_PAIRS else nullcontext(),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        sources = *problem.centred(torch.float64).tensor_split([n], 1), problem.a, problem.b
        x, y, a, b = inputs = [source[index].clone().requires_grad_() for source in sources]
        value = loss(a, zoom * x, b, zoom * y) / zoom**p
        gradients = torch.autograd.grad(value, inputs)
    # geomloss's backward pass has reach + eps / 2 where the derivative has reach + eps.
    correction = 1 if reach is None else (reach + eps) / (reach + eps / 2)
    return [value.detach().view(1), *(correction * gradient for gradient in gradients)]
