"""The gradients in the weights, which are the critic's values, also where a weight is zero.

Away from all mass the solver leaves the critic arbitrary, and beyond the box there is none. A
little new mass there would travel straight to the point at which it costs least.
"""

import torch
from torch import Tensor

from ..._backends.protocol import Backend
from ..c_transform import c_transform
from . import splines
from .boxes import Layout
from .loops import ORDER

# The weighted points that new mass may travel to. More would mend only second-order detours.
DESTINATIONS = 256
# A unit deposit, interpolated at its own place, has this density along each axis.
PEAK_DENSITY = 0.343
# It falls to this share of that at two cells' distance. The solver's critic is good up to there.
TRUSTED_SHARE = 0.2


def weights_gradients(
    layout: Layout, critic: Tensor, sites: Tensor | None, count: int, backend: Backend
) -> tuple[Tensor, Tensor]:
    """Return the gradients in a and b. The first `count` points are those of x.

    `sites` holds the points' true positions, and is given only if some weight is zero.
    """
    grid, places = layout.grid, layout.places
    values = splines.interpolate(grid, critic, places)
    if sites is None:
        return values[:, :count] * layout.cell, values[:, count:] * -layout.cell

    # Trust the solver's critic as far as a site is inside the box and near some weighted point.
    sites = layout.places_of(sites)
    clamped = torch.minimum(sites.clamp_min(ORDER // 2 - 1), grid.sizes[:, None] - ORDER // 2)
    weighted = layout.weights.ne(0).to(places.dtype)
    density = splines.interpolate(grid, splines.deposit(grid, places, weighted), clamped)
    trust = (density / (TRUSTED_SHARE * PEAK_DENSITY ** places.shape[2])).clamp_(0, 1)
    trust *= (sites == clamped).all(2)
    solved = splines.interpolate(grid, critic, clamped).double()

    # Otherwise extend it from weighted points, taken at even steps through the clouds.
    ranks = weighted.cumsum(1)
    evenly = torch.linspace(
        0.5 / DESTINATIONS, 1, DESTINATIONS, dtype=ranks.dtype, device=ranks.device
    )
    chosen = torch.searchsorted(ranks, evenly * ranks[:, -1:])
    destinations, values = places.take_along_dim(chosen[..., None], 1), values.gather(1, chosen)

    def gradient(cloud: slice, sign: int) -> Tensor:
        costs = c_transform(backend, sites[:, cloud], destinations, -sign * values)
        return costs.lerp_(sign * solved[:, cloud], trust[:, cloud]).mul_(layout.cell)

    return gradient(slice(count), 1), gradient(slice(count, None), -1)
