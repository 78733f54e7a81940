"""One call from tensors to a value and its gradients, with no autograd below it."""

from dataclasses import replace

import torch
from torch import Tensor

from .._estimators.common import Clouds, Wanted
from .._tensors import send
from .choice import estimate
from .devices import prepared
from .options import Options


def evaluate(
    clouds: Clouds, sigma: Tensor, seeds: Tensor, options: Options, wanted: Wanted
) -> list[Tensor]:
    """Return the value (B, 1), then its gradient in each input: empty if not wanted."""
    # Inference mode makes each of the many small operations cheaper.
    with torch.inference_mode(), prepared(clouds, sigma, options) as (cleaned, request):
        seeds, p = send(seeds, request.sigma.device).contiguous(), options.p
        sites = cleaned.sites() if wanted.a or wanted.b else None
        request = replace(
            request, wanted=wanted, seeds=seeds, sites=sites, support_sizes=cleaned.support_sizes
        )
        value, x, y, a, b, in_sigma = estimate(cleaned.clouds, request, options, cleaned.smooth)
        if cleaned.equal is not None and options.y_reach is None:
            value = value.masked_fill(cleaned.equal, 0)
            x, y = (
                it if it is None else it.masked_fill(cleaned.equal[..., None], 0) for it in (x, y)
            )
        x, y = (None if it is None else cleaned.from_units(it, p - 1) for it in (x, y))
        a = cleaned.weights_gradient(a, False, p) if wanted.a and a is not None else None
        b = cleaned.weights_gradient(b, True, p) if wanted.b and b is not None else None
        value = cleaned.from_units(value, p)
        results = zip((value, x, y, a, b, in_sigma), (True, *wanted), strict=True)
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
