"""Fused reductions for CPUs, compiled by numba."""

from .pairs import NumbaPairs, segment_mean
from .sweeps import serve

__all__ = ["NumbaPairs", "segment_mean", "serve"]
