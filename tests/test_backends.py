"""Each reduction against its dense formula, and the choice of a back end."""

import tracemalloc
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from smooth_ot import _backends, sinkhorn_divergence, smooth_wasserstein
from smooth_ot._backends import PAIRS
from smooth_ot._backends.cpu import segment_mean
from smooth_ot._backends.protocol import (
    ANCHOR,
    DISTANCE,
    MEASURE,
    RAMP,
    SQUARE,
    SWEEP,
    Band,
    Cost,
    Segments,
    new_exchange,
)

from . import truths
from .helpers import LargestTensor, clouds, relative_error, seeded, value_and_gradient


@pytest.fixture(autouse=True)
def _products_for_few_points(monkeypatch):
    monkeypatch.setattr("smooth_ot._backends.cpu.costs.LEAST_PRODUCT", 0)


def dense_costs(x, y, cost):
    gaps = x[:, :, None].double() - y[:, None]
    if cost.kind == RAMP:
        return cost.slope * (gaps.abs() - cost.flat).relu().sum(-1)
    return gaps.norm(dim=-1) if cost.kind == DISTANCE else gaps.square().sum(-1) / 2


def pairs_on(backend, x, y, cost):
    if backend == "keops" and x.shape[2] > 2:
        pytest.skip("KeOps has one formula for all dimensions, and compiles it for each")
    if backend == "numba" and x.is_cuda:
        pytest.skip("numba's reductions take CPU tensors")
    return PAIRS[backend](x, y, cost)


def uniform(*shape):
    return torch.rand(shape, dtype=torch.float64)


@pytest.mark.parametrize(
    ("problems", "dim", "kind"), [(1, 2, DISTANCE), (2, 2, SQUARE), (2, 37, DISTANCE)]
)
def test_kernel_reductions_match_dense_formulas(any_backend, problems, dim, kind):
    x, y = clouds(70, 45, dim, batch=(problems,))
    y[:, 0], y[:, 1] = x[:, 0], x[:, 1] + 1e-5  # where inner products would cancel
    exchange = new_exchange(x, 70, 45)
    for numbers in (exchange.column, exchange.scaling, exchange.row_mass, *exchange.bands):
        numbers.uniform_()
    exchange.rate.uniform_(0.5, 2)
    exchange.power.uniform_(-1, -0.5)
    kernel = pairs_on(any_backend, x, y, Cost(kind)).kernel(exchange, torch.float32)
    for request in (ANCHOR, SWEEP, MEASURE):
        exchange.request.fill_(request)
        kernel.serve(request)

    costs = dense_costs(x, y, Cost(kind))
    exponents = exchange.column[:, None] - exchange.rate[..., None] * costs
    assert relative_error(exchange.row, -exponents.amax(-1)) < 1e-5
    dense = (exponents + exchange.row[..., None]).exp()
    sums = (dense * exchange.scaling[:, None]).sum(-1)
    assert relative_error(exchange.row_sums, sums) < 1e-5
    row_scaling = exchange.row_mass * sums**exchange.power
    assert relative_error(exchange.column_sums, (dense * row_scaling[..., None]).sum(1)) < 1e-5
    terms = terms_in_bands(dense * exchange.scaling[:, None], costs, exchange.bands)
    assert relative_error(exchange.lengths, terms.sum(-1)) < 1e-5
    check_reductions(kernel, dense, x, y, kind)
    check_reductions(kernel.T, dense.mT, y, x, kind)


@pytest.mark.parametrize("p", [1, 2])
def test_products_keep_the_digits_of_tight_clusters_far_from_the_origin(backend, p):
    centres = 1000 + 30 * torch.randn(3, 50)
    x, y = (centres[torch.arange(size) % 3] + torch.randn(size, 50) / 20 for size in (150, 99))
    first, second = (cloud.double().numpy(force=True) for cloud in (x, y))
    expected = [
        truths.divergence(one, other, truths.uniform(one), truths.uniform(other), 0.3, p=p)
        for one, other in ((first[k::3], second[k::3]) for k in range(3))
    ]
    value, gradient = value_and_gradient(sinkhorn_divergence, x, y, 0.3, p=p, backend=backend)
    assert value.item() == pytest.approx(sum(it.value for it in expected) / 3, rel=0.01)
    assert relative_error(3 * gradient[1::3], expected[1].gradient) < 0.05


