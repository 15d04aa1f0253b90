"""torch's streams, allocator, generator and modes."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from maskl._arrays import QKV, SEEDS, Arrays, reads_a_cache
from maskl._error import as_mapping

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_SCALARS = frozenset([type(None), bool, int, float, str])
_AUTOCAST = (torch.float32, torch.bfloat16, torch.float16)


def is_exporting() -> bool:
    # torch.compile 2.11 takes torch.compiler.is_exporting() to be always true.
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def _is_recording() -> bool:
    """Whether a compiler, a dispatch mode or a transform of torch.func has to see each operator."""
    return is_compiling() or _len_torch_dispatch_stack() > 0 or _are_functorch_transforms_active() or _is_tracing()


class _TorchArrays(Arrays):
    event = torch._C._profiler._RecordFunctionFast

    def is_concrete(self, q: torch.Tensor, *others: Any) -> bool:
        if _is_recording() or q.is_meta:
            return False
        return all(type(each) in _PLAIN or not isinstance(each, torch.Tensor) for each in (q, *others))

    def is_direct(self, q: torch.Tensor, *others: Any) -> bool:
        # Every eager call asks, so this is one pass that spares most values an isinstance.
        if _is_recording() or type(q) not in _PLAIN or q.is_meta or forward_ad._current_level >= 0:
            return False
        trains = torch.is_grad_enabled()
        for each in others:
            kind = type(each)
            if kind in _PLAIN:
                if trains and each.requires_grad:
                    return False
            elif kind not in _SCALARS and isinstance(each, torch.Tensor):
                return False
        return not (trains and q.requires_grad)

    def stream(self, q: torch.Tensor) -> int:
        # torch.cuda.current_stream takes several microseconds.
        return torch._C._cuda_getCurrentRawStream(q.get_device()) if q.is_cuda else 0

    def is_capturing(self, q: torch.Tensor) -> bool:
        return q.is_cuda and torch.cuda.is_current_stream_capturing()

    def keep_for_stream(self, memory: Any) -> None:
        if isinstance(memory, torch.Tensor) and memory.is_cuda:
            memory.record_stream(torch.cuda.current_stream(memory.device))

    def with_defaults(self, q: torch.Tensor, options: Mapping[str, Any]) -> Mapping[str, Any]:
        if q.is_cuda or options.get("threads") is not None:
            return options
        return {**options, "threads": torch.get_num_threads()}

    def native_call(self, qkv: QKV, params: Any, options: Mapping[str, Any], status: Any) -> tuple[Any, ...]:
        q, k, v = qkv
        if not q.is_cuda:
            return super().native_call(qkv, params, options, status)
        stream = torch._C._cuda_getCurrentRawStream(q.get_device())  # in line, as every call on a GPU comes this way
        return q, k, v, params, options, stream, status, self.keeps_plans, self.heads_third

    def allocate(self, q: torch.Tensor, size: int) -> torch.Tensor:
        return q.new_empty(size, dtype=torch.uint8)

    def empty_output(self, q: torch.Tensor, dim: int) -> torch.Tensor:
        dtype = q.dtype
        if dtype is torch.float8_e4m3fn:
            dtype = torch.bfloat16
        elif q.shape[-1] == dim:
            return torch.empty_like(q)
        outer = list(range(q.ndim - 1))
        if q.ndim == 4 and q.stride(2) > q.stride(1):
            outer = [0, 2, 1]
        return torch.empty_permuted((*q.shape[:-1], dim), [*outer, q.ndim - 1], dtype=dtype, device=q.device)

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
        if not torch._C._is_any_autocast_enabled():
            return qkv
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

    def no_gradients(self) -> torch.no_grad:
        return torch.no_grad()

    def next_step(self) -> int | None:
        return torch._C._autograd._get_sequence_nr() if self.step_in_backward() is None else None

    def step_in_backward(self) -> int | None:
        node = torch._C._current_autograd_node()
        return None if node is None else node._sequence_nr()

    def backward_pass(self, then: Callable[[], None] | None = None) -> int | None:
        if then is not None:
            torch.autograd.Variable._execution_engine.queue_callback(then)
        return torch._C._current_graph_task_id()


class _HeadsThird(_TorchArrays):
    """For direct calls on [batch, length, heads, dim]. Four views would be a third of their time in Python."""

    heads_third = True

    def is_direct(self, q: torch.Tensor, *others: Any) -> bool:
        return True

    def empty_lse(self, q: torch.Tensor) -> torch.Tensor:
        return TORCH.empty_lse(q.transpose(1, 2) if q.ndim == 4 else q)


class _InOperator(_TorchArrays):
    """torch.compile may run an operator in a CUDA graph's own pool, where no memory may stay behind."""

    keeps_plans = False


TORCH = _TorchArrays()
IN_OPERATOR = _InOperator()
HEADS_THIRD = _HeadsThird()


def with_contiguous_rows(tensor: torch.Tensor) -> torch.Tensor:
    """The GPU kernels need a contiguous last axis, where the libraries that the adapters stand in for would copy."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
