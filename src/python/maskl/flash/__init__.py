"""flash-attn's interface on MaskL: `from maskl.flash import flash_attn_func`.

As there, tensors are [batch, length, heads, dim], and the last query lines up with the last key.
"""

from typing import Any

import torch

from maskl._error import Error, unsupported
from maskl.flash import bert_padding as bert_padding
from maskl.flash import blocksparse as blocksparse
from maskl.flash._cache import cache_of, rotary_of
from maskl.flash._call import attend, expression, splitting, unpacked, varlen_layout
from maskl.flash._probabilities import signed_weights

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

__version__ = "2.8.3"
"""The release of flash-attn whose interface this is. Programs read it to learn which keywords exist."""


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
    """Attention over [batch, length, heads, dim].

    `window_size` is how many keys to keep before and after a query's own, or -1 for all. With `return_attn_probs` the
    result is the output, the log-sum-exp, and with dropout the weights, of which the dropped ones are negative.
    """
    text = expression(causal, window_size, softcap, alibi_slopes)
    options = {"scale": softmax_scale, "dropout": dropout_p, "deterministic": deterministic or None}
    out, lse = attend(text, (q, k, v), options, return_attn_probs)
    if not return_attn_probs:
        return out
    return out, lse, signed_weights(text, q, k, options, (q.shape[1], k.shape[1])) if dropout_p else None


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
    seqused_q: torch.Tensor | None = None,
    seqused_k: torch.Tensor | None = None,
    num_splits: int = 0,
    out: torch.Tensor | None = None,
) -> Any:
    """Packed [tokens, heads, dim]. With `block_table`, k and v are [pages, page size, heads, dim].

    `seqused_q` and `seqused_k` say how many of each sequence's tokens are in use. With the second, paged keys need no
    `cu_seqlens_k`.
    """
    gives_weights = return_attn_probs and dropout_p
    if gives_weights and block_table is not None:
        raise unsupported("return_attn_probs with dropout on a paged cache")
    text, longest = expression(causal, window_size, softcap, alibi_slopes), (max_seqlen_q, max_seqlen_k)
    options = varlen_layout((q, k, v), (cu_seqlens_q, cu_seqlens_k), longest, (seqused_q, seqused_k), block_table)
    options.update(splitting(num_splits), scale=softmax_scale, dropout=dropout_p, deterministic=deterministic or None)
    result, lse = attend(text, (q, k, v), options, return_attn_probs, out)
    if not return_attn_probs:
        return result
    return result, lse, signed_weights(text, q, k, options, longest) if gives_weights else None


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
    """`flash_attn_func` where qkv is [batch, length, 3, heads, dim]."""
    q, k, v = unpacked("qkv", qkv, 5)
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
    """`flash_attn_func` where kv is [batch, length, 2, heads, dim]."""
    k, v = unpacked("kv", kv, 5)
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
    """`flash_attn_varlen_func` where qkv is [tokens, 3, heads, dim]."""
    q, k, v = unpacked("qkv", qkv, 4)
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
    """`flash_attn_varlen_func` where kv is [tokens, 2, heads, dim]."""
    k, v = unpacked("kv", kv, 4)
    rest = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *rest)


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

    The rotary tables turn q and the new k, from position `cache_seqlens` on.
    """
    if block_table is not None and cache_batch_idx is not None:
        raise Error("give block_table or cache_batch_idx, not both")
    cache = cache_of(k_cache, v_cache, len(q), cache_seqlens, cache_batch_idx, block_table)
    if block_table is not None:
        cache.check_room(k)
    q = cache.advance(q, k, v, rotary_of(rotary_cos, rotary_sin, rotary_interleaved, causal or max(window_size) >= 0))
    text = expression(causal, window_size, softcap, alibi_slopes, cache_leftpad)
    options = {"scale": softmax_scale, **cache.options, **splitting(num_splits)}
    out, lse = attend(text, (q, cache.k, cache.v), options, return_softmax_lse)
    return (out, lse) if return_softmax_lse else out
