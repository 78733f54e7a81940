import os
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from hypothesis import settings

from smooth_ot import sinkhorn_divergence, smooth_wasserstein
from smooth_ot._backends import protocol
from smooth_ot._backends import torch as torch_backend
from smooth_ot._backends.cpu import costs
from smooth_ot._estimators.flux import field, particles
from smooth_ot._estimators.samples import pooling

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)  # the test processes run side by side
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True, scope="session")
def _share_the_compiling(worker_id):
    """Each of two workers compiles a half, and later finds the other half in numba's cache."""
    x, y = torch.rand(2, 20, 8, dtype=torch.float64 if worker_id == "gw1" else torch.float32)
    if worker_id == "gw1":
        for dim in (1, 2):
            smooth_wasserstein(x[:, :dim].float().requires_grad_(), y[:, :dim].float(), 0.3)
    if worker_id in ("gw0", "gw1"):
        sinkhorn_divergence(
            x.requires_grad_(), y, 0.3, backend="torch" if worker_id == "gw0" else "auto"
        )
        smooth_wasserstein(x, y, 0.01)


@pytest.fixture
def few_draws(monkeypatch):
    """Triton's interpreter is slow. Fewer particles and probes take the same launches."""
    monkeypatch.setattr(particles, "SPARE", ((1.0, 16), (0.25, 8)))
    monkeypatch.setattr(pooling, "MIN_EXTRA", 8)
    monkeypatch.setattr(field, "VALUE_PROBES", 2 * field.PILOT_PROBES)
    monkeypatch.setattr(field, "MIN_GRADIENT_PROBES", 16)


@pytest.fixture(autouse=True)
def _device(request):
    """New tensors go to the GPU, if there is one."""
    on_gpu = torch.cuda.is_available() and not request.node.get_closest_marker("cpu_only")
    if not on_gpu and request.node.name.endswith("triton]") and torch.cuda.is_available():
        pytest.skip("Triton needs CUDA tensors")
    with torch.device("cuda") if on_gpu else nullcontext():
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def streaming(monkeypatch):
    """Make the back ends treat small problems as they treat those too large to cache."""
    monkeypatch.setattr(protocol, "CACHE_BYTES", 0)
    monkeypatch.setattr(costs, "TILE_PAIRS", 2**12)
    for name in ("CPU_TILE_ENTRIES", "GPU_TILE_ENTRIES"):
        monkeypatch.setattr(torch_backend, name, 2**15)


def _by_name(request):
    name, *how = request.param.split()
    if how:
        request.getfixturevalue("streaming")
    if name == "triton":
        pytest.importorskip("triton")
        from smooth_ot._backends.triton import pairs

        for constant, size in zip(("ROWS", "COLUMNS"), pairs.GPU_TILE, strict=True):
            request.getfixturevalue("monkeypatch").setattr(pairs, constant, size)
    return name


# On a CPU, Triton is interpreted and KeOps takes seconds to compile each formula. So without a GPU
# they run only the tests that ask for `any_backend`, and those of their own.
ON_CPU, FOR_GPU = (
    ["numba", "numba streaming", "torch", "torch streaming"],
    ["keops", "triton", "triton streaming"],
)
backend = pytest.fixture(
    _by_name, params=ON_CPU + FOR_GPU * torch.cuda.is_available(), name="backend"
)
any_backend = pytest.fixture(_by_name, params=ON_CPU + FOR_GPU, name="any_backend")


@pytest.fixture(params=["auto", "flux", "samples"])
def estimator(request):
    return request.param


@pytest.fixture(
    params=[
        f"{method}-{backend}"
        for method in ("flux", "samples", "divergence")
        for backend in ["numba", "torch"] + ["keops", "triton"] * torch.cuda.is_available()
    ]
    + ["auto-auto", "divergence-geomloss"]
)
def loss(request):
    """Each loss on each back end, with the same noise in every call, for data of size `scale`."""
    method, backend = request.param.split("-")

    def call(x, y, scale=1.0, **options):
        if method == "divergence":
            return sinkhorn_divergence(x, y, 0.2 * scale, backend=backend, **options)
        generator = torch.Generator().manual_seed(0)
        options |= {"estimator": method, "backend": backend, "generator": generator}
        return smooth_wasserstein(x, y, 0.2 * scale, **options)

    call.method = method
    return call


@pytest.fixture(params=["auto", "flux", "samples", "divergence"])
def any_loss(request):
    """Each loss on the default back end, under torch's global seed."""
    if request.param == "divergence":
        return partial(sinkhorn_divergence, blur=0.2)
    return partial(smooth_wasserstein, sigma=0.2, estimator=request.param)
