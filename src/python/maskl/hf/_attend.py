"""The attention function of attn_implementation="maskl"."""

from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask

from maskl import _compose
from maskl._error import Error, unsupported
from maskl.flex._block_mask import trace_block_mask
from maskl.hf import _documents, _models, _paged
from maskl.hf._layer import COLUMN, ROW, Layer
from maskl.hf._pattern import LazyMask, Pattern, with_values
from maskl.hf._plans import Mask, attend_alone


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    position_bias: torch.Tensor | None = None,
    position_ids: torch.Tensor | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    cu_seq_lens_k: torch.Tensor | None = None,
    indices: torch.Tensor | None = None,
    block_indices: torch.Tensor | None = None,
    **keywords: Any,
) -> tuple[torch.Tensor, None]:
    if "read_index" in keywords:
        keywords.update(position_ids=position_ids, cu_seq_lens_q=cu_seq_lens_q, cu_seq_lens_k=cu_seq_lens_k)
        keywords.update(dropout=dropout, scaling=scaling, is_causal=is_causal, sliding_window=sliding_window)
        keywords.update(position_bias=position_bias, indices=indices, block_indices=block_indices)  # to be refused
        return _paged.attend_cached(module, (query, key, value), attention_mask, **keywords)
    layer = Layer(module, (query, key, value), dropout, scaling, **keywords)
    if position_bias is not None:
        layer.add_bias("position_bias", position_bias)
    if (cu_seq_lens_q is None) != (cu_seq_lens_k is None):
        raise Error("cu_seq_lens_q and cu_seq_lens_k must be given together")
    packing = (position_ids, cu_seq_lens_q, cu_seq_lens_k)

    pattern = attention_mask.pattern if isinstance(attention_mask, LazyMask) else None
    if pattern is not None and pattern.fits(query, key):
        if indices is None and block_indices is None:
            out = pattern.plans.attend(layer, _from_pattern, pattern, *packing)
            return out.transpose(1, 2).contiguous(), None
        mask = _from_pattern(layer, pattern, *packing)
    elif attention_mask is None:
        causal = is_causal
        if causal is None:
            causal = getattr(module, "is_causal", True) and _models.has_reliable_flags(type(module).__module__)
        mask = _from_flags(layer, causal, sliding_window)
        is_self_attention = causal or query.shape[2] == key.shape[2]
        mask = _finished(layer, mask, None, position_ids if is_self_attention else None, *packing[1:])
    else:
        # Such a mask says all there is to say of positions, which may repeat, as in a tree of drafts.
        mask = _finished(layer, _from_given(layer, with_values(attention_mask)), None, None, *packing[1:])

    if indices is not None:
        _select(layer, mask, "indices", indices, 1)
    if block_indices is not None:
        _select(layer, mask, "block_indices", block_indices, _block_size(module))
    return attend_alone(layer, mask).transpose(1, 2).contiguous(), None


def _from_pattern(layer: Layer, pattern: Pattern, positions: Any, q_starts: Any, kv_starts: Any) -> Mask:
    if layer.custom is None:
        mask = pattern.mask()
    else:
        mask = pattern.from_first_token(tuple(layer.custom.params), keeps_causality=layer.own_mask is None)
    if pattern.is_bidirectional and layer.qkv[0].shape[2] != layer.qkv[1].shape[2]:
        positions = None  # cross-attention
    return _finished(layer, mask, pattern, positions, q_starts, kv_starts)


def _from_flags(layer: Layer, causal: bool, window: int | None) -> Mask:
    mask = Mask("causal" if causal and layer.own_mask is None else "true", {}, {"q_offset": "end"})
    if window is not None:
        mask.text += " && abs(q - kv) < maskl_window"
        mask.params["maskl_window"] = window
    return mask


def _from_given(layer: Layer, given: Any) -> Mask:
    """A dense mask or a BlockMask, from the caller or computed by the model."""
    query, key, _ = layer.qkv
    if layer.custom is not None and query.shape[2] != key.shape[2]:
        raise unsupported("set_attention with a dense mask or a BlockMask on cached keys, whose positions are unknown")
    if isinstance(given, BlockMask):
        batch, heads, *lengths = (1,) * (4 - len(given.shape)) + tuple(given.shape)
        pairs = (*query.shape[:3], key.shape[2])
        if batch not in (1, pairs[0]) or heads not in (1, pairs[1]) or tuple(lengths) != pairs[2:]:
            raise Error(f"the BlockMask has the shape {given.shape}, but [batch, heads, queries, keys] is {pairs}")
        text, params = trace_block_mask(given, query.device)
        _compose.check_names(() if layer.custom is None else layer.custom.params, params)
        return Mask("".join(_compose.split(text)), dict(params), {"q_offset": 0})
    if isinstance(given, torch.Tensor) and given.is_floating_point():
        layer.add_bias("attention_mask", given)
        return Mask("true", {}, {"q_offset": 0})
    text = layer.element("attention_mask", given)
    if given.dtype != torch.bool:
        raise Error(f"an attention_mask with 4 axes must hold bools or floats, not {given.dtype}")
    return Mask(text, {"maskl_attention_mask": given}, {"q_offset": 0})


def _finished(layer: Layer, mask: Mask, pattern: Pattern | None, positions: Any, q_starts: Any, kv_starts: Any) -> Mask:
    """Adds the bounds of packed documents, and the user's own mask."""
    batch, _, queries, _ = layer.qkv[0].shape
    if q_starts is not None:
        _documents.part_by_offsets(mask, q_starts, kv_starts)
    elif positions is not None and queries > 1 and tuple(positions.shape) in ((1, queries), (batch, queries)):
        is_real = None
        if pattern is not None and pattern.is_real is not None:
            is_real = pattern.is_real[:, torch.arange(queries, device=pattern.is_real.device) + pattern.q_offset]
            positions = positions.to(is_real.device)
        _documents.part_by_positions(mask, positions, is_real)
    if layer.custom is not None and layer.custom.mask is not None:
        mask.text = _compose.both(mask.text, layer.custom.mask)
        mask.params.update(layer.custom.params)
    return mask


def _select(layer: Layer, mask: Mask, name: str, lists: torch.Tensor, size: int) -> None:
    """Keeps each query to its listed keys, or blocks of keys. Heads that share a list are neighbours."""
    batch, heads, queries, _ = layer.qkv[0].shape
    lists = lists[:, None] if lists.ndim == 3 else lists
    if lists.ndim != 4 or lists.shape[0] != batch or heads % lists.shape[1] or lists.shape[2] != queries:
        raise Error(f"{name} has the shape {tuple(lists.shape)}, but q is {tuple(layer.qkv[0].shape)}")
    head = "0" if lists.shape[1] == 1 else f"h // {heads // lists.shape[1]}"
    offset = mask.layout.get("kv_offset", 0)
    key = "kv" if isinstance(offset, int) and offset == 0 else f"({COLUMN})"
    mask.text += f" && {key if size == 1 else f'{key} // {size}'} in maskl_{name}[b, {head}, {ROW}]"
    mask.params[f"maskl_{name}"] = lists


def _block_size(module: Any) -> int:
    size = getattr(getattr(module, "indexer", None), "block_size", None)
    size = size or getattr(getattr(module, "config", None), "index_block_size", None)
    if not isinstance(size, int):
        raise unsupported(f"block_indices from {type(module).__name__}, whose config has no index_block_size")
    return size
