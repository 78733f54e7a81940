"""L-BFGS directions for a batch of independent problems, which torch.optim does not offer."""

import torch
from torch import Tensor

from .._tensors import divide

# A short memory is cheap and enough for most problems. One that is still going needs a long one.
SHORT_MEMORY, LONG_MEMORY, PATIENCE = 6, 100, 50


class Curvature:
    """What the last few steps have shown of a concave function, in a weighted inner product."""

    def __init__(self, weights: Tensor):
        self._weights = weights.mT
        # Each step, and the fall in the gradient along it: (B, remembered, M), oldest first.
        self._steps = self._falls = self._weights[:, :0]
        self._count = 0

    def remember(self, step: Tensor, fall: Tensor) -> None:
        self._count += 1
        memory = SHORT_MEMORY if self._count < PATIENCE else LONG_MEMORY
        self._steps = torch.cat([self._steps[:, 1 - memory :], step.mT], 1)
        self._falls = torch.cat([self._falls[:, 1 - memory :], fall.mT], 1)

    def forget(self, problems: Tensor) -> None:
        self._steps = self._steps.masked_fill(problems, 0)
        self._falls = self._falls.masked_fill(problems, 0)

    def direction(self, gradient: Tensor, preconditioner: Tensor) -> Tensor:
        """Apply the inverse Hessian: the two-loop recursion, as two triangular solves."""
        steps, falls = self._steps, self._falls
        if not steps.shape[1]:
            return preconditioner * gradient
        weighted_steps, weighted_falls = steps * self._weights, falls * self._weights
        products = torch.bmm(weighted_steps, falls.mT)
        curvatures = products.diagonal(dim1=1, dim2=2)[..., None]
        norm = torch.bmm(weighted_falls[:, -1:], preconditioner * falls[:, -1:].mT)
        # A forgotten step, or one that rounding left without curvature, gets no coefficient.
        flat = curvatures <= 0
        gain = divide(curvatures[:, -1:], norm).masked_fill_(flat[:, -1:], 1)
        curvatures.masked_fill_(flat, 1)
        first = torch.linalg.solve_triangular(
            products, torch.bmm(weighted_steps, gradient), upper=True
        )
        direction = (
            torch.baddbmm(gradient, falls.mT, first, alpha=-1).mul_(preconditioner).mul_(gain)
        )
        right = torch.baddbmm(curvatures * first, weighted_falls, direction, alpha=-1)
        second = torch.linalg.solve_triangular(products.mT, right, upper=False)
        return direction.baddbmm_(steps.mT, second)
