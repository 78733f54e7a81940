"""Building plain functions for Triton, by giving their global names a meaning there."""

import linecache
import sys
from collections.abc import Callable, Hashable
from functools import cache
from importlib import import_module
from types import FunctionType
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import globals_used

Constants = tuple[tuple[str, float], ...]

REGISTERS_PER_PROGRAM, MAX_REGISTERS = 2**16, 255
_kernels: dict[Hashable, Any] = {}


def launch(
    body: Callable[..., None],
    grid: tuple[int, ...],
    arguments: tuple[Any, ...],
    warps: int,
    **constants: float,
) -> None:
    """Run `body(task, *arguments)`, where `task` counts the grid's first axis.

    `constants` replace the globals of those names, in `body` and in all that it calls.
    """
    key = body, _kinds(arguments), *constants.items()
    if key not in _kernels:
        _kernels[key] = _kernel(body, arguments, tuple(constants.items()))
    leaves, options = _leaves(arguments), {"num_warps": warps}
    if torch.version.hip is None:  # left to itself, ptxas spills to fit more programs at once
        options["maxnreg"] = min(MAX_REGISTERS, REGISTERS_PER_PROGRAM // (32 * warps))
    tensor = next(leaf for leaf in leaves if isinstance(leaf, Tensor))
    # Triton launches on the current device. Its interpreter would warn of masked-out numbers.
    with torch.cuda.device(tensor.device) if tensor.is_cuda else np.errstate(all="ignore"):
        _kernels[key][grid](*leaves, **options)


def _kinds(value: Any) -> Hashable:
    if isinstance(value, tuple):
        return tuple(map(_kinds, value))
    if isinstance(value, Tensor) and not value.is_contiguous():
        raise ValueError("Compiled code takes only contiguous tensors.")
    return str(value.dtype) if isinstance(value, Tensor) else type(value).__name__


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, tuple):
        return [leaf for part in value for leaf in _leaves(part)]
    return [int(value) if isinstance(value, bool) else value]


def _kernel(body: Any, arguments: tuple[Any, ...], constants: Constants) -> Any:
    """Write a kernel that takes the arguments' leaves, and puts the tuples together again.

    Given tuples, Triton would compile anew whenever a size became 1 or a multiple of 16.
    """
    parameters: list[str] = []
    scope = {"__name__": body.__module__, "tl": tl, "body": _build(body, constants)}

    def expression(value: Any) -> str:
        if isinstance(value, tuple):
            name = type(value).__name__ if hasattr(value, "_fields") else ""
            scope[name] = type(value)
            return f"{name}({''.join(f'{expression(part)}, ' for part in value)})"
        parameters.append(f"leaf{len(parameters)}")
        return parameters[-1] + " != 0" * isinstance(value, bool)

    call = f"body(tl.program_id(0).to(tl.int64), {', '.join(map(expression, arguments))})"
    source = f"def {body.__name__}({', '.join(parameters)}):\n    {call}\n"
    file = f"<smooth_ot kernel {len(_kernels)} for {body.__name__}>"
    linecache.cache[file] = len(source), None, source.splitlines(True), file  # Triton reads it
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope[body.__name__], do_not_specialize=parameters)


@cache
def _build(function: Any, constants: Constants) -> Any:
    """A module with a `TRITON_TWIN` has its functions written again there, under the same names."""
    if twin := getattr(sys.modules[function.__module__], "TRITON_TWIN", None):
        function = getattr(import_module(twin), function.__name__)
    scope, interpreted = function.__globals__ | {"tl": tl}, triton.knobs.runtime.interpret
    # Triton evaluates annotations, and refuses names that it does not know.
    for name in ["bool", *(name for name, value in scope.items() if value is Any)]:
        scope[name] = tl.constexpr(None)
    for name, value in globals_used(function).items():
        if isinstance(value, FunctionType):
            scope[name] = _build(value, constants)
        elif isinstance(value, int | float):
            number = dict(constants).get(name, value)
            scope[name] = number if interpreted else tl.constexpr(number)
    built = triton.jit(FunctionType(function.__code__, scope))
    # In each call, the interpreter would patch all of Triton's language, which a launch has done.
    return built.rewrite() if interpreted else built
