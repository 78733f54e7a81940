"""Large clouds in few dimensions take work that is linear in their size."""

import numpy as np
import pytest
import torch

from smooth_ot import smooth_wasserstein
from smooth_ot._estimators.flux import cells
from smooth_ot._evaluation import choice

from .full_rank_truths import between_spheres
from .helpers import relative_error, value_and_gradient


@pytest.fixture
def flux_sizes(monkeypatch):
    sizes, flux = [], choice.flux

    def spy(problem, request):
        sizes.append(problem.x.shape[1] + problem.y.shape[1])
        return flux(problem, request)

    monkeypatch.setattr(choice, "flux", spy)
    return sizes


@pytest.mark.parametrize("options", [{}, {"estimator": "flux"}, {"reach": 1e3}])
def test_concentric_spheres_meet_no_large_pairwise_problem(flux_sizes, options):
    x, y = torch.nn.functional.normalize(torch.randn(2, 50_000, 3), dim=-1)
    value, gradient = value_and_gradient(smooth_wasserstein, 0.7 * x, y, 0.2, **options)
    assert value.item() == pytest.approx(between_spheres(0.7, 1, 3, 0.2), rel=0.03)
    assert relative_error(gradient, -x / len(x)) < 0.25
    assert sum(flux_sizes) < (2000 if options else 1)


def test_reach_means_the_same_between_cells_as_between_points(flux_sizes, monkeypatch):
    x, y = torch.rand(2, 1500, 2), torch.rand(2, 1500, 2) ** 2 + 0.3
    x[0, 0], weights = 1e7, torch.rand(2, 1500) / 700
    x[1, 1000:], weights[1, 1000:] = torch.nan, 0
    options = {"reach": 1.0, "draws": 3, "x_weights": weights, "batched": True, "reduction": "none"}
    expected = value_and_gradient(smooth_wasserstein, x, y, 0.1, **options)
    monkeypatch.setattr(cells, "MIN_POINTS", 0)
    value, gradient = value_and_gradient(smooth_wasserstein, x, y, 0.1, **options)
    assert max(flux_sizes[1:]) < flux_sizes[0] / 5
    np.testing.assert_allclose(value.cpu(), expected[0].cpu(), rtol=0.02)
    assert relative_error(gradient, expected[1]) < 0.1
