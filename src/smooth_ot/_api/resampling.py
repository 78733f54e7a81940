"""Distances between random parts of one sample, solved in batches."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from tqdm.auto import tqdm

from .._evaluation.options import check_count
from .._inputs import ArrayLike, Inputs, as_clouds, as_points, random_integers
from .functional import smooth_wasserstein

Array = npt.NDArray[np.float64]
Seed = int | np.random.Generator | None

# The pairs and coordinates in one batch: what stays in a CPU's cache, and what keeps a GPU busy.
CPU_BATCH, GPU_BATCH = 2**22, 2**27


def problems_at_once(n: int, m: int, points: Tensor) -> int:
    budget = CPU_BATCH if points.is_cpu else GPU_BATCH
    return max(1, budget // (n * m + (n + m + 1000) * (points.shape[-1] + 16)))


class Resampler:
    def __init__(
        self,
        n_resamples: int,
        noise: str,
        backend: str,
        progress: bool,
        rng: Seed,
        generator: torch.Generator | None,
    ):
        check_count("n_resamples", n_resamples)
        if rng is not None:
            if generator is not None:
                raise ValueError("Give rng or generator, but not both.")
            generator = torch.Generator().manual_seed(
                int(np.random.default_rng(rng).integers(2**63))
            )
        self.n_resamples, self.generator = n_resamples, generator
        self._noise, self._backend, self._progress = noise, backend, progress

    def points(self, name: str, sample: ArrayLike) -> Tensor:
        points = as_points(name, sample, False)[0].detach()
        if not points.isfinite().all():  # it would spoil only some of the resamples
            raise ValueError(f"{name} holds NaN or inf. Drop those points.")
        return points

    def pool(self, x: ArrayLike, y: ArrayLike) -> tuple[Tensor, int]:
        """Return x and then y, and the size of x."""
        clouds = as_clouds(Inputs(x, y, None, None, False))
        pooled = torch.cat([self.points("x", clouds.x[0]), self.points("y", clouds.y[0])])
        return pooled, clouds.x.shape[1]

    def distances(
        self,
        points: Tensor,
        sizes: tuple[int, int],
        sigmas: Sequence[float],
        count: int,
        as_given: bool = False,
    ) -> Array:
        """Return (sigmas, count) distances between two disjoint parts of those `sizes`.

        With `as_given`, the first two parts are not random, but the points in their order.
        """
        (n, m), at_once, found = sizes, problems_at_once(*sizes, points), []
        with tqdm(total=count, disable=not self._progress, unit="resample") as bar:
            for start in range(0, count, at_once):
                keys = random_integers(self.generator, min(at_once, count - start), len(points))
                if as_given and not start:  # shuffled within each part, as the others are
                    keys[0, n:] += keys.max() + 1
                x, y = points[keys.argsort()[:, : n + m].to(points.device)].tensor_split([n], 1)
                found.append(torch.stack([self._solve(x, y, sigma) for sigma in sigmas]))
                bar.update(len(x))
        return torch.cat(found, 1).double().numpy(force=True)

    def _solve(self, x: Tensor, y: Tensor, sigma: float) -> Tensor:
        return smooth_wasserstein(
            x,
            y,
            sigma,
            noise=self._noise,
            batched=True,
            reduction="none",
            backend=self._backend,
            generator=self.generator,
        ).detach()
