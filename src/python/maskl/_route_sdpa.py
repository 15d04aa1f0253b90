"""Sends torch's own calls of scaled_dot_product_attention to MaskL."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from maskl._sdpa import DTYPES, scaled_dot_product_attention

_OPERATOR = torch.ops.aten.scaled_dot_product_attention.default
_TORCHS_FUNCTION = torch._C._nn.scaled_dot_product_attention

_lock = threading.Lock()
_entries = 0
_undo = ExitStack()


@contextmanager
def route_sdpa() -> Iterator[None]:
    """Inside, torch.nn.functional.scaled_dot_product_attention runs on MaskL, in every thread.

    So do the modules that call it, such as nn.MultiheadAttention with need_weights=False. torch keeps what MaskL has no
    kernels for: float64, and other devices.
    """
    global _entries
    with _lock:
        if not _entries:
            _install()
        _entries += 1
    try:
        yield
    finally:
        with _lock:
            _entries -= 1
            if not _entries:
                _undo.close()


def _install() -> None:
    # The operator sees every eager call, under whichever name the function was imported.
    library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    for key in ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA"):
        library.impl(_OPERATOR, _kernel, key)  # type: ignore[no-untyped-call]
    _undo.callback(_OPERATOR._dispatch_cache.clear)
    _undo.callback(library._destroy)

    before = torch.nn.functional.scaled_dot_product_attention
    _undo.callback(setattr, torch.nn.functional, "scaled_dot_product_attention", before)
    torch.nn.functional.scaled_dot_product_attention = _function

    # The fast path of nn.MultiheadAttention is one fused operator.
    _undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
    torch.backends.mha.set_fastpath_enabled(False)


def _serves(query: Any) -> bool:
    return isinstance(query, torch.Tensor) and query.dtype in DTYPES and (query.is_cuda or query.is_cpu)


def _kernel(query: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
    # A compiler that looked inside would cache MaskL's operators under the name of torch's.
    is_traced = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) or torch.compiler.is_compiling()
    if is_traced or torch._C._functorch.peek_interpreter_stack() is not None or not _serves(query):
        return _OPERATOR.decompose(query, *arguments, **keywords)
    return scaled_dot_product_attention(query, *arguments, **keywords)


def _function(query: Any, *arguments: Any, **keywords: Any) -> Any:
    """What torch.compile reads and guards on."""
    if torch.compiler.is_dynamo_compiling() and _serves(query):
        return scaled_dot_product_attention(query, *arguments, **keywords)
    return _TORCHS_FUNCTION(query, *arguments, **keywords)
