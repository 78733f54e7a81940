"""Each reduction against its dense formula, and the choice of a back end."""

from types import SimpleNamespace

import pytest
import torch

from smooth_ot import _backends, smooth_wasserstein
from smooth_ot._backends import Band, select

from .helpers import LargestTensor, clouds, relative_error, seeded, value_and_gradient


def dense_distances(x, y):
    return (x[:, :, None] - y[:, None]).norm(dim=-1)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("problems", [1, 2])
def test_kernel_reductions_match_dense_formulas(backend, problems, transpose):
    x, y = (cloud.double() for cloud in clouds(150, 70, batch=(problems,)))
    y[:, 0] = x[:, 0]
    h, eps = torch.randn(problems, 70, 1).double(), torch.rand(problems, 1, 1).double() + 0.5
    kernel, shift = select(backend)(x, y).kernel(h, eps, torch.float32)
    exponents = h.mT - dense_distances(x, y) / eps
    assert relative_error(shift, exponents.amax(-1, keepdim=True)) < 1e-5
    dense = (exponents - shift).exp()
    if transpose:
        kernel, dense, x, y = kernel.T, dense.mT, y, x

    v, distances = torch.rand(problems, y.shape[1], 1), dense_distances(x, y)
    dense = dense * v.mT
    band = Band(eps / 2, eps)
    terms = dense * (distances - band.start).clamp(min=0).minimum(band.width)
    units = torch.nn.functional.normalize(x[:, :, None] - y[:, None], dim=-1)
    assert relative_error(kernel.apply(v)[..., 0], dense.sum(-1)) < 1e-5
    assert relative_error(kernel.lengths(v)[..., 0], (dense * distances).sum(-1)) < 1e-5
    assert relative_error(kernel.lengths(v, band)[..., 0], terms.sum(-1)) < 1e-5
    assert relative_error(kernel.directions(v), (dense[..., None] * units).sum(2)) < 1e-5

    rows = torch.randint(x.shape[1], (problems, 300, 1)).sort(1).values
    levels = torch.rand(problems, 300, 1).double()
    shares = (terms.cumsum(-1) / terms.sum(-1, keepdim=True)).take_along_dim(rows, 1)
    expected = (shares <= levels).sum(-1, keepdim=True)
    assert torch.equal(kernel.draw(v, band, rows, levels), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_gaussian_reductions_match_dense_formulas(backend, dtype):
    x, y = (cloud.to(dtype) for cloud in clouds(150, 70, batch=(2,)))
    h, values = torch.randn(2, 70, 1, dtype=dtype), torch.randn(2, 70, 2, dtype=dtype)
    h[:, 0] = -1e30
    exponents, pairs = h.mT - dense_distances(x, y) ** 2 / 2, select(backend)(x, y)
    assert relative_error(pairs.gaussian_mean(h, values), exponents.softmax(-1) @ values) < 1e-5
    if dtype == torch.float64:
        torch.testing.assert_close(pairs.gaussian_log_sum(h), exponents.logsumexp(-1, keepdim=True))


def test_back_ends_agree_draw_for_draw(backend, estimator):
    x, y = clouds(60, 50)

    def call(backend):
        return value_and_gradient(
            smooth_wasserstein, x, y, 0.3, estimator=estimator, backend=backend
        )

    (value, gradient), expected = seeded(call, backend), seeded(call, "auto")
    assert relative_error(value, expected[0]) < 1e-3
    assert relative_error(gradient, expected[1]) < 0.02


@pytest.mark.usefixtures("streaming")
def test_memory_is_linear_beyond_the_cache(any_loss):
    def largest_tensor(size):
        with LargestTensor() as largest:
            value_and_gradient(any_loss, *clouds(size, size))
        return largest.entries

    assert largest_tensor(900) < 3.5 * largest_tensor(300) < 900 * 900


@pytest.mark.parametrize(
    ("on_cuda", "size", "dim", "keops_works", "expected"),
    [
        (True, 50_000, 3, True, _backends.KeOpsPairs),
        (True, 50_000, 3, False, _backends.TorchPairs),
        (True, 50_000, 64, True, _backends.TorchPairs),
        (True, 1000, 3, True, _backends.TorchPairs),
        (False, 50_000, 3, True, _backends.TorchPairs),
    ],
)
def test_auto_sends_large_flat_cuda_problems_to_keops(
    monkeypatch, on_cuda, size, dim, keops_works, expected
):
    monkeypatch.setattr(_backends, "works_on", lambda device: keops_works)
    cloud = SimpleNamespace(is_cuda=on_cuda, shape=(1, size, dim), device=None)
    assert _backends.choose(cloud, cloud) is expected


def test_the_keops_probe_runs_a_reduction():
    assert _backends.works_on(torch.device("cpu"))
