"""Sharing a fixed number of Monte Carlo draws among a cloud's points."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._tensors import divide, total

# Far from simple fractions, so that rounding errors do not decide how equal shares are split.
ROUNDING_OFFSET = 0.381966


class Slots(NamedTuple):
    owner: Tensor  # (B, P, 1): the point that each slot serves, in increasing order
    rank: Tensor  # (B, P, 1): its place among that point's slots
    counts: Tensor  # (B, N, 1): each point's number of slots


def allot(present: Tensor, importance: Tensor, count: int) -> Slots:
    """Give each present point a slot, and share out the rest: half evenly, half by importance."""
    n_present = total(present)
    shares = divide(importance, total(importance)) + present / n_present.double()
    spare = (count - n_present) * (shares / total(shares)).cumsum(1)
    ends = present.cumsum(1) + (spare + ROUNDING_OFFSET).long()
    counts = ends.diff(dim=1, prepend=torch.zeros_like(n_present))
    slot = torch.arange(count, device=ends.device).repeat(len(ends), 1)
    owner = torch.searchsorted(ends[..., 0], slot, right=True)[..., None]
    return Slots(owner, slot[..., None] - (ends - counts).gather(1, owner), counts)
