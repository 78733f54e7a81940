"""The grid for the problems that suit it, and another estimator for the rest."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..contract import Clouds, Estimate, Request
from . import cropping, survey
from .boxes import TRAINING, Layout, box_work, layout, propose
from .cropping import Estimator
from .points import estimate, joined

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

    def own(rows: list[int]) -> tuple[Clouds, Request]:
        return _select(clouds, request, rows) if len(rows) < len(clouds.x) else (clouds, request)

    on_grid: list[int] = []
    elsewhere: list[int] = []
    solved, parts = [], []
    for row, summary in enumerate(proposal.summary.tolist()):
        chosen, part = summary[survey.CHOSEN], None
        if summary[survey.OVERSIZED]:
            whole = proposal.layout
            part = _oversized(*own([row]), otherwise, whole, row, bool(chosen))
        if part is None:
            (on_grid if chosen else elsewhere).append(row)
        else:
            solved.append(row)
            parts.append(part)
    del proposal
    for rows, estimator in ((on_grid, _forced), (elsewhere, otherwise)):
        if rows:
            solved += rows
            parts.append(estimator(*own(rows)))
    order = _indices(sorted(range(len(solved)), key=solved.__getitem__), clouds.x)
    return joined(parts, order)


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
    cropped = cropping.estimate(clouds, request, core, _forced, partial(auto, otherwise=otherwise))
    return cropped and cropped._replace(value=cropped.value.clamp(gap, most))


def _forced(clouds: Clouds, request: Request) -> Estimate:
    boxes = layout(clouds, request, force=True)
    assert boxes is not None
    return estimate(clouds, request, boxes)


def _select(clouds: Clouds, request: Request, rows: list[int]) -> tuple[Clouds, Request]:
    index = _indices(rows, clouds.x)
    sites = request.sites and (request.sites[0][index], request.sites[1][index])
    selected = replace(request, sigma=request.sigma[index], sites=sites)
    return Clouds(*(part[index] for part in clouds)), selected


def _indices(rows: list[int], like: Tensor) -> Tensor:
    return torch.tensor(rows, device="cpu").to(like.device, non_blocking=True)
