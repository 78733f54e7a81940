"""The estimators' random numbers, from one seed for each problem, and the same on every device."""

import math
from itertools import count

import torch
from torch import Tensor

from .._backends.protocol import RAMP, SQUARE, Cost
from .._compiled import program
from .._compiled.primitives import BLOCK, Pointer, block, floor, indices, read, store, where
from .._sampling import random_uniform
from .common import Request

# Drawing every coordinate would take as long as the rest of the loss. So longer vectors are
# windows on one sequence, this far apart. Each has exactly the right law, and a random sign for
# each coordinate makes them nearly independent along any few directions.
STRIDE = 16

# Each law's density is exp(-cost), over its value at 0.
LAWS = {
    "gaussian": Cost(SQUARE),
    "laplace": Cost(RAMP, math.sqrt(2), 0.0),
    # The wall is steep and not sheer, so that a probe with nothing in range has a nearest particle.
    "uniform": Cost(RAMP, 1000.0, math.sqrt(3)),
}
SCALES = {"gaussian": math.sqrt(2), "laplace": 1 / math.sqrt(2), "uniform": math.sqrt(3)}


def from_uniform_(uniform: Tensor, name: str) -> Tensor:
    """Carry numbers in (-1, 1) to the same quantiles of a law, over its entry in `SCALES`."""
    if name == "uniform":
        return uniform
    if name == "laplace":
        return uniform.abs().neg_().log1p_().copysign_(uniform)
    return uniform.erfinv_()


class Noise:
    def __init__(self, request: Request):
        self._name, self._triton, self._streams = request.noise, request.triton, count()
        self.seeds, self.law = request.seeds, LAWS[request.noise]
        self.gaussian = request.noise == "gaussian"

    def new_stream(self) -> int:
        """Return a number with which `random_uniform` gives fresh draws."""
        return next(self._streams)

    def antithetic(self, like: Tensor, number: int, stream: int | None = None) -> Tensor:
        """Return so many noise vectors for each cloud. The second half mirrors the first."""
        problems, _, dim = like.shape
        stride = min(dim, STRIDE)
        size = ((number + 1) // 2 - 1) * stride + dim
        # Always float32: it is faster, and a change of working precision keeps the same draws.
        drawn = like.new_empty((problems, 1, size), dtype=torch.float32)
        signs = like.new_empty(problems, 2, 1, dim)
        inputs = self.seeds, self.new_stream() if stream is None else stream, SCALES[self._name]
        _draw_uniform_and_signs(self._triton, problems, size, *inputs, size, drawn, dim, signs)
        drawn = from_uniform_(drawn, self._name)
        vectors = like.new_empty(problems, 2, (number + 1) // 2, dim)
        torch.mul(drawn.unfold(2, dim, stride), signs, out=vectors)
        return vectors.flatten(1, 2)[:, :number]


@program
def _draw_uniform_and_signs(
    problem: int,
    seeds: Pointer,
    stream: int,
    scale: float,
    size: int,
    out: Pointer,
    dim: int,
    signs: Pointer,
) -> None:
    """Draw from the odd multiples of 2^-24 in (-1, 1), and for each axis draw +scale or -scale."""
    seed = read(seeds, problem)
    for start in range(0, size, BLOCK):
        whole = floor(2.0**24 * random_uniform(seed, stream, dim + indices(start)))
        store(out, block(problem, size, start), (2 * whole + 1) / 2.0**24 - 1)
    for start in range(0, dim, BLOCK):
        sign = where(random_uniform(seed, stream, indices(start)) < 0.5, scale, -scale)
        store(signs, block(2 * problem, dim, start), sign)
        store(signs, block(2 * problem + 1, dim, start), -sign)
