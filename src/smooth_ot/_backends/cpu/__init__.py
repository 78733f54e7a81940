"""Fused reductions for CPUs, compiled by numba."""

from .pairs import NumbaPairs
from .sweeps import serve

__all__ = ["NumbaPairs", "serve"]