def terms_in_bands(weighted, costs, bands):
    start, width = (edge[..., None, None] for edge in bands)
    return weighted[:, None] * (costs[:, None] - start).relu().minimum(width)


def check_reductions(kernel, dense, x, y, kind):
    problems, costs, v = len(x), dense_costs(x, y, Cost(kind)), uniform(*y.shape[:2])
    weighted, gaps = dense * v[:, None], x[:, :, None].double() - y[:, None]
    assert relative_error(kernel.apply(v, y), weighted @ y.double()) < 1e-5
    slopes = torch.nn.functional.normalize(gaps, dim=-1) if kind == DISTANCE else gaps
    assert relative_error(kernel.directions(v), (weighted[..., None] * slopes).sum(2)) < 1e-5
    bands = Band(uniform(problems, 2), 5 * uniform(problems, 2))
    terms = terms_in_bands(weighted, costs, bands)
    assert relative_error(kernel.lengths(v, bands), terms.sum(-1)) < 1e-5

    rows, levels = torch.randint(x.shape[1], (problems, 90)).sort().values, uniform(problems, 90)
    each, band = torch.arange(problems)[:, None], Band(*(edge[:, :1].clone() for edge in bands))
    shares = (terms[:, 0].cumsum(-1) / terms[:, 0].sum(-1, keepdim=True))[each, rows]
    columns, drawn_costs = kernel.draw(v, band, rows, levels)
    assert torch.equal(columns, (shares <= levels[..., None]).sum(-1))
    assert relative_error(drawn_costs, costs[each, rows, columns]) < 1e-5


@pytest.mark.parametrize(
    ("cost", "problems", "dim", "dtype"),
    [
        (Cost(SQUARE), 1, 2, torch.float32),
        (Cost(RAMP, 3.0, 0.4), 2, 2, torch.float64),
        (Cost(RAMP, 3.0, 0.4), 2, 3, torch.float32),
        (Cost(SQUARE), 2, 5, torch.float64),
        (Cost(SQUARE), 2, 70, torch.float32),
    ],
)
def test_soft_maxima_match_dense_formulas(any_backend, cost, problems, dim, dtype):
    x, y = (cloud.to(dtype) / dim**0.5 for cloud in clouds(35, 45, dim, batch=(problems,)))
    h, values = torch.randn(problems, 45, dtype=dtype), torch.randn(problems, 45, dim, dtype=dtype)
    h[:, 0] = -1e30
    exponents, pairs = h[:, None] - dense_costs(x, y, cost), pairs_on(any_backend, x, y, cost)
    assert relative_error(pairs.mean(h, values), exponents.softmax(-1) @ values.double()) < 1e-5
    torch.testing.assert_close(pairs.log_sum(h), exponents.logsumexp(-1).to(dtype))


@pytest.mark.parametrize(("dim", "spread"), [(2, 1), (40, 0.3), (40, 3)])
@pytest.mark.cpu_only
def test_segment_means_match_the_dense_formula(dim, spread):
    points = spread * torch.randn(2, 70, dim)
    probes = points[:, :30] + torch.randn(2, 30, dim)
    ends = torch.randint(70, (2, 150, 2)) + torch.tensor([0, 70])[:, None, None]
    (starts, stops), (fractions, h) = (
        points.flatten(0, 1)[ends].double().unbind(2),
        torch.rand(2, 2, 150),
    )
    segments = Segments(ends, fractions, (stops - starts).norm(dim=-1))
    particles = starts.lerp(stops, fractions[..., None].double())
    weights = (h[:, None] - dense_costs(probes, particles, Cost(SQUARE))).softmax(-1)
    expected = weights @ torch.nn.functional.normalize(stops - starts, dim=-1)
    found = segment_mean(probes, points, h, segments)
    assert relative_error(found, expected) < 1e-3


