"""What can be shown of a GPU without one, and what only CUDA can show."""

import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch

from smooth_ot import (
    SmoothWassersteinLoss,
    _loss,
    measure,
    sinkhorn,
    sinkhorn_divergence,
    smooth_wasserstein,
)
from smooth_ot._backends import torch as torch_backend
from smooth_ot._evaluation import devices
from smooth_ot._inputs import conversion, shapes
from smooth_ot._solver import drive

from .helpers import clouds, output_of, relative_error, seeded, start_python, value_and_gradient

pytest.importorskip("triton")
from smooth_ot._backends.triton import pairs as triton_pairs

from .simulated_device import DEVICE, OnDevice, SimulatedDevice

HAS_CUDA = torch.cuda.is_available()
needs_cuda = pytest.mark.skipif(not HAS_CUDA, reason="needs CUDA")
device_context = nullcontext if HAS_CUDA else SimulatedDevice
MAX_LAUNCHES, MAX_WAITS, MAX_NUMBERS_READ = 200, 4, 200


@pytest.fixture
def gpu(monkeypatch, few_draws):
    if HAS_CUDA:
        pytest.skip("the simulated device needs Triton's interpreter")
    monkeypatch.setattr(devices, "_trusts_triton", lambda device: True)
    return SimulatedDevice()


def step_there(gpu, loss, *inputs):
    """Return a step's value and its gradient in x, with `gpu` counting only that step."""
    with gpu:
        x, *others = (tensor.to(DEVICE) for tensor in inputs)
        gpu.reset()
        value, gradient = seeded(value_and_gradient, loss, x, *others)
    assert isinstance(value, OnDevice)
    return value.inner, gradient.inner


def assert_same_step(gpu, loss, *inputs, reference=None):
    value, gradient = step_there(gpu, loss, *inputs)
    expected = seeded(value_and_gradient, reference or loss, *inputs)
    assert relative_error(value, expected[0]) < 2e-3
    assert relative_error(gradient, expected[1]) < 0.03


# Each has the loss, then the clouds' sizes, dimension and batch.
STEPS = {
    "long segments": (SmoothWassersteinLoss(0.5), 40, 30, 70, ()),
    "many dimensions": (SmoothWassersteinLoss(1.7), 40, 30, 70, ()),
    "batch": (SmoothWassersteinLoss(0.3, batched=True), 20, 15, 5, (2,)),
    "odd split and reach": (SmoothWassersteinLoss(1.5, split=True, reach=20.0), 5, 5, 32, ()),
    "line": (SmoothWassersteinLoss(0.3, split=True), 20, 15, 1, ()),
    "grid": (SmoothWassersteinLoss(2.0, batched=True), 20, 15, 2, (2,)),
    "divergence": (partial(sinkhorn_divergence, blur=0.5, reach=3.0), 40, 30, 8, ()),
    "no noise": (SmoothWassersteinLoss(0.0), 6, 5, 8, ()),
}


@pytest.fixture
def tf32():
    """With it on, exact products take more launches, and float64 is a temptation."""
    before, torch.backends.cuda.matmul.fp32_precision = (
        torch.backends.cuda.matmul.fp32_precision,
        "tf32",
    )
    yield
    torch.backends.cuda.matmul.fp32_precision = before


@pytest.mark.usefixtures("tf32")
@pytest.mark.parametrize("name", STEPS)
def test_a_step_keeps_to_its_budget_and_gives_the_cpus_result(gpu, name):
    loss, *shape = STEPS[name]
    assert_same_step(gpu, loss, *clouds(*shape))
    assert gpu.launches <= MAX_LAUNCHES, gpu.operations + gpu.kernels
    assert 0 < gpu.waits <= MAX_WAITS
    assert gpu.numbers_read <= MAX_NUMBERS_READ
    assert gpu.float64_products == 0
    assert not gpu.kernels["advance_once"]  # each solve was one launch


