"""A transport problem whose costs are given as a matrix."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from .._backends.protocol import Exchange
from .._backends.torch import TorchKernel, TorchPairs
from .._tensors import dot, total
from .transport import Scales, Transport


class _StoredPairs(TorchPairs):
    costs: Tensor

    def kernel(self, exchange: Exchange, dtype: torch.dtype) -> TorchKernel:
        return TorchKernel(self, exchange, dtype, self.costs.to(dtype))


@dataclass
class DenseTransport(Transport):
    """x and y give only the sizes. A cost's excess over the least stands for a length."""

    costs: Tensor = field(kw_only=True)  # (B, N, M)

    @cached_property
    def pairs(self) -> _StoredPairs:
        pairs = _StoredPairs(self.x, self.y, self.cost)
        pairs.costs = self.costs
        return pairs

    @cached_property
    def _measured(self) -> tuple[Scales, Tensor]:
        least, most = (part.double()[:, None] for part in self.costs.flatten(1).aminmax(dim=1))
        a_mass, b_mass = total(self.a), total(self.b)
        excess = ((self.costs * self.a[..., None]).sum(1) / a_mass - least).relu_()
        radius, mass = dot(self.b, excess) / b_mass, (a_mass + b_mass) / 2
        radius, extent = radius.where(radius > 0, 1), most.maximum(most - least)
        unknown = dict.fromkeys(Scales._fields, torch.zeros_like(mass))
        known = {
            "mass": mass,
            "radius": radius,
            "extent": extent,
            "resolution": 1e-8 * mass * radius,
        }
        return Scales(**unknown | known), excess
