"""torch's streams, allocator and autograd."""

from collections.abc import Mapping
from typing import Any

import torch

from maskl import _op
from maskl._arrays import Arrays

_PLAIN = (torch.Tensor, torch.nn.Parameter)


class _ForwardOnly(torch.autograd.Function):
    """Ties a result to its inputs, so that backward fails rather than leaving them without gradients."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.inputs = [(each.shape, each.dtype) for each in inputs]
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        missing = _op.backward(gradient)
        return None, *[missing.to(dtype).expand(shape) for shape, dtype in ctx.inputs]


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

    def guard_gradients(self, result: Any, inputs: tuple[Any, ...], *named: Mapping[str, Any] | None) -> Any:
        if not torch.is_grad_enabled():
            return result
        for values in named:
            if values:
                inputs += tuple(values.values())
        wanting: list[torch.Tensor] = []
        for each in inputs:
            # torch.compile refuses a Function that is given one tensor twice.
            if isinstance(each, torch.Tensor) and each.requires_grad and not any(each is seen for seen in wanting):
                wanting.append(each)
        return _ForwardOnly.apply(result, *wanting) if wanting else result  # type: ignore[no-untyped-call]


TORCH = _TorchArrays()


def with_contiguous_rows(tensor: torch.Tensor) -> torch.Tensor:
    """The GPU kernels need a contiguous last axis, where the libraries that the adapters stand in for would copy."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
