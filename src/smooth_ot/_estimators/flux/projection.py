"""Projecting a field's directions onto gradients, which removes the flow that turns in circles."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._tensors import matmul, norms

# In sigmas: so small that the two centres of a lone anchor make a linear function.
PUSH = 0.25
# Well above float32's rounding in the normal equations, and too small to move their solution.
# A function that few probes see is damped by a share of the mean diagonal entry as well.
RIDGE, MEAN_SHARE = 1e-3, 0.01
# A squared distance from inner products is off by up to this share of the squared norms. That much
# more on the diagonal keeps the matrix positive. Before the limit, the route turns to differences.
SQUARE_ROUNDING, MAX_SQUARE_ERROR = 2.0**-21, 2e-4


def project(
    probes: Tensor,
    weights: Tensor,
    directions: Tensor,
    anchors: Tensor,
    pull: Tensor,
    distances: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """Fit `directions` (B, P, D) at `probes` by least squares, with `weights` (B, P, 1).

    The fit is a sum of gradient fields. Each anchor has two centres, up and down the flow at its
    first probe, and the softmax of -|z - centre|^2 / 2 gives a function for each centre. `pull` is
    one more field: the gradient of the plan's own critic. That one knows every point, whereas in
    many dimensions the anchors only reach themselves.
    """
    push = directions[:, : anchors.shape[1]]
    centres = torch.cat([anchors.add(push, alpha=PUSH), anchors.sub(push, alpha=PUSH)], 1)
    basis = soft_nearest(distances(probes, centres).square_().mul_(-0.5))
    # At each probe, function k has the gradient basis_k (centre_k - mean).
    means, weighted = matmul(basis, centres), basis * weights

    # 2 (c_k - mean) . (c_l - mean) = |c_k - mean|^2 + |c_l - mean|^2 - |c_k - c_l|^2
    one_sided = matmul(distances(means, centres).square_().mul_(basis).mT, weighted)
    twice_gram = (one_sided + one_sided.mT).addcmul_(
        matmul(basis.mT, weighted), distances(centres, centres).square_(), value=-1
    )
    diagonal = twice_gram.diagonal(dim1=1, dim2=2)
    diagonal.add_(diagonal.add(diagonal.mean(1, keepdim=True), alpha=MEAN_SHARE), alpha=RIDGE)
    rounding = norms(centres).square_().mul_(SQUARE_ROUNDING).clamp_(max=MAX_SQUARE_ERROR)
    diagonal.addcmul_(weighted.sum(1), rounding)

    # Fit both fields with the softmaxes. The multiple of `pull` comes from what is left of them.
    fields = torch.stack([directions, pull], 1)
    along = matmul(fields, centres.mT[:, None]).sub_((fields * means[:, None]).sum(3, keepdim=True))
    products = along.mul_(weighted[:, None]).sum(2)
    halves = _solve(twice_gram, products.mT)
    with_pull = (fields * (weights * pull)[:, None]).sum((2, 3))
    left = with_pull.sub_((products * halves[:, None, :, 1]).sum(2), alpha=2)
    multiple = (left[:, :1] / left[:, 1:]).nan_to_num_(0, 0, 0)[..., None]

    terms = basis * halves[..., :1].addcmul(multiple, halves[..., 1:], value=-1).mT
    half_fit = matmul(terms, centres).addcmul_(terms.sum(2, keepdim=True), means, value=-1)
    return (multiple * pull).add_(half_fit, alpha=2)


def soft_nearest(logits: Tensor) -> Tensor:
    """Return the softmax, without the terms that are too small to count and slow to multiply."""
    return torch.threshold_(logits.softmax(2), 1e-12, 0.0)


def _solve(matrix: Tensor, right: Tensor) -> Tensor:
    """By Cholesky's method, with no wait for the device. A zero matrix gives zero."""
    lower = torch.linalg.cholesky_ex(matrix).L
    halfway = torch.linalg.solve_triangular(lower, right, upper=False)
    solution: Tensor = torch.linalg.solve_triangular(lower.mT, halfway, upper=True)
    return solution.nan_to_num_(0, 0, 0)
