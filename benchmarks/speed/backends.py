"""Our back ends: whole calls side by side, and single reductions against the device's limits."""

from functools import partial

import torch

from smooth_ot import BackendError, smooth_wasserstein, suggest_sigma
from smooth_ot._backends import PAIRS
from smooth_ot._backends.protocol import ANCHOR, DISTANCE, SWEEP, Band, Cost, new_exchange

from . import data
from .measure import record, side_by_side, with_gradient

# KeOps compiles for each dimension, and is slow in many. numba is for a host's few cores, and
# torch passes every coordinate of every pair through memory.
KEOPS_MAX_DIM, NUMBA_MAX_POINTS, TORCH_MAX_WORK = 3, 4096, 2e10


def _names(n, d, device):
    names = ["torch"] * (n * n * d <= TORCH_MAX_WORK) + ["numba"] * (n <= NUMBA_MAX_POINTS)
    return names + (["triton"] + ["keops"] * (d <= KEOPS_MAX_DIM)) * (device.type == "cuda")


def calls(sizes, device, budget):
    """The errors are against the first back end, with the same noise."""
    for cell in (data.Cell(n, d, "gaussian", False, False) for n in sizes for d in (3, 64, 784)):
        x, y = data.clouds(cell, device)
        sigma, steps = suggest_sigma(y), {}
        for name in _names(cell.n, cell.d, device):

            def loss(x, y, name=name, sigma=sigma):
                generator = torch.Generator().manual_seed(0)
                options = {"estimator": "flux", "backend": name, "generator": generator}
                return smooth_wasserstein(x, y, sigma, **options)

            try:
                with_gradient(loss, x, y)()
                steps[name] = with_gradient(loss, x, y)
            except BackendError as error:
                print(f"{name} is skipped: {error}")
        timings = side_by_side(steps, device, budget)
        expected = next(iter(timings.values())).result[0]
        sides = {
            name: record(it, float(it.result[0] / expected - 1)) for name, it in timings.items()
        }
        yield {"n": cell.n, "d": cell.d, "sides": sides}


def anchored(name, x, y):
    """Return a back end's kernel at eps = 1, and a function that has it serve a request."""
    exchange = new_exchange(x, x.shape[1], y.shape[1])
    for numbers in (exchange.rate, exchange.scaling, exchange.row_mass):
        numbers.fill_(1)
    exchange.power.fill_(-1)
    kernel = PAIRS[name](x, y, Cost(DISTANCE)).kernel(exchange, x.dtype)

    def serve(request):
        exchange.request.fill_(request)
        kernel.serve(request)

    serve(ANCHOR)
    return kernel, serve


def reductions(n, device, budget):
    """The limit is the quicker of reading all pairs once and computing their inner products."""
    square = torch.randn(*[min(n, 8192)] * 2, device=device)
    probes = side_by_side({"read": square.sum, "product": lambda: square @ square}, device, budget)
    per_pair, per_product = (probes[name].seconds / square.numel() for name in ("read", "product"))
    v = torch.ones(1, n, dtype=torch.float64, device=device)
    rows, band = torch.arange(n, device=device)[None], Band(0 * v[:, :1], 100 * v[:, :1])
    for d in (3, 64, 784):
        x, y = (
            cloud[None] for cloud in data.clouds(data.Cell(n, d, "gaussian", False, False), device)
        )
        limit = n * n * min(per_pair, per_product * (d + 8) / len(square))
        for name in _names(n, d, device):
            if name == "numba" and device.type != "cpu":
                continue
            try:
                kernel, serve = anchored(name, x, y)
            except BackendError as error:
                print(f"{name} is skipped: {error}")
                continue
            each = {
                "anchor": partial(serve, ANCHOR),
                "sweep": partial(serve, SWEEP),
                "lengths": partial(kernel.lengths, v, band),
                "draw": partial(kernel.draw, v, band, rows, v / 2),
                "directions": partial(kernel.directions, v),
            }
            for reduce in each.values():
                reduce()
            for reduction, timing in side_by_side(each, device, budget).items():
                case = f"{name}, n = {n:,}, d = {d}: {reduction}"
                yield {"case": case, "share_of_limit": limit / timing.seconds} | record(timing)
