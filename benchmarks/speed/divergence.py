"""sinkhorn_divergence against each peer's quickest setting that is as accurate."""

import warnings
from functools import partial

import torch

from smooth_ot import sinkhorn_divergence

from . import data, peers
from .measure import record, seconds_of, side_by_side, with_gradient

VALUE_ERROR, GRADIENT_ERROR = 0.01, 0.05
BLURS = {1: (0.01, 0.04), 2: (0.05, 0.15)}  # for each p, shares of the mean distance
# A ladder is left where a step takes this many times longer than the best accurate one so far.
HOPELESS = 1.5


def run(sizes, device, budget, p=1, batches=()):
    """`batches` counts problems of 128 points in 128 dimensions."""
    cells = [(cell, None) for cell in data.grid(sizes)]
    cells += [
        (data.Cell(128, 128, "gaussian", False, bool(k % 2)), it) for k, it in enumerate(batches)
    ]
    for cell, problems in cells:
        x, y = data.clouds(cell._replace(n=cell.n * (problems or 1)), device)
        blur = BLURS[p][cell.wide] * torch.cdist(x[:256], y[:256]).mean().item()
        if problems:
            x, y = x.view(problems, cell.n, -1), y.view(problems, cell.n, -1)
        loss = partial(sinkhorn_divergence, blur=blur, p=p, batched=bool(problems))
        truth = with_gradient(partial(loss, tol=1e-5), x.double(), y.double())()
        steps = {"ours": with_gradient(loss, x, y)}
        steps["ours"]()
        with warnings.catch_warnings(action="ignore"):  # POT warns where its kernel underflows
            steps |= _accurate_steps(peers.ladders(x, y, blur, p), truth, device)
            timings = side_by_side(steps, device, budget)
        sides = {}
        for name, timing in timings.items():
            value, gradient = _errors(timing.result, truth)
            sides[name] = record(timing, value) | {"gradient_error": gradient}
        yield cell._asdict() | {
            "n": cell.n * (problems or 1),
            "problems": problems,
            "blur": blur,
            "sides": sides,
        }


def _accurate_steps(ladders, truth, device):
    best = {}
    # POT is mostly the quickest, and then the others need not climb far.
    listed = [(peer, list(ladder)) for peer, ladder in ladders]
    for peer, ladder in sorted(listed, key=lambda item: item[0] != "POT"):
        if peer != "POT":
            ladder[0]()  # may compile
        for step in ladder:
            seconds, result = seconds_of(step, device)
            value, gradient = _errors(result, truth)
            if abs(value) <= VALUE_ERROR and gradient <= GRADIENT_ERROR:
                best[peer] = min(
                    best.get(peer, (seconds, step)), (seconds, step), key=lambda it: it[0]
                )
                break
            if not result[0].isfinite() or any(seconds > HOPELESS * it[0] for it in best.values()):
                break
    return {peer: step for peer, (_, step) in best.items()}


def _errors(result, truth):
    value, gradient = (part.cpu() for part in result)
    true_value, true_gradient = (part.cpu() for part in truth)
    return float(value / true_value - 1), float(
        (gradient - true_gradient).norm() / true_gradient.norm()
    )
