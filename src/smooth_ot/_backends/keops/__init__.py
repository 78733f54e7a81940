"""Reductions on KeOps symbolic tensors."""

from .pairs import KeOpsPairs
from .runtime import compiling, load_keops, works_on

__all__ = ["KeOpsPairs", "compiling", "load_keops", "works_on"]
