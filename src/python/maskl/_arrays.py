"""What MaskL needs from the library that owns the tensors. This class serves NumPy, and _torch.py has torch's."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import numpy as np

from maskl._error import Error
from maskl._native import Status

QKV: TypeAlias = tuple[Any, Any, Any]
SEEDS = 2**62


class Arrays:
    event: Callable[[str], AbstractContextManager[Any]] = nullcontext
    """Names a stretch of work for the library's profiler."""
    keeps_plans = True
    """Whether a small call that repeats may leave its plan behind, in this library's memory."""
    heads_third = False
    """Whether a batch is [batch, length, heads, dim]."""

    def is_concrete(self, q: Any, *others: Any) -> bool:
        """Whether the values have memory to compute with now, and nothing is recording the computation."""
        return True

    def is_direct(self, q: Any, *others: Any) -> bool:
        """The values are concrete and want no gradients, so the library need not see the call."""
        return True

    def stream(self, q: Any) -> int:
        return 0

    def is_capturing(self, q: Any) -> bool:
        """Whether work on q's device now goes into a CUDA graph."""
        return False

    def keep_for_stream(self, memory: Any) -> None:
        """Keeps the library from reusing the memory while the current stream may still read it."""

    def with_defaults(self, q: Any, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """The options, with what the library's own settings say where they are silent."""
        return options

    def native_call(
        self, qkv: QKV, params: Mapping[str, Any] | None, options: Mapping[str, Any], status: Status
    ) -> tuple[Any, ...]:
        q, k, v = qkv
        return (
            q,
            k,
            v,
            params,
            self.with_defaults(q, options),
            self.stream(q),
            status,
            self.keeps_plans,
            self.heads_third,
        )

    def allocate(self, q: Any, size: int) -> Any:
        """`size` bytes on q's device."""
        return np.empty(size, np.uint8)

    def empty_output(self, q: Any, dim: int) -> Any:
        """Like q, in the order of its axes too, with a last axis of `dim`."""
        return np.empty_like(q, shape=(*q.shape[:-1], dim), subok=False)

    def empty_lse(self, q: Any) -> Any:
        return np.empty(q.shape[:-1], np.float32)

    def new_results(self, qkv: QKV, options: Mapping[str, Any], out: Any, with_lse: bool) -> tuple[Any, Any]:
        """The output, unless it is given, and the log-sum-exp if it is wanted."""
        q, _, v = qkv
        lse = self.empty_lse(q) if with_lse else None
        if out is None:
            if not (q.ndim and getattr(v, "ndim", 0)):
                raise Error("q and v must be tensors of [batch, heads, length, dim], or of [tokens, heads, dim]")
            return self.empty_output(q, v.shape[-1]), lse
        if lse is not None and (options.get("q_lens") is not None or options.get("cu_seqlens_q") is not None):
            lse[...] = -math.inf  # the library leaves unused rows alone, for the sake of `out`
        return out, lse

    def shaped(self, like: Any, shape: tuple[int, ...]) -> Any:
        """A tensor on the same device of which only the shape matters."""
        return np.broadcast_to(np.float16(0), shape)

    def mark_changed(self, out: Any) -> None:
        """Tells the library that MaskL wrote to a tensor."""

    def new_seed(self, q: Any) -> Any:
        """A seed for dropout, from the library's own generator."""
        return int(np.random.randint(SEEDS, dtype=np.int64))

    def autocast(self, qkv: QKV, options: Mapping[str, Any]) -> QKV:
        """q, k and v in the dtype that the library wants attention to run in."""
        return qkv

    def wants_gradients(self, qkv: QKV, params: Mapping[str, Any] | None, options: Mapping[str, Any]) -> bool:
        return False

    def no_gradients(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def next_step(self) -> int | None:
        """The number that autograd will give the next step that this thread records. None during backward."""
        return None

    def step_in_backward(self) -> int | None:
        """The number of the step that autograd is differentiating now, if it is."""
        return None

    def backward_pass(self, then: Callable[[], None] | None = None) -> int | None:
        """The number of the backward pass that is running, which calls `then` when it ends."""
        return None

    def will_run_backward(self, qkv: QKV, params: Mapping[str, Any] | None, options: Mapping[str, Any]) -> bool:
        """Gradients are wanted, and there can be some. Forward alone works on a cache, whatever requires grad."""
        return self.wants_gradients(qkv, params, options) and not reads_a_cache(qkv, options)


def reads_a_cache(qkv: QKV, options: Mapping[str, Any]) -> bool:
    """Whether the keys and values are paged or of 8 bits."""
    return options.get("page_table") is not None or getattr(qkv[1], "itemsize", None) == 1


NUMPY = Arrays()


def version_of(value: Any) -> int | None:
    """How often a tensor was changed in place, where torch counts that."""
    return value._version if hasattr(value, "is_inference") and not value.is_inference() else None
