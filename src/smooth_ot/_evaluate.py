"""One call from tensors to a value and its gradients, with no autograd below it."""

import torch
from torch import Tensor

from ._backends import select
from ._estimators import ESTIMATORS, Noise, Request, Wanted, divergence
from ._inputs import Clouds, check_sigma, clean
from ._options import Options

DEFAULT_TOL = 0.01
GRADCHECK_TOL, GRADCHECK_POINTS = 1e-6, 64


def evaluate(
    clouds: Clouds, sigma: Tensor, seed: Tensor, options: Options, wanted: Wanted
) -> list[Tensor]:
    """Return the value (B, 1, 1), then its gradient in each input: empty if not wanted."""
    check_sigma(sigma)
    outputs = empty_outputs(clouds, sigma, wanted)
    smooth = (sigma > 0).flatten()
    groups = [slice(None)] if smooth.all() or not smooth.any() else [smooth, ~smooth]
    # Inference mode makes each of the many small operations cheaper.
    with torch.inference_mode(), torch.autocast(sigma.device.type, enabled=False):
        for some in groups:
            alike = Clouds(*(tensor[some] for tensor in clouds))
            results = _evaluate_alike(alike, sigma[some], seed, options, wanted)
            for output, result in zip(outputs, results, strict=True):
                if output.numel():
                    output[some] = result.to(output.dtype)
    return outputs


def empty_outputs(clouds: Clouds, sigma: Tensor, wanted: Wanted) -> list[Tensor]:
    problems = sigma.shape[0]
    return [clouds.x.new_empty(problems, 1, 1)] + [
        source.new_empty(source.shape if is_wanted else (problems, 0, 0))
        for source, is_wanted in zip((*clouds, sigma), wanted, strict=True)
    ]


def _evaluate_alike(
    clouds: Clouds, sigma: Tensor, seed: Tensor, options: Options, wanted: Wanted
) -> list[Tensor]:
    """Evaluate problems that all have noise, or all have none."""
    smooth, through_geomloss = bool(sigma[0] > 0), options.backend == "geomloss"
    if smooth and options.estimator == "flux":
        _check_flux(wanted, through_geomloss)
    backend = select("auto" if through_geomloss else options.backend, options.process_group)
    cleaned = clean(clouds, sigma, options.reach, backend)
    problem, unit = cleaned.problem, cleaned.unit
    tol = options.tol or _default_tol(options, smooth, clouds)
    blur = None if options.blur is None else options.blur / unit
    request = Request(sigma / unit, blur, tol, options.draws, through_geomloss, wanted)
    if smooth:
        estimate = ESTIMATORS[options.estimator](problem, request, Noise(int(seed), sigma.device))
    else:
        estimate = divergence(problem, request)

    value, x, y, a, b, in_sigma = estimate
    if wanted.a:
        a = cleaned.weights_gradient(a, problem.a, cleaned.a_total)
    if wanted.b:
        b = cleaned.weights_gradient(b, problem.b, cleaned.b_total)
    return [result * cleaned.validity for result in (value * unit, x, y, a, b, in_sigma)]


def _default_tol(options: Options, smooth: bool, clouds: Clouds) -> float:
    """The samples estimator has exact gradients, which float64 shows where that is cheap."""
    few = clouds.x.shape[1] + clouds.y.shape[1] <= GRADCHECK_POINTS
    cheap = few and options.reach is None and options.backend != "geomloss"
    exact = smooth and options.estimator == "samples" and clouds.x.dtype == torch.float64
    return GRADCHECK_TOL if exact and cheap else DEFAULT_TOL


def _check_flux(wanted: Wanted, through_geomloss: bool) -> None:
    if through_geomloss:
        raise ValueError(
            'backend="geomloss" gives no plan, which estimator="flux" needs. '
            'Use backend="auto" or estimator="samples".'
        )
    if wanted.a or wanted.b:
        raise NotImplementedError(
            'estimator="flux" has no gradient in x_weights or y_weights. '
            'Use estimator="samples", or detach the weights.'
        )
