"""Flux's value and gradients, from a plan and its field."""

from torch import Tensor

from ..._solver import Transport, solve
from ..._tensors import dot, scaled
from ..common import Estimate, Request
from ..noise import Noise
from .field import Field

# The blur's own flow cancels only on average, so it must not be much larger than the real one.
EPS_PER_COST = 1 / 3


def flux(problem: Transport, request: Request) -> Estimate:
    wanted, size = request.wanted, problem.x.shape[1]
    plan = solve(problem, request.schedule(EPS_PER_COST), request.tol, low_precision=True)
    field = Field(plan, request.sigma, request.draws, Noise(request))
    distinct = plan.cost > problem.scales.resolution
    factor = plan.factor * distinct
    value = (plan.price * distinct).addcmul_(factor, field.integral())

    gradients: list[Tensor | None] = [None, None]
    in_sigma = 0 * value if wanted.sigma else None
    for of_y, sites in enumerate(field.points.tensor_split([size], 1)):
        if wanted[of_y] or wanted.sigma:
            masses = plan.columns.marginal * factor if of_y else plan.rows.marginal * -factor
            slopes, along_noise = field.slopes(sites, wanted.sigma)
            gradients[of_y] = scaled(slopes, masses)
            if along_noise is not None:
                in_sigma += dot(masses, along_noise)
    return Estimate(value, *gradients, sigma=in_sigma)
