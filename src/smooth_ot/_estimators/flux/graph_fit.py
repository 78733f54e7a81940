"""Finding a function on a graph from its rises along the edges, by least squares."""

from typing import NamedTuple

from torch import Tensor

from ..._compiled import helper, program
from ..._compiled.primitives import (
    BLOCK,
    block,
    gather,
    indices,
    load,
    maximum,
    read,
    real,
    scatter_add,
    store,
    total,
)
from ..._tensors import take

# The edges of each point. Rises along different paths nearly agree, so a few are enough.
PARTNERS = 16
# Conjugate gradients need about 1 / sqrt(ridge) iterations for each digit, at worst.
MAX_ITERATIONS, RESIDUAL = 300, 1e-4


class Graph(NamedTuple):
    size: int
    partners: Tensor  # (B, size, PARTNERS), numbered through the batch
    rises: Tensor  # likewise: from the partner to the point
    masses: Tensor  # (B, size): a point's edges share half of its mass as their weights
    ridge: Tensor  # (B, 1)


class _Vectors(NamedTuple):
    """Those of conjugate gradients, (B, size)."""

    solution: Tensor
    residual: Tensor
    direction: Tensor
    product: Tensor
    diagonal: Tensor


def fit_rises(graph: Graph, triton: bool) -> Tensor:
    """Minimise sum weight (u_point - u_partner - rise)^2 + ridge sum mass u^2."""
    masses = graph.masses
    vectors = _Vectors(*masses.new_zeros(len(_Vectors._fields), *masses.shape))
    _conjugate_gradients(triton, len(masses), graph.size * PARTNERS, graph, vectors)
    # A point without mass takes no part in the fit, and follows its partners.
    following = take(vectors.solution, graph.partners).add_(graph.rises).mean(2)
    return vectors.solution.where(masses > 0, following.div_(1 + graph.ridge))


@program
def _conjugate_gradients(problem: int, graph: Graph, vectors: _Vectors) -> None:
    """By conjugate gradients from u = 0, with the diagonal as the preconditioner."""
    size, count = graph.size, graph.size * PARTNERS
    for start in range(0, count, BLOCK):
        k = block(problem, count, start)
        point, partner = problem * size + indices(start) // PARTNERS, load(graph.partners, k)
        weight = gather(graph.masses, point, k) / (2 * PARTNERS)
        scatter_add(vectors.residual, point, k, weight * load(graph.rises, k))
        scatter_add(vectors.residual, partner, k, -weight * load(graph.rises, k))
        scatter_add(vectors.diagonal, point, k, weight)
        scatter_add(vectors.diagonal, partner, k, weight)

    square = _next_direction(problem, size, vectors, real(1e300))
    enough, iterations = RESIDUAL * RESIDUAL * square, 0
    while (square > enough) & (iterations < MAX_ITERATIONS):
        step = square / _multiply(problem, graph, vectors)
        for start in range(0, size, BLOCK):
            j = block(problem, size, start)
            moved = load(vectors.solution, j) + step * load(vectors.direction, j)
            store(vectors.solution, j, moved)
            store(vectors.residual, j, load(vectors.residual, j) - step * load(vectors.product, j))
        square = _next_direction(problem, size, vectors, square)
        iterations += 1


@helper
def _next_direction(problem: int, size: int, vectors: _Vectors, earlier: float) -> float:
    """Return the residual's squared norm, which was `earlier` at the last direction."""
    square = real(0)
    for start in range(0, size, BLOCK):
        j = block(problem, size, start)
        residual = load(vectors.residual, j)
        square += total(residual * residual / maximum(load(vectors.diagonal, j), 1e-200), j)
    for start in range(0, size, BLOCK):
        j = block(problem, size, start)
        descent = load(vectors.residual, j) / maximum(load(vectors.diagonal, j), 1e-200)
        store(vectors.direction, j, descent + square / earlier * load(vectors.direction, j))
    return square


@helper
def _multiply(problem: int, graph: Graph, vectors: _Vectors) -> float:
    """Apply the normal equations' matrix to the direction, and return the curvature along it."""
    size, count = graph.size, graph.size * PARTNERS
    ridge, curvature = read(graph.ridge, problem), real(0)
    for start in range(0, size, BLOCK):
        j = block(problem, size, start)
        direction = load(vectors.direction, j)
        product = ridge * load(graph.masses, j) * direction
        store(vectors.product, j, product)
        curvature += total(product * direction, j)
    for start in range(0, count, BLOCK):
        k = block(problem, count, start)
        point, partner = problem * size + indices(start) // PARTNERS, load(graph.partners, k)
        rise = gather(vectors.direction, point, k) - gather(vectors.direction, partner, k)
        flow = gather(graph.masses, point, k) / (2 * PARTNERS) * rise
        scatter_add(vectors.product, point, k, flow)
        scatter_add(vectors.product, partner, k, -flow)
        curvature += total(flow * rise, k)
    return curvature
