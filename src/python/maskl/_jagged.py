"""Jagged nested tensors, which are packed tensors with their cu_seqlens."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from maskl._arrays import QKV
from maskl._error import Error, unsupported
from maskl._program import Source


def attend(
    attend_plain: Callable[..., tuple[Any, Any]],
    source: Source,
    qkv: QKV,
    params: Mapping[str, Any],
    options: Mapping[str, Any],
) -> tuple[Any, Any]:
    for name, value in (*params.items(), *options.items()):
        if isinstance(value, torch.Tensor) and value.is_nested:
            raise unsupported(f"a nested tensor as {name}; pass its values(), indexed from q_start or kv_start")
    q, k, v = qkv
    if k.is_nested != v.is_nested:
        raise Error("k and v must both be nested tensors, or neither")
    packed = _packed("q", q), _packed("k", k), _packed("v", v)
    if k.is_nested and k.shape[2] != v.shape[2]:
        raise Error("jagged k and v must share one tensor of offsets")
    layout = _layout("q", q) if q.is_nested else {}
    if k.is_nested:
        is_self_attention = q.is_nested and q.offsets() is k.offsets()
        layout.update(_layout("kv", k, layout["cu_seqlens_q"] if is_self_attention else None))
    for name in layout:
        if options.get(name) is not None:
            raise Error(f"a jagged tensor has its own lengths, so {name} cannot be given")
    out, lse = attend_plain(source, packed, params, {**options, **layout})
    return (_like(q, out), None if lse is None else _like(q, lse)) if q.is_nested else (out, lse)


def _packed(name: str, tensor: Any) -> Any:
    if not tensor.is_nested:
        return tensor
    if tensor.layout != torch.jagged or tensor.ndim != 4 or tensor._ragged_idx != 2:
        raise Error(f"a nested {name} must have layout=torch.jagged, and be [batch, heads, ragged length, dim]")
    return tensor.transpose(1, 2).values()


def _layout(side: str, tensor: Any, starts: torch.Tensor | None = None) -> dict[str, Any]:
    lengths = tensor.lengths()
    return {
        f"cu_seqlens_{side}": tensor.offsets().int() if starts is None else starts,
        f"{side}_lens": None if lengths is None else lengths.int(),
        f"max_{side}_len": tensor._maybe_max_seqlen,
    }


def _like(q: Any, values: torch.Tensor) -> torch.Tensor:
    bounds = {"min_seqlen": q._maybe_min_seqlen, "max_seqlen": q._maybe_max_seqlen}
    return torch.nested.nested_tensor_from_jagged(values, q.offsets(), q.lengths(), **bounds).transpose(1, 2)
