"""Fused reductions for GPUs. Importing this imports Triton."""

from .pairs import TritonPairs

__all__ = ["TritonPairs"]
