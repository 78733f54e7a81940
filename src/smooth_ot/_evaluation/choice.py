"""The choice of estimator."""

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
from .options import Options

GRADCHECK_TOL, GRADCHECK_POINTS = 1e-6, 64


def estimate(clouds: Clouds, request: Request, options: Options, smooth: list[bool]) -> Estimate:
    """`smooth` tells for each problem whether its sigma is above 0."""
    with_noise, without = partial(_with_noise, options), partial(_without_noise, options)
    return by_groups(clouds, request, smooth, with_noise, without)


def _with_noise(options: Options, clouds: Clouds, request: Request) -> Estimate:
    if options.estimator == "samples":
        if options.tol is None and _suits_gradcheck(options, clouds):
            request = replace(request, tol=GRADCHECK_TOL)
        between = _geomloss.divergence if options.backend == _geomloss.NAME else divergence
        return samples(request.transport(clouds), request, between)
    options.require_plan()
    by_flux = partial(with_cells, _flux)
    if options.estimator == "flux" or options.reach is not None:
        return by_flux(clouds, request)
    if clouds.x.shape[2] == 1:
        return line(clouds, request)
    if options.estimator == "grid":
        return grid.forced(clouds, request)
    return grid.auto(clouds, request, by_flux)


def _without_noise(options: Options, clouds: Clouds, request: Request) -> Estimate:
    if options.backend == _geomloss.NAME:
        return _geomloss.divergence(request.transport(clouds), request)
    if clouds.x.shape[2] == 1 and options.blur is None and options.reach is None:
        return line(clouds, request)
    return divergence(request.transport(clouds), request)


def _flux(clouds: Clouds, request: Request) -> Estimate:
    return flux(request.transport(clouds), request)


def _suits_gradcheck(options: Options, clouds: Clouds) -> bool:
    """The samples estimator has exact gradients, which float64 shows where that is cheap."""
    few = clouds.x.shape[1] + clouds.y.shape[1] <= GRADCHECK_POINTS
    plain = options.reach is None and options.backend == options.own_backend
    return few and plain and clouds.x.dtype == torch.float64
