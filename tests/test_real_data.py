"""Data as users have it: tables, masks, huge integers, fill values and mostly empty weights."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.sparse import csr_array
from scipy.stats import wasserstein_distance, wasserstein_distance_nd

from smooth_ot import (
    SmoothWassersteinLoss,
    dual_loss,
    measure,
    pairwise_distances,
    sinkhorn,
    sinkhorn_divergence,
    smooth_wasserstein,
    smooth_wasserstein_grid,
    stats,
    suggest_sigma,
)

from . import truths
from .helpers import LargestTensor, clouds, relative_error, seeded, value_and_gradient

pytestmark = pytest.mark.cpu_only

CALLS = {
    "loss": lambda x, y: SmoothWassersteinLoss(0.1)(x, y),
    "W1": lambda x, y: smooth_wasserstein(x, y, 0),
    "samples": lambda x, y: smooth_wasserstein(x, y, 0.01, estimator="samples"),
    "divergence": lambda x, y: sinkhorn_divergence(x, y, 0.1),
    "measure": lambda x, y: measure(x, y, 0.1).high,
    "pairwise": lambda x, y: pairwise_distances([x, y], 0.1)[0, 1],
    "test": lambda x, y: stats.two_sample_test(x, y, 0.1, n_resamples=3).statistic,
}
PLAN = {"plan": lambda x, y: sinkhorn(x, y, 0.1).cost}
GIVEN_COST = {"cost": lambda x, y: sinkhorn_divergence(x, y, 0.1, cost=torch.cdist)}
DUAL = {"dual": lambda x, y: dual_loss(lambda z: z[:, 0] - 2 * z[:, 1], x, y, 0.1)}


def each(calls):
    def as_float(call):
        return lambda x, y: float(seeded(call, x, y))

    return pytest.mark.parametrize("call", map(as_float, calls.values()), ids=list(calls))


@each(CALLS | PLAN)
@pytest.mark.parametrize("start", [1_700_000_000, 1_700_000_000 * 10**9 + 1, -(2**63)])
def test_integers_lose_no_digits(call, start):
    for convert in (list, np.array, torch.tensor, pd.Series):
        assert call(convert([start]), convert([start + 30])) == pytest.approx(30, rel=2e-3)


def test_a_map_takes_and_gives_huge_integers_in_their_own_place():
    times = 2**60 + 4096 * torch.arange(3)
    solution = sinkhorn(times, times + 1024, 1.0, p=2)
    assert solution.transform(times[1:]).flatten().tolist() == (times[1:] + 1024).tolist()


@each(CALLS | PLAN)
@pytest.mark.parametrize("dim", [1, 2, 40])
def test_a_shared_far_point_hides_nothing(call, dim):
    x, y = (torch.tensor([[near], [1e16]]) * torch.ones(dim) / dim**0.5 for near in (0.0, 10.0))
    assert call(x, y) == pytest.approx(5, rel=0.01)


@pytest.mark.parametrize("fill", [1e20, -3e38])
def test_fill_values_in_some_columns_leave_the_other_columns_their_distance(any_loss, fill):
    x, y = clouds(30, 45, 3)
    near = [cloud.clone() for cloud in (x, y)]
    for (first, second), value in (((x, y), fill), (near, 300)):
        first[:20, 0] = second[:30, 0] = first[:2, 1] = second[:3, 1] = value
    found, expected = (seeded(value_and_gradient, any_loss, *pair) for pair in ((x, y), near))
    assert relative_error(found[0], expected[0]) < 0.03
    assert relative_error(found[1], expected[1]) < 0.35


@pytest.mark.parametrize("sigma", [0, 0.1])
def test_shared_points_at_every_scale_hide_nothing(sigma):
    shared = 3.0 ** np.arange(4, 44)[:, None] * [0, 1, -1, 0, 0]
    x, y = np.r_[np.zeros((1, 5)), shared], np.r_[shared, [[3, 0, 0, 0, 4]]]
    assert 41 * smooth_wasserstein(x, y, sigma).item() == pytest.approx(5, rel=0.02)
    assert smooth_wasserstein([0, 2**60], [0, 2**60 + 30], sigma).item() == pytest.approx(15)


def test_fill_values_that_do_not_match_are_as_far_as_they_look():
    x, y = torch.tensor([[[1e20, 1e20], [0, 1]], [[1e20, 0], [0, 1e20]]])
    assert smooth_wasserstein(x, y, 0.1).item() == pytest.approx(1e20, rel=0.01)


def test_a_reach_destroys_a_fill_value_and_a_map_keeps_one():
    x, y = clouds()
    far, nearer = (torch.cat([x, torch.full((1, 2), it)]) for it in (1e37, 100))
    found, expected = (sinkhorn_divergence(it, y, 0.2, reach=1.0) for it in (far, nearer))
    assert relative_error(found, expected) < 0.01
    solution = sinkhorn([[0.0], [1e30]], [[3.0], [1e30]], 0.1, p=2)
    assert solution.transform([[0.0], [1e30]]).flatten().tolist() == pytest.approx([3, 1e30])


@each(CALLS | PLAN | GIVEN_COST | DUAL)
def test_tables_are_matched_by_name_and_read_as_numbers(call):
    x, y = (
        np.c_[rng.normal(size=size), rng.integers(50, size=size), rng.integers(2, size=size)]
        for size in (20, 17)
        for rng in [np.random.default_rng(size)]
    )
    first, second = (pd.DataFrame(it, columns=["height", "age", "member"]) for it in (x, y))
    first = first.astype({"height": object, "age": "Int64", "member": bool})
    second = second.astype({"height": "Float64", "age": "category", "member": "boolean"})
    assert call(first, second[["member", "height", "age"]]) == call(x, y)
    with pytest.raises(ValueError, match=r"'years'.*'age'"):
        call(first, second.rename(columns={"age": "years"}))


def test_a_map_matches_new_columns_by_name():
    x, y = (pd.DataFrame(cloud.numpy(), columns=["a", "b"]) for cloud in clouds())
    solution = sinkhorn(x, y, 0.3, p=2)
    assert torch.equal(solution.transform(x[["b", "a"]]), solution.transform(x.to_numpy()))


def test_series_of_any_numeric_kind_are_numbers():
    for dtype in (object, "Int64", "uint64", ">i4", np.longdouble):
        assert smooth_wasserstein(pd.Series([1, 5]).astype(dtype), [2.0, 8.0], 0) == 2
    missing = pd.DataFrame({"a": pd.array([1, None], "Int64"), "b": [True, False]})
    assert smooth_wasserstein(missing, [[4.0, 5.0]], 0).isnan()
    assert smooth_wasserstein(missing, [[4.0, 5.0]], 0, x_weights=[1, 0]) == pytest.approx(5)


@each(CALLS | PLAN | DUAL)
def test_masked_points_are_absent(call):
    x, y = (cloud.numpy() for cloud in clouds())
    hidden = np.ma.masked_equal(np.insert(x, [0, 7], [[-99, 3], [-99, -99]], 0), -99)
    assert call(hidden, y) == pytest.approx(call(x, y), rel=1e-6)


def test_masks_reach_weights_images_batches_and_the_suggested_sigma():
    hidden = np.ma.masked_equal([1.0, -99, 3], -99)
    assert smooth_wasserstein([0, 50, 4], [0], 0, x_weights=hidden) == 3
    assert smooth_wasserstein(hidden, [0], 0, x_weights=[3, 5, 1]) == 1.5
    assert smooth_wasserstein_grid(hidden, [1, 0, 0], 0, dims=1) == 1.5
    assert smooth_wasserstein(np.ma.stack([hidden, -hidden]), [[0]], 0, batched=True) == 2
    assert smooth_wasserstein([hidden, np.ma.ones(3)], [[1, 1, 1]], 0) == 0
    assert suggest_sigma(hidden) == suggest_sigma([1, 3])


@pytest.mark.parametrize(
    ("x", "remedy"),
    [
        (pd.to_datetime(pd.Series(["2020-01-01", "2020-01-02"])), "dates .* Divide"),
        (pd.DataFrame({"day": pd.date_range("2020", periods=2), "n": [1, 2]}), "dates .* Divide"),
        (pd.Series(["a", "b"]), "text.* encode"),
        (csr_array(np.eye(2)), r"\.toarray\(\)"),
        (torch.eye(2).to_sparse(), r"\.to_dense\(\)"),
        (np.zeros(2, [("a", float)]), "structured_to_unstructured"),
        ([[1, 2], [3]], "batched=True"),
        (np.ma.masked_all(3), "are masked"),
    ],
)
def test_what_is_not_numbers_is_refused_with_a_remedy(x, remedy):
    with pytest.raises(ValueError, match=remedy):
        smooth_wasserstein(x, [0.0], 0.1)


@pytest.fixture
def words():
    """10 and 12 weighted words among 3,000."""
    vectors, a, b = torch.randn(3000, 8), torch.zeros(3000), torch.zeros(3000)
    a[5:1000:100], b[7:1200:100] = torch.rand(10) + 0.2, torch.rand(12) + 0.2
    return vectors, a, b


def test_a_few_weighted_words_give_their_own_result_and_no_large_matrix(any_loss, words):
    vectors, a, b = words
    few = vectors[a > 0], vectors[b > 0]
    expected = seeded(value_and_gradient, any_loss, *few, x_weights=a[a > 0], y_weights=b[b > 0])
    with LargestTensor() as largest:
        value, gradient = seeded(
            value_and_gradient, any_loss, vectors, vectors, x_weights=a, y_weights=b
        )
    torch.testing.assert_close((value, gradient[a > 0]), expected)
    assert not gradient[a == 0].any()
    assert largest.entries < 3000**2 / 10


def test_a_cost_function_sees_only_the_weighted_words(words):
    vectors, a, b = words

    def cost(x, y):
        assert x.shape[1] * y.shape[1] <= 12**2
        return torch.cdist(x, y)

    found, expected = (
        sinkhorn_divergence(vectors, vectors, 0.5, x_weights=a, y_weights=b, cost=it)
        for it in (cost, None)
    )
    assert relative_error(found, expected) < 0.01


@pytest.mark.parametrize("sigma", [0, 0.01])
def test_each_unused_word_gets_its_one_sided_derivative(words, sigma, monkeypatch):
    monkeypatch.setenv("SMOOTH_OT_MAX_PAIRS", "4e6")
    vectors, a, b = words
    a = (a / a.sum()).requires_grad_()
    smooth_wasserstein(vectors, vectors, sigma, x_weights=a, y_weights=b).backward()
    points, weights, other = (
        vectors.double().numpy(),
        a.detach().double().numpy(),
        b[b > 0].double(),
    )

    def exact(weights):
        kept = weights > 0
        shares = weights[kept] / weights.sum(), (other / other.sum()).numpy()
        return truths.exact_w1(points[kept], points[b > 0], *shares).value

    tried = [0, 5, 1500, 2999]
    slopes = [(exact(weights + 1e-6 * np.eye(3000)[k]) - exact(weights)) / 1e-6 for k in tried]
    assert a.grad[tried].tolist() == pytest.approx(slopes, abs=0.08)


def test_a_plan_leaves_out_unused_words_and_keeps_their_numbering(words, monkeypatch):
    monkeypatch.setenv("SMOOTH_OT_MAX_PAIRS", "1e3")
    vectors, a, b = words
    whole = sinkhorn(vectors, vectors[:1300], 0.5, x_weights=a, y_weights=b[:1300], p=2)
    few = sinkhorn(vectors[a > 0], vectors[b > 0], 0.5, x_weights=a[a > 0], y_weights=b[b > 0], p=2)
    whole = pickle.loads(pickle.dumps(whole))
    torch.testing.assert_close(whole.plan()[a > 0][:, b[:1300] > 0], few.plan())
    torch.testing.assert_close((whole.f[a > 0], whole.g[b[:1300] > 0]), (few.f, few.g))
    torch.testing.assert_close(whole.apply(vectors[:1300])[a > 0], few.apply(vectors[b > 0]))
    torch.testing.assert_close(whole.apply(torch.ones(3000), transpose=True), whole.plan().sum(0))
    torch.testing.assert_close(whole.transform(vectors[:9]), few.transform(vectors[:9]))
    i, j = whole.sample_pairs(50)
    assert (a[i] * b[j] > 0).all()


@each(CALLS | GIVEN_COST)
@pytest.mark.parametrize("dim", [1, 2, 8])
def test_equal_clouds_are_at_exactly_zero(call, dim):
    x = (3 * torch.randn(21, dim)).exp()
    assert call(x, x.repeat(3, 1)[torch.randperm(63)]) == 0


def test_clouds_that_only_share_their_norms_are_not_equal():
    assert smooth_wasserstein(torch.eye(4)[:2], torch.eye(4)[2:], 0) == pytest.approx(
        2**0.5, rel=0.01
    )


def test_tensors_serve_as_blur_and_reach():
    x, y = clouds()
    blur, reach = 0.05 * x.std(), torch.tensor([2.0])
    expected = sinkhorn_divergence(x, y, blur.item(), reach=2.0, p=2)
    assert sinkhorn_divergence(x, y, blur, reach=reach, p=2) == expected
    found = seeded(SmoothWassersteinLoss(0.1, blur=blur, reach=reach), x, y)
    assert found == seeded(smooth_wasserstein, x, y, 0.1, blur=blur.item(), reach=2.0)


def test_a_module_built_on_the_meta_device_keeps_its_sigma():
    with torch.device("meta"):
        criterion = SmoothWassersteinLoss(0.3)
    assert criterion.to_empty(device="cpu").sigma.item() == 0.3


@pytest.mark.parametrize("dim", [2, 3, 8])
def test_near_copies_with_a_wide_range_converge(dim):
    tails = (3 * torch.randn(400, dim, dtype=torch.float64)).exp()
    jitter = 1e-4 * torch.randn_like(tails)
    value = smooth_wasserstein(tails, tails + jitter, 0.03) / jitter.norm(dim=1).mean()
    assert 0.7 < value < 1.01  # most points are too far apart for their moves to cancel
    clusters = torch.randn(100, dim).double() + 1000 * (torch.arange(100) % 2)[:, None]
    value = smooth_wasserstein(clusters, clusters + 0.01 / dim**0.5, 0.3)
    assert value.item() == pytest.approx(0.01, rel=0.01)


ON_A_LINE = [
    ([3], [3], None, None),
    ([0, 2], [7], None, None),
    ([-1, 4, 4, 4], [4, -1], None, [3, 1]),
    ([0, 1, 5], [1, 2, 6], None, None),
    ([0, 1, 5], [0, 2, 10], [2, 1, 7], [0.5, 0.25, 0.25]),
    ([9, 2, 1e6], [3, 3, 8], [1, 1, 0], [5, 0, 1]),
    ([2, 2, 2, 6], [6, 2], [1, 1, 1, 1], [1, 1]),
]


@pytest.mark.parametrize(("x", "y", "a", "b"), ON_A_LINE)
@pytest.mark.parametrize("dim", [1, 4])
def test_without_noise_it_is_scipys_distance_on_a_line(x, y, a, b, dim):
    expected = wasserstein_distance(x, y, a, b)
    x, y = (np.outer(points, np.ones(dim) / dim**0.5) for points in (x, y))
    found = smooth_wasserstein(x, y, 0, x_weights=a, y_weights=b)
    assert found.item() == pytest.approx(expected, rel=1e-12 if dim == 1 else 0.01, abs=0)


@pytest.mark.parametrize("seed", range(6))
def test_without_noise_it_is_scipys_distance_in_space(seed):
    rng, dim = np.random.default_rng(seed), 2 + seed
    x, y, a, b = rng.random((9, dim)), rng.random((6, dim)), rng.random(9), rng.integers(3, size=6)
    b[0], turn = 1, np.linalg.qr(rng.normal(size=(dim, dim)))[0]

    def ours(x, y, a=None, b=None):
        return pytest.approx(smooth_wasserstein(x, y, 0, x_weights=a, y_weights=b).item(), rel=0.01)

    expected = wasserstein_distance_nd(x, y, a, b)
    assert expected == ours(x, y, a, b)
    assert expected == ours(x @ turn + 5, y.repeat(b, 0) @ turn + 5, a)
    assert np.linalg.norm(y[0]) == ours(x, x + y[0])
    assert np.linalg.norm(x - y[0], axis=1).mean() == ours(x, y[[0, 0]])
