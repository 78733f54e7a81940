"""The estimators' random numbers, all from one seed."""

import torch
from torch import Tensor


class Noise:
    def __init__(self, seed: int, device: torch.device):
        self._generator = torch.Generator(device).manual_seed(seed)

    def antithetic(self, problems: int, count: int, dim: int) -> Tensor:
        """Return Gaussian vectors, the second half of them the opposites of the first."""
        generator, shape = self._generator, (problems, (count + 1) // 2, dim)
        # Always float32: it is faster, and a change of working precision keeps the same draws.
        half = torch.randn(shape, generator=generator, dtype=torch.float32, device=generator.device)
        return torch.cat([half, -half[:, : count // 2]], 1)

    def uniform(self, *shape: int) -> Tensor:
        generator = self._generator
        return torch.rand(shape, generator=generator, dtype=torch.float64, device=generator.device)

    def stratified(self, problems: int, count: int) -> Tensor:
        """Return (problems, count, 1) increasing numbers, one in each equal part of [0, 1)."""
        strata = torch.arange(count, device=self._generator.device)[:, None]
        return (strata + self.uniform(problems, 1, 1)) / count
