"""Compile every Triton kernel and every program for an architecture, such as 90.

With --all, do that for each source of the costs and for float64 too.
"""

import gc
import re
import subprocess
import sys
import tempfile
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from smooth_ot import smooth_wasserstein
from smooth_ot._backends import protocol
from smooth_ot._backends.protocol import DISTANCE, SQUARE, Cost
from smooth_ot._backends.triton import TritonPairs
from smooth_ot._compiled import program
from smooth_ot._estimators.noise import LAWS
from smooth_ot._solver.advance import advance_once, advance_to_the_end

from . import call_each_reduction

TARGET = GPUTarget("cuda", int(sys.argv[1]), 32)
BACKEND, seen, programs_run = make_backend(TARGET), set(), set()


def compile_in_place_of_running(kernel, *arguments, grid, warmup, **options):
    """Specialise as a launch would, and report the registers and the stack that spills go to."""
    if kernel in seen:
        return
    seen.add(kernel)
    binder = create_function_from_signature(kernel.signature, kernel.params, BACKEND)
    parsed, *source = kernel._pack_args(BACKEND, options, *binder(*arguments, **options))
    compiled = triton.compile(ASTSource(kernel, *source), TARGET, parsed.__dict__)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    tensor_cores, wgmma = "mma" in compiled.asm["ptx"], "wgmma" in compiled.asm["ptx"]
    print(
        kernel.__name__,
        f"registers={registers} stack={stack} {tensor_cores=} {wgmma=}",
        flush=True,
    )


def compile_and_run_on_the_cpu(self, _, tasks, size, *arguments, launch=program.__call__):
    """The host needs each program's results to reach the next."""
    launch(self, False, tasks, size, *arguments)
    programs_run.add(self)
    if self is not advance_to_the_end:
        launch(self, True, tasks, size, *arguments)
        return
    state, kernel, limit = arguments
    clouds = (torch.zeros(tasks, size, state.problem.dim) for size in state.problem[1:3])
    kernel = TritonPairs(*clouds, Cost(DISTANCE)).kernel(state.exchange, torch.float32)
    launch(self, True, tasks, 1, state, kernel.compiled, limit)
    launch(advance_once, True, tasks, 10**5, state, 0)
    programs_run.add(advance_once)


JITFunction.run = compile_in_place_of_running
program.__call__ = compile_and_run_on_the_cpu

call_each_reduction(TritonPairs, 1, 784, torch.float32, Cost(DISTANCE), LAWS["gaussian"])
with patch.object(protocol, "CACHE_BYTES", 0):
    call_each_reduction(TritonPairs, 1, 3, torch.float32, Cost(DISTANCE), LAWS["gaussian"])
    if "--all" in sys.argv:
        call_each_reduction(TritonPairs, 1, 64, torch.float32, Cost(SQUARE), LAWS["gaussian"])
        call_each_reduction(TritonPairs, 1, 3, torch.float64, Cost(DISTANCE), LAWS["uniform"])

torch.manual_seed(0)
x, y = torch.rand(2, 30, 8)
smooth_wasserstein(x.requires_grad_(), y, 0.1)
smooth_wasserstein(x, y, 0.1, estimator="samples", tol=0.1)
smooth_wasserstein(x[:, :2], y[:, :2], 0.1)
smooth_wasserstein(x[:, 0], y[:, 0], 0.1)
near, weights = (x + 0.01 * torch.randn_like(x)).detach(), torch.ones(30, requires_grad=True)
near[0] += 3  # far enough for a far segment, but not to outweigh the other moves
near[1] -= 3
smooth_wasserstein(x, near, 0.3, x_weights=weights)
smooth_wasserstein(torch.rand(30, 32, requires_grad=True), torch.rand(30, 32), 0.25)
missed = {it for it in gc.get_objects() if type(it) is program} - programs_run
assert not missed, [it.body.__name__ for it in missed]
