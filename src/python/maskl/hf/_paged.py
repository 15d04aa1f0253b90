"""Attention in generate_batch, whose tokens are packed and whose cache gives each layer its sequences' keys."""

import functools
from typing import Any

import torch
from transformers import AttentionInterface
from transformers.generation.continuous_batching import ContinuousBatchingManager

from maskl import _compose
from maskl._arrays import QKV
from maskl._error import Error, unsupported
from maskl.hf._layer import Layer
from maskl.hf._models import NAMES
from maskl.hf._plans import Mask, SharedPlans


@functools.cache
def keep_maskl_in_generate_batch() -> None:
    """transformers would refuse it, or change to flash-attn. It has no hook for this, so its method is wrapped."""
    switch = ContinuousBatchingManager.switch_to_cb_friendly_attn

    @functools.wraps(switch)
    def switch_unless_maskl(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        name = model.config._attn_implementation
        if name not in NAMES:
            switch(manager, model, *args, **kwargs)
        elif name == "maskl" and "paged|sdpa" in AttentionInterface():
            model.set_attn_implementation("paged|maskl")
            manager._original_attn_impl = name

    ContinuousBatchingManager.switch_to_cb_friendly_attn = switch_unless_maskl


def update_and_attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    cache: Any = None,
    **keywords: Any,
) -> tuple[torch.Tensor, None]:
    """The function of "paged|maskl", for releases of transformers that leave the cache to the attention function."""
    if cache is None:
        raise Error('"paged|maskl" serves generate_batch alone; use attn_implementation="maskl" for other calls')
    window = cache.sliding_windows[module.layer_idx]  # 1 stands for none
    kind = "full_attention" if window == 1 else "sliding_attention"
    keywords["sliding_window"] = None if window == 1 else window
    for side, name in (("q", "max_seqlen_q"), ("k", "max_seqlen_k")):
        keywords[f"max_length_{side}"] = keywords.pop(name)
    if isinstance(keywords["cu_seq_lens_k"], dict):
        keywords.update({name: keywords[name][kind] for name in ("cu_seq_lens_k", "max_length_k")})
    cached = cache.update(key, value, module.layer_idx, keywords["read_index"], keywords["write_index"])
    key, value = [each.transpose(0, 1)[None] for each in cached]
    return attend_cached(module, (query, key, value), attention_mask, **keywords)


def attend_cached(
    module: Any,
    qkv: QKV,
    attention_mask: Any,
    *,
    read_index: Any,
    write_index: Any,
    cu_seq_lens_q: Any,
    cu_seq_lens_k: Any,
    max_length_q: int,
    max_length_k: int,
    sliding_window: int | None,
    position_ids: torch.Tensor | None = None,
    is_causal: bool | None = None,
    **keywords: Any,
) -> tuple[torch.Tensor, None]:
    if attention_mask is not None:
        raise unsupported(f"generate_batch for {type(module).__name__}, which makes a mask of its own")
    if is_causal is False:
        raise unsupported("is_causal=False in generate_batch, which cuts prompts into chunks")
    kinds = getattr(module.config, "layer_types", None)
    if sliding_window is None and kinds and kinds[module.layer_idx] == "sliding_attention":
        sliding_window = module.config.sliding_window  # its cache is cut to that, even if the layer does not say so
    q, k, v = [each[0].transpose(0, 1) for each in qkv]
    layer = Layer(module, (q, k, v), **keywords)
    sources = (sliding_window, cu_seq_lens_q, cu_seq_lens_k, max_length_q, max_length_k, position_ids)
    # That tensor is the one object that all the layers of a step are given.
    shared = {} if torch.compiler.is_compiling() else vars(cu_seq_lens_q)
    plans: SharedPlans = shared.setdefault("_maskl_plans", SharedPlans())
    return plans.attend(layer, _mask, *sources).contiguous()[None], None


def _mask(layer: Layer, window: Any, q_starts: Any, kv_starts: Any, most_q: int, most_kv: int, positions: Any) -> Mask:
    layout = {"cu_seqlens_q": q_starts, "cu_seqlens_kv": kv_starts, "max_q_len": most_q, "max_kv_len": most_kv}
    mask = Mask("causal" if layer.own_mask is None else "true", {}, {**layout, "q_offset": "end"})
    if window is not None:
        mask.text += " && q - kv < maskl_window"
        mask.params["maskl_window"] = window
    if layer.custom is None:
        return mask
    if not layer.custom.suits_chunks:
        raise unsupported(
            "in generate_batch, which cuts prompts up and mixes them, text that sees later keys, or reads b, a length "
            "or an offset; use generate"
        )

    if window is not None:  # the cache has dropped the keys before the window
        if positions is None:
            raise unsupported(f"set_attention on the sliding layers of {type(layer.module).__name__} in generate_batch")
        first = positions[0, q_starts[:-1].clamp(max=positions.shape[1] - 1)]
        mask.layout.update(q_offset=first, kv_offset=first + q_starts.diff() - kv_starts.diff())
    if layer.custom.mask is not None:
        mask.text = _compose.both(mask.text, layer.custom.mask)
        mask.params.update(layer.custom.params)
    return mask
