"""flash-attn's interface on MaskL: `from maskl.flash import flash_attn_func`.

As there, tensors are [batch, length, heads, dim], and the last query lines up with the last key.
"""

from typing import Any

import torch

from maskl._attention import Attention
from maskl._error import Error, unsupported
from maskl._torch import with_contiguous_rows

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def _expression(
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: torch.Tensor | None,
    leftpad: torch.Tensor | None = None,
) -> tuple[Attention, dict[str, Any]]:
    left, right = window_size
    keep, score = [], "score"
    params: dict[str, Any] = {}
    if causal:
        keep.append("causal")
    elif right >= 0:
        keep.append("kv - q <= right")
        params["right"] = right
    if left >= 0:
        keep.append("q - kv <= left")
        params["left"] = left
    if leftpad is not None:
        keep.append("kv >= leftpad[b]")
        params["leftpad"] = leftpad
    if softcap > 0:
        score = "softcap(score, cap)"
        params["cap"] = float(softcap)
    if alibi_slopes is not None:
        score += " + alibi(slopes[h])" if alibi_slopes.ndim == 1 else " + alibi(slopes[b, h])"
        params["slopes"] = alibi_slopes
    return Attention(" && ".join(keep), None if score == "score" else score), params


def _heads_first(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.ndim != 4:
        raise Error(f"{name} must have 4 axes, with heads third, but its shape is {tuple(tensor.shape)}")
    return with_contiguous_rows(tensor).transpose(1, 2)


def _unpacked(name: str, packed: torch.Tensor, axes: int) -> tuple[torch.Tensor, ...]:
    """A view for each letter of the name."""
    if packed.ndim != axes or packed.shape[-3] != len(name):
        layout = f"[{'batch, length' if axes == 5 else 'tokens'}, {len(name)}, heads, dim]"
        raise Error(f"{name} must be {layout}, but its shape is {tuple(packed.shape)}")
    return packed.unbind(-3)


def _training(dropout_p: float, deterministic: bool) -> dict[str, Any]:
    return {"dropout": dropout_p, "deterministic": deterministic or None}


def _attend_padded(
    expression: tuple[Attention, dict[str, Any]],
    qkv: tuple[torch.Tensor, ...],
    return_lse: Any,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    attention, params = expression
    q, k, v = _heads_first("q", qkv[0]), _heads_first("k", qkv[1]), _heads_first("v", qkv[2])
    result = attention(q, k, v, params=params, q_offset="end", return_lse=return_lse, **options)
    out, lse = result if return_lse else (result, None)
    return out.transpose(1, 2), lse


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """The output. With `return_attn_probs`: the output, the log-sum-exp, and None for the dropout mask."""
    expression = _expression(causal, window_size, softcap, alibi_slopes)
    out, lse = _attend_padded(
        expression, (q, k, v), return_attn_probs, scale=softmax_scale, **_training(dropout_p, deterministic)
    )
    return (out, lse, None) if return_attn_probs else out


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: torch.Tensor | None = None,
    *,
    seqused_k: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> Any:
    """Packed [tokens, heads, dim]. With `block_table`, k and v are [pages, page size, heads, dim].

    `seqused_k` gives each sequence's number of keys, in which case paged keys need no `cu_seqlens_k`.
    """
    attention, params = _expression(causal, window_size, softcap, alibi_slopes)
    options: dict[str, Any] = {"max_q_len": max_seqlen_q, "max_kv_len": max_seqlen_k, "kv_lens": seqused_k}
    if block_table is None:
        k, v = with_contiguous_rows(k), with_contiguous_rows(v)
        options["cu_seqlens_kv"] = cu_seqlens_k
    else:
        k, v = _heads_first("k", k), _heads_first("v", v)
        options["page_table"] = block_table
        if seqused_k is None and cu_seqlens_k is not None:
            options["kv_lens"] = cu_seqlens_k.diff()
    options.update(params=params, cu_seqlens_q=cu_seqlens_q, q_offset="end", scale=softmax_scale, out=out)
    options.update(_training(dropout_p, deterministic))
    if not return_attn_probs:
        return attention(with_contiguous_rows(q), k, v, **options)
    result, lse = attention(with_contiguous_rows(q), k, v, return_lse=True, **options)
    return result, lse.T, None


def flash_attn_qkvpacked_func(
    qkv: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [batch, length, 3, heads, dim]."""
    q, k, v = _unpacked("qkv", qkv, 5)
    rest = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_func(q, k, v, *rest)


def flash_attn_kvpacked_func(
    q: torch.Tensor,
    kv: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is [batch, length, 2, heads, dim]."""
    k, v = _unpacked("kv", kv, 5)
    rest = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_func(q, k, v, *rest)


def flash_attn_varlen_qkvpacked_func(
    qkv: torch.Tensor,
    cu_seqlens: torch.Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [tokens, 3, heads, dim]."""
    q, k, v = _unpacked("qkv", qkv, 4)
    rest = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *rest)


def flash_attn_varlen_kvpacked_func(
    q: torch.Tensor,
    kv: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is [tokens, 2, heads, dim]."""
    k, v = _unpacked("kv", kv, 4)
    rest = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *rest)


def _append(cache: torch.Tensor, new: torch.Tensor, lengths: torch.Tensor, page_table: torch.Tensor | None) -> None:
    """Writes each sequence's new tokens after its first `lengths`."""
    positions = lengths[:, None].long() + torch.arange(new.shape[1], device=new.device)
    if page_table is None:
        cache[torch.arange(new.shape[0], device=new.device)[:, None], positions] = new
    else:
        cache[page_table.gather(1, positions // cache.shape[1]), positions % cache.shape[1]] = new


def flash_attn_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    cache_seqlens: int | torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: torch.Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the caches at `cache_seqlens`, if they are given, and attends to the caches.

    `num_splits=1` gives what callers want from it: a result that is independent of the rest of the batch.
    """
    if rotary_cos is not None or rotary_sin is not None:
        raise unsupported("rotary_cos and rotary_sin; rotate q and k before the call")
    if num_splits > 1:
        raise unsupported(f"num_splits={num_splits}; 0 chooses the number, and 1 makes it independent of the batch")
    if block_table is not None and cache_batch_idx is not None:
        raise Error("give block_table or cache_batch_idx, not both")
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise Error("appending needs all of k, v and cache_seqlens")

    # A sequence that is chosen by its index is one large page.
    batch = q.shape[0]
    page_table = block_table if cache_batch_idx is None else cache_batch_idx[:, None]
    if page_table is None:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    elif cache_seqlens is None:
        cache_seqlens = page_table.shape[1] * k_cache.shape[1]
    if isinstance(cache_seqlens, int):
        cache_seqlens = torch.full((batch,), cache_seqlens, dtype=torch.int32, device=q.device)
    if k is not None and v is not None and cache_seqlens is not None:
        _append(k_cache, k, cache_seqlens, page_table)
        _append(v_cache, v, cache_seqlens, page_table)
        cache_seqlens = cache_seqlens + k.shape[1]

    expression = _expression(causal, window_size, softcap, alibi_slopes, cache_leftpad)
    options = {"kv_lens": cache_seqlens, "page_table": page_table, "batch_invariant": num_splits == 1}
    out, lse = _attend_padded(expression, (q, k_cache, v_cache), return_softmax_lse, scale=softmax_scale, **options)
    return (out, lse) if return_softmax_lse else out
