"""Extending a potential from some points to any others, for the distance as the cost."""

from torch import Tensor

from .._backends.protocol import DISTANCE, Backend, Cost

# The back ends offer only a soft minimum. At this temperature, in sigmas, it is nearly a hard one.
TEMPERATURE = 1e-3


def c_transform(backend: Backend, queries: Tensor, points: Tensor, potential: Tensor) -> Tensor:
    """Return the minimum over j of |query − points[j]| − potential[j], for each query.

    That is the cost of new mass at the query, if it goes straight to the point where it is
    cheapest. The unit of length must be about a sigma.
    """
    pairs = backend.pairs(queries / TEMPERATURE, points / TEMPERATURE, Cost(DISTANCE))
    return pairs.log_sum(potential.double() / TEMPERATURE).mul_(-TEMPERATURE)
