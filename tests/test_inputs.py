"""What each kind of input gets, for each loss on each back end."""

import numpy as np
import pytest
import torch
from torch import nn

from smooth_ot import SmoothWassersteinLoss, sinkhorn_divergence, smooth_wasserstein

from .helpers import clouds, relative_error, seeded, value_and_gradient


def assert_same_estimate(loss, found, expected):
    """Where the draws differ, the two agree only up to Monte Carlo noise."""
    value_slack, gradient_slack = (1e-3, 0.02) if loss.method == "divergence" else (0.04, 0.3)
    assert relative_error(found[0], expected[0]) < value_slack
    assert relative_error(found[1], expected[1]) < gradient_slack


def test_other_axes_are_flattened(loss):
    x, y = clouds()
    expected = loss(x, y)
    assert expected.shape == ()
    assert loss(x.view(20, 1, 2, 1), y.view(15, 1, 1, 2)) == expected
    assert loss(x[:, None], y[:, None], batched=False) == expected
    assert loss(x[:, 0], y[:, 0]) == loss(x[:, :1], y[:, :1])


def test_three_axes_need_batched(loss):
    with pytest.raises(ValueError, match="batched=True"):
        loss(*clouds(batch=(3,)))


@pytest.mark.cpu_only
def test_arrays_integers_parameters_and_views_are_plain_tensors(loss):
    x, y = [(3 * cloud).round() for cloud in clouds()]
    expected = loss(x, y)
    reversed_and_frozen = x.flip(0).numpy(force=True)[::-1]
    reversed_and_frozen.flags.writeable = False
    strided = x.repeat_interleave(2, 0).T.contiguous().T[::2]
    for same in (x.numpy(force=True), reversed_and_frozen, x.long(), nn.Parameter(x), strided):
        assert loss(same, y.numpy(force=True).astype(np.int16)) == expected
    assert loss(x[:1].expand(5, 2), y) == loss(x[:1].repeat(5, 1), y)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_computed_in_float32(loss, dtype):
    x, y = (cloud.to(dtype) for cloud in clouds())
    value, gradient = value_and_gradient(loss, x.float(), y.float())
    torch.testing.assert_close(value_and_gradient(loss, x, y), (value, gradient.to(dtype)))
    with torch.autocast("cuda" if x.is_cuda else "cpu", dtype):
        torch.testing.assert_close(value_and_gradient(loss, x.float(), y), (value, gradient))


def test_mixed_dtypes_are_promoted(loss):
    x, y = clouds()
    value, gradient = value_and_gradient(loss, x.double(), y.double())
    torch.testing.assert_close(value_and_gradient(loss, x, y.double()), (value, gradient.float()))


def test_coarse_matrix_products_do_not_reach_the_result(loss):
    x, y = clouds()
    expected = value_and_gradient(loss, x, y)
    torch.set_float32_matmul_precision("medium")
    try:
        found = value_and_gradient(loss, x, y)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


def test_duplicates_count_as_weight(loss):
    x, y = clouds(1, 15)
    value, gradient = value_and_gradient(loss, x.repeat(7, 1), y.repeat(2, 1))
    assert_same_estimate(loss, (value, gradient.sum(0)), value_and_gradient(loss, x, y))


@pytest.mark.parametrize("spread", [1, 0])
def test_equal_clouds_are_at_zero(loss, spread):
    x = 3 + spread * torch.randn(30, 2)
    value, gradient = value_and_gradient(loss, x, x[torch.randperm(30)])
    assert value.item() == pytest.approx(0, abs=1e-9)
    assert gradient.abs().max() < 1e-6


@pytest.mark.parametrize(("start", "end", "length"), [(10000.0, 10001.0, 1), (0.0, 1e-5, 1e-5)])
def test_far_from_the_origin_and_very_close(loss, start, end, length):
    value, gradient = value_and_gradient(loss, torch.tensor([[start]]), torch.tensor([[end]]))
    slack = 0.03 if loss.method == "samples" else 1e-4
    assert value.item() == pytest.approx(length, rel=slack)
    assert gradient.item() == pytest.approx(-1, rel=slack)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_units_do_not_matter(loss, scale):
    x, y = clouds()
    value, gradient = value_and_gradient(loss, scale * x, scale * y, scale)
    torch.testing.assert_close(
        (value / scale, gradient), value_and_gradient(loss, x, y), rtol=1e-3, atol=1e-3
    )


def test_a_tiny_move_in_high_dimensions_is_seen(loss):
    x = torch.randn(10, 160)
    y = x + 1e-5
    assert loss(x, y).item() == pytest.approx((y - x).norm(dim=1).mean().item(), rel=0.03)


@pytest.mark.parametrize("estimator", ["auto", "flux"])
def test_an_outlier_bends_no_gradient(backend, estimator):
    x, y = clouds(50, 50)
    x[0] = 1e8
    value, gradient = value_and_gradient(
        smooth_wasserstein, x, y, 0.2, estimator=estimator, backend=backend
    )
    assert value.item() == pytest.approx(2**0.5 * 1e8 / 50, rel=0.01)
    assert gradient.norm(dim=1).max() <= 1.0001 / 50
    assert gradient[0].tolist() == pytest.approx([0.5**0.5 / 50] * 2, rel=0.01)
    assert (gradient[1:].mean(0) < -0.4 / 50).all()  # the others still head for y


