"""The estimator for a few dimensions, against exact transport and closed forms."""

from dataclasses import replace

import numpy as np
import ot
import pytest
import torch
from scipy.spatial.distance import cdist
from scipy.stats import norm

from smooth_ot._estimators import grid
from smooth_ot._estimators.common import Estimate
from smooth_ot._estimators.grid import points, solver
from smooth_ot._evaluation.devices import select

from .full_rank_truths import between_spheres, in_the_plane, on_a_line
from .test_line import batch, centred, error, even, gradient_error, problem, row


@torch.inference_mode()
def forced(clouds, request):
    return grid.estimate(clouds, request, grid.layout(clouds, request, force=True))


def solve(*arguments, **options):
    return row(forced(*problem(*arguments, **options)))


class Exact:
    """W1 without noise, in the place of flux. It is true where points are sparse."""

    def __init__(self):
        self.shapes = []

    def __call__(self, clouds, request):
        self.shapes.append((len(clouds.x), clouds.x.shape[1], clouds.y.shape[1]))
        rows = []
        for x, y, a, b in zip(*(part.double().numpy(force=True) for part in clouds), strict=True):
            costs = cdist(x, y)
            plan, log = ot.emd(a, b, costs, log=True)
            pull = np.divide(plan, costs, out=np.zeros_like(plan), where=costs > 0)
            in_x, in_y = pull.sum(1)[:, None] * x - pull @ y, pull.sum(0)[:, None] * y - pull.T @ x
            rows.append(([log["cost"]], in_x, in_y, log["u"], log["v"], [0.0]))
        return Estimate(*(torch.tensor(np.array(part)) for part in zip(*rows, strict=True)))


def sphere(rng, count, dim):
    normals = rng.normal(size=(count, dim))
    return normals / np.linalg.norm(normals, axis=1, keepdims=True)


def turned(x, angle):
    return x @ np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])


def embedded(cloud, dim):
    """Noise across the clouds' span is the same on both sides, so the value stays."""
    frame = np.linalg.qr(np.random.default_rng(dim).normal(size=(dim, cloud.shape[1])))[0].T
    return cloud @ frame, frame


PLANE = {
    "two samples": lambda r: (r.random((80, 2)), r.random((60, 2)), 0.1),
    "near copy": lambda r: (x := r.random((80, 2)), x + 1e-7 * r.normal(size=(80, 2)), 0.12),
    "turned": lambda r: (x := r.random((80, 2)) - 0.5, turned(x, 0.1), 0.12),
    "blob and ring": lambda r: (r.normal(0, 0.4, (80, 2)), sphere(r, 60, 2), 0.25),
    "rounded": lambda r: (*r.integers(0, 5, (2, 80, 2)).astype(float), 0.5),
    "far from zero": lambda r: (*1e4 + r.random((2, 80, 2)), 0.15),
}


@pytest.mark.parametrize("kind", PLANE)
def test_values_and_gradients_are_those_of_exact_transport(kind):
    x, y, sigma = PLANE[kind](np.random.default_rng(0))
    value, in_x, in_a = in_the_plane(x, y, even(x), even(y), sigma)
    for dim in (2, 3):
        (x_there, frame), (y_there, _) = embedded(x, dim), embedded(y, dim)
        found = solve(x_there, y_there, sigma)
        assert found.value == pytest.approx(value, rel=0.02)
        assert gradient_error(found.x, in_x @ frame, even(x)) < 0.1
        assert error(centred(found.a), centred(in_a)) < 0.15


def test_gradients_in_y_b_and_sigma_with_weights():
    rng = np.random.default_rng(1)
    (x, y), (a, b) = rng.random((2, 40, 2)), rng.dirichlet(np.ones(40), 2)
    found, (_, in_y, in_b) = solve(x, y, 0.15, a, b), in_the_plane(y, x, b, a, 0.15)
    above, below = (in_the_plane(x, y, a, b, sigma)[0] for sigma in (0.17, 0.13))
    assert gradient_error(found.y, in_y, b) < 0.1
    assert error(centred(found.b), centred(in_b)) < 0.1
    assert found.sigma == pytest.approx((above - below) / 0.04, rel=0.1)


@pytest.mark.parametrize("dim", [4, 5])
def test_a_line_keeps_its_value_in_more_dimensions(dim):
    rng = np.random.default_rng(2)
    x, y = rng.normal(size=(30, 1)), rng.normal(0, 2, (30, 1))
    value, in_x, _ = on_a_line(x[:, 0], y[:, 0], even(x), even(y), 1.5)
    (x_there, frame), (y_there, _) = embedded(x, dim), embedded(y, dim)
    found = solve(x_there, y_there, 1.5)
    assert found.value == pytest.approx(value, rel=0.03)
    assert gradient_error(found.x, in_x[:, None] @ frame, even(x)) < 0.15


