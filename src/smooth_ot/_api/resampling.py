"""Distances between random parts of a sample, solved in batches."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .._evaluation.options import Options, check_count
from .._inputs import ArrayLike, Inputs, as_cloud, as_clouds, random_integers
from .._long_jobs import progress_bar, refuse_too_many_pairs
from .._statistics.deposits import distinct_points, in_cells
from .._statistics.entropic import KERNEL_BYTES
from .._statistics.splits import Scorer, Splits
from .functional import smooth_wasserstein

Seed = int | np.random.Generator | None

# The pairs and coordinates in one batch: what stays in a CPU's cache, and what keeps a GPU busy.
CPU_BATCH, GPU_BATCH = 2**22, 2**27
# In each dimension, the pooled points from which the line or the grid, whose work is linear, is
# faster than a kernel that all permutations share.
LINEAR_FROM = {1: 0, 2: 768, 3: 4096, 4: 16384}


def problems_at_once(n: int, m: int, points: Tensor) -> int:
    budget = CPU_BATCH if points.is_cpu else GPU_BATCH
    return max(1, budget // (n * m + (n + m + 1000) * (points.shape[-1] + 16)))


def one_sample(name: str, sample: ArrayLike) -> Tensor:
    return _present(name, *as_cloud(name, sample, None, False, None))


def two_samples(x: ArrayLike, y: ArrayLike) -> tuple[Tensor, Tensor]:
    clouds = as_clouds(Inputs(x, y, None, None, False))
    return _present("x", clouds.x, clouds.a), _present("y", clouds.y, clouds.b)


def _present(name: str, points: Tensor, weights: Tensor) -> Tensor:
    points = points[0, weights[0] > 0].detach()
    if not points.numel():
        raise ValueError(f"{name} is empty. Give it at least one point.")
    if not points.isfinite().all():  # it would spoil only some of the resamples
        raise ValueError(f"{name} holds NaN or inf. Drop those points.")
    return points


class Resampler:
    def __init__(
        self,
        n_resamples: int,
        noise: str,
        backend: str,
        progress: bool | None,
        rng: Seed,
        generator: torch.Generator | None,
    ):
        check_count("n_resamples", n_resamples)
        Options(noise=noise, backend=backend).require_plan()
        if rng is not None:
            if generator is not None:
                raise ValueError("Give rng or generator, but not both.")
            generator = torch.Generator().manual_seed(
                int(np.random.default_rng(rng).integers(2**63))
            )
        self.n_resamples, self.generator = n_resamples, generator
        self.shuffler = np.random.default_rng(int(random_integers(generator, 1)))
        self.noise, self._backend, self._progress = noise, backend, progress

    def distance(self, x: Tensor, y: Tensor, sigma: float) -> Tensor:
        """Return the distances (B,) between two batches of clouds, in float64."""
        return smooth_wasserstein(
            x,
            y,
            sigma,
            noise=self.noise,
            batched=True,
            reduction="none",
            backend=self._backend,
            generator=self.generator,
        ).double()

    def between_parts(self, points: Tensor, size: int, sigma: float, count: int) -> Tensor:
        """Return `count` distances between two random, disjoint parts of that size."""
        if not self.is_linear(points, sigma):
            refuse_too_many_pairs(count * size**2)
        at_once, found = problems_at_once(size, size, points), []
        with progress_bar("Resampling", "resample", count, self._progress) as bar:
            for start in range(0, count, at_once):
                rows = range(min(at_once, count - start))
                chosen = np.array([self.shuffler.permutation(len(points)) for _ in rows])
                x, y = points[torch.from_numpy(chosen[:, : 2 * size])].chunk(2, 1)
                found.append(self.distance(x, y, sigma))
                bar.update(len(x))
        return torch.cat(found)

    def is_linear(self, points: Tensor, sigma: float) -> bool:
        """Tell whether the line or the grid is the way to resample these points."""
        size, dim = points.shape
        suits_grid = sigma > 0 and self.noise == "gaussian"
        return dim == 1 or (suits_grid and size >= LINEAR_FROM.get(dim, size + 1))

    def scorers(self, splits: Splits, sigmas: Sequence[float]) -> list[Scorer]:
        """Return, for each sigma, the distance itself where it is cheap and else its stand-in."""
        points, (n, m), cells = splits.points, splits.sizes, distinct_points(splits)
        linear = [self.is_linear(points, sigma) for sigma in sigmas]
        refuse_too_many_pairs(linear.count(False) * splits.count * min(n * m, len(cells) ** 2))
        return [
            self._by_estimator(splits, sigma)
            if is_linear
            else in_cells(points, cells, sigma, splits, KERNEL_BYTES // len(sigmas))
            for sigma, is_linear in zip(sigmas, linear, strict=True)
        ]

    def scores(self, splits: Splits, scorers: Sequence[Scorer]) -> Tensor:
        """Return (scorers, splits)."""
        found = []
        with progress_bar("Permuting", "split", splits.count, self._progress) as bar:
            for batch in splits:
                found.append(torch.stack([score(batch) for score in scorers]))
                bar.update(batch.shape[1])
        return torch.cat(found, 1)

    def _by_estimator(self, splits: Splits, sigma: float) -> Scorer:
        # On a line float64 costs nothing more, and it keeps ties from being rounded apart.
        points = splits.points.double() if splits.points.shape[1] == 1 else splits.points

        def solve(in_x: Tensor) -> Tensor:
            x, y = (points[part.nonzero()[:, 1].view(len(in_x), -1)] for part in (in_x, ~in_x))
            return self.distance(x, y, sigma)

        at_once = problems_at_once(*splits.sizes, points)
        return lambda batch: torch.cat([solve(part) for part in batch.T.bool().split(at_once)])
