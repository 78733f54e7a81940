"""A check of Triton on a device, as a card or a compiler may get wrong what others get right."""

from dataclasses import replace

import torch
from torch import Tensor

from .._backends import PAIRS
from .._backends.protocol import Backend
from .._errors import BackendError
from .._estimators.common import Clouds, Request, Wanted
from .._estimators.flux import flux
from .._solver import Schedule, solve

# Sizes that fill no tile, in a dimension that reaches the tensor cores.
N, M, DIM = 45, 38, 40
SIGMA, BLUR, TOL = 0.3, 0.05, 1e-3


def compare_triton_with_torch(device: torch.device) -> None:
    """Solve one small problem both ways, and raise a `BackendError` unless they agree."""
    generator = torch.Generator().manual_seed(0)
    points = torch.rand(1, N + M, DIM, generator=generator, dtype=torch.float32, device="cpu")
    x, y = points.to(device).tensor_split([N], 1)
    one = x.new_ones((1, 1), dtype=torch.float64)
    clouds = Clouds(x, y, one.repeat(1, N) / N, one.repeat(1, M) / M)
    by_triton = Request(SIGMA * one, Backend(PAIRS["triton"], True), Wanted(True), one.long())
    by_torch = replace(by_triton, backend=Backend(PAIRS["torch"], True))

    # Triton takes the solver's steps on both sides, so check its plan by the definition too.
    plan = solve(by_triton.transport(clouds), Schedule(BLUR * one), TOL)
    f, g = plan.rows.potential[..., None], plan.columns.potential[:, None]
    dense = ((f + g - torch.cdist(x.double(), y.double())) / BLUR).exp()
    _require("a plan's marginal", dense.mean(2), one.expand(1, N), 10 * TOL)
    found, expected = (flux(it.transport(clouds), it) for it in (by_triton, by_torch))
    _require("the value", found.value, expected.value, 0.01)
    assert found.x is not None and expected.x is not None  # noqa: PT018
    _require("the gradient", found.x, expected.x, 0.1)


def _require(what: str, found: Tensor, expected: Tensor, tolerance: float) -> None:
    error = float((found - expected).norm() / expected.norm())
    if not error <= tolerance:
        raise BackendError(f"In a small problem, {what} differed from torch's by {error:.1%}.")
