"""FlashAttention-3's interface on MaskL: `from maskl.flash3 import flash_attn_func`.

Layouts and alignment are those of `maskl.flash`. `pack_gqa`, `sm_margin` and `scheduler_metadata` tune that library's
kernels and change no result, so they have nothing to do here.
"""

from functools import reduce
from typing import Any, NamedTuple

import torch

from maskl._arrays import QKV
from maskl._error import Error, unsupported
from maskl._merge import merge
from maskl._torch import TORCH
from maskl.flash._cache import cache_of, rotary_of
from maskl.flash._call import Window, attend, expression, places_of_tokens, splitting, unpacked, varlen_layout

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]

_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)


class _Scores(NamedTuple):
    """The keywords that shape the scores, in the order that the signatures share."""

    softmax_scale: float | None
    causal: bool
    qv: torch.Tensor | None
    q_descale: torch.Tensor | None
    k_descale: torch.Tensor | None
    v_descale: torch.Tensor | None
    window_size: Window
    attention_chunk: int
    softcap: float


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: torch.Tensor | None = None,
    q_descale: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """The output, or with `return_attn_probs` the output and the log-sum-exp. float8 queries give bfloat16.

    `qv` is a second query, whose products with v join the scores. Each descale is float32 [batch, key heads].
    """
    scores = _Scores(softmax_scale, causal, qv, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap)
    options = {"deterministic": deterministic or None, **splitting(num_splits)}
    results = _attend((q, k, v), scores, options, return_attn_probs)
    return results if return_attn_probs else results[0]