def test_weights_are_normalised(loss):
    x, y = clouds()
    counts = torch.randint(1, 5, (20,))
    expected = loss(x, y, x_weights=counts / counts.sum())
    torch.testing.assert_close(
        loss(x, y, x_weights=counts, y_weights=[7] * 15), expected, rtol=1e-4, atol=0
    )


def test_points_of_weight_zero_are_absent(loss):
    x, y = clouds()
    padding = torch.tensor([[torch.nan, 0], [torch.inf, 1], [1e30, 1e30], [5, 5]])
    weights = {"x_weights": torch.arange(24) >= 4, "y_weights": torch.arange(19) < 15}
    padded = torch.cat([padding, x]), torch.cat([y, padding])
    value, gradient = value_and_gradient(loss, *padded, **weights)
    assert gradient[:4].eq(0).all()
    assert_same_estimate(loss, (value, gradient[4:]), value_and_gradient(loss, x, y))


@pytest.mark.parametrize("dim", [1, 2, 8])
@pytest.mark.parametrize(
    "options",
    [
        {"sigma": 0},
        {"sigma": 0.003},
        {"sigma": 0.003, "estimator": "samples"},
    ],
)
def test_an_empty_bin_gets_its_one_sided_derivative(dim, options):
    bins = torch.tensor([0, 1, 2, -3, torch.nan])[:, None] * torch.ones(dim) / dim**0.5
    a, b = (torch.eye(5)[row].requires_grad_() for row in (0, 2))
    smooth_wasserstein(bins, bins, x_weights=a, y_weights=b, **options).backward()
    assert a.grad.tolist() == pytest.approx([0, -1, -2, 3, 0], abs=0.06)
    assert b.grad.tolist() == pytest.approx([-2, -1, 0, 1, 0], abs=0.06)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x_weights": torch.tensor([1.0, -1, 1])}, "x_weights has a negative entry. Use"),
        ({"y_weights": torch.zeros(3)}, "y_weights is all zero .* Give"),
        ({"x_weights": torch.ones(4)}, r"x_weights has shape \(4,\). Give"),
        ({"x": torch.ones(0, 2)}, "x is empty. Give"),
        ({"y": torch.ones(3, 5)}, "x has 2 numbers per point and y has 5"),
        ({"y": torch.ones(3, 2, device="meta")}, "y is on meta but x is on .*. Move"),
        ({"x": torch.ones(3, 2, dtype=torch.complex64)}, "x is complex"),
        ({"x": torch.tensor(1.0)}, r"x has shape \(\). Give"),
        ({"x": torch.ones(4, 3), "batched": True}, "x holds 4 clouds and y holds 3"),
        ({"reduction": "max"}, "reduction must be one of"),
        ({"tol": 0}, "tol must be positive"),
        ({"reach": -1.0}, "reach must be positive"),
    ],
)
@pytest.mark.cpu_only
def test_bad_input_is_named(loss, change, message):
    with pytest.raises(ValueError, match=message):
        loss(**{"x": torch.ones(3, 2), "y": torch.zeros(3, 2)} | change)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sigma": -0.1}, "sigma must be finite and at least 0"),
        ({"sigma": torch.tensor(torch.nan)}, "sigma must be finite"),
        ({"sigma": torch.ones(2)}, "sigma has shape"),
        ({"estimator": "sliced"}, "estimator must be one of 'auto', 'grid', 'flux', 'samples'"),
        ({"estimator": "grid", "reach": 1.0}, "cannot destroy mass"),
        ({"backend": "numpy"}, "backend must be one of"),
        ({"backend": "geomloss"}, "gives no plan"),
        ({"backend": "geomloss", "tol": 1e-9}, "geomloss cannot reach"),
        ({"draws": 0}, "draws must be"),
        ({"blur": 0}, "blur must be positive"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        smooth_wasserstein(*clouds(), **{"sigma": 0.1} | options)
    with pytest.raises(ValueError, match=message):
        SmoothWassersteinLoss(**{"sigma": 0.1} | options)(*clouds())


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_number_spoils_its_own_problem_alone(loss, bad):
    x, y = clouds(batch=(3,))
    weights = torch.ones(3, 15)
    options = {"batched": True, "reduction": "none", "y_weights": weights}
    expected = value_and_gradient(loss, x, y, **options)
    x[0, 3, 1], weights[1, 2] = bad, bad
    values, gradients = value_and_gradient(loss, x, y, **options)
    assert values[:2].isnan().all()
    assert gradients[:2].isnan().all()
    torch.testing.assert_close(
        (values[2], gradients[2]), (expected[0][2], expected[1][2]), rtol=1e-3, atol=1e-4
    )


def test_batch_mates_do_not_matter(loss):
    x, y = clouds(batch=(3,))
    expected = value_and_gradient(loss, x, y, batched=True, reduction="none")
    x[0], y[0], x[2] = 1e-3 * x[0], 1e-3 * y[0], x[2] + 30
    values, gradients = value_and_gradient(loss, x, y, batched=True, reduction="none")
    torch.testing.assert_close(
        (values[1], gradients[1]), (expected[0][1], expected[1][1]), rtol=1e-3, atol=1e-4
    )


def test_a_ragged_batch_matches_a_loop(loss):
    x, y = clouds(batch=(3,))
    sizes = [20, 1, 7]
    mask = torch.arange(20) < torch.tensor(sizes)[:, None]
    x[~mask] = torch.nan
    options = {"x_weights": mask, "batched": True}
    values, gradients = value_and_gradient(loss, x, y, reduction="none", **options)
    for index, size in enumerate(sizes):
        alone = value_and_gradient(loss, x[index, :size], y[index])
        assert_same_estimate(loss, (values[index], gradients[index, :size]), alone)
    assert loss(x, y, **options) == values.mean()
    assert loss(x, y, reduction="sum", **options) == values.sum()


def test_a_list_of_clouds_is_a_ragged_batch(any_loss):
    x, y = [torch.randn(size, 2, requires_grad=True) for size in (9, 1, 4)], torch.randn(3, 6, 2)
    weights = [torch.rand(len(cloud)) for cloud in x]
    padded = [nn.utils.rnn.pad_sequence(parts, batch_first=True) for parts in (x, weights)]
    options = {"batched": True, "reduction": "none", "reach": 2.0}
    expected = seeded(value_and_gradient, any_loss, padded[0], y, x_weights=padded[1], **options)
    values = seeded(any_loss, x, list(y.numpy(force=True)), x_weights=weights, **options)
    values.sum().backward()
    torch.testing.assert_close((values, x[2].grad), (expected[0], expected[1][2, :4]))
    even = [torch.full((len(cloud),), 1 / len(cloud)) for cloud in x]
    torch.testing.assert_close(
        seeded(any_loss, x, y, **options), seeded(any_loss, x, y, x_weights=even, **options)
    )
    with pytest.raises(ValueError, match=r"clouds' lengths, \[9, 1, 4\]"):
        any_loss(x, y, x_weights=padded[1], batched=True)


def test_a_first_axis_of_one_is_shared(any_loss):
    bins, (a, b) = torch.arange(6.0)[None], torch.rand(2, 3, 6)
    options = {"x_weights": a, "batched": True, "reduction": "none"}
    found = seeded(any_loss, bins, bins + 1, y_weights=b[:1], **options)
    repeated = bins.repeat(3, 1)
    assert torch.equal(found, seeded(any_loss, repeated, repeated + 1, y_weights=b[0], **options))


def test_each_cloud_may_have_its_own_sigma(estimator):
    x, y = torch.zeros(3, 1), torch.tensor([-1.0, 1.0]).expand(3, 2)
    options = {"estimator": estimator, "batched": True, "reduction": "none", "draws": 2}
    values = smooth_wasserstein(x, y, torch.tensor([1.0, 0.0, 0.1]), **options)
    assert values.tolist() == pytest.approx([0.3687, 1, 0.9202], rel=0.05)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.cpu_only
def test_global_settings_are_left_alone(loss, mode):
    def settings():
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return (
            *modes,
            torch.get_num_threads(),
            torch.get_default_dtype(),
            torch.is_autocast_enabled("cpu"),
        )

    x, y = clouds()
    expected = loss(x.requires_grad_(), y)
    with mode(), torch.autocast("cpu"):
        before = settings()
        value = loss(x, y)
        with pytest.raises(ValueError, match="negative"):
            loss(x, y, x_weights=-torch.ones(20))
        assert settings() == before
    assert value == expected
    assert value.requires_grad == (mode is torch.enable_grad)


def test_an_exception_inside_geomloss_leaves_grad_mode_on(monkeypatch):
    def fail(*arguments):
        raise MemoryError

    monkeypatch.setattr(torch.Tensor, "logsumexp", fail)
    with pytest.raises(MemoryError):
        sinkhorn_divergence(*clouds(), 0.2, backend="geomloss")
    assert torch.is_grad_enabled()


def test_inputs_are_not_written_to(any_loss):
    inputs = [tensor.double() for tensor in (*clouds(), torch.rand(20))]
    x, y, weights = copies = [tensor.clone() for tensor in inputs]
    seeded(any_loss, x, y, x_weights=weights)
    torch.testing.assert_close(copies, inputs, rtol=0, atol=0)


def test_second_derivatives_are_refused(loss):
    x, y = clouds()
    (gradient,) = torch.autograd.grad(loss(x.requires_grad_(), y), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="finite differences"):
        (gradient.square().sum() + x.sum()).backward()


def test_other_missing_derivatives_are_refused():
    x, y = clouds()
    with pytest.raises(NotImplementedError, match="no gradient in blur"):
        sinkhorn_divergence(x, y, torch.tensor(0.2, requires_grad=True))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: sinkhorn_divergence(x, y, 0.2), (x,), (x,))
