"""The choice of sigma by the share that it takes off W1, and for batches."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import pdist

from smooth_ot import suggest_sigma

from . import truths
from .helpers import LargestTensor


@pytest.mark.parametrize("dim", [2, 20])
def test_smoothing_takes_its_share_off_w1(dim):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(80, 2))
    sigma = suggest_sigma(points @ np.linalg.qr(rng.normal(size=(dim, 2)))[0].T, smoothing=0.3)
    pairs, weights = [np.split(rng.permutation(points), 2) for _ in range(20)], np.ones(40) / 40
    plain = sum(truths.exact_w1(*pair, weights, weights).value for pair in pairs)
    smooth = sum(truths._on_a_grid(*pair, weights, weights, sigma, 28).value for pair in pairs)
    assert 1 - smooth / plain == pytest.approx(0.3, abs=0.06)


def test_smoothing_scales_with_the_data_and_leaves_the_seed_alone():
    data, state = torch.randn(300, 2), torch.get_rng_state()
    sigma = suggest_sigma(data, smoothing=0.2)
    messy = torch.cat([1e3 * data, torch.full((5, 2), torch.nan)])
    assert suggest_sigma(messy, smoothing=0.2) == pytest.approx(1e3 * sigma, rel=0.01)
    assert 0 == suggest_sigma(data, smoothing=0) < sigma < suggest_sigma(data, smoothing=0.35)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("data", "smoothing", "message"),
    [
        (np.arange(100.0), 0.9, r"Give a smoothing below 0\.[12]"),
        (np.arange(100.0), 50, "smoothing must be"),
        (np.ones((9, 2)), 0.5, "two different"),
    ],
)
def test_a_share_that_cannot_be_had_is_refused(data, smoothing, message):
    with pytest.raises(ValueError, match=message):
        suggest_sigma(data, smoothing=smoothing)


def test_a_large_batch_takes_no_more_memory_than_a_few_clouds():
    batch = torch.randn(300, 1024, 3) + 100 * torch.randn(300, 1, 3)
    expected = np.quantile(pdist(batch[0].numpy(force=True)), 0.05) / (3 * 3**0.5)
    with LargestTensor() as largest:
        assert suggest_sigma(batch, batched=True) == pytest.approx(expected, rel=0.08)
    assert largest.entries < 5 * 1024**2 / 2
    ragged = [batch[0], batch[1, :5]]
    assert suggest_sigma(ragged, batched=True) == pytest.approx(expected, rel=1e-3)
