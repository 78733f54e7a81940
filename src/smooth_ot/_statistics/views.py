"""What the test looks at when it is given no sigma. All of it comes from the pooled points."""

from typing import NamedTuple

import torch
from torch import Tensor

from .deposits import on_cloud, on_line
from .geometry import centred, median_distance, principal_coordinates, spacing
from .splits import Scorer, Splits

AXES, NEIGHBOURS = 8, 5
LINE_SIGMA = 0.2  # in standard deviations


class View(NamedTuple):
    name: str
    sigma: float
    weight: float
    score: Scorer


def views(splits: Splits) -> list[View]:
    """Shifts are the commonest difference and the dearest to miss, so their view weighs most."""
    points = centred(splits.points)
    points = points - points.mean(0)
    deviations = points.std(0)

    def cloud(name: str, weight: float, seen: Tensor, median_distances: float) -> View:
        sigma = median_distances * median_distance(seen)
        return View(name, sigma, weight, on_cloud(seen, sigma, splits))

    def lines(name: str, weight: float, columns: Tensor) -> View:
        sigmas = (LINE_SIGMA * columns.std(0)).tolist()
        parts = [
            (on_line(*pair, splits), pair[1] or 1) for pair in zip(columns.T, sigmas, strict=True)
        ]

        def score(batch: Tensor) -> Tensor:
            return (
                torch.stack([part(batch) / sigma for part, sigma in parts]).square().sum(0).sqrt()
            )

        return View(name, sigmas[0], weight, score)

    return [
        cloud("coarse", 12, _tails_drawn_in(points), 1 / 2),
        cloud("fine", 1, points, 1 / 10),
        cloud("standardised", 2, points / deviations.where(deviations > 0, 1), 1 / 4),
        lines("axes", 2, principal_coordinates(points, AXES)),
        lines("radius", 1, points.norm(dim=1, keepdim=True)),
        lines("spacing", 1, spacing(points, NEIGHBOURS)[:, None]),
    ]


def _tails_drawn_in(points: Tensor) -> Tensor:
    """Map space one to one into a ball, so that a few far points cannot drown a shift of the rest.

    The ball's radius is about that of the points, and its middle keeps its lengths.
    """
    points = centred(points)
    radii = points.norm(dim=1, keepdim=True)
    ball = radii[radii > 0].median() if radii.any() else 1.0
    drawn_in: Tensor = points / (1 + (radii / ball) ** 2).sqrt()
    return drawn_in
