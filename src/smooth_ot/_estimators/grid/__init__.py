"""The distance in a few dimensions, as the least flow between the smoothed clouds on a grid."""

from .boxes import MAX_DIM, MEASURING, TRAINING, Layout, Settings, layout
from .choice import auto, forced
from .points import bounds, estimate

__all__ = [
    "MAX_DIM",
    "MEASURING",
    "TRAINING",
    "Layout",
    "Settings",
    "auto",
    "bounds",
    "estimate",
    "forced",
    "layout",
]
