"""MaskL for transformers: after `maskl.hf.register()`, models take `attn_implementation="maskl"`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from maskl._attention import Attention
from maskl._error import Error, unsupported
from maskl._plan_cache import PlanCache
from maskl._trace import Traced, trace_mask
from maskl.flex import _trace_block_mask

__all__ = ["register"]


def register() -> None:
    """Registers the name for attention, and for masks too: without that, padding would be lost."""
    AttentionInterface.register("maskl", _attend)
    AttentionMaskInterface.register("maskl", _create_mask)


class _Mask:
    """What the layers of one forward pass get as their attention_mask. It poses as a 4-D mask, which models pass on."""

    ndim = 4

    def __init__(self, traced: Traced, shape: tuple[int, ...], q_offset: Any = 0, kv_offset: Any = 0) -> None:
        self.traced = traced
        self.shape = shape
        self.offsets = {"q_offset": q_offset, "kv_offset": kv_offset}
        self.plans = PlanCache()


def _create_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: Any = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | _Mask | None = None,
    device: torch.device | str = "cpu",
    **_hints: Any,
) -> _Mask:
    if isinstance(attention_mask, _Mask):
        return attention_mask  # generate() made it ahead of the forward pass
    if attention_mask is not None:
        is_real = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        mask_function = masking_utils.and_masks(mask_function, masking_utils.padding_mask_function(is_real))
    # A static cache advances its offset in place, before the first layer attends.
    offsets = [each.clone() if isinstance(each, torch.Tensor) else each for each in (q_offset, kv_offset)]
    return _Mask(trace_mask(mask_function, torch.device(device)), (batch_size, 1, q_length, kv_length), *offsets)


def _mask_of(given: Any, causal: bool, window: int | None, shape: tuple[int, ...], device: torch.device) -> _Mask:
    """A dense mask is left for the caller to add."""
    if isinstance(given, _Mask):
        return given
    if isinstance(given, BlockMask):
        return _Mask(_trace_block_mask(given, device), shape)
    if given is not None:
        return _Mask(Traced("true", {}), shape)
    if window is None:
        return _Mask(Traced("causal" if causal else "true", {}), shape, "end")
    return _Mask(Traced("window(w)" if causal else "abs(q - kv) < w", {"w": window}), shape, "end")


def _element(name: str, table: Any) -> str:
    """The entry for a pair, in a table that broadcasts to [batch, heads, queries, keys]."""
    if not isinstance(table, torch.Tensor) or table.ndim != 4:
        raise Error(f"{name} must be a tensor with 4 axes")
    indices = ("b", "h", "q - q_offset", "kv - kv_offset")
    return f"{name}[{', '.join([index if size != 1 else '0' for index, size in zip(indices, table.shape)])}]"  # noqa: B905


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    cu_seq_lens_k: torch.Tensor | None = None,
    output_attentions: bool = False,
    **_for_other_layers: Any,
) -> tuple[torch.Tensor, None]:
    if output_attentions:
        raise unsupported('output_attentions=True; use attn_implementation="eager" for that')

    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    mask = _mask_of(attention_mask, causal, sliding_window, (*query.shape[:3], key.shape[2]), query.device)
    keep, score, params = mask.traced.text, "score", dict(mask.traced.params)
    if softcap:
        score = "softcap(score, cap)"
        params["cap"] = float(softcap)
    if position_bias is not None:
        score += f" + {_element('position_bias', position_bias)}"
        params["position_bias"] = position_bias
    if attention_mask is not None and not isinstance(attention_mask, (_Mask, BlockMask)):
        element = _element("attention_mask", attention_mask)
        keep, score = (element, score) if attention_mask.dtype == torch.bool else (keep, f"{score} + {element}")
        params["attention_mask"] = attention_mask
    if cu_seq_lens_q is not None and cu_seq_lens_k is not None:
        if query.shape[0] != 1 or isinstance(attention_mask, BlockMask):
            raise unsupported("cu_seq_lens_q with a BlockMask, or with a batch of more than one row")
        keep += " && segment(q_starts, q - q_offset) == segment(kv_starts, kv - kv_offset)"
        params.update(q_starts=cu_seq_lens_q, kv_starts=cu_seq_lens_k)

    # The layers of a model may be on several devices.
    params, offsets = _on(query.device, params), _on(query.device, mask.offsets)
    sinks = None if s_aux is None else s_aux.float()
    attention = Attention(keep, None if score == "score" else score)
    out = mask.plans.attend(
        attention, (query, key, value), params, scale=scaling, sinks=sinks, dropout=dropout, **offsets
    )
    return out.transpose(1, 2).contiguous(), None


def _on(device: torch.device, values: dict[str, Any]) -> dict[str, Any]:
    return {name: value.to(device) if isinstance(value, torch.Tensor) else value for name, value in values.items()}