@pytest.mark.parametrize("outlier", [None, 1e6])
def test_large_spheres_never_meet_a_large_pairwise_problem(outlier):
    rng, count, flux = np.random.default_rng(3), 50_000, Exact()
    x, y, true = 0.7 * sphere(rng, count, 3), sphere(rng, count, 3), between_spheres(0.7, 1, 3, 0.2)
    if outlier:  # it is light enough to leave the spheres' cost visible
        y[0], true = [0, 0, outlier], true + outlier / count / 100
    b = np.r_[0.01, np.ones(count - 1)]
    found = row(grid.auto(*problem(x, y, 0.2, b=b, dtype=torch.float32), flux))
    assert flux.shapes == ([(1, 1, 2)] if outlier else [])
    assert found.value == pytest.approx(true, rel=0.015)
    assert gradient_error(found.x, -x / 0.7 / count, even(x)) < 0.15
    if outlier:
        np.testing.assert_allclose(found.y[0] * count * 100, [0, 0, 1], atol=0.02)
        assert found.b[0] - found.b[1:].mean() == pytest.approx(outlier, rel=1e-3)


def test_far_clusters_each_keep_the_grid():
    rng, flux = np.random.default_rng(4), Exact()
    (x, y), places = rng.random((2, 60, 2)), [[0, 0], [3e3, 1e3]]
    value, in_x, _ = in_the_plane(x, y, even(x), even(y), 0.12)
    both = [np.concatenate([cloud + place for place in places]) for cloud in (x, y)]
    found = row(grid.auto(*problem(*both, 0.12), flux))
    assert all(count + others < 8 for _, count, others in flux.shapes)
    assert found.value == pytest.approx(value, rel=0.02)
    assert gradient_error(2 * found.x, np.r_[in_x, in_x], np.r_[even(x), even(x)]) < 0.12


def test_cropping_ends_where_only_empty_bins_are_outside():
    rng = np.random.default_rng(16)
    x, y = rng.normal(size=(2, 200, 2)) + 1e3 * rng.integers(0, 2, (2, 200, 1))
    x[0], a = [0, 0], np.r_[1, rng.random(199) < 0.5]
    found = row(grid.auto(*problem(x, x + y % 1 / 1e3, 0.2, a, a), Exact()))
    moves = y % 1 / 1e3
    assert np.linalg.norm(a @ moves) <= found.value * a.sum() <= a @ np.linalg.norm(moves, axis=1)
    assert np.isfinite(found.a).all()


def test_lone_points_in_a_large_box_cost_their_own_moves():
    x = np.array([[0, 0], [300, 300], [170.3, 40.6]])
    moves = sphere(np.random.default_rng(17), 3, 2) / 100
    assert solve(x, x + moves, 1).value == pytest.approx(0.01, rel=0.02)


def test_a_faint_flow_to_an_outlier_is_counted():
    rng = np.random.default_rng(5)
    x, y = rng.random((2, 1000, 2))
    far, near = (solve(np.r_[x, [place]], y, 0.1).value for place in ([12.5, 9.5], [2.5, 2]))
    assert far - near == pytest.approx(12.5 / 1001, rel=0.1)


@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize("length", [1e-5, 0.05, 2])
@pytest.mark.parametrize("count", [1, 200])
def test_a_translation_costs_its_length(count, length, dim):
    x, direction = np.random.default_rng(6).random((count, dim)) / 8, np.ones(dim) / dim**0.5
    found = solve(x, x[::-1] + length * direction, 0.1, dtype=torch.float32)
    assert found.value == pytest.approx(length, rel=0.01)
    assert np.linalg.norm(found.x.reshape(-1, dim).sum(0) + direction) < 0.08
    assert abs(found.sigma) * 0.1 < 0.1 * length


def test_large_clouds_far_apart_are_not_solved_pairwise():
    (x, y), flux = np.random.default_rng(7).normal(size=(2, 20_000, 3)), Exact()
    found = row(grid.auto(*problem(x, y + np.array([300, 400, 0]), 0.1), flux))
    assert not flux.shapes
    assert found.value == pytest.approx(500, rel=1e-3)
    assert gradient_error(found.x, -np.array([0.6, 0.8, 0]) / len(x), even(x)) < 0.1


@pytest.mark.parametrize("dim", [2, 3])
def test_wide_noise_sees_the_second_moments(dim):
    x, y = embedded(np.zeros((1, 1)), dim)[0], embedded(np.array([[-1.0], [1]]), dim)[0]
    assert solve(x, y, 1e3).value * 1e3 == pytest.approx(norm.pdf(0), rel=0.015)


def test_equal_clouds_give_exactly_zero():
    rng = np.random.default_rng(8)
    x, a, order = rng.normal(size=(300, 3)), rng.random(300), np.tile(rng.permutation(300), 2)
    assert not any(part.any() for part in solve(x, x[order], 0.4, a, a[order]))


