"""The grid for the problems that suit it, and another estimator for the rest."""

from dataclasses import replace
from functools import partial

import torch

from ..common import Clouds, Estimate, Estimator, Request, joined, select
from . import cropping, survey
from .boxes import TRAINING, Layout, box_work, layout, propose
from .points import estimate

# Where the means' gap is this share of the typical distance between x and y, most mass moves far.
# Noise of the second share of the way then changes the value by about 1% at most.
ALIGNED, UNNOTICED_NOISE = 0.6, 1 / 24


def auto(clouds: Clouds, request: Request, otherwise: Estimator) -> Estimate:
    """Estimate each problem by the grid or by `otherwise`, whatever its batch mates take.

    The host reads once, unless the problems differ in that choice or a box is oversized.
    """
    proposal = propose(clouds, request, TRAINING, False)
    if proposal is None or not (proposal.any_chosen or proposal.any_oversized):
        return otherwise(clouds, request)
    if proposal.all_chosen and not proposal.any_oversized:
        return estimate(clouds, request, proposal.layout)

    on_grid: list[int] = []
    elsewhere: list[int] = []
    solved, parts = [], []
    for row, summary in enumerate(proposal.summary.tolist()):
        chosen, part = summary[survey.CHOSEN], None
        if summary[survey.OVERSIZED]:
            whole = proposal.layout
            part = _oversized(*select(clouds, request, [row]), otherwise, whole, row, bool(chosen))
        if part is None:
            (on_grid if chosen else elsewhere).append(row)
        else:
            solved.append(row)
            parts.append(part)
    del proposal
    for rows, estimator in ((on_grid, forced), (elsewhere, otherwise)):
        if rows:
            solved += rows
            parts.append(estimator(*select(clouds, request, rows)))
    return joined(parts, solved)


def _oversized(
    clouds: Clouds, request: Request, otherwise: Estimator, whole: Layout, row: int, fits: bool
) -> Estimate | None:
    """Estimate one problem on smaller boxes than its own, if there is a way."""
    gap, most, sigma = torch.cat([whole.least[row], whole.most[row], request.sigma[0]]).tolist()
    if gap > ALIGNED * most and UNNOTICED_NOISE * gap > 1.1 * sigma:  # so, only once
        wider = replace(request, sigma=torch.full_like(request.sigma, UNNOTICED_NOISE * gap))
        found = auto(clouds, wider, otherwise)
        return found._replace(sigma=None if found.sigma is None else torch.zeros_like(found.sigma))
    rival = box_work(whole.grid.sizes[row].tolist()) if fits else torch.inf
    core = cropping.find_core(clouds.x[0], clouds.y[0], sigma, rival)
    if core is None:
        return None
    cropped = cropping.estimate(clouds, request, core, forced, partial(auto, otherwise=otherwise))
    return cropped and cropped._replace(value=cropped.value.clamp(gap, most))


def forced(clouds: Clouds, request: Request) -> Estimate:
    """Use the grid whatever its work, or raise a ValueError that says what does not fit."""
    boxes = layout(clouds, request, force=True)
    assert boxes is not None
    return estimate(clouds, request, boxes)
