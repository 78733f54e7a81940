"""Other libraries' Sinkhorn divergences, each as ladders of steps that are ever more accurate."""

from functools import cache, partial
from importlib.util import find_spec

import numpy as np
import torch

from .measure import with_gradient

PACKAGES = {"geomloss": "geomloss", "POT": "ot", "OTT-JAX": "ott"}
SCALINGS = (0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.998)
THRESHOLDS = (0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3, 1e-4)
POT_METHODS = (
    (torch.float32, "sinkhorn"),
    (torch.float64, "sinkhorn"),
    (torch.float32, "sinkhorn_log"),
)


def installed(peer):
    return find_spec(PACKAGES[peer]) is not None


def geomloss_backends(x):
    """Those that can be the fastest, and fit in memory."""
    n, d = x.shape[-2:]
    dense = n <= (20_000 if x.is_cuda else 5000)
    symbolic = not dense or (x.is_cuda and d <= 64) or (d <= 3 and n > 1000)
    return ["tensorized"] * dense + ["online"] * symbolic + ["multiscale"] * (symbolic and d <= 3)


def ladders(x, y, blur, p):
    """Yield each peer's name, and a ladder of steps that return the value and the gradient in x.

    For a batch of clouds, the value is the mean.
    """
    if installed("geomloss"):
        from geomloss import SamplesLoss

        for backend in geomloss_backends(x):
            losses = (SamplesLoss(p=p, blur=blur, backend=backend, scaling=it) for it in SCALINGS)
            yield "geomloss", (with_gradient(partial(_mean, loss), x, y) for loss in losses)
    if installed("POT"):
        for dtype, method in POT_METHODS:
            losses = (
                partial(_pot, blur=blur, p=p, method=method, threshold=it) for it in THRESHOLDS
            )
            yield "POT", (with_gradient(loss, x.to(dtype), y.to(dtype)) for loss in losses)
    if installed("OTT-JAX"):
        import jax.numpy as jnp

        inputs = jnp.asarray(x.cpu().numpy()), jnp.asarray(y.cpu().numpy()), blur**p
        for log_domain in (False, True):
            yield (
                "OTT-JAX",
                (partial(_ott_step, log_domain, p, *inputs, level) for level in THRESHOLDS),
            )


def _mean(loss, x, y):
    return loss(x, y).mean()


def _pot(x, y, blur, p, method, threshold):
    """POT on a cached kernel, with the gradient from the plans."""
    import ot

    def cost(x, y):
        costs, weights = torch.cdist(x, y) ** p / p, x.new_full((len(x),), 1 / len(x))
        with torch.no_grad():
            least = costs.amin(1, keepdim=True)  # or the kernel would underflow
            options = {"numItermax": 2000, "stopThr": threshold / len(x) ** 0.5, "warn": False}
            plan, log = ot.sinkhorn(
                weights, weights, costs - least, blur**p, method, log=True, **options
            )
            logs = [log[f"log_{name}"] if "log_u" in log else log[name].log() for name in "uv"]
            value = blur**p * (sum(logs).mean() + 2 * np.log(len(x)))
        moved = (plan * costs).sum()
        return value + least.mean() + moved - moved.detach()

    pairs = zip(x, y, strict=True) if x.ndim == 3 else [(x, y)]
    return torch.stack([cost(x, y) - (cost(x, x) + cost(y, y)) / 2 for x, y in pairs]).mean()


@cache
def _ott(log_domain, p):
    import jax
    from ott.geometry import costs, pointcloud
    from ott.tools.sinkhorn_divergence import sinkhorn_divergence

    def one(x, y, eps, threshold):
        options = {"threshold": threshold, "lse_mode": log_domain, "max_iterations": 10**4}
        # Its squared cost has no half.
        geometry = {
            "cost_fn": costs.SqEuclidean() if p == 2 else costs.Euclidean(),
            "epsilon": p * eps,
        }
        return (
            sinkhorn_divergence(pointcloud.PointCloud, x, y, solve_kwargs=options, **geometry)[0]
            / p
        )

    def loss(x, *others):
        return (jax.vmap(one, (0, 0, None, None)) if x.ndim == 3 else one)(x, *others).mean()

    return jax.jit(jax.value_and_grad(loss))


def _ott_step(log_domain, p, *inputs):
    return tuple(torch.from_numpy(np.array(part)) for part in _ott(log_domain, p)(*inputs))
