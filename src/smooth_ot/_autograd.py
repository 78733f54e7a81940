"""Differentiation. The forward pass computes the gradients, and the backward pass scales them."""

from typing import Any

import torch
from torch import Tensor

from ._estimators import Wanted
from ._evaluate import evaluate
from ._inputs import Clouds
from ._options import Options


def differentiable_value(clouds: Clouds, sigma: Tensor, seed: Tensor, options: Options) -> Tensor:
    """Return each problem's value, (B,)."""
    inputs = (*clouds, sigma)
    wanted = Wanted(*(torch.is_grad_enabled() and source.requires_grad for source in inputs))
    outputs: tuple[Tensor, ...] = _Loss.apply(*inputs, seed, options, wanted)
    return outputs[0].flatten()


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        x: Tensor,
        y: Tensor,
        a: Tensor,
        b: Tensor,
        sigma: Tensor,
        seed: Tensor,
        options: Options,
        wanted: Wanted,
    ) -> tuple[Tensor, ...]:
        return tuple(evaluate(Clouds(x, y, a, b), sigma, seed, options, wanted))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        # The gradients are saved as outputs, so that differentiating them comes back here.
        ctx.save_for_backward(*output[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(
        ctx: Any, upstream: Tensor | None, *second_order: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        if any(gradient is not None for gradient in second_order):
            raise NotImplementedError(
                "smooth_ot has no second derivatives. Use finite differences of the gradient, "
                "or detach it."
            )
        gradients = [
            upstream * gradient if needed and upstream is not None else None
            for gradient, needed in zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
        ]
        return *gradients, None, None, None
