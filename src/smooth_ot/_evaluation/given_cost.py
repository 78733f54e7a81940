"""Transport for a cost function of the caller's, whose matrices are dense and carry gradients."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._estimators.common import Clouds, Request
from .._estimators.divergence import weight_slope
from .._estimators.support import support
from .._inputs import Cleaned, are_equal, as_sigma, to_output
from .._solver import DenseTransport, Plan, Schedule, solve
from .._tensors import finite_log
from .devices import prepared
from .options import Options

CostFunction = Callable[[Tensor, Tensor], Tensor]


def costs_between(cost: CostFunction, x: Tensor, y: Tensor, device: torch.device | None) -> Tensor:
    """Call the function on the device of the caller's inputs."""
    costs, shape = cost(to_output(x, device), to_output(y, device)), (*x.shape[:2], y.shape[1])
    if costs.shape != shape:
        raise ValueError(f"cost gave the shape {tuple(costs.shape)}. Make it return {shape}.")
    return costs.to(x.device).to(x.dtype)


def without_padding(points: Tensor, weights: Tensor) -> Tensor:
    """Move absent points that have no place onto the heaviest, as a cost may not take NaN."""
    heaviest = points.take_along_dim(weights.argmax(1)[:, None, None], 1).detach()
    return points.where(((weights != 0) | points.isfinite().all(2))[..., None], heaviest)


def in_cost_units(options: Options) -> Options:
    """Return the options for a matrix of costs, which is a length to the first power."""
    blur, reach, y_reach = (
        length and length**options.p for length in (options.blur, options.reach, options.y_reach)
    )
    return replace(options, blur=blur, reach=reach, y_reach=y_reach, p=1, process_group=None)


def dense_problem(cleaned: Cleaned, request: Request) -> DenseTransport:
    """The matrix and its transpose were cleaned as if they were the two clouds."""
    costs, transposed, a, b = cleaned.clouds
    return DenseTransport(
        costs[..., :1],
        transposed[..., :1],
        a,
        b,
        request.reach,
        request.backend,
        costs.dtype,
        y_reach=request.y_reach,
        costs=costs,
    )


def dense_plan(plan: Plan, costs: Tensor) -> Tensor:
    exponents = plan.log_weights()[:, None] - costs / plan.eps[..., None]
    return exponents.softmax(2).mul_(plan.rows.marginal[..., None])


def divergence_for(
    cost: CostFunction, clouds: Clouds, options: Options, device: torch.device | None
) -> Tensor:
    options.require_plan()
    x, y, a, b = clouds
    if not (a.requires_grad or b.requires_grad):  # the points of weight zero are then of no use
        x_count, y_count = (max(int((weights != 0).sum(1).max()), 1) for weights in (a, b))
        x, y, a, b = support(clouds, (x_count, y_count))[0]
    x, y, options = without_padding(x, a), without_padding(y, b), in_cost_units(options)
    of_x, of_y = options.reach, options.y_reach or options.reach
    across = _Entropic.apply(costs_between(cost, x, y, device), a, b, options)  # type: ignore[no-untyped-call]

    def self_term(points: Tensor, weights: Tensor, reach: float | None) -> Any:
        # Two equal reaches, so that the weights are masses even where their marginal is held.
        own = replace(options, reach=reach, y_reach=reach)
        return _Entropic.apply(costs_between(cost, points, points, device), weights, weights, own)  # type: ignore[no-untyped-call]

    divergence: Tensor = across - (self_term(x, a, of_x) + self_term(y, b, of_y)) / 2
    if options.y_reach is None:
        masses = (it if options.reach else it / it.sum(1, keepdim=True) for it in (a, b))
        rounding = divergence.detach().where(are_equal(Clouds(x, y, *masses)), 0)
        divergence = divergence - rounding
    return divergence.to(x.dtype)


class _Entropic(torch.autograd.Function):
    """OT for a matrix of costs. Its gradient in them is the plan."""

    @staticmethod
    def forward(ctx: Any, costs: Tensor, a: Tensor, b: Tensor, options: Options) -> Tensor:
        clouds, zero = Clouds(costs, costs.mT, a, b), as_sigma(0.0, costs)
        with prepared(clouds, zero, options, points=False) as (cleaned, request):
            problem = dense_problem(cleaned, request)
            # The three terms mostly cancel, so each must be closer than their sum need be.
            plan = solve(problem, Schedule(request.blur), request.tol / 10)
            gradients = [dense_plan(plan, problem.costs), None, None]
            for of_y in (False, True):
                if ctx.needs_input_grad[1 + of_y]:
                    gradients[1 + of_y] = _in_weights(plan, cleaned, of_y)
        ctx.gradients = [
            None if gradient is None else cleaned.nan_where_invalid(gradient).to(costs.device)
            for gradient in gradients
        ]
        return cleaned.nan_where_invalid(cleaned.from_units(plan.dual)).to(costs.device, copy=True)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        plan, *in_weights = ctx.gradients
        return (
            scale[..., None] * plan,
            *(it if it is None else scale * it for it in in_weights),
            None,
        )


def _in_weights(plan: Plan, cleaned: Cleaned, of_y: bool) -> Tensor:
    """Extend the other potential, which gives the points of weight zero their own."""
    problem, other = plan.problem, plan.rows if of_y else plan.columns
    h = other.potential / plan.eps + finite_log(problem.a if of_y else problem.b)
    costs = cleaned.given[of_y] * cleaned.in_units(1.0)[..., None]
    potential = -plan.eps * (h[:, None] - costs / plan.eps[..., None]).logsumexp(2)
    if (reach := problem.reach_of(of_y)) is not None:
        potential /= 1 + plan.eps / reach
    return cleaned.weights_gradient(weight_slope(potential, plan.eps, reach), of_y, 1)