@pytest.mark.parametrize("backend", ["triton", "torch", "keops"])
@pytest.mark.cpu_only
def test_a_large_problem_is_queued_and_seldom_waited_for(gpu, monkeypatch, backend):
    monkeypatch.setattr(triton_pairs, "ONE_PROGRAM_PAIRS", 0)
    x, y = clouds(30, 25, 2, batch=(2,))
    solve = partial(sinkhorn, blur=0.05, batched=True)
    if backend == "keops":  # it needs real memory, and waits after each reduction by itself
        x, y, solve = x[0], y[0], partial(sinkhorn, blur=0.05)
        keops = devices.Backend(devices.PAIRS["keops"], True)
        with monkeypatch.context() as patch:
            patch.setattr(devices, "select", lambda name, device, group: (device, keops))
            assert relative_error(solve(x, y).cost, solve(x, y, backend="torch").cost) < 1e-3
        return
    with gpu:
        inputs = x.to(DEVICE), y.to(DEVICE)
        gpu.reset()
        solution = solve(*inputs, backend=backend)
    assert relative_error(solution.cost.inner, solve(x, y).cost) < 1e-3
    queued_sweeps = gpu.operations["pow"]  # torch sweeps for finished problems too
    assert gpu.waits <= max(solution.n_iters, queued_sweeps) / drive.QUEUED_SWEEPS + MAX_WAITS
    assert solution.n_iters > 2 * drive.QUEUED_SWEEPS
    assert gpu.float64_products == 0


@pytest.mark.parametrize("cached", [True, False])
def test_the_torch_back_end_multiplies_no_float64(gpu, monkeypatch, request, cached):
    if cached:
        request.getfixturevalue("tf32")
    else:
        request.getfixturevalue("streaming")
        monkeypatch.setattr(torch_backend, "GPU_TILE_ENTRIES", 2**19)
    loss = partial(smooth_wasserstein, sigma=0.5)
    assert_same_step(gpu, partial(loss, backend="torch"), *clouds(12, 10, 20), reference=loss)
    assert gpu.float64_products == 0


def ragged(function, **options):
    return lambda x, y, weights: function(x, y, x_weights=weights, **options)


