"""Compiling Python functions on first use.

`program` runs one source by numba or by Triton, over the `primitives`. `parallel` and `lanes` are
for loops that only a CPU runs.
"""

from .launch import helper, parallel, part_of, parts_for
from .program import program

__all__ = ["helper", "parallel", "part_of", "parts_for", "program"]
