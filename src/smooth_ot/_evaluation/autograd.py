"""Differentiation. The forward pass computes the gradients, and the backward pass scales them.

The solver's loop depends on the data, so torch's transforms must see it as one operation: an
autograd Function for eager code, vmap and torch.func, and a custom operator for torch.compile.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._estimators.common import Clouds, Wanted
from .evaluate import empty_outputs, evaluate
from .options import Options

Outputs = tuple[Tensor, ...]  # the value, then its gradients in x, y, a, b and sigma
N_TENSORS = 6  # those five inputs, and the seeds


def differentiable_value(clouds: Clouds, sigma: Tensor, seeds: Tensor, options: Options) -> Tensor:
    """Return each problem's value, (B, 1)."""
    tensors = *clouds, sigma, seeds
    wanted = _with_gradients(tensors, [False] * len(Wanted._fields))
    outputs: Outputs
    if torch.compiler.is_compiling():
        outputs = _Traced.apply(*tensors, wanted, options.plain())  # type: ignore[no-untyped-call]
    else:
        outputs = _Eager.apply(*tensors, wanted, options)  # type: ignore[no-untyped-call]
    return outputs[0]


def _with_gradients(tensors: Any, wanted: list[bool]) -> list[bool]:
    """Under vmap, only the tensors inside the mapped ones tell whether they require grad."""
    enabled = torch.is_grad_enabled()
    return [already or (enabled and tensors[k].requires_grad) for k, already in enumerate(wanted)]


def _scale_gradients(ctx: Any, scale: Tensor | None) -> tuple[Tensor | None, ...]:
    gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    for index, gradient in enumerate(ctx.saved_tensors):
        if scale is not None and gradient.shape[1]:
            gradients[index] = (scale[..., None] if gradient.ndim == 3 else scale) * gradient
    return tuple(gradients)


def _as_one_batch(
    call: Callable[..., Outputs], size: int, in_dims: tuple[Any, ...], *inputs: Any
) -> tuple[Outputs, int]:
    """Make a mapped axis part of the batch of problems."""
    tensors = [
        (tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)).flatten(
            0, 1
        )
        for tensor, dim in zip(inputs[:N_TENSORS], in_dims, strict=False)
    ]
    wanted, *options = inputs[N_TENSORS:]
    outputs = call(*tensors, _with_gradients(tensors, wanted), *options)
    return tuple(output.unflatten(0, (size, -1)) for output in outputs), 0


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(*inputs: Any) -> Outputs:
        x, y, a, b, sigma, seeds, wanted, options = inputs
        return tuple(evaluate(Clouds(x, y, a, b), sigma, seeds, options, Wanted(*wanted)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
        # The gradients are saved as outputs, so that differentiating them comes back here.
        ctx.save_for_backward(*output[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if any(gradient is not None for gradient in upstream[1:]):
            raise NotImplementedError(
                "smooth_ot has no second derivatives. Take finite differences of the gradient, "
                "or detach it."
            )
        return _scale_gradients(ctx, upstream[0])

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Outputs:
        raise NotImplementedError(
            "smooth_ot has no forward-mode derivatives. Use backward or torch.func.grad."
        )

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> tuple[Outputs, int]:
        return _as_one_batch(_Eager.apply, info.batch_size, in_dims, *inputs)


# torch inspects `forward` in every call, which takes as long as solving a small problem.
_Eager.forward.__signature__ = inspect.signature(_Eager.forward)  # type: ignore[attr-defined]


class _Traced(torch.autograd.Function):
    """torch.func needs a Function around the operator, and torch.compile one without a `jvp`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        x: Tensor,
        y: Tensor,
        a: Tensor,
        b: Tensor,
        sigma: Tensor,
        seeds: Tensor,
        wanted: Any,
        plain: Any,
    ) -> Outputs:
        return tuple(torch.ops.smooth_ot.evaluate(x, y, a, b, sigma, seeds, wanted, *plain))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(*output[1:])

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        return _scale_gradients(ctx, upstream[0])


def _operator(*inputs: Any) -> Outputs:
    *first, p, y_reach = inputs[N_TENSORS + 1 :]
    return _Eager.forward(*inputs[: N_TENSORS + 1], Options(*first, None, p, y_reach))  # type: ignore[call-arg]


def _shapes_only(*inputs: Any) -> Outputs:
    x, y, a, b, sigma, _, wanted, *_ = inputs
    return tuple(empty_outputs(Clouds(x, y, a, b), sigma, Wanted(*wanted)))


def _mapped(info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> tuple[Outputs, int]:
    return _as_one_batch(torch.ops.smooth_ot.evaluate, info.batch_size, in_dims, *inputs)


_NAME = "smooth_ot::evaluate"
torch.library.define(
    _NAME,
    "(Tensor x, Tensor y, Tensor a, Tensor b, Tensor sigma, Tensor seeds, bool[] wanted,"
    " str estimator, int draws, float? blur, float? tol, float? reach, str backend, str noise,"
    " int p, float? y_reach) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    tags=[torch.Tag.cudagraph_unsafe],
)
torch.library.impl(_NAME, "default", _operator)
torch.library.register_fake(_NAME, _shapes_only)
torch.library.register_autograd(_NAME, _Traced.backward, setup_context=_Traced.setup_context)
torch.library.register_vmap(_NAME, _mapped)
