"""The losses as functions."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from .._estimators.common import Clouds
from .._evaluation.autograd import differentiable_value
from .._evaluation.given_cost import CostFunction, divergence_for
from .._evaluation.options import Options, Reach, check_choice, sinkhorn_options
from .._inputs import (
    ArrayLike,
    Inputs,
    as_clouds,
    as_sigma,
    from_first_rank,
    gather_clouds,
    in_place,
    input_device,
    random_integers,
    to_output,
)
from .split import split_value

REDUCTIONS = ("mean", "sum", "none")


def smooth_wasserstein(
    x: ArrayLike,
    y: ArrayLike,
    sigma: float | Tensor,
    *,
    x_weights: ArrayLike | None = None,
    y_weights: ArrayLike | None = None,
    estimator: str = "auto",
    draws: int = 1,
    blur: float | None = None,
    tol: float | None = None,
    reach: float | None = None,
    split: bool = False,
    noise: str = "gaussian",
    batched: bool | None = None,
    reduction: str = "mean",
    backend: str = "auto",
    generator: torch.Generator | None = None,
    process_group: dist.ProcessGroup | None = None,
) -> Tensor:
    """Estimate W1(P * N(0, sigma^2 I), Q * N(0, sigma^2 I)) for the clouds x ~ P and y ~ Q.

    Args:
        x: N points, as (N,) or (N, ...). The other axes are flattened.
        y: M points of the same size.
        sigma: The noise's standard deviation per coordinate, in the data's units. A tensor may
            require grad, and may hold one number for each cloud of a batch. 0 gives W1.
        x_weights: The weights (N,) of x, equal by default. A point of weight zero is absent,
            but its weight has a gradient.
        y_weights: The weights (M,) of y.
        estimator: "auto" takes the exact formula on a line, a grid in a few dimensions where that
            is affordable, and "flux" elsewhere. "grid" and "flux" force one. Flux solves between
            the clean clouds and injects the noise along the plan. "samples" injects the noise and
            then solves; it is for one or two dimensions, and its gradients pass gradcheck.
        draws: Multiplies the Monte Carlo work, for less noise. The line and the grid have none.
        blur: Sinkhorn's eps, chosen from the data by default. The line and the grid have none.
        tol: The solver's relative tolerance: 0.01 by default, or 1e-6 for "samples" in float64
            on up to 64 points in all, without `reach`.
        reach: Unbalanced transport: mass that would travel much further than this is destroyed
            and made instead. Weights are then masses, and are not normalised.
        split: Correct for the batch size with random halves of each cloud. The result is then a
            training signal that can be negative, and not a distance.
        noise: "gaussian", "laplace" or "uniform", independent in each coordinate.
        batched: Whether the first axis counts independent problems. Needed for three axes. A
            list of clouds may be ragged, and a first axis of 1 is shared by all problems.
        reduction: "mean", "sum" or "none", over a batch.
        backend: "auto", "numba", "torch", "keops" or "triton"; or "geomloss", with "samples".
        generator: The source of randomness, by default torch's global CPU generator.
        process_group: Compute one loss over all its ranks' points. The gradients are scaled for
            DistributedDataParallel, which averages them.

    Returns:
        A scalar, or (B,) for a batch with `reduction="none"`; float64 if x or y is, else float32.
    """
    inputs = Inputs(x, y, x_weights, y_weights, batched)
    options = Options(estimator, draws, blur, tol, reach, backend, noise, process_group)
    return _reduced_loss(inputs, sigma, options, split, reduction, generator, noisy=True)


def sinkhorn_divergence(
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
    split: bool = False,
    batched: bool | None = None,
    reduction: str = "mean",
    backend: str = "auto",
    generator: torch.Generator | None = None,
    process_group: dist.ProcessGroup | None = None,
) -> Tensor:
    """Compute OT(a, b) - OT(a, a) / 2 - OT(b, b) / 2, for entropic transport at eps = blur^p.

    This is what `geomloss.SamplesLoss("sinkhorn", p=p, blur=blur)` tends to as it converges.
    There is no noise, so only `split` uses `generator`. The arguments not listed here are those of
    `smooth_wasserstein`.

    Args:
        blur: The length below which detail is blurred.
        p: 1 for the cost |x - y|, or 2 for |x - y|^2 / 2.
        cost: Any differentiable function from (B, N, D) and (B, M, D) to costs (B, N, M), in
            place of those. Its matrices are held in memory.
        reach: Unbalanced transport, with the penalty reach^p KL on each marginal. A pair gives x
            and y one each, and `math.inf` holds that side's marginal.
    """
    inputs = Inputs(x, y, x_weights, y_weights, batched)
    options = sinkhorn_options(blur, tol, reach, p, backend, process_group)
    return _reduced_loss(inputs, 0.0, options, split, reduction, generator, noisy=False, cost=cost)


def _reduced_loss(
    inputs: Inputs,
    sigma: float | Tensor,
    options: Options,
    split: bool,
    reduction: str,
    generator: torch.Generator | None,
    noisy: bool,
    cost: CostFunction | None = None,
) -> Tensor:
    group = options.process_group
    # The shards' sizes are data, and a cost function cannot enter the custom operator.
    if (group is not None or cost is not None) and torch.compiler.is_compiling():
        eager: Callable[..., Tensor] = torch.compiler.disable(_reduced_loss)
        return eager(inputs, sigma, options, split, reduction, generator, noisy, cost)
    check_choice("reduction", reduction, REDUCTIONS)
    if group is None:
        clouds = as_clouds(inputs, None if cost is None else in_place(inputs))
    else:
        clouds = gather_clouds(inputs, sigma, group)
    sigmas, device = as_sigma(sigma, clouds.x), clouds.x.device

    output_device = input_device(inputs.x, inputs.y)

    def draw(*shape: int) -> Tensor:
        drawn = random_integers(generator, *shape)
        return drawn if group is None else from_first_rank(drawn, device, group)

    def value(problems: Clouds, sigmas: Tensor, seeds: Tensor) -> Tensor:
        if cost is not None:
            return divergence_for(cost, problems, options, output_device)
        return differentiable_value(problems, sigmas, seeds, options)

    if split:
        on_gpu = device.type != "cpu" or options.backend == "triton"
        values = split_value(clouds, sigmas, draw, value, on_gpu)
    else:
        # Without noise, the caller's generator is left as it is.
        seeds = draw(*sigmas.shape) if noisy else sigmas.new_zeros(sigmas.shape, dtype=torch.int64)
        values = value(clouds, sigmas, seeds)
    if not inputs.batched:
        values = values.sum()
    elif reduction == "none":
        values = values.flatten()
    else:
        values = values.sum() if reduction == "sum" else values.mean()
    return to_output(values, output_device)
