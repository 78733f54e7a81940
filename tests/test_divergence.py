"""The Sinkhorn engine against POT's converged plans."""

from functools import cache, partial

import numpy as np
import pytest
import torch

from smooth_ot import ConvergenceWarning, sinkhorn, sinkhorn_divergence
from smooth_ot._solver import drive

from . import truths
from .helpers import clouds, relative_error, value_and_gradient


@cache
def problem(name):
    rng = np.random.default_rng(3)
    x, y = rng.random((60, 2)), rng.random((45, 2))
    a, b, reach = truths.uniform(x), truths.uniform(y), None
    match name:
        case "far":
            y = 2 * y + 1
        case "weighted":
            a, b = rng.dirichlet(np.ones(60)), rng.dirichlet(np.ones(45))
        case "clusters":
            x[:20] += 4
            y[:16] += 4
        case "reach":
            x[:20] += 1
            reach = 0.3
        case "reach, unequal masses":
            a, reach = 3 * a, 1.0
    options = {"x_weights": a, "y_weights": b, "reach": reach}
    return x, y, options, truths.divergence(x, y, a, b, 0.04, reach)


NAMES = ["near", "far", "weighted", "clusters", "reach", "reach, unequal masses"]


def check_against_pot(name, backend):
    x, y, options, truth = problem(name)
    x, y = torch.tensor(x).float(), torch.tensor(y).float()
    value, gradient = value_and_gradient(
        sinkhorn_divergence, x, y, 0.04, backend=backend, **options
    )
    assert value.item() == pytest.approx(truth.value, rel=0.01)
    assert relative_error(gradient, truth.gradient) < 0.05


@pytest.mark.parametrize("name", NAMES)
def test_default_tolerance_agrees_with_pot(name, backend):
    check_against_pot(name, backend)


@pytest.mark.parametrize("name", NAMES)
def test_geomloss_is_made_to_converge(name):
    check_against_pot(name, "geomloss")


@pytest.mark.parametrize(("dim", "blur", "step"), [(2, 0.05, 0.002), (2, 30, 0.5), (64, 0.3, 1)])
def test_accuracy_is_relative_also_where_the_terms_nearly_cancel(dim, blur, step):
    x = torch.randn(80, dim)
    y = x + step * torch.randn(80, dim)
    value, gradient = value_and_gradient(sinkhorn_divergence, x, y, blur)
    tight = value_and_gradient(sinkhorn_divergence, x.double(), y, blur, tol=1e-7)
    assert relative_error(value, tight[0]) < 0.01
    assert relative_error(gradient, tight[1]) < 0.05


@pytest.mark.parametrize("name", NAMES)
def test_a_tight_tolerance_is_met(name):
    x, y, options, truth = problem(name)
    value, gradient = value_and_gradient(
        sinkhorn_divergence, torch.tensor(x), y, 0.04, tol=1e-8, **options
    )
    assert value.item() == pytest.approx(truth.value, rel=1e-6)
    assert relative_error(gradient, truth.gradient) < 1e-5


@pytest.mark.parametrize("reach", [None, 0.7])
def test_a_tight_tolerance_passes_gradcheck(backend, reach):
    inputs = (*clouds(4, 3), torch.rand(4) + 0.2, torch.rand(3) + 0.2)

    def loss(x, y, a, b):
        options = {"tol": 1e-9, "reach": reach, "backend": backend}
        return sinkhorn_divergence(x, y, 0.3, x_weights=a, y_weights=b, **options)

    assert torch.autograd.gradcheck(loss, [tensor.double().requires_grad_() for tensor in inputs])


@pytest.mark.parametrize("backend", ["numba", "torch", "geomloss"])
def test_a_small_mass_that_must_cross_a_gap_is_counted(backend):
    points, a, b = torch.tensor([0.0, 1.0]), [0.55, 0.45], [0.45, 0.55]
    value = sinkhorn_divergence(points, points, 0.05, x_weights=a, y_weights=b, backend=backend)
    assert value.item() == pytest.approx(0.0870, abs=4e-4)


@pytest.mark.parametrize("options", [{}, {"reach": 1.0}, {"backend": "geomloss", "tol": 1e-3}])
def test_the_gradient_in_a_weight_of_zero_is_its_limit(options):
    x, y = (cloud.double() for cloud in clouds(6, 5))

    def gradient(weight):
        a = torch.tensor([weight, 1, 1, 2, 1, 1], dtype=torch.float64, requires_grad=True)
        sinkhorn_divergence(x, y, 0.5, x_weights=a, **{"tol": 1e-6} | options).backward()
        return a.grad

    assert relative_error(gradient(0), gradient(1e-9)) < 1e-3


def test_one_point_in_a_thousand_crosses_to_the_far_cluster():
    x = torch.cat([torch.zeros(500), torch.full((500,), 1e4)])
    y = torch.cat([torch.zeros(499), torch.full((501,), 1e4)])
    assert sinkhorn_divergence(x, y, 0.01).item() == pytest.approx(10, rel=0.01)


@pytest.mark.parametrize(("dim", "blur", "most"), [(2, 0.01, 110), (2, 0.1, 30), (64, 0.05, 35)])
def test_acceleration_holds_the_iteration_count(dim, blur, most):
    x, y = torch.randn(2, 300, dim)
    assert sinkhorn(x, y, blur).n_iters <= most


def test_the_iteration_limit_warns_and_is_reported(monkeypatch):
    monkeypatch.setattr(drive, "MAX_ITERATIONS", 3)
    x, y = clouds()
    with pytest.warns(ConvergenceWarning, match="Raise blur or tol"):
        sinkhorn_divergence(x, y, 1e-3)
    with pytest.warns(ConvergenceWarning):
        solution = sinkhorn(x, y, 1e-3)
    assert not solution.converged
    assert solution.n_iters == 3


def test_autograd_keeps_nothing_but_the_gradient(any_loss):
    x, y = clouds(200, 200)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(partial(saved.append), lambda _: None):
        any_loss(x.requires_grad_(), y)
    assert sum(tensor.numel() for tensor in saved) == x.numel()