CALLS = {
    "flux, laplace": ragged(smooth_wasserstein, sigma=0.3, noise="laplace"),
    "sigma of each": lambda x, y, _: smooth_wasserstein(
        x.expand(2, -1, -1), y.expand(2, -1, -1), torch.tensor([0.3, 0]), blur=0.3, batched=True
    ),
    "samples": ragged(smooth_wasserstein, sigma=0.3, estimator="samples", blur=0.3, tol=0.1),
    "plan": lambda x, y, weights: (
        sinkhorn(x, y, 0.2, x_weights=weights).apply(x, transpose=True).square().sum()
    ),
    "squared": ragged(sinkhorn_divergence, blur=1.0, p=2, reach=(torch.inf, 3.0)),
    "cost": ragged(sinkhorn_divergence, blur=1.0, cost=lambda x, y: (x @ y.mT).abs(), tol=0.1),
    "map": lambda x, y, _: (sinkhorn(x, y, 1.0, p=2).transform(x) * x).sum(),
    "critic": lambda x, y, _: sinkhorn(x, y, 0.2).critic(x + 1).sum(),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("machine", ["with Triton", "without Triton", "without float64"])
def test_other_calls_put_no_tensor_on_the_wrong_device(gpu, monkeypatch, machine, name):
    monkeypatch.setattr(devices, "_trusts_triton", lambda device: machine == "with Triton")
    if machine == "without float64":
        gpu.has_float64 = False
        for module in (conversion, shapes):
            monkeypatch.setattr(module, "WITHOUT_FLOAT64", (DEVICE.type,))
    assert_same_step(gpu, CALLS[name], *clouds(9, 7, 2), torch.arange(9) % 4)
    assert bool(gpu.kernels) == (machine == "with Triton")


def test_a_model_with_the_loss_in_it_moves_to_a_device_without_float64(gpu, monkeypatch):
    for module in (conversion, shapes, _loss):
        monkeypatch.setattr(module, "WITHOUT_FLOAT64", (DEVICE.type,))
    gpu.has_float64, x, y = False, torch.zeros(1, 2), torch.tensor([[3.0, 4.0]])
    with gpu:
        criterion = torch.nn.Sequential(SmoothWassersteinLoss(0.25)).to(DEVICE)[0]
        criterion.sigma = criterion.sigma * 2
        assert criterion(x.to(DEVICE), y.double().numpy()).item() == pytest.approx(5, rel=1e-3)
        assert measure(x.to(DEVICE), y.to(DEVICE), criterion.sigma).value == pytest.approx(
            5, rel=1e-3
        )


def test_the_simulated_device_refuses_and_counts_as_cuda_does(gpu):
    with gpu:
        there = torch.ones(3, device=DEVICE)
        with pytest.raises(RuntimeError, match="two devices"):
            there + torch.ones(3)
        assert (there.sum().item(), there[1:].tolist(), bool(there[0])) == (3, [1, 1], True)
        torch.ones(3).to(DEVICE), torch.ones(3).to(DEVICE, non_blocking=True), there[there > 0]
    assert gpu.waits == 5


@pytest.fixture
def first_use():
    devices._trusts_triton.cache_clear()
    yield lambda: devices.select("auto", torch.device("cuda" if HAS_CUDA else DEVICE))[1].triton
    devices._trusts_triton.cache_clear()


def test_auto_picks_triton_once_it_agrees_with_torch(first_use):
    with device_context():
        assert first_use()


@pytest.mark.parametrize(("fault", "cause"), [("wrong", "differed"), ("missing", "Importing")])
def test_auto_falls_back_with_one_warning_that_names_the_cause(
    first_use, monkeypatch, fault, cause
):
    if fault == "missing":
        monkeypatch.setitem(sys.modules, "smooth_ot._backends.triton", None)
    else:
        source = triton_pairs._source
        monkeypatch.setattr(triton_pairs, "_source", lambda x, *rest: source(1.05 * x, *rest))
    with device_context(), pytest.warns(RuntimeWarning, match=cause) as caught:
        choices = first_use(), first_use()
    assert (choices, len(caught)) == ((False, False), 1)


def test_the_gpu_script_runs_to_its_end_and_reports_on_each_back_end(tmp_path):
    script = "-m", "benchmarks.gpu", tmp_path, "--small"
    assert output_of(start_python(*script, env={"TRITON_INTERPRET": "0"})).count(": passed") == 3
    report = (tmp_path / "backends.log").read_text()
    for backend in ("auto", "numba", "torch", "keops", "geomloss"):
        assert f"  {backend} works" in report
    assert "  auto picks numba" in report
    assert "  triton does not work: " in report
    assert "Share of the limit" in (tmp_path / "speed.md").read_text()
    assert (tmp_path / "speed.png").exists()


@needs_cuda
@pytest.mark.parametrize("backend", ["auto", "torch", "keops", "triton"])
@pytest.mark.parametrize("size", [700, 3000])
def test_a_side_stream_on_the_last_gpu_agrees_with_the_cpu(backend, size):
    device, current = (
        torch.device("cuda", torch.cuda.device_count() - 1),
        torch.cuda.current_device(),
    )
    x, y = (cloud.cpu() for cloud in clouds(size, 500, 8))
    expected = seeded(value_and_gradient, smooth_wasserstein, x, y, 0.3)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        late = torch.ones(4096, 4096, device=device).matrix_power(8).isnan().sum()  # 0, in a while
        inputs = x.to(device) + late, y.to(device), 0.3
        found = [
            part.cpu()
            for part in seeded(value_and_gradient, smooth_wasserstein, *inputs, backend=backend)
        ]
    assert torch.cuda.current_device() == current
    assert relative_error(found[0], expected[0]) < 0.01
    assert relative_error(found[1], expected[1]) < 0.1
