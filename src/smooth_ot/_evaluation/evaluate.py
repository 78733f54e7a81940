"""One call from tensors to a value and its gradients, with no autograd below it."""

import torch
from torch import Tensor

from .._estimators.common import Clouds, Request, Wanted
from .._tensors import send
from .choice import estimate
from .devices import prepared
from .options import Options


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
        value, x, y, a, b, in_sigma = estimate(cleaned.clouds, request, options, cleaned.smooth)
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
