"""The losses as functions."""

import torch
from torch import Tensor

from ._autograd import differentiable_value
from ._inputs import ArrayLike, as_clouds, as_sigma
from ._options import Options, check_choice

REDUCTIONS = ("mean", "sum", "none")


def smooth_wasserstein(
    x: ArrayLike,
    y: ArrayLike,
    sigma: float | Tensor,
    *,
    x_weights: ArrayLike | None = None,
    y_weights: ArrayLike | None = None,
    estimator: str = "flux",
    draws: int = 1,
    blur: float | None = None,
    tol: float | None = None,
    reach: float | None = None,
    batched: bool | None = None,
    reduction: str = "mean",
    backend: str = "auto",
    generator: torch.Generator | None = None,
) -> Tensor:
    """Estimate W1(P * N(0, sigma^2 I), Q * N(0, sigma^2 I)) for the clouds x ~ P and y ~ Q.

    Args:
        x: N points, as (N,) or (N, ...). The other axes are flattened.
        y: M points of the same size.
        sigma: The noise's standard deviation per coordinate, in the data's units. A tensor may
            require grad, and may hold one number for each cloud of a batch. 0 gives W1.
        x_weights: The weights (N,) of x, equal by default. A point of weight zero is absent.
        y_weights: The weights (M,) of y.
        estimator: "flux" solves first and injects the noise along the plan; its error does not
            grow with the ambient dimension. "samples" injects the noise and then solves; it is
            for low dimensions, and has exact gradients, in the weights too.
        draws: Multiplies the Monte Carlo work, for less noise.
        blur: Sinkhorn's eps, chosen from the data by default.
        tol: The solver's relative tolerance: 0.01 by default, 1e-6 for "samples" in float64.
        reach: Unbalanced transport: mass that would travel much further than this is destroyed
            and made instead. Weights are then masses, and are not normalised.
        batched: Whether the first axis counts independent problems. Needed for three axes.
        reduction: "mean", "sum" or "none", over a batch.
        backend: "auto", "torch" or "keops"; or "geomloss", except with "flux".
        generator: The source of randomness, by default torch's global CPU generator.

    Returns:
        A scalar, or (B,) for a batch with `reduction="none"`; float64 if x or y is, else float32.
    """
    options = Options(estimator, draws, blur, tol, reach, backend)
    device = "cpu" if generator is None else generator.device
    seed = torch.randint(2**62, (), generator=generator, device=device)
    return _loss(x, y, x_weights, y_weights, sigma, seed, options, batched, reduction)


def sinkhorn_divergence(
    x: ArrayLike,
    y: ArrayLike,
    blur: float,
    *,
    x_weights: ArrayLike | None = None,
    y_weights: ArrayLike | None = None,
    tol: float | None = None,
    reach: float | None = None,
    batched: bool | None = None,
    reduction: str = "mean",
    backend: str = "auto",
) -> Tensor:
    """Compute OT(a, b) - OT(a, a) / 2 - OT(b, b) / 2, for the cost |x - y| and eps = `blur`.

    This is what `geomloss.SamplesLoss("sinkhorn", p=1, blur=blur)` tends to as it converges.
    There is no noise. The other arguments are those of `smooth_wasserstein`.
    """
    options = Options(blur=blur, tol=tol, reach=reach, backend=backend)
    seed = torch.zeros((), dtype=torch.int64, device="cpu")
    return _loss(x, y, x_weights, y_weights, 0.0, seed, options, batched, reduction)


def _loss(
    x: ArrayLike,
    y: ArrayLike,
    x_weights: ArrayLike | None,
    y_weights: ArrayLike | None,
    sigma: float | Tensor,
    seed: Tensor,
    options: Options,
    batched: bool | None,
    reduction: str,
) -> Tensor:
    check_choice("reduction", reduction, REDUCTIONS)
    clouds = as_clouds(x, y, x_weights, y_weights, batched)
    values = differentiable_value(clouds, as_sigma(sigma, clouds.x), seed, options)
    if batched and reduction == "none":
        return values
    return values.sum() if reduction == "sum" else values.mean()
