"""The dual side of the distance, for a critic network of the caller's."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .._estimators.noise import SCALES, from_uniform_
from .._evaluation.options import Options
from .._inputs import (
    ArrayLike,
    Inputs,
    as_clouds,
    as_sigma,
    as_tensor,
    check_sigma,
    in_place,
    input_device,
    to_output,
)
from .._tensors import send


def dual_loss(
    critic: Callable[[Tensor], Tensor],
    x: ArrayLike,
    y: ArrayLike,
    sigma: float | Tensor,
    *,
    draws: int = 1,
    noise: str = "gaussian",
    generator: torch.Generator | None = None,
) -> Tensor:
    """Estimate E f(X + sigma Z) - E f(Y + sigma Z'), for the critic f.

    Its largest value over 1-Lipschitz critics is the smooth distance. Raise it in the critic and
    lower it in the generator for a smooth WGAN. Keeping the critic 1-Lipschitz is up to you.

    Args:
        critic: Maps points, shaped like `x`, to one number each. It is called once.
        x: N points, as (N, ...).
        y: M points of the same shape.
        sigma: The noise's standard deviation per coordinate. A tensor may require grad.
        draws: The number of noisy copies of each point.
        noise: "gaussian", "laplace" or "uniform".
        generator: The source of randomness, on any device. By default, torch's global one.
    """
    Options(draws=draws, noise=noise)
    inputs = Inputs(x, y, None, None, False)
    clouds, shape = as_clouds(inputs, in_place(inputs)), as_tensor("x", x, None).shape[1:]
    # Masked points must not reach the critic. A tensor has none, and looking would wait for it.
    of_x, of_y = (
        points if isinstance(given, Tensor) else points[:, weights[0] > 0]
        for given, points, weights in zip((x, y), clouds[:2], clouds[2:], strict=True)
    )
    if not isinstance(sigma, Tensor):  # reading a tensor would wait for its device
        check_sigma(sigma)
    points = torch.cat([of_x, of_y], 1).expand(draws, -1, -1)
    source = points.device if generator is None else generator.device
    # Never quite -1 or 1, whose quantiles are infinite.
    edge, uniform = 1 - 2**-23, torch.empty_like(points, device=source)
    z = SCALES[noise] * from_uniform_(uniform.uniform_(-edge, edge, generator=generator), noise)
    z = send(z, points.device)
    noisy = (points + as_sigma(sigma, clouds.x).to(z.dtype) * z).reshape(-1, *shape)
    values = critic(to_output(noisy, input_device(x, y)))
    if values.numel() != len(noisy):
        raise ValueError(
            f"critic gave the shape {tuple(values.shape)} for {len(noisy)} points. "
            "Make it return one number for each."
        )
    at_x, at_y = values.reshape(draws, -1).tensor_split([of_x.shape[1]], 1)
    return at_x.mean() - at_y.mean()
