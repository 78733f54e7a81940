"""The grid for the problems that suit it, and another estimator for the rest."""

from dataclasses import replace
from functools import partial

import torch

from ..common import Clouds, Estimate, Estimator, Request, joined, select
from . import cropping, survey
from .boxes import TRAINING, Layout, box_work, layout, propose
from .points import estimate

# If the gap between the means is this share of the root mean square distance between x and y, most
# mass moves far in one direction.
MIN_GAP_SHARE = 0.6
# Sigma can then be raised to this share of the gap, which changes the value by about 1% at most.
SIGMA_PER_GAP = 1 / 24


def auto(clouds: Clouds, request: Request, fallback: Estimator) -> Estimate:
    """Estimate each problem by the grid or by `fallback`, independently of the rest of the batch.

    The host reads once, unless the problems differ in that choice or a box is oversized.
    """
    proposal = propose(clouds, request, TRAINING, False)
    if proposal is None or not (proposal.any_chosen or proposal.any_oversized):
        return fallback(clouds, request)
    if proposal.all_chosen and not proposal.any_oversized:
        return estimate(clouds, request, proposal.layout)

    on_grid: list[int] = []
    elsewhere: list[int] = []
    solved, parts = [], []
    for row, summary in enumerate(proposal.summary.tolist()):
        chosen, part = summary[survey.CHOSEN], None
        if summary[survey.OVERSIZED]:
            one = select(clouds, request, [row])
            part = _on_smaller_boxes(*one, fallback, proposal.layout, row, bool(chosen))
        if part is None:
            (on_grid if chosen else elsewhere).append(row)
        else:
            solved.append(row)
            parts.append(part)
    del proposal  # frees its float64 copy of the points
    for rows, estimator in ((on_grid, forced), (elsewhere, fallback)):
        if rows:
            solved += rows
            parts.append(estimator(*select(clouds, request, rows)))
    return joined(parts, solved)


def _on_smaller_boxes(
    clouds: Clouds, request: Request, fallback: Estimator, whole: Layout, row: int, fits: bool
) -> Estimate | None:
    """Estimate one problem on smaller boxes than its own, or return None.

    `fits` says whether its whole box, row `row` of `whole`, would be affordable too.
    """
    lengths = whole.mean_gap[row], whole.rms_distance[row], request.sigma[0]
    gap, rms_distance, sigma = torch.cat(lengths).tolist()
    # The factor 1.1 keeps the recursive call from raising sigma again.
    if gap > MIN_GAP_SHARE * rms_distance and SIGMA_PER_GAP * gap > 1.1 * sigma:
        wider = replace(request, sigma=torch.full_like(request.sigma, SIGMA_PER_GAP * gap))
        found = auto(clouds, wider, fallback)
        return found._replace(sigma=None if found.sigma is None else torch.zeros_like(found.sigma))
    uncropped_work = box_work(whole.grid.sizes[row].tolist()) if fits else torch.inf
    core = cropping.find_core(clouds.x[0], clouds.y[0], sigma, uncropped_work)
    if core is None:
        return None
    cropped = cropping.estimate(clouds, request, core, forced, partial(auto, fallback=fallback))
    return cropped and cropped._replace(value=cropped.value.clamp(gap, rms_distance))


def forced(clouds: Clouds, request: Request) -> Estimate:
    """Use the grid whatever its work, or raise a ValueError that says what does not fit."""
    boxes = layout(clouds, request, force=True)
    assert boxes is not None
    return estimate(clouds, request, boxes)
