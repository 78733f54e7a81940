"""Programs: plain functions that numba compiles for a CPU and Triton for a GPU, from one source.

A program, and each `@helper` that it calls, may use the names in `primitives.py`, arithmetic,
comparisons, `&`, `|`, `if`, `while`, `for` over a `range`, and global numbers. Triton adds rules:

- Only one number, never a block, may decide an `if` or a `while`. `return` comes last.
- A variable keeps its type through a loop or a branch. So a sum starts from `real(0)`, because a
  bare 0.0 is float32.
- Arguments are contiguous tensors, Python numbers, and named tuples of those. A float arrives as
  float32, so one that needs more digits goes in a tensor.
"""

from collections.abc import Callable
from typing import Concatenate, Generic

from .launch import Arguments, parallel

# The rough number of operations that a program spends on a point.
WORK_PER_POINT = 20
# On a GPU: the points in a block, and the warps. A long loop needs many loads in flight.
SHORT_BLOCKS, LONG_BLOCKS = (512, 8), (2048, 16)


class program(Generic[Arguments]):
    """Turn `body(task, *arguments)` into `launch(triton, tasks, size, *arguments)`.

    Each task is one thread of a CPU, or with `triton` one multiprocessor of a GPU. `size` is about
    the length of a task's loops.
    """

    def __init__(self, body: Callable[Concatenate[int, Arguments], None]):
        self.body, self._on_cpu = body, parallel(body)

    def __call__(
        self, triton: bool, tasks: int, size: int, *args: Arguments.args, **_: Arguments.kwargs
    ) -> None:
        if triton:
            from .on_triton import launch

            block, warps = LONG_BLOCKS if size > LONG_BLOCKS[0] else SHORT_BLOCKS
            launch(self.body, (tasks,), args, warps, BLOCK=block)
        else:
            self._on_cpu(tasks, WORK_PER_POINT * tasks * size, *args, **_)
