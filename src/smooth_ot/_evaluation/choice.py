"""The choice of estimator."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from .. import _geomloss
from .._estimators import grid
from .._estimators.common import Clouds, Estimate, Request, by_groups
from .._estimators.divergence import divergence
from .._estimators.flux import flux
from .._estimators.flux.cells import with_cells
from .._estimators.line import line
from .._estimators.samples import samples
from .._estimators.support import on_support
from .._solver import Transport
from .options import Options

GRADCHECK_TOL, GRADCHECK_POINTS = 1e-6, 64


def estimate(clouds: Clouds, request: Request, options: Options, smooth: list[bool]) -> Estimate:
    """`smooth` tells for each problem whether its sigma is above 0."""
    with_noise, without = partial(_with_noise, options), partial(_without_noise, options)

    def by_sigma(clouds: Clouds, request: Request) -> Estimate:
        return by_groups(clouds, request, smooth, with_noise, without)

    # The line and the grid reach the places of empty bins in linear time by themselves.
    return by_sigma(clouds, request) if request.sites else on_support(by_sigma, clouds, request)


def _with_noise(options: Options, clouds: Clouds, request: Request) -> Estimate:
    if options.estimator == "samples":
        return on_support(partial(_samples, options), clouds, request)
    options.require_plan()
    by_flux = partial(on_support, partial(with_cells, _flux))
    if options.estimator == "flux" or options.reach is not None:
        return by_flux(clouds, request)
    if clouds.x.shape[2] == 1:
        return line(clouds, request)
    if options.estimator == "grid":
        return grid.forced(clouds, request)
    return grid.auto(clouds, request, by_flux)


def _without_noise(options: Options, clouds: Clouds, request: Request) -> Estimate:
    plain = options.blur is None and options.reach is None
    if clouds.x.shape[2] == 1 and plain and options.backend != _geomloss.NAME:
        return line(clouds, request)
    return on_support(partial(_divergence, options), clouds, request)


def _flux(clouds: Clouds, request: Request) -> Estimate:
    return flux(request.transport(clouds), request)


def _samples(options: Options, clouds: Clouds, request: Request) -> Estimate:
    if options.tol is None and _suits_gradcheck(options, clouds):
        request = replace(request, tol=GRADCHECK_TOL)
    return samples(request.transport(clouds), request, _between(options))


def _divergence(options: Options, clouds: Clouds, request: Request) -> Estimate:
    return _between(options)(request.transport(clouds), request)


def _between(options: Options) -> Callable[[Transport, Request], Estimate]:
    return _geomloss.divergence if options.backend == _geomloss.NAME else divergence


def _suits_gradcheck(options: Options, clouds: Clouds) -> bool:
    """The samples estimator has exact gradients, which float64 shows where that is cheap."""
    few = clouds.x.shape[1] + clouds.y.shape[1] <= GRADCHECK_POINTS
    plain = options.reach is None and options.backend == options.own_backend
    return few and plain and clouds.x.dtype == torch.float64
