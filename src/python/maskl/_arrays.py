"""What MaskL needs from the library that owns the tensors. This class serves NumPy, and _torch.py has torch's."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from maskl._error import Error


class Arrays:
    def is_concrete(self, q: Any) -> bool:
        """Whether q has memory to compute with now, and nothing is recording the computation."""
        return True

    def stream(self, q: Any) -> int:
        return 0

    def allocate(self, q: Any, size: int) -> Any:
        """`size` bytes on q's device."""
        return np.empty(size, np.uint8)

    def empty_output(self, q: Any, dim: int) -> Any:
        """Like q, in the order of its axes too, with a last axis of `dim`."""
        return np.empty_like(q, shape=(*q.shape[:-1], dim), subok=False)

    def empty_lse(self, q: Any) -> Any:
        return np.empty(q.shape[:-1], np.float32)

    def shaped(self, like: Any, shape: tuple[int, ...]) -> Any:
        """A tensor on the same device of which only the shape matters."""
        return np.broadcast_to(np.float16(0), shape)

    def mark_changed(self, out: Any) -> None:
        """Tells the library that MaskL wrote to a tensor."""

    def guard_gradients(self, result: Any, inputs: tuple[Any, ...], *named: Mapping[str, Any] | None) -> Any:
        """The result, such that asking for its gradient is an error."""
        return result


NUMPY = Arrays()


def arrays_of(q: object) -> Arrays:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(q, torch.Tensor):
        import maskl._torch as with_torch

        return with_torch.TORCH
    if isinstance(q, np.ndarray):
        return NUMPY
    raise Error(f"q must be a torch tensor or a NumPy array, not {type(q).__name__}")


def is_compiling() -> bool:
    """Whether torch.compile or torch.export is reading this code, which then cannot call the native module."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_compiling()


def version_of(value: Any) -> int | None:
    """How often a tensor was changed in place, where torch counts that."""
    return value._version if hasattr(value, "is_inference") and not value.is_inference() else None