def flash_attn_qkvpacked_func(
    qkv: torch.Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [batch, length, 3, heads, dim], or with `num_heads_q` [batch, length, heads + 2 * key heads, dim]."""
    if qkv.ndim == 4 and num_heads_q is not None:
        kv_heads, odd = divmod(qkv.shape[2] - num_heads_q, 2)
        if odd or kv_heads < 1:
            raise Error(f"qkv's {qkv.shape[2]} heads are not num_heads_q={num_heads_q} and as many of k as of v")
        q, k, v = torch.split(qkv, [num_heads_q, kv_heads, kv_heads], 2)
    else:
        q, k, v = unpacked("qkv", qkv, 5)
    scores = _Scores(
        softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap
    )
    return flash_attn_func(q, k, v, *scores, deterministic=deterministic, return_attn_probs=return_attn_probs)


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: torch.Tensor | None = None,
    seqused_k: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: torch.Tensor | None = None,
    q_descale: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Packed [tokens, heads, dim]. A side whose cu_seqlens is None is a batch."""
    scores = _Scores(softmax_scale, causal, qv, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap)
    options = varlen_layout(
        (q, k, v), (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k), (seqused_q, seqused_k)
    )
    options.update(splitting(num_splits), deterministic=deterministic or None)
    results = _attend((q, k, v), scores, options, return_attn_probs)
    return results if return_attn_probs else results[0]


def flash_attn_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    qv: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    cache_seqlens: int | torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    page_table: torch.Tensor | None = None,
    cu_seqlens_q: torch.Tensor | None = None,
    cu_seqlens_k_new: torch.Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: torch.Tensor | None = None,
    q_descale: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: torch.Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """As `maskl.flash`'s, and q or the new tokens may be packed.

    With `return_softmax_lse`: the output, the log-sum-exp, and None twice for the partial results of splits.
    """
    batch = len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1
    cache = cache_of(k_cache, v_cache, batch, cache_seqlens, cache_batch_idx, page_table)
    is_local = causal or max(window_size) >= 0 or attention_chunk > 0
    rotary = rotary_of(rotary_cos, rotary_sin, rotary_interleaved, is_local, rotary_seqlens)
    q = cache.advance(q, k, v, rotary, cu_seqlens_q, cu_seqlens_k_new)

    scores = _Scores(softmax_scale, causal, qv, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap)
    options = {**cache.options, **splitting(num_splits)}
    if cu_seqlens_q is not None:
        options.update(cu_seqlens_q=cu_seqlens_q.contiguous(), max_q_len=max_seqlen_q)
    out, lse = _attend((q, cache.k, cache.v), scores, options, return_softmax_lse, cache_leftpad)
    return (out, lse, None, None) if return_softmax_lse else out


def flash_attn_combine(
    out_partial: torch.Tensor,
    lse_partial: torch.Tensor,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Merges [splits, batch, length, heads, dim] by its log-sum-exps, [splits, batch, length, heads]."""
    nothing = torch.zeros_like(out_partial[0]), torch.full_like(lse_partial[0], -torch.inf)
    merged, lse = reduce(merge, zip(out_partial, lse_partial, strict=True), nothing)
    return merged.to(out_dtype or merged.dtype) if out is None else out.copy_(merged), lse


def get_scheduler_metadata(*_shapes: Any, **_more: Any) -> torch.Tensor:
    """Empty, as each call plans for itself."""
    return torch.empty(0, dtype=torch.int32)


def _attend(
    qkv: QKV, scores: _Scores, options: dict[str, Any], with_lse: bool, leftpad: torch.Tensor | None = None
) -> tuple[torch.Tensor, Any]:
    q, k, v = qkv
    starts = options.get("cu_seqlens_q")
    if q.dtype in _FLOAT8 and (q.dtype != torch.float8_e4m3fn or k.dtype != q.dtype or scores.qv is not None):
        q = q.bfloat16()
    batch = len(q) if starts is None else len(starts) - 1
    of_q, of_scores, of_values = _descales(scores, (batch, k.shape[-2]))
    if q.dtype in _FLOAT8:
        options["q_scale"] = of_q
    elif of_q is not None:
        of_scores = of_q if of_scores is None else of_q * of_scores
    if k.dtype in _FLOAT8:
        options["k_scale"], options["v_scale"], of_scores, of_values = of_scores, of_values, None, None
    if scores.qv is not None:
        q, k, v = _with_second_query((q, k, v), scores.qv, options)

    text = expression(
        scores.causal, scores.window_size, scores.softcap, None, leftpad, scores.attention_chunk, of_scores
    )
    options["scale"] = scores.softmax_scale
    out, lse = attend(text, (q, k, v), options, with_lse)
    if of_values is not None:
        factors = of_values.repeat_interleave(q.shape[-2] // k.shape[-2], 1)[..., None]
        if starts is not None:
            factors = factors[places_of_tokens(starts, torch.arange(len(q), device=q.device))[0]]
        out = (out * (factors[:, None] if starts is None else factors)).to(out.dtype)
    return out, lse


def _descales(scores: _Scores, shape: tuple[int, int]) -> list[torch.Tensor | None]:
    found = []
    for name in ("q_descale", "k_descale", "v_descale"):
        descale = getattr(scores, name)
        if descale is not None:
            if scores.qv is not None:
                raise unsupported(f"{name} together with qv")
            if descale.shape != shape or descale.dtype != torch.float32:
                raise Error(f"{name} must be float32 {list(shape)}, but is {descale.dtype} {list(descale.shape)}")
        found.append(descale)
    return found


def _with_second_query(qkv: QKV, qv: torch.Tensor, options: dict[str, Any]) -> QKV:
    """qv . v + q . k is one product of longer rows, which is how a latent cache (MLA) holds them anyway."""
    q, k, v = qkv
    if qv.shape != (*q.shape[:-1], v.shape[-1]):
        raise Error(f"qv must be shaped like q with v's dim, but its shape is {tuple(qv.shape)}")
    q = torch.cat([qv, q], -1)
    if TORCH.is_direct(k, v) and _follows(k, v):
        return q, v.as_strided((*v.shape[:-1], q.shape[-1]), v.stride()), v
    table = options.get("page_table")
    if table is not None and table.numel() < len(k):  # copy only the pages in use
        pages = table.clamp(0, len(k) - 1)
        renumbered = torch.arange(table.numel(), dtype=table.dtype, device=table.device).view(table.shape)
        options["page_table"] = renumbered.where(pages == table, -1)
        k, v = k[pages.flatten()], v[pages.flatten()]
    joined = torch.cat([v, k], -1)
    return q, joined, joined[..., : v.shape[-1]]


def _follows(k: torch.Tensor, v: torch.Tensor) -> bool:
    """Whether each row of k starts where that row of v ends."""
    same_rows = k.shape[:-1] == v.shape[:-1] and k.stride() == v.stride() and k.stride(-1) == 1 and k.dtype == v.dtype
    same_storage = k.untyped_storage().data_ptr() == v.untyped_storage().data_ptr()
    return same_rows and same_storage and k.storage_offset() == v.storage_offset() + v.shape[-1]