def test_repeating_every_point_changes_nothing():
    x, y = np.random.default_rng(9).random((2, 100, 3))
    once, often = (
        row(grid.auto(*problem(x.repeat(k, 0), y.repeat(k, 0), 0.04), None)) for k in (1, 30)
    )
    assert often.value == pytest.approx(once.value, rel=1e-5)
    assert error(30 * often.x[::30], once.x) < 1e-3


@pytest.mark.parametrize("numbers", [1, points.CPU_NUMBERS])
def test_units_and_batch_mates_change_nothing(numbers, monkeypatch):
    monkeypatch.setattr(points, "CPU_NUMBERS", numbers)
    (x, y), flux, units = np.random.default_rng(10).random((2, 50, 3)), Exact(), (1e-6, 1e6)
    scaled = [problem(x * unit, y * unit, 0.2 * unit) for unit in units]
    mates = problem(x, y, 1e-3), problem(x + 30, y + 30, 0.05), problem(x / 1e3, y / 1e3, 0.2)
    together, alone = grid.auto(*batch(*mates, *scaled), flux), solve(x, y, 0.2)
    assert flux.shapes == [(1, 50, 50)]
    assert row(together).value == pytest.approx(ot.emd2([], [], cdist(x, y)))
    for index, unit in enumerate(units, len(mates)):
        assert row(together, index).value == pytest.approx(alone.value * unit, rel=1e-5)
        assert error(row(together, index).x, alone.x) < 1e-4


def test_empty_bins_get_their_one_sided_derivative():
    """Mass goes from the first bin to the second. The others are on its way, aside, and beyond."""
    bins = np.array([[0, 0], [2, 0], [1, 0], [1, 0.3], [2, 3], [50, 0], [-4, 0], [0.02, 0]])
    found = solve(bins, bins, 0.05, np.eye(8)[0], np.eye(8)[1])
    np.testing.assert_allclose(found.a - found.a[0], cdist(bins, bins)[1] - 2, atol=0.03)
    np.testing.assert_allclose(found.b - found.b[1], cdist(bins, bins)[0] - 2, atol=0.03)


@pytest.mark.parametrize(("dim", "sigma"), [(2, 0.1), (3, 0.3), (4, 0.6)])
def test_bounds_hold_the_truth_closely(dim, sigma):
    x, y = np.random.default_rng(11).random((2, 40, 2))
    true = in_the_plane(x, y, even(x), even(y), sigma)[0]
    clouds, request = problem(embedded(x, dim)[0], embedded(y, dim)[0], sigma)
    layout = grid.layout(clouds, request, grid.MEASURING._replace(cheap_cells=1e4))
    lower, value, upper = (bound.item() for bound in grid.bounds(request, layout))
    assert lower <= true <= upper < 1.1 * lower
    assert value == pytest.approx(true, rel=0.015)


def test_the_grid_is_left_where_flux_is_true_and_cheaper():
    x, y = np.random.default_rng(12).random((2, 100, 3))
    assert grid.layout(*problem(x, y, 0.04)) is not None
    assert grid.layout(*problem(x, y, 0.012)) is None
    assert grid.layout(*problem(x, y + 1, 0.04)) is None
    assert grid.layout(*problem(x, y, 0.04, noise="laplace")) is None


@pytest.mark.parametrize(
    ("dim", "sigma", "noise", "message"),
    [
        (3, 1e-300, "gaussian", "Raise sigma"),
        (2, 1e-4, "gaussian", "Raise sigma"),
        (7, 1, "gaussian", "at most 6 dimensions"),
        (2, 1, "uniform", "Gaussian noise"),
    ],
)
def test_forcing_what_cannot_fit_names_the_cause(dim, sigma, noise, message):
    with pytest.raises(ValueError, match=message):
        solve(*np.random.default_rng(13).random((2, 9, dim)), sigma, noise=noise)


def test_global_settings_change_nothing():
    x, y = np.random.default_rng(14).random((2, 50, 2))
    usual = solve(x, y, 0.1, dtype=torch.float32)
    try:
        torch.set_float32_matmul_precision("medium")
        torch.set_default_dtype(torch.bfloat16)
        unusual = solve(x, y, 0.1, dtype=torch.float32)
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.set_default_dtype(torch.float32)
    for found, expected in zip(unusual, usual, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("backend", ["triton"])
def test_triton_agrees_on_a_problem_shared_by_tasks(backend, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(solver, "CELLS_PER_TASK", 1024)
    clouds, request = problem(*np.random.default_rng(15).random((2, 8, 3)), 0.3)
    settings = grid.TRAINING._replace(iterations=3, cheap_cells=1)
    results = [
        row(grid.estimate(clouds, own, grid.layout(clouds, own, settings, force=True)))
        for own in (replace(request, backend=select("triton", request.sigma.device)[1]), request)
    ]
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-5)
