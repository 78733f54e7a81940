"""One call from tensors to a value and its gradients, with no autograd below it."""

from dataclasses import replace

import torch
from torch import Tensor

from .. import _geomloss
from .._estimators.common import DEFAULT_TOL, Clouds, Estimate, Request, Wanted
from .._estimators.divergence import divergence
from .._estimators.flux import flux
from .._estimators.samples import samples
from .._tensors import send
from .devices import prepared
from .options import Options

GRADCHECK_TOL, GRADCHECK_POINTS = 1e-6, 64


def evaluate(
    clouds: Clouds, sigma: Tensor, seeds: Tensor, options: Options, wanted: Wanted
) -> list[Tensor]:
    """Return the value (B, 1), then its gradient in each input: empty if not wanted."""
    # Inference mode makes each of the many small operations cheaper.
    with torch.inference_mode(), prepared(clouds, sigma, options) as (cleaned, backend):
        device = cleaned.clouds.x.device
        request = Request(
            cleaned.in_units(send(sigma, device)),
            backend,
            wanted,
            send(seeds, device).contiguous(),
            options.noise,
            int(options.draws),
            blur=None if options.blur is None else cleaned.in_units(options.blur),
            reach=None if options.reach is None else cleaned.in_units(options.reach),
            sites=cleaned.sites() if wanted.a or wanted.b else None,
        )
        value, x, y, a, b, in_sigma = _estimate(cleaned.clouds, request, options, cleaned.smooth)
        a = cleaned.weights_gradient(a, False) if wanted.a and a is not None else None
        b = cleaned.weights_gradient(b, True) if wanted.b and b is not None else None
        results = zip(
            (cleaned.from_units(value), x, y, a, b, in_sigma), (True, *wanted), strict=True
        )
        checked = [
            cleaned.nan_where_invalid(result) if is_wanted and result is not None else None
            for result, is_wanted in results
        ]
    # Copies, as autograd cannot save what inference mode has made.
    return [
        source.new_empty(len(sigma), 0)
        if result is None
        else result.to(
            source.device, source.dtype, copy=True, memory_format=torch.contiguous_format
        )
        for source, result in zip((clouds.x, *clouds, sigma), checked, strict=True)
    ]


def empty_outputs(clouds: Clouds, sigma: Tensor, wanted: Wanted) -> list[Tensor]:
    problems = sigma.shape[0]
    return [clouds.x.new_empty(problems, 1)] + [
        source.new_empty(source.shape if is_wanted else (problems, 0))
        for source, is_wanted in zip((*clouds, sigma), wanted, strict=True)
    ]


def _estimate(clouds: Clouds, request: Request, options: Options, smooth: list[bool]) -> Estimate:
    if all(smooth) or not any(smooth):
        return _estimate_alike(clouds, request, options, smooth[0])
    order = send(torch.tensor(smooth, device="cpu").argsort(stable=True), clouds.x.device)
    parts = [
        _estimate_alike(Clouds(*(part[group] for part in clouds)), request[group], options, kind)
        for kind, group in zip(
            (False, True), order.tensor_split([smooth.count(False)]), strict=True
        )
    ]
    value, *gradients = (
        None if first is None or second is None else torch.cat([first, second])[order.argsort()]
        for first, second in zip(*parts, strict=True)
    )
    assert value is not None
    return Estimate(value, *gradients)


def _estimate_alike(clouds: Clouds, request: Request, options: Options, smooth: bool) -> Estimate:
    """Choose the estimator, for problems that all have noise or all have none."""
    request = replace(request, tol=options.tol or _default_tol(options, smooth, clouds))
    between = _geomloss.divergence if options.backend == _geomloss.NAME else divergence
    problem = request.transport(clouds)
    if not smooth:
        return between(problem, request)
    if options.estimator == "samples":
        return samples(problem, request, between)
    options.require_plan()
    return flux(problem, request)


def _default_tol(options: Options, smooth: bool, clouds: Clouds) -> float:
    """The samples estimator has exact gradients, which float64 shows where that is cheap."""
    few = clouds.x.shape[1] + clouds.y.shape[1] <= GRADCHECK_POINTS
    cheap = few and options.reach is None and options.backend == options.own_backend
    exact = smooth and options.estimator == "samples" and clouds.x.dtype == torch.float64
    return GRADCHECK_TOL if exact and cheap else DEFAULT_TOL
