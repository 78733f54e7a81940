"""A plan's potential, extended to all of space."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._backends.protocol import ANCHOR, SWEEP, Kernel, new_exchange
from .._tensors import finite_log, scaled
from .plan import Plan
from .transport import Transport


class Critic(NamedTuple):
    """f(z) = -eps log sum_j exp(h_j - C(z, y_j) / eps). For the distance, it is 1-Lipschitz."""

    problem: Transport
    y: Tensor  # around the problem's origin, in the dtype to work in
    h: Tensor
    eps: Tensor

    @staticmethod
    def of(plan: Plan, dtype: torch.dtype, reverse: bool = False) -> "Critic":
        """It is the potential f on x, or with `reverse` the potential g on y."""
        problem, side = plan.problem, plan.rows if reverse else plan.columns
        x, y = problem.centred(dtype).tensor_split([problem.x.shape[1]], 1)
        h = side.potential / plan.eps + finite_log(problem.a if reverse else problem.b)
        return Critic(problem, x if reverse else y, h, plan.eps)

    def values(self, z: Tensor) -> Tensor:
        return self._evaluate(z)[0]

    def values_and_slopes(self, z: Tensor) -> tuple[Tensor, Tensor]:
        values, kernel, sums = self._evaluate(z)
        return values, scaled(kernel.directions(torch.ones_like(self.h)), 1 / sums)

    def kernel(self, z: Tensor) -> Kernel:
        """Return the terms of the sum for each point of z, up to a factor for each."""
        return self._evaluate(z)[1]

    def _evaluate(self, z: Tensor) -> tuple[Tensor, Kernel, Tensor]:
        problem, level = self.problem, self.h.amax(1, keepdim=True)
        exchange = new_exchange(self.h, z.shape[1], self.y.shape[1])
        exchange.column.copy_(self.h - level)
        exchange.rate.copy_(1 / self.eps)
        exchange.scaling.fill_(1)
        pairs = problem.backend.pairs((z - problem.origin).to(self.y.dtype), self.y, problem.cost)
        kernel = pairs.kernel(exchange, self.y.dtype)
        for request in (ANCHOR, SWEEP):
            exchange.request.fill_(request)
            kernel.serve(request)
        sums = exchange.row_sums
        return self.eps * (exchange.row - level - sums.log()), kernel, sums
