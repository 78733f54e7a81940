"""Distances between arrays of masses, and between all pairs of many clouds."""

import numpy as np
import pytest
import torch
from scipy.stats import wasserstein_distance

from smooth_ot import pairwise_distances, smooth_wasserstein, smooth_wasserstein_grid
from smooth_ot._api import resampling

from .full_rank_truths import in_the_plane
from .helpers import relative_error, value_and_gradient


def blob(size, width, centre=0.5):
    squares = (torch.arange(size) - centre * size) ** 2
    return torch.exp(-(squares[:, None] + squares) / (2 * width**2))


def test_small_images_and_both_gradients_are_those_of_exact_transport():
    rng = np.random.default_rng(0)
    a, b = rng.random((2, 9, 7)) ** 3
    cells = np.stack(np.meshgrid(np.arange(9) * 0.5, np.arange(7.0), indexing="ij"), -1).reshape(
        -1, 2
    )
    inputs = [torch.tensor(image, requires_grad=True) for image in (a, b)]
    value = smooth_wasserstein_grid(*inputs, 0.8, spacing=(0.5, 1))
    value.backward()
    for (own, other), leaf in zip(((a, b), (b, a)), inputs, strict=True):
        shares = own.ravel() / own.sum()
        true, _, critic = in_the_plane(cells, cells, shares, other.ravel() / other.sum(), 0.8)
        assert value.item() == pytest.approx(true, rel=0.02)
        assert relative_error(leaf.grad.flatten(), (critic - shares @ critic) / own.sum()) < 0.1


def test_large_concentric_blobs_are_as_far_apart_as_their_radii():
    """In the plane, a Gaussian's mean radius is sqrt(pi / 2) times its width."""
    value = smooth_wasserstein_grid(blob(256, 10), blob(256, 25), 2)
    assert value.item() == pytest.approx(
        (np.hypot(25, 2) - np.hypot(10, 2)) * np.sqrt(np.pi / 2), rel=0.02
    )


@pytest.mark.parametrize("sigma", [0, 0.01, 0.3, 3])
def test_a_moved_square_costs_its_move_and_empty_cells_know_the_way(sigma):
    a = torch.zeros(20, 20)
    a[3:6, 4:7] = 1
    value, gradient = value_and_gradient(smooth_wasserstein_grid, a, a.roll((6, 8), (0, 1)), sigma)
    assert value.item() == pytest.approx(10, rel=0.01)
    assert 9 * gradient[7, 9].item() == pytest.approx(-5, abs=0.5)  # half way there


def test_histograms_volumes_and_batches():
    a, b = torch.rand(2, 3, 40), torch.rand(40)
    values = smooth_wasserstein_grid(a, b, 0, dims=1, spacing=0.5, reduction="none")
    bins, weights = np.arange(40) / 2, (a[1, 2].cpu(), b.cpu())
    assert values.shape == (2, 3)
    assert values[1, 2].item() == pytest.approx(
        wasserstein_distance(bins, bins, *weights), rel=1e-5
    )
    volume = torch.nn.functional.pad(torch.rand(4, 4, 4), (0, 3) * 3)
    moved = volume.roll((1, 2, 2), (0, 1, 2))
    assert smooth_wasserstein_grid(volume, moved, 1, dims=3).item() == pytest.approx(3, rel=0.01)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b": -torch.ones(70, 70)}, "b has a negative entry"),
        ({"a": torch.zeros(70, 70)}, "a is empty"),
        ({"a": torch.ones(70, 9)}, "same last 2 axes"),
        ({"sigma": 1e-3}, "sigma is too small"),
        ({"sigma": 0}, "sigma is 0"),
        ({"spacing": (1, 0)}, "spacing must be positive"),
    ],
)
@pytest.mark.cpu_only
def test_bad_images_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        smooth_wasserstein_grid(
            **{"a": torch.ones(70, 70), "b": torch.eye(70), "sigma": 1} | change
        )


@pytest.mark.parametrize("budget", [1, 2**22])
def test_the_matrix_holds_each_pairs_distance(monkeypatch, budget):
    monkeypatch.setattr(resampling, "CPU_BATCH", budget)
    clouds = [(torch.randn(size, 1) * size / 9).requires_grad_() for size in (5, 30, 1, 12)]
    matrix = pairwise_distances(clouds, 0)
    points = [cloud.numpy(force=True)[:, 0] for cloud in clouds]
    expected = [[wasserstein_distance(x, y) for y in points] for x in points]
    np.testing.assert_allclose(matrix.numpy(force=True), expected, rtol=1e-5)
    alone = value_and_gradient(smooth_wasserstein, clouds[0], clouds[3], 0)[1]
    torch.testing.assert_close(torch.autograd.grad(matrix[3, 0], clouds[0])[0], alone)


def test_the_matrix_is_symmetric_where_the_estimate_is_random():
    matrix = pairwise_distances(torch.randn(4, 30, 8), 0.3, draws=2)
    assert torch.equal(matrix, matrix.T)
    assert (matrix > 1).equal(~torch.eye(4, dtype=torch.bool))
    assert pairwise_distances(torch.randn(1, 30, 8), 0.3).tolist() == [[0]]