@pytest.mark.parametrize("estimator", ["flux", "samples"])
def test_back_ends_agree_draw_for_draw(backend, estimator):
    x, y = clouds(60, 50)

    def call(backend):
        return value_and_gradient(
            smooth_wasserstein, x, y, 0.3, estimator=estimator, backend=backend
        )

    (value, gradient), expected = seeded(call, backend), seeded(call, "auto")
    assert relative_error(value, expected[0]) < 1e-3
    assert relative_error(gradient, expected[1]) < 0.02


@pytest.mark.parametrize(
    ("loss", "batch"),
    [
        (partial(smooth_wasserstein, sigma=0.3, estimator="flux", reach=3.0), ()),
        (partial(sinkhorn_divergence, blur=0.2), ()),
        (partial(sinkhorn_divergence, blur=0.5, p=2, reach=(torch.inf, 2.0), batched=True), (2,)),
    ],
)
def test_whole_calls_on_keops_agree_with_the_default(loss, batch):
    x, y = clouds(60, 50, batch=batch)
    value, gradient = seeded(value_and_gradient, loss, x, y, backend="keops")
    expected = seeded(value_and_gradient, loss, x, y)
    assert relative_error(value, expected[0]) < 1e-3
    assert relative_error(gradient, expected[1]) < 0.02


@pytest.mark.usefixtures("streaming")
@pytest.mark.parametrize(
    "loss", [partial(smooth_wasserstein, sigma=0.2), partial(sinkhorn_divergence, blur=0.5)]
)
def test_no_tensor_holds_all_pairs_beyond_the_cache(loss):
    def largest_tensor(size):
        with LargestTensor() as largest:
            value_and_gradient(loss, *clouds(size, size, 5), backend="torch")
        return largest.entries

    assert largest_tensor(900) < 3.5 * largest_tensor(300) < 900 * 900


@pytest.mark.usefixtures("streaming")
@pytest.mark.cpu_only
def test_no_array_holds_all_pairs_beyond_the_cache(any_loss):
    def peak(size):
        tracemalloc.start()
        value_and_gradient(any_loss, *clouds(size, size, 7))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    value_and_gradient(any_loss, *clouds(dim=7))  # compiles
    assert peak(1200) < 4.5 * peak(300)


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.cpu_only
def test_the_number_of_threads_does_not_matter(any_loss, batch):
    x, y = clouds(330, 200, 40, batch)
    expected = seeded(value_and_gradient, any_loss, x, y, batched=bool(batch))
    torch.set_num_threads(3)
    try:
        value, gradient = seeded(value_and_gradient, any_loss, x, y, batched=bool(batch))
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(1)
    assert relative_error(value, expected[0]) < 1e-3
    assert relative_error(gradient, expected[1]) < 0.02


@pytest.mark.parametrize(
    ("size", "dim", "keops_works", "expected"),
    [
        (50_000, 3, True, _backends.KeOpsPairs),
        (50_000, 3, False, _backends.TorchPairs),
        (50_000, 784, True, _backends.TorchPairs),
        (1000, 3, True, _backends.TorchPairs),
    ],
)
def test_without_triton_large_problems_go_to_keops(monkeypatch, size, dim, keops_works, expected):
    monkeypatch.setattr(_backends, "works_on", lambda device: keops_works)
    cloud = SimpleNamespace(shape=(1, size, dim), device=None, dtype=torch.float32)
    assert type(_backends.keops_or_torch_pairs(cloud, cloud, Cost(DISTANCE))) is expected


def test_the_keops_probe_runs_a_reduction_under_any_default_dtype():
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert _backends.works_on.__wrapped__(torch.device("cpu"))
    finally:
        torch.set_default_dtype(torch.float32)
