"""The loss inside the machinery that training loops already have."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from smooth_ot import SmoothWassersteinLoss, sinkhorn_divergence, smooth_wasserstein
from smooth_ot._evaluation.options import Options

from .helpers import ROOT, clouds, relative_error, seeded, value_and_gradient


@pytest.fixture(autouse=True)
def _forget_compilations():
    torch.compiler.reset()


def test_the_module_is_the_function():
    x, y = clouds(batch=(2,))
    weights = {"x_weights": torch.rand(2, 20), "y_weights": torch.rand(15)}
    options = {"estimator": "samples", "draws": 2, "blur": 0.1, "tol": 0.1, "reach": 2.0}
    options |= {"split": True, "batched": True, "reduction": "none", "backend": "torch"}
    found = seeded(SmoothWassersteinLoss(0.3, **options), x, y, **weights)
    assert torch.equal(found, seeded(smooth_wasserstein, x, y, 0.3, **weights, **options))


@pytest.mark.cpu_only
def test_grad_scaler_takes_good_steps_and_skips_bad_ones(any_loss):
    model, (z, real) = nn.Linear(2, 2), clouds()
    optimiser, scaler = (
        torch.optim.SGD(model.parameters(), 0.1),
        torch.amp.GradScaler("cpu", 1024.0),
    )

    def step(z):
        optimiser.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = any_loss(model(z), real)
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        return loss.item()

    first = step(z)
    assert step(z) < first
    before = copy.deepcopy(model.state_dict())
    step(1e6 * z)  # overflows float16
    torch.testing.assert_close(model.state_dict(), before)
    assert scaler.get_scale() == 512


@pytest.mark.parametrize("split", [False, True])
def test_it_compiles_to_one_graph(any_loss, split):
    x, y = clouds(21, 15)
    loss = partial(any_loss, y=y, split=split, x_weights=torch.rand(21))
    compiled = torch.compile(lambda x: loss(x), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        seeded(value_and_gradient, compiled, x), seeded(value_and_gradient, loss, x)
    )


def test_annealing_sigma_does_not_recompile(estimator):
    x, y = torch.zeros(1, 1), torch.tensor([[-1.0], [1.0]])
    criterion = SmoothWassersteinLoss(2.0, estimator=estimator, draws=4)
    compiled = torch.compile(criterion, fullgraph=True)
    value_and_gradient(compiled, x, y)
    with torch.compiler.set_stance("fail_on_recompile"):
        for sigma, expected in [(1.0, 0.3687), (0.1, 0.9202), (0.0, 1.0)]:
            criterion.sigma = sigma
            assert value_and_gradient(compiled, x, y)[0].item() == pytest.approx(expected, rel=0.05)


def test_a_float_sigma_and_changing_sizes_compile_once_when_dynamic():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(smooth_wasserstein, fullgraph=True, dynamic=True, backend=counter)
    for size, sigma in [(20, 0.5), (21, 0.4), (22, 0.3), (23, 0.2)]:
        x, y = clouds(size)
        assert seeded(compiled, x, y, sigma) == seeded(smooth_wasserstein, x, y, sigma)
    assert counter.frame_count == 1


def test_vmap_is_a_batch(any_loss):
    x, y = clouds(batch=(3,))
    mapped = torch.vmap(any_loss, in_dims=(1, None), randomness="different")
    values, gradients = seeded(value_and_gradient, mapped, x.transpose(0, 1), y[0])
    expected = seeded(
        value_and_gradient, any_loss, x, y[:1].expand_as(y), batched=True, reduction="none"
    )
    torch.testing.assert_close((values, gradients.transpose(0, 1)), expected)


def test_vmap_can_give_all_problems_the_same_noise(any_loss):
    x, y = clouds(batch=(3,))
    values = seeded(torch.vmap(any_loss, randomness="same"), x, y)
    assert values.tolist() == [seeded(any_loss, *pair).item() for pair in zip(x, y, strict=True)]


def test_func_grad_is_backward(any_loss):
    x, y = clouds(batch=(3,))
    gradient = seeded(torch.func.grad(any_loss), x[0], y[0])
    assert torch.equal(gradient, seeded(value_and_gradient, any_loss, x[0], y[0])[1])

    each = seeded(torch.vmap(torch.func.grad(any_loss), randomness="different"), x, y)
    expected = seeded(value_and_gradient, any_loss, x, y, batched=True, reduction="sum")[1]
    torch.testing.assert_close(each, expected)


@pytest.mark.parametrize("transform", ["grad", "vmap"])
def test_torch_func_compiles(transform):
    x, y = clouds(dim=5, batch=(3,))
    loss = partial(sinkhorn_divergence, y=y[0], blur=0.2)
    function, x = (torch.vmap(loss), x) if transform == "vmap" else (torch.func.grad(loss), x[0])
    compiled = torch.compile(lambda x: function(x), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), function(x))
    if transform == "vmap":
        torch.testing.assert_close(value_and_gradient(compiled, x), value_and_gradient(function, x))


def test_the_operator_passes_torchs_checks():
    x, y = clouds(dim=5, batch=(2,))
    a, b, sigma = (torch.rand(2, size, dtype=torch.float64) for size in (20, 15, 1))
    tensors = x.requires_grad_(), y, a, b, sigma, torch.ones(2, 1, dtype=torch.int64)
    wanted = [True, False, False, False, False]
    results = torch.library.opcheck(
        torch.ops.smooth_ot.evaluate.default, (*tensors, wanted, *Options().plain())
    )
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_default_dtype_does_not_matter(loss, dtype):
    x, y = clouds()
    expected = value_and_gradient(loss, x, y)
    torch.set_default_dtype(dtype)
    try:
        found = value_and_gradient(loss, x, y)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_fixed_sigma_is_never_rounded():
    criterion = SmoothWassersteinLoss(torch.tensor(1))
    criterion.sigma = 1e-9 / 3
    assert nn.Sequential(criterion).half()[0].sigma.item() == 1e-9 / 3


def test_split_maps_too():
    x, y = clouds(batch=(3,))
    loss = partial(sinkhorn_divergence, blur=0.2, split=True)
    values = seeded(torch.vmap(loss, randomness="different"), x, y)
    torch.testing.assert_close(values, seeded(loss, x, y, batched=True, reduction="none"))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_noise(any_loss, reentrant):
    x, y = clouds()
    seeded(checkpoint, any_loss, x.requires_grad_(), y, use_reentrant=reentrant).backward()
    assert torch.equal(x.grad, seeded(value_and_gradient, any_loss, x, y)[1])


def test_sigma_can_be_learned(estimator):
    x, y = torch.zeros(1, 1), torch.tensor([[-1.0], [1.0]])
    criterion = SmoothWassersteinLoss(nn.Parameter(torch.tensor(0.2)), estimator=estimator)
    optimiser = torch.optim.SGD(criterion.parameters(), 1.0)
    for _ in range(60):
        optimiser.zero_grad()
        (criterion(x, y) - 0.3687).square().backward()
        optimiser.step()
    assert criterion.sigma.item() == pytest.approx(1, rel=0.1)


def test_a_computed_sigma_passes_its_gradient_on():
    log_sigma, criterion = torch.tensor(-1.0, requires_grad=True), SmoothWassersteinLoss(1.0)
    criterion.sigma = log_sigma.exp()
    criterion(torch.zeros(1), torch.tensor([-1.0, 1.0])).backward()
    assert log_sigma.grad < -0.2


def test_the_state_dict_is_sigma_alone():
    stored = io.BytesIO()
    torch.save({"sigma": torch.tensor(0.25, dtype=torch.float64)}, stored)
    stored.seek(0)
    criterion = SmoothWassersteinLoss(1.0)
    criterion.load_state_dict(torch.load(stored))
    assert criterion.state_dict() == {"sigma": 0.25}
    assert criterion.to("meta").sigma.is_meta


@pytest.mark.cpu_only
def test_what_format_1_stored_still_loads():
    """Version 0.2.0 wrote this file."""
    stored = torch.load(ROOT / "tests/stored/format_1.pt", weights_only=False)
    assert stored["measurement"].high == 1.5
    for name, sigma in (("default", 0.25), ("learned", 0.5)):
        pickled, fresh = stored["modules"][name], SmoothWassersteinLoss(1.0)
        fresh.load_state_dict(stored["states"][name])
        for criterion in (pickled, fresh):
            assert criterion.sigma.item() == sigma
            assert criterion([[0.0, 0.0]], [[3.0, 4.0]]).item() == pytest.approx(5, rel=0.06)
    assert (pickled.estimator, pickled.noise, pickled.reach) == ("samples", "laplace", 50.0)
    assert list(pickled.parameters()) == [pickled.sigma]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_goes_on_as_the_original_does(duplicate):
    x, y = clouds()
    criterion = SmoothWassersteinLoss(0.25, generator=torch.Generator().manual_seed(3))
    criterion(x, y)
    assert duplicate(criterion).half()(x, y) == criterion(x, y)


def test_two_threads_do_not_disturb_each_other(loss):
    problems = [clouds(20 + index) for index in range(4)]
    expected = [value_and_gradient(loss, *problem) for problem in problems]
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda problem: value_and_gradient(loss, *problem), problems))
    torch.testing.assert_close(found, expected)


@pytest.mark.cpu_only
def test_it_runs_in_forked_workers(loss):
    problems = [clouds() for _ in range(2)]
    expected = torch.stack([loss(*problem) for problem in problems])
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    loader = DataLoader(problems, collate_fn=lambda batch: loss(*batch[0]), **options)
    assert relative_error(torch.stack(list(loader)), expected) < 1e-4
