"""Two sets of weights on the same points, less what they have in common."""

from torch import Tensor

from ..._tensors import flat_index, total

# A smaller relative difference of the two weights is rounding.
ROUNDING = 1e-12

Part = tuple[Tensor, Tensor]  # some of the points, numbered through the batch, and their weights


def surpluses(p: Tensor, q: Tensor) -> tuple[Part, Part, Tensor]:
    """Return the part where p exceeds q, the part where q exceeds p, and the mass of either.

    Each part's weights are scaled to sum to 1.
    """
    # Where the weights are equal, a token surplus keeps the critic known for the gradient.
    token = ROUNDING * (p + q)
    gap = (p - q).where((p - q).abs() > token, token)
    distinct = (gap < 0).any(1, keepdim=True)

    def shares(gap: Tensor) -> Part:
        """Problems with fewer such points are padded with weights of zero on their first."""
        index = (gap <= 0).argsort(dim=1, stable=True)[:, : max(1, int(total(gap > 0).max()))]
        weights = gap.gather(1, index).relu_()
        index = flat_index(index.where(weights > 0, index[:, :1]), gap.shape[1])
        weights[:, :1] += ~distinct  # equal clouds still need a valid problem
        return index, weights / total(weights)

    return shares(gap), shares(-gap), total(gap.abs()) / 2 * distinct
