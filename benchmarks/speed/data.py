"""The clouds that are timed."""

import itertools
from functools import cache
from typing import NamedTuple

import torch
from sklearn.datasets import load_sample_images

DIMS, KINDS = (2, 3, 64, 784), ("gaussian", "clustered", "photos")
# The rows, columns and colours of a patch.
PATCHES = {
    2: (1, 2, 1),
    3: (1, 1, 3),
    8: (2, 4, 1),
    16: (4, 4, 1),
    64: (8, 8, 1),
    784: (28, 28, 1),
    3072: (32, 32, 3),
}


class Cell(NamedTuple):
    n: int
    d: int
    kind: str
    far: bool
    wide: bool  # whether sigma is ten times the suggested one, or blur four times the small one


def grid(share_of_sizes, dims=DIMS, wide=(False, True)):
    """For each size, take so many cells of each dimension, with the traits mixed."""
    traits = list(itertools.product((False, True), wide))
    order = [(KINDS[index % 3], *traits[index % len(traits)]) for index in range(3 * len(traits))]
    for (n, count), (index, d) in itertools.product(share_of_sizes.items(), enumerate(dims)):
        yield from (
            Cell(n, d, *order[(index * count + step) % len(order)]) for step in range(count)
        )


def clouds(cell, device):
    """Near clouds are two samples of one law."""
    torch.manual_seed(cell.n + cell.d)
    x, y = torch.randn(2, cell.n, cell.d)
    if cell.kind == "photos":
        x, y = _patches(int(cell.far), cell.n, cell.d), _patches(0, cell.n, cell.d)
    elif cell.kind == "clustered":
        own, other = torch.randn(2, 8, cell.d)
        x = (other if cell.far else own)[torch.randint(8, (cell.n,))] + x / 10
        y = own[torch.randint(8, (cell.n,))] + y / 10
    elif cell.far:
        x = x / 2 + 1
    return x.to(device), y.to(device)


@cache
def _photos():
    """scikit-learn's two sample photographs, by danielbuechele and vultilion (CC BY 2.0)."""
    return [torch.tensor(image) / 255 for image in load_sample_images().images]


def _patches(photo, n, d):
    (rows, columns, colours), image = PATCHES[d], _photos()[photo]
    image = image if colours == 3 else image.mean(-1, keepdim=True)
    windows = image.unfold(0, rows, 1).unfold(1, columns, 1)
    return windows[
        torch.randint(len(windows), (n,)), torch.randint(windows.shape[1], (n,))
    ].flatten(1)
