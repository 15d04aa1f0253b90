"""The attention function of attn_implementation="paged|maskl", which generate_batch uses."""

from typing import Any

import torch

from maskl import _compose
from maskl._error import Error, unsupported
from maskl.hf._layer import Layer
from maskl.hf._plans import Mask, SharedPlans


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    cache: Any = None,
    **keywords: Any,
) -> tuple[torch.Tensor, None]:
    if cache is None:
        raise Error('"paged|maskl" serves generate_batch alone; use attn_implementation="maskl" for other calls')
    return _attend(module, query, key, value, attention_mask, cache, **keywords).contiguous()[None], None


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    cache: Any,
    *,
    read_index: Any,
    write_index: Any,
    cu_seq_lens_q: torch.Tensor,
    cu_seq_lens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: Any,
    position_ids: torch.Tensor | None = None,
    **keywords: Any,
) -> torch.Tensor:
    if attention_mask is not None:
        raise unsupported(f"generate_batch for {type(module).__name__}, which makes a mask of its own")
    if keywords.get("is_causal") is False:
        raise unsupported("is_causal=False in generate_batch, which cuts prompts into chunks")
    window = cache.sliding_windows[module.layer_idx]  # 1 stands for none
    if isinstance(cu_seq_lens_k, dict):
        kind = "full_attention" if window == 1 else "sliding_attention"
        cu_seq_lens_k, max_seqlen_k = cu_seq_lens_k[kind], max_seqlen_k[kind]
    key, value = cache.update(key, value, module.layer_idx, read_index, write_index)

    layer = Layer(module, (query[0].transpose(0, 1), key, value), **keywords)
    sources = (window, cu_seq_lens_q, cu_seq_lens_k, max_seqlen_q, max_seqlen_k, position_ids)
    if not hasattr(cache, "_maskl_plans"):
        cache._maskl_plans = SharedPlans()
    out: torch.Tensor = cache._maskl_plans.attend(layer, _mask, *sources)
    return out


def _mask(layer: Layer, window: int, q_starts: Any, kv_starts: Any, most_q: int, most_kv: int, positions: Any) -> Mask:
    layout = {"cu_seqlens_q": q_starts, "cu_seqlens_kv": kv_starts, "max_q_len": most_q, "max_kv_len": most_kv}
    mask = Mask("causal" if layer.own_mask is None else "true", {}, {**layout, "q_offset": "end"})
    if window != 1:
        mask.text += " && q - kv < maskl_window"
        mask.params["maskl_window"] = window
    if layer.custom is None:
        return mask
    if not layer.custom.suits_chunks:
        raise unsupported(
            "in generate_batch, which cuts prompts up and mixes them, text that sees later keys, or reads b, a length "
            "or an offset; use generate"
        )

    if window != 1:  # the cache has dropped the keys before the window
        if positions is None:
            raise unsupported(f"set_attention on the sliding layers of {type(layer.module).__name__} in generate_batch")
        first = positions[0, q_starts[:-1].clamp(max=positions.shape[1] - 1)]
        mask.layout.update(q_offset=first, kv_offset=first + q_starts.diff() - kv_starts.diff())
    if layer.custom.mask is not None:
        mask.text = _compose.both(mask.text, layer.custom.mask)
        mask.params.update(layer.custom.params)
    return mask
