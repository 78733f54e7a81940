"""Sharing a fixed number of Monte Carlo draws, the slots, among a cloud's points."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._compiled import helper, program
from .._compiled.primitives import (
    BLOCK,
    Block,
    Pointer,
    Values,
    block,
    floor,
    gather,
    indices,
    load,
    maximum,
    real,
    running_total,
    store,
    total,
    where,
)
from .._sampling import OFFSET, row_total, search


class Slots(NamedTuple):
    size: int  # of the cloud
    number: int
    owner: Tensor  # (B, number): the point that each slot serves, in increasing order
    ends: Tensor  # (B, size): the slots of the points up to each


def new_slots(weights: Tensor, number: int) -> Slots:
    owner = weights.new_empty((len(weights), number), dtype=torch.int64)
    return Slots(weights.shape[1], number, owner, torch.empty_like(weights))


@helper
def allot(problem: int, weights: Pointer, importance: Pointer, row: int, slots: Slots) -> None:
    """Give each point with weight a slot. Share the rest half evenly, and half by importance."""
    size, present, whole = slots.size, real(0), row_total(importance, row, slots.size)
    for start in range(0, size, BLOCK):
        i = block(problem, size, start)
        present += total(real(load(weights, i) > 0), i)
    by_importance = where(whole > 1e-300, (slots.number - present) / 2, 0.0)
    each, rate = (slots.number - by_importance) / present, by_importance / maximum(whole, 1e-300)
    passed = real(OFFSET)
    for start in range(0, size, BLOCK):
        i = block(problem, size, start)
        shares = where(load(weights, i) > 0, each, 0.0)
        shares += rate * load(importance, block(row, size, start))
        store(slots.ends, i, floor(passed + running_total(shares, i)))
        passed += total(shares, i)
    for start in range(0, slots.number, BLOCK):
        slot = block(problem, slots.number, start)
        owner = search(slots.ends, problem, size, indices(start), start, slot)
        store(slots.owner, slot, owner - problem * size)


@helper
def ranks(problem: int, slots: Slots, start: int, slot: Block) -> tuple[Values, Values]:
    """Return each slot's place among those of its point, and their number."""
    owner, ends = load(slots.owner, slot), slots.ends
    at = problem * slots.size + owner
    first = where(owner > 0, gather(ends, maximum(at - 1, 0), slot), 0.0)
    return indices(start) - first, gather(ends, at, slot) - first


@program
def allot_by_weight(problem: int, weights: Pointer, slots: Slots) -> None:
    allot(problem, weights, weights, problem, slots)
