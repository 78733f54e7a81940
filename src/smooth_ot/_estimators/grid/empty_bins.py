"""The gradients in the weights, which are the critic's values, also where a weight is zero.

Away from all mass the solver leaves the critic arbitrary, and beyond the box there is none. A
little new mass there would travel straight to the point at which it costs least.
"""

import torch
from torch import Tensor

from ..._backends.protocol import DISTANCE, Backend, Cost
from . import splines
from .boxes import Layout
from .loops import ORDER

# The weighted points that new mass may travel to. More would mend only second-order detours.
ANCHORS = 256
# The temperature of the soft minimum over costs, in cells, which are about a sigma long.
SOFTNESS = 1e-3
# Along each axis: a point's deposit, interpolated at that point. It falls to a fifth of this at
# two cells' distance, and the solver's critic is good up to there.
OWN_SHARE, TRUSTED = 0.343, 0.2


def weights_gradients(
    layout: Layout, critic: Tensor, sites: Tensor | None, count: int, backend: Backend
) -> tuple[Tensor, Tensor]:
    """Return the gradients in a and b, at `sites` if those differ from the points."""
    grid, places = layout.grid, layout.places
    values = splines.interpolate(grid, critic, places)
    if sites is None:
        return values[:, :count] * layout.cell, values[:, count:] * -layout.cell

    sites = layout.places_of(sites)
    within = torch.minimum(sites.clamp_min(ORDER // 2 - 1), grid.sizes[:, None] - ORDER // 2)
    weighted = layout.weights.ne(0).to(places.dtype)
    crowd = splines.interpolate(grid, splines.deposit(grid, places, weighted), within)
    trust = (crowd / (TRUSTED * OWN_SHARE ** places.shape[2])).clamp_(0, 1)
    trust *= (sites == within).all(2)
    solved = splines.interpolate(grid, critic, within).double()

    ranks = weighted.cumsum(1)
    evenly = torch.linspace(0.5 / ANCHORS, 1, ANCHORS, dtype=ranks.dtype, device=ranks.device)
    chosen = torch.searchsorted(ranks, evenly * ranks[:, -1:])
    anchors, values = places.take_along_dim(chosen[..., None], 1), values.gather(1, chosen)

    def gradient(own: slice, sign: int) -> Tensor:
        costs = cheapest(backend, sites[:, own], anchors, sign * values)
        return costs.lerp_(sign * solved[:, own], trust[:, own]).mul_(layout.cell)

    return gradient(slice(count), 1), gradient(slice(count, None), -1)


def cheapest(backend: Backend, sites: Tensor, anchors: Tensor, values: Tensor) -> Tensor:
    """Return the least of the distance to an anchor plus its value, for each site."""
    pairs = backend.pairs(sites / SOFTNESS, anchors / SOFTNESS, Cost(DISTANCE))
    return pairs.log_sum(values.double() / -SOFTNESS).mul_(-SOFTNESS)
