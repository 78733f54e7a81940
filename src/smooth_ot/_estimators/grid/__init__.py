"""The distance in a few dimensions, as the least flow between the smoothed clouds on a grid.

docs/method.md derives it. A call passes through these modules in turn:

    choice      the grid or another estimator, for each problem (`cropping` handles outliers)
    boxes       the box of cells around each problem's points, measured by `survey`
    points      deposits the weights by `splines`, and turns the critic into gradients
    solver      the least flow, by the iterations in `steps` and the matrices in `basis`

The critic is the function of slope at most 1 that attains the maximum in W1's dual.
"""

from .boxes import MAX_DIM, MEASURING, TRAINING, layout
from .choice import auto, forced
from .points import bounds, estimate

__all__ = ["MAX_DIM", "MEASURING", "TRAINING", "auto", "bounds", "estimate", "forced", "layout"]
