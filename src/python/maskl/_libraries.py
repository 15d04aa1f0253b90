"""Tells which library a tensor belongs to. torch is imported only by programs that use it."""

import sys

import numpy as np

from maskl._arrays import NUMPY, Arrays
from maskl._error import Error


def arrays_of(q: object) -> Arrays:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(q, torch.Tensor):
        import maskl._routing as routing  # registers the operators too, if torch was imported after maskl

        return routing.TORCH
    if isinstance(q, np.ndarray):
        return NUMPY
    raise Error(f"q must be a torch tensor or a NumPy array, not {type(q).__name__}")


def is_compiling() -> bool:
    """Whether torch.compile or torch.export is reading this code, which then cannot call the native module."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_compiling()
