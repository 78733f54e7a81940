"""The entropic transport plan itself, for callers who need more than a loss."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._backends.protocol import SQUARE, Band, Cost
from .._estimators.common import Clouds
from .._estimators.support import pick, put_back, support
from .._evaluation.devices import prepared, without_autocast
from .._evaluation.given_cost import (
    CostFunction,
    costs_between,
    dense_plan,
    dense_problem,
    in_cost_units,
    without_padding,
)
from .._evaluation.options import Reach, check_count, sinkhorn_options
from .._inputs import (
    ArrayLike,
    Cleaned,
    Coordinates,
    Inputs,
    as_clouds,
    as_points,
    as_sigma,
    as_tensor,
    input_device,
    to_output,
)
from .._solver import Critic, Plan, Schedule, Side, solve
from .._tensors import finite_log, send, take


class _GivenCost(NamedTuple):
    function: CostFunction
    y: Tensor  # in the caller's units


class _Layout(NamedTuple):
    """How the caller's inputs differ from the clean clouds that were solved."""

    batched: bool
    device: torch.device | None
    coordinates: Coordinates
    kept: list[Tensor] | None  # the indices in x and in y, if points of weight zero are left out


class Solution:
    """The plan a_i b_j exp((f_i + g_j - C_ij) / blur^p), which only `plan` builds.

    Its tensors carry no gradient, and have a leading axis of clouds if the input was batched.

    Attributes:
        f: The potential (N,) on x, with 0 for a point of weight zero.
        g: The potential (M,) on y.
        cost: The sum of plan_ij C_ij.
        converged: Whether the stopping rule was met.
        n_iters: The number of iterations, over all values of eps; for a batch, the most.
    """

    def __init__(self, cleaned: Cleaned, plan: Plan, layout: _Layout, given: _GivenCost | None):
        self._plan, self._cleaned, self._given, problem = plan, cleaned, given, plan.problem
        self._batched, self._device, self._coordinates, self._kept = layout
        self._p = p = 2 if problem.cost.kind == SQUARE else 1
        f, g = plan.rows.potential * (problem.a > 0), plan.columns.potential * (problem.b > 0)
        self.f = self._to_output(cleaned.from_units(self._put_back(f, False), p))
        self.g = self._to_output(cleaned.from_units(self._put_back(g, True), p))
        length = plan.length
        if given is not None:  # the solver's leaves out what is negative
            length = (dense_plan(plan, self._costs()) * self._costs()).sum((1, 2))[:, None]
        self.cost = self._to_output(cleaned.from_units(length, p))[..., 0]
        converged = plan.converged if cleaned.valid is None else plan.converged & cleaned.valid
        self.converged = to_output(converged.view(self.cost.shape), self._device)
        self.n_iters = int(plan.n_iters.max())

    def plan(self) -> Tensor:
        """Return the plan as a matrix (N, M)."""
        rows = self._put_back(dense_plan(self._plan, self._costs()), False)
        return self._to_output(self._put_back(rows.mT, True).mT)

    def transform(self, points: ArrayLike) -> Tensor:
        """Return where any points would go on average: the barycentric map. Not for p=1."""
        if self._p == 1 and self._given is None:
            raise ValueError(
                "With p=1 many plans cost the same, and their mean sends a whole line of points to "
                "one place. Solve with p=2."
            )
        plan, z, h = self._plan, self._as_points(points).detach(), self._plan.log_weights()
        if self._given is not None:
            weights = (h[:, None] - self._given_exponents(z)).softmax(2)
            return self._to_output(weights @ self._given.y.to(weights))
        problem, width = plan.problem, plan.eps.sqrt()[..., None]
        z, y = self._cleaned.place(z), problem.y.double()
        z, y = ((cloud - problem.origin) / width for cloud in (z, y))
        targets = self._pick(take(self._cleaned.given.y, self._cleaned.y_places), True).double()
        with without_autocast(y.device):
            means = problem.backend.pairs(z, y, Cost(SQUARE)).mean(h, targets)
        if (origin := self._coordinates.origin) is not None:
            means += origin.flatten().to(means)
        return self._to_output(means.where(z.isfinite(), torch.nan))

    def sample_pairs(
        self, n: int, *, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return indices (n,) into x and into y: independent draws from the plan."""
        check_count("n", n)
        if self._cleaned.valid is not None and not self._cleaned.valid.all():
            raise ValueError("The clouds hold NaN or inf, so there is no plan to draw from.")
        side, source = self._plan.rows, "cpu" if generator is None else generator.device
        shape, ends = (2, len(side.marginal), n), side.marginal.cumsum(1)
        levels = torch.rand(shape, generator=generator, dtype=torch.float64, device=source)
        for_rows, for_columns = send(levels, ends.device)
        rows = torch.searchsorted(ends, for_rows * ends[:, -1:], right=True)
        in_order, order = rows.sort(1)
        # Every segment fills this band, so the draw goes by the plan's masses alone.
        band = Band(torch.full_like(self._plan.eps, -1e30), torch.ones_like(self._plan.eps))
        drawn, _ = side.kernel.draw(side.other_scaling, band, in_order, for_columns)
        columns = torch.empty_like(rows).scatter_(1, order, drawn)
        if self._kept is not None:
            rows, columns = map(pick, self._kept, (rows, columns))
        i, j = (it.to(self._device or it.device) for it in (rows, columns))
        return (i, j) if self._batched else (i[0], j[0])

    def apply(self, features: ArrayLike, *, transpose: bool = False) -> Tensor:
        """Return plan @ features, or plan.T @ features. Gradients reach `features`.

        Args:
            features: (M,) or (M, ...) on the points of y; with `transpose`, on those of x.
            transpose: Carry the features from x to y instead.
        """
        plan = self._plan
        to, source = (plan.columns, plan.rows) if transpose else (plan.rows, plan.columns)
        present = self._cleaned.clouds[3 - transpose][..., None] > 0
        features = as_tensor("features", features, self._device).to(present.device)
        leading = present.shape[0 if self._batched else 1 : 2]
        if features.shape[: len(leading)] != leading:
            raise ValueError(
                f"features has shape {tuple(features.shape)}. Give it the leading axes "
                f"{tuple(leading)}: one row for each point of {'x' if transpose else 'y'}."
            )
        flat = features.reshape(*present.shape[:2], -1).double().where(present, 0)
        carried = _Carry.apply(self._pick(flat, not transpose), to, source)  # type: ignore[no-untyped-call]
        carried = self._put_back(carried, transpose)
        return self._to_output(carried.reshape(*carried.shape[:2], *features.shape[len(leading) :]))

    def critic(self, points: ArrayLike) -> Tensor:
        """Extend the potential `f` to any points. Gradients reach them.

        With p=1 it is 1-Lipschitz. Its mean over x less its mean over y is then a lower bound on
        W1, and so is that between any noisy copies of them. Under `reach`, it is `f` times
        1 + (blur / reach)^p.
        """
        plan, z = self._plan, self._as_points(points)
        if self._given is None:
            values = _Criticise.apply(self._cleaned.place(z), plan)  # type: ignore[no-untyped-call]
        else:
            h = plan.columns.potential / plan.eps + finite_log(plan.problem.b)
            values = -plan.eps * (h[:, None] - self._given_exponents(z)).logsumexp(2)
        return self._to_output(self._cleaned.from_units(values, self._p))

    def _pick(self, values: Tensor, of_y: bool) -> Tensor:
        return values if self._kept is None else pick(values, self._kept[of_y])

    def _put_back(self, values: Tensor, of_y: bool) -> Tensor:
        size = self._cleaned.clouds[of_y].shape[1]
        return values if self._kept is None else put_back(values, self._kept[of_y], size)

    def _as_points(self, points: ArrayLike) -> Tensor:
        points = self._coordinates.apply("points", points, self._batched)
        y = self._plan.problem.y if self._given is None else self._given.y
        points = as_points("points", points, self._batched, self._device).to(y.device)
        if (len(points), points.shape[2]) != (len(y), y.shape[2]) or not points.numel():
            raise ValueError(
                f"points has the shape {tuple(points.shape)}, as (clouds, points, numbers). "
                f"Give it {len(y)} with at least one point of {y.shape[2]}."
            )
        return points

    def _given_exponents(self, points: Tensor) -> Tensor:
        assert self._given is not None
        function, y = self._given
        costs = costs_between(function, points.to(y.dtype), y, self._device).to(self._plan.eps)
        return costs * (self._cleaned.in_units(1.0) / self._plan.eps)[..., None]

    def _costs(self) -> Tensor:
        if self._given is not None:
            return self._cleaned.clouds.x
        x, y = self._plan.problem.x, self._plan.problem.y
        distances = torch.cdist(x.double(), y.double(), compute_mode="donot_use_mm_for_euclid_dist")
        return distances if self._p == 1 else distances.square_().div_(2)

    def _to_output(self, values: Tensor) -> Tensor:
        values = self._cleaned.nan_where_invalid(values).to(self._cleaned.given.x.dtype, copy=True)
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
    p: int = 1,
    cost: CostFunction | None = None,
    tol: float | None = None,
    reach: Reach = None,
    batched: bool | None = None,
    backend: str = "auto",
    init: Solution | ArrayLike | None = None,
) -> Solution:
    """Solve the entropic transport problem between x and y.

    `init` is a warm start: the solution of a nearby problem with as many points in y, or its `g`.
    A poor one only costs time. The other arguments are those of `sinkhorn_divergence`.
    """
    options, device = sinkhorn_options(blur, tol, reach, p, backend), input_device(x, y)
    options.require_plan()
    # Copies, as the solution outlives the call, and an optimiser may move the points in place.
    coordinates = Coordinates.shared_by(x, y, batched=batched, movable=cost is None)
    inputs = as_clouds(Inputs(x, y, x_weights, y_weights, batched), coordinates)
    clouds, given = Clouds(*(part.detach().clone() for part in inputs)), None
    if cost is not None:
        given = _GivenCost(cost, without_padding(clouds.y, clouds.b))
        costs = costs_between(cost, without_padding(clouds.x, clouds.a), given.y, device).detach()
        clouds, options = clouds._replace(x=costs, y=costs.mT), in_cost_units(options)
    with prepared(clouds, as_sigma(0.0, clouds.x), options, not given) as (cleaned, request):
        clouds, kept = cleaned.clouds, None
        start = None if init is None else _start(init, cleaned, options.p)
        if cleaned.support_sizes and not given:
            clouds, kept = support(clouds, cleaned.support_sizes)
            start = None if start is None else pick(start, kept[1])
        problem = dense_problem(cleaned, request) if given else request.transport(clouds)
        plan = solve(problem, Schedule(request.blur), request.tol, start=start)
        return Solution(cleaned, plan, _Layout(bool(batched), device, coordinates, kept), given)


def _start(init: Solution | ArrayLike, cleaned: Cleaned, p: int) -> Tensor:
    b = cleaned.clouds.b
    g = as_tensor("init", init.g if isinstance(init, Solution) else init, None).detach().to(b)
    if g.numel() != b.numel():
        raise ValueError(f"init has {g.numel()} potentials and y has {b.numel()} points. Omit it.")
    g = g.nan_to_num(0, 0, 0).reshape(b.shape)
    return cleaned.in_units(take(g, cleaned.y_places), p)
