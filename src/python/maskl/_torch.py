"""torch's streams, allocator, generator and modes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.autograd import forward_ad

from maskl._arrays import QKV, SEEDS, Arrays, reads_a_cache
from maskl._error import as_mapping

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_AUTOCAST = (torch.float32, torch.bfloat16, torch.float16)


class _TorchArrays(Arrays):
    def is_concrete(self, q: torch.Tensor) -> bool:
        return not (
            torch.compiler.is_compiling()
            or type(q) not in _PLAIN
            or q.is_meta
            or torch._C._len_torch_dispatch_stack()
            or torch._C._is_tracing()
        )

    def stream(self, q: torch.Tensor) -> int:
        # torch.cuda.current_stream takes several microseconds.
        return torch._C._cuda_getCurrentRawStream(q.get_device()) if q.is_cuda else 0

    def allocate(self, q: torch.Tensor, size: int) -> torch.Tensor:
        return q.new_empty(size, dtype=torch.uint8)

    def empty_output(self, q: torch.Tensor, dim: int) -> torch.Tensor:
        if q.shape[-1] == dim:
            return torch.empty_like(q)
        outer = list(range(q.ndim - 1))
        if q.ndim == 4 and q.stride(2) > q.stride(1):
            outer = [0, 2, 1]
        return torch.empty_permuted((*q.shape[:-1], dim), [*outer, q.ndim - 1], dtype=q.dtype, device=q.device)

    def empty_lse(self, q: torch.Tensor) -> torch.Tensor:
        return q.new_empty(q.shape[:-1], dtype=torch.float32)

    def shaped(self, like: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        return like.new_empty(shape[-1], dtype=torch.float16).expand(shape)

    def mark_changed(self, out: Any) -> None:
        if isinstance(out, torch.Tensor):
            torch.autograd.graph.increment_version(out)

    def new_seed(self, q: torch.Tensor) -> torch.Tensor:
        # Drawn on the device, so that each replay of a CUDA graph draws another, and checkpointing the same one.
        return torch.randint(SEEDS, (), device=q.device)

    def autocast(self, qkv: QKV, options: Mapping[str, Any]) -> QKV:
        """As torch's own attention functions do, but a whole cache is never copied."""
        device = "cuda" if qkv[0].is_cuda else "cpu"
        if not torch.is_autocast_enabled(device) or reads_a_cache(qkv, options):
            return qkv
        dtype = torch.get_autocast_dtype(device)
        q, k, v = [
            each.to(dtype) if isinstance(each, torch.Tensor) and each.dtype in _AUTOCAST else each for each in qkv
        ]
        return q, k, v

    def wants_gradients(self, qkv: QKV, params: Mapping[str, Any] | None, options: Mapping[str, Any]) -> bool:
        if forward_ad._current_level >= 0:
            return True  # so that autograd refuses a tangent, which would otherwise be dropped
        if not torch.is_grad_enabled():
            return False
        named = () if params is None else as_mapping("params", params).values()
        for each in (*qkv, *named, *options.values()):  # noqa: SIM110 (a generator would double the time)
            if isinstance(each, torch.Tensor) and each.requires_grad:
                return True
        return False


TORCH = _TorchArrays()


def with_contiguous_rows(tensor: torch.Tensor) -> torch.Tensor:
    """The GPU kernels need a contiguous last axis, where the libraries that the adapters stand in for would copy."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
