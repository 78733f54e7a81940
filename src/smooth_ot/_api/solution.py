"""The entropic transport plan itself, for callers who need more than a loss."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._estimators.common import DEFAULT_TOL, Clouds
from .._evaluation.devices import prepared, without_autocast
from .._evaluation.options import Options
from .._inputs import (
    ArrayLike,
    Cleaned,
    Inputs,
    as_clouds,
    as_points,
    as_sigma,
    as_tensor,
    input_device,
    to_output,
)
from .._solver import Critic, Plan, Schedule, Side, Transport, solve
from .._tensors import take


class Solution:
    """The plan a_i b_j exp((f_i + g_j - |x_i - y_j|) / blur), which is never built.

    Its tensors carry no gradient, and have a leading axis of clouds if the input was batched.

    Attributes:
        f: The potential (N,) on x, with 0 for a point of weight zero.
        g: The potential (M,) on y.
        cost: The sum of plan_ij |x_i - y_j|.
        converged: Whether the stopping rule was met.
        n_iters: The number of iterations, over all values of eps; for a batch, the most.
    """

    def __init__(self, cleaned: Cleaned, plan: Plan, batched: bool, device: torch.device | None):
        self._plan, self._cleaned, self._batched, self._device = plan, cleaned, batched, device
        problem = plan.problem
        self.f = self._to_output(cleaned.from_units(plan.rows.potential * (problem.a > 0)))
        self.g = self._to_output(cleaned.from_units(plan.columns.potential * (problem.b > 0)))
        self.cost = self._to_output(cleaned.from_units(plan.length))[..., 0]
        converged = plan.converged if cleaned.valid is None else plan.converged & cleaned.valid
        self.converged = to_output(converged.view(self.cost.shape), device)
        self.n_iters = int(plan.n_iters.max())

    def apply(self, features: ArrayLike, *, transpose: bool = False) -> Tensor:
        """Return plan @ features, or plan.T @ features. Gradients reach `features`.

        Args:
            features: (M,) or (M, ...) on the points of y; with `transpose`, on those of x.
            transpose: Carry the features from x to y instead.
        """
        plan = self._plan
        to, source = (plan.columns, plan.rows) if transpose else (plan.rows, plan.columns)
        present = (plan.problem.a if transpose else plan.problem.b)[..., None] > 0
        features = as_tensor("features", features, self._device).to(present.device)
        leading = present.shape[0 if self._batched else 1 : 2]
        if features.shape[: len(leading)] != leading:
            raise ValueError(
                f"features has shape {tuple(features.shape)}. Give it the leading axes "
                f"{tuple(leading)}: one row for each point of {'x' if transpose else 'y'}."
            )
        flat = features.reshape(*present.shape[:2], -1).double().where(present, 0)
        carried = _Carry.apply(flat, to, source)  # type: ignore[no-untyped-call]
        return self._to_output(carried.reshape(*carried.shape[:2], *features.shape[len(leading) :]))

    def critic(self, points: ArrayLike) -> Tensor:
        """Extend the potential `f` to any points, as a 1-Lipschitz function. Gradients reach them.

        Its mean over x less its mean over y is a lower bound on W1, and so is that between any
        noisy copies of them. Under `reach`, it is `f` times 1 + blur / reach.
        """
        own, cleaned = self._plan.problem.x, self._cleaned
        points = as_points("points", points, self._batched, self._device).to(own.device)
        if (len(points), points.shape[2]) != (len(own), own.shape[2]) or not points.numel():
            raise ValueError(
                f"points has the shape {tuple(points.shape)}, as (clouds, points, numbers). "
                f"Give it {len(own)} with at least one point of {own.shape[2]}."
            )
        per_unit = cleaned.in_units(1.0)[..., None]
        values = _Criticise.apply(points * per_unit, self._plan)  # type: ignore[no-untyped-call]
        return self._to_output(cleaned.from_units(values))

    def _to_output(self, values: Tensor) -> Tensor:
        values = self._cleaned.nan_where_invalid(values).to(self._plan.problem.x.dtype, copy=True)
        return to_output(values if self._batched else values[0], self._device)


class _Carry(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, to: Side, source: Side) -> Tensor:
        ctx.sides = source, to
        with without_autocast(features.device):
            return to.apply(features).double()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Carry.apply(gradient, *ctx.sides), None, None  # type: ignore[no-untyped-call]


class _Criticise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, points: Tensor, plan: Plan) -> Tensor:
        with without_autocast(points.device):
            finite = points.isfinite().all(-1, keepdim=True)
            values, ctx.slopes = Critic.of(plan, torch.float64).values_and_slopes(
                points.detach().where(finite, 0)
            )
        return values.where(finite[..., 0], torch.nan)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient[..., None] * ctx.slopes, None


def sinkhorn(
    x: ArrayLike,
    y: ArrayLike,
    blur: float,
    *,
    x_weights: ArrayLike | None = None,
    y_weights: ArrayLike | None = None,
    tol: float | None = None,
    reach: float | None = None,
    batched: bool | None = None,
    backend: str = "auto",
    init: Solution | ArrayLike | None = None,
) -> Solution:
    """Solve the entropic transport problem between x and y, for the cost |x - y|.

    `init` is a warm start: the solution of a nearby problem with as many points in y, or its `g`.
    A poor one only costs time. The other arguments are those of `sinkhorn_divergence`.
    """
    options = Options(blur=blur, tol=tol, reach=reach, backend=backend)
    options.require_plan()
    # Copies, as the solution outlives the call, and an optimiser may move the points in place.
    given = as_clouds(Inputs(x, y, x_weights, y_weights, batched))
    clouds = Clouds(*(part.detach().clone() for part in given))
    with prepared(clouds, as_sigma(0.0, clouds.x), options) as (cleaned, chosen):
        scaled_reach = None if reach is None else cleaned.in_units(reach)
        problem = Transport(*cleaned.clouds, scaled_reach, chosen, clouds.x.dtype)
        start = None if init is None else _start(init, cleaned)
        plan = solve(problem, Schedule(cleaned.in_units(blur)), tol or DEFAULT_TOL, start=start)
        return Solution(cleaned, plan, bool(batched), input_device(x, y))


def _start(init: Solution | ArrayLike, cleaned: Cleaned) -> Tensor:
    b = cleaned.clouds.b
    g = as_tensor("init", init.g if isinstance(init, Solution) else init, None).detach().to(b)
    if g.numel() != b.numel():
        raise ValueError(f"init has {g.numel()} potentials and y has {b.numel()} points. Omit it.")
    g = g.nan_to_num(0, 0, 0).reshape(b.shape)
    return cleaned.in_units(take(g, cleaned.y_places))
