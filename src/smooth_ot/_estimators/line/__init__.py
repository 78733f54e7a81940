"""The distance on a line: the integral of |F − G|, for the smoothed distribution functions."""

from .estimate import line

__all__ = ["line"]
