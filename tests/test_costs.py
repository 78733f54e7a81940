"""The squared cost, cost functions and a reach for each side, against POT's converged plans."""

from functools import cache, partial
from math import inf

import numpy as np
import ot
import pytest
import torch

from smooth_ot import sinkhorn, sinkhorn_divergence, smooth_wasserstein

from . import truths
from .helpers import clouds, relative_error, value_and_gradient

BLURS = {1: 0.05, 2: 0.1}
REACHES = [None, 0.5, (0.4, 1.0), (inf, 0.5), (0.5, inf)]


def squared(x, y):
    return (x[:, :, None] - y[:, None]).square().sum(-1) / 2


@cache
def problem(p, reach):
    rng = np.random.default_rng(3)
    x, y, a, b = rng.random((40, 2)), rng.random((30, 2)) ** 2, rng.random(40), rng.random(30)
    a, b = a / a.sum() * (1 if reach is None else 1.5), b / b.sum()
    arguments = x, y, a, b, BLURS[p], reach, p
    options = {"blur": BLURS[p], "x_weights": a, "y_weights": b, "reach": reach, "p": p}
    return x, y, options, truths.divergence(*arguments), truths.entropic_plan(*arguments)


def check_against_pot(p, reach, **more):
    x, y, options, truth, plan = problem(p, reach)
    x, y = torch.tensor(x).float(), torch.tensor(y).float()
    value, gradient = value_and_gradient(sinkhorn_divergence, x, y, **options, **more)
    assert value.item() == pytest.approx(truth.value, rel=0.01)
    assert relative_error(gradient, truth.gradient) < 0.03
    if more.get("backend") != "geomloss":
        found = sinkhorn(x, y, **options, **more).plan().numpy(force=True)
        assert np.abs(found - plan).sum() < 0.02 * plan.sum()


@pytest.mark.parametrize("reach", REACHES, ids=str)
@pytest.mark.parametrize("p", [1, 2])
def test_each_cost_and_reach_agrees_with_pot(p, reach, backend):
    check_against_pot(p, reach, backend=backend)


@pytest.mark.parametrize("reach", REACHES, ids=str)
def test_a_cost_function_agrees_with_pot(reach):
    check_against_pot(2, reach, cost=squared)


@pytest.mark.parametrize("reach", [None, 0.5])
def test_geomloss_means_the_same_by_p(reach):
    check_against_pot(2, reach, backend="geomloss")


def test_a_negative_and_asymmetric_cost_has_pots_plan():
    def cost(x, y):
        return -x @ (y.roll(1, -1) * y.new_tensor([1, 2])).mT

    x, y = (cloud.double() for cloud in clouds())
    costs, solution = cost(x, y).numpy(force=True), sinkhorn(x, y, 0.5, cost=cost, tol=1e-6)
    plan = ot.sinkhorn(truths.uniform(x), truths.uniform(y), costs, 0.5, numItermax=10**5)
    np.testing.assert_allclose(solution.plan().cpu(), plan, atol=1e-6)
    assert solution.cost.item() == pytest.approx((plan * costs).sum(), rel=1e-4)
    torch.testing.assert_close(solution.critic(x), solution.f, rtol=0, atol=1e-4)
    assert sinkhorn_divergence(x, x, 0.5, cost=cost).item() == 0


@pytest.mark.parametrize("reach", [None, (inf, 1.5)], ids=str)
@pytest.mark.parametrize("cost", [None, squared])
def test_all_gradients_pass_gradcheck(cost, reach):
    inputs = (*clouds(4, 3), torch.rand(4) + 0.2, torch.rand(3) + 0.2)

    def loss(x, y, a, b):
        options = {"tol": 1e-9, "reach": reach, "p": 2, "cost": cost}
        return sinkhorn_divergence(x, y, 0.7, x_weights=a, y_weights=b, **options)

    assert torch.autograd.gradcheck(loss, [tensor.double().requires_grad_() for tensor in inputs])


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
@pytest.mark.parametrize("cost", [None, squared])
def test_a_translation_costs_half_its_square_in_any_units(cost, scale):
    x, shift = scale * torch.randn(50, 3), scale * torch.tensor([0.3, 0, -0.4])
    x[0], weights = torch.nan, torch.arange(50) > 0
    options = {"x_weights": weights, "y_weights": weights, "p": 2, "cost": cost}
    value, gradient = value_and_gradient(sinkhorn_divergence, x, x + shift, 0.3 * scale, **options)
    assert value.item() == pytest.approx(0.125 * scale**2, rel=0.005)
    assert relative_error(gradient, -shift * weights[:, None] / 49) < 0.02


@pytest.mark.parametrize("dim", [1, 2, 64])
def test_a_blur_of_a_hundredth_of_the_radius_converges_to_the_exact_cost(dim):
    x, y = torch.randn(300, dim), 1.5 * torch.randn(200, dim)
    costs = truths.costs_and_slopes(x.numpy(force=True), y.numpy(force=True), 2)[0]
    value = sinkhorn_divergence(x, y, 0.01 * dim**0.5, p=2).item()
    assert value == pytest.approx(ot.emd2([], [], costs), rel=0.01)


@pytest.mark.parametrize("cost", [None, squared])
def test_the_map_of_a_shifted_interval_is_the_shift(cost):
    x, z = torch.linspace(0, 1, 200).expand(2, -1), torch.rand(2, 9) * 0.6 + 0.2
    shifts = torch.tensor([[3.0], [-1.0]])
    solution = sinkhorn(x, x + shifts, 0.03, p=2, cost=cost, batched=True, tol=1e-4)
    torch.testing.assert_close(solution.transform(z)[..., 0], z + shifts, rtol=0, atol=2e-3)
    torch.testing.assert_close(solution.transform(x)[..., 0], 200 * solution.apply(x + shifts))
    with pytest.raises(ValueError, match="p=2"):
        sinkhorn(x[0], x[0] + 3, 0.03).transform(z[0])


@pytest.mark.parametrize("cost", [None, squared])
def test_sampled_pairs_follow_the_plan(backend, cost):
    x, y = clouds(5, 4, batch=(2,))
    y[:, 0], weights = x[:, 0], torch.tensor([1, 2, 0, 1, 3])
    solution = sinkhorn(x, y, 0.8, p=2, cost=cost, x_weights=weights, batched=True, backend=backend)
    i, j = solution.sample_pairs(40_000)
    for early, plan in zip((4 * i + j)[:, :20_000], solution.plan(), strict=True):
        assert (early.bincount(minlength=20) / 20_000 - plan.flatten()).abs().max() < 0.01
    assert not (i == 2).any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (partial(sinkhorn_divergence, p=3), "p must be 1 or 2"),
        (partial(sinkhorn, reach=(1, 2, 3)), "one for x and one for y"),
        (partial(sinkhorn, reach=(1, -2)), "reach must be positive"),
        (partial(sinkhorn, cost=lambda x, y: x), r"Make it return \(1, 20, 15\)"),
        (partial(smooth_wasserstein, reach=(1, 2)), "Only sinkhorn"),
        (partial(sinkhorn_divergence, reach=(1, 2), backend="geomloss"), "one reach"),
    ],
)
def test_bad_options_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(*clouds(), 0.1)


def test_a_subnormal_squared_cost_leaves_the_gradient_right():
    x = torch.tensor([[0.0], [1e-20], [1.0]], requires_grad=True)
    sinkhorn_divergence(x, x.detach() + 2, 0.5, p=2).backward()
    assert x.grad.flatten().tolist() == pytest.approx([-2 / 3] * 3, rel=0.02)
