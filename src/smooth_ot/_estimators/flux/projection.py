"""Projecting a field's directions onto gradients, which removes the flow that turns in circles."""

import torch
from torch import Tensor

from ..._compiled import program
from ..._compiled.primitives import (
    BLOCK,
    Pointer,
    block,
    gather,
    indices,
    load,
    minimum,
    real,
    scatter,
    total,
)
from ..._tensors import matmul, norms
from .probes import ANCHORS, FITTED, REPEATS, Probes
from .wide_plan import WidePlan

CENTRES = 2 * ANCHORS
# In sigmas: so small that the two centres of a lone anchor make a linear function.
PUSH = 0.25
# Well above float32's rounding in the normal equations, and too small to move their solution.
# A function that few probes see is damped by a share of the mean diagonal entry as well.
RIDGE, MEAN_SHARE = 1e-3, 0.01
# A squared distance from inner products is off by up to this share of the squared norms. That much
# more on the diagonal keeps the matrix positive. Before the limit, the route turns to differences.
SQUARE_ROUNDING, MAX_SQUARE_ERROR = 2.0**-22, 1e-4
# A softmax's terms below this are dropped, so that products of two are not subnormal.
NEGLIGIBLE = 1e-12


def project(
    plan: WidePlan, probes: Probes, weights: Tensor, directions: Tensor, pull: Tensor
) -> Tensor:
    """Fit the `directions` (B, FITTED, D) at the first probes by weighted least squares.

    The fit is a sum of gradient fields. Each anchor has two centres, up and down the flow at its
    first probe, and the softmax of -|z - centre|^2 / 2 gives a function for each centre. `pull` is
    one more field: the gradient of the plan's own critic. That one knows every point, whereas in
    many dimensions the anchors only reach themselves.
    """
    push, anchors = directions[:, ::REPEATS], probes.anchors
    centres = torch.cat([anchors.add(push, alpha=PUSH), anchors.sub(push, alpha=PUSH)], 1)
    basis = soft_nearest(plan.squared_distances(probes.places[:, :FITTED], centres).mul_(-0.5))
    # At each probe, function k has the gradient basis_k (centre_k - mean).
    means, weighted = matmul(basis, centres), basis * weights
    factor, failed = torch.linalg.cholesky_ex(_gram(plan, centres, basis, weighted, means))

    # Fit both fields with the softmaxes alone.
    fields = torch.stack([directions, pull], 1)
    along = matmul(fields, centres.mT[:, None]).sub_((fields * means[:, None]).sum(3, keepdim=True))
    products = along.mul_(weighted[:, None]).sum(2)  # (B, 2, centres)
    whitened = torch.linalg.solve_triangular(factor, products.mT, upper=False)
    # The multiple of `pull` comes from what those fits leave: their products with each other.
    left = (fields * (weights * pull)[:, None]).sum((2, 3))
    left -= (whitened * whitened[..., 1:]).sum(1)
    multiple = (left[:, :1] / left[:, 1:]).nan_to_num_(0, 0, 0)[..., None]
    rest = whitened[..., :1].addcmul(multiple, whitened[..., 1:], value=-1)
    coefficients = torch.linalg.solve_triangular(factor.mT, rest, upper=True)

    terms = basis.mul_(coefficients.mT)
    fit = matmul(terms, centres).addcmul_(terms.sum(2, keepdim=True), means, value=-1)
    # If rounding has spoilt the matrix after all, nothing is removed, and the value is the bound.
    return directions.where(failed.bool()[:, None, None], fit.addcmul_(multiple, pull))


def soft_nearest(logits: Tensor) -> Tensor:
    """Return the softmax, without the terms that are too small to count and slow to multiply."""
    return torch.threshold_(logits.softmax(2), NEGLIGIBLE, 0.0)


def _gram(
    plan: WidePlan, centres: Tensor, basis: Tensor, weighted: Tensor, means: Tensor
) -> Tensor:
    """Return the weighted products of the functions' gradients, with the ridge.

    They come from distances, which keep their digits far from the origin:
    2 (c_k - mean) . (c_l - mean) = |c_k - mean|^2 + |c_l - mean|^2 - |c_k - c_l|^2.
    """
    one_sided = matmul(plan.squared_distances(means, centres).mul_(basis).mT, weighted)
    overlaps = matmul(basis.mT, weighted).mul_(plan.squared_distances(centres, centres))
    gram = one_sided.lerp(one_sided.mT, 0.5).sub_(overlaps, alpha=0.5).contiguous()
    inputs = weighted.sum(1), norms(centres)
    _add_ridge(plan.problem.backend.triton, len(gram), CENTRES, *inputs, gram)
    return gram


@program
def _add_ridge(problem: int, weights: Pointer, radii: Pointer, gram: Pointer) -> None:
    first, trace = problem * CENTRES * CENTRES, real(0)
    for start in range(0, CENTRES, BLOCK):
        j = block(problem, CENTRES, start)
        trace += total(real(gather(gram, first + indices(start) * (CENTRES + 1), j)), j)
    for start in range(0, CENTRES, BLOCK):
        j, diagonal = block(problem, CENTRES, start), first + indices(start) * (CENTRES + 1)
        entry, radius = real(gather(gram, diagonal, j)), real(load(radii, j))
        rounding = load(weights, j) * minimum(SQUARE_ROUNDING * radius * radius, MAX_SQUARE_ERROR)
        ridge = RIDGE * (entry + MEAN_SHARE * trace / CENTRES) + rounding
        scatter(gram, diagonal, j, entry + ridge)
