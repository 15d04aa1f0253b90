"""What the interfaces of FlashAttention 2 and 3 share: their keywords as text, and their layouts as views."""

from typing import Any, TypeAlias

import torch

from maskl._arrays import QKV
from maskl._attention import Attention, attention_of
from maskl._error import Error
from maskl._torch import HEADS_THIRD, TORCH, with_contiguous_rows

Window: TypeAlias = tuple[int, int]
Expression: TypeAlias = tuple[Attention, dict[str, Any]]

# A plan for this many pairs is still small.
_CHEAP_PAIRS = 2**36


def expression(
    causal: bool,
    window_size: Window,
    softcap: float,
    alibi_slopes: torch.Tensor | None = None,
    leftpad: torch.Tensor | None = None,
    chunk: int = 0,
    descale: torch.Tensor | None = None,
) -> Expression:
    """`descale` is [batch, key heads], and multiplies the scores first."""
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
    if chunk > 0:
        keep.append("chunk(size)" if leftpad is None else "(q - leftpad[b]) // size == (kv - leftpad[b]) // size")
        params["size"] = chunk
    if descale is not None:
        score = "score * descale[b, h // (num_heads // num_kv_heads)]"
        params["descale"] = descale
    if softcap > 0:
        score = f"softcap({score}, cap)"
        params["cap"] = float(softcap)
    if alibi_slopes is not None:
        score += " + alibi(slopes[h])" if alibi_slopes.ndim == 1 else " + alibi(slopes[b, h])"
        params["slopes"] = alibi_slopes
    return attention_of(" && ".join(keep), None if score == "score" else score), params


def attend(
    text: Expression, qkv: QKV, options: dict[str, Any], with_lse: bool, out: torch.Tensor | None = None
) -> tuple[torch.Tensor, Any]:
    """Takes and gives flash-attn's layouts, and like it ignores autocast. It adds to the options."""
    attention, params = text
    q, k, v = qkv
    packed = options.get("cu_seqlens_q") is not None
    key_axes = 4 if options.get("cu_seqlens_kv") is None else 3
    _check_axes("q", q, 3 if packed else 4)
    _check_axes("k", k, key_axes)
    _check_axes("v", v, key_axes)
    q = with_contiguous_rows(q)  # the output is laid out like it
    options.setdefault("q_offset", "end")
    if TORCH.is_direct(q, k, v, out, *params.values(), *options.values()):
        result, lse = attention._attend(HEADS_THIRD, (q, k, v), params, options, with_lse, None, out)
    else:
        q, k, v = [each.transpose(1, 2) if each.ndim == 4 else each for each in (q, k, v)]
        result, lse = attention._attend(TORCH, (q, k, v), params, options, with_lse, None, out)
        result = result if packed else result.transpose(1, 2)
    return result, lse.T if packed and with_lse else lse


def _check_axes(name: str, tensor: torch.Tensor, axes: int) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise Error(f"{name} must be a torch tensor, not {type(tensor).__name__}")
    if tensor.ndim != axes:
        raise Error(f"{name} must have {axes} axes, the last two heads and dim, but its shape is {tuple(tensor.shape)}")


def unpacked(name: str, packed: torch.Tensor, axes: int) -> tuple[torch.Tensor, ...]:
    """A view for each letter of the name."""
    if packed.ndim != axes or packed.shape[-3] != len(name):
        layout = f"[{'batch, length' if axes == 5 else 'tokens'}, {len(name)}, heads, dim]"
        raise Error(f"{name} must be {layout}, but its shape is {tuple(packed.shape)}")
    return packed.unbind(-3)


def varlen_layout(
    qkv: QKV,
    cu_seqlens: tuple[torch.Tensor, torch.Tensor | None],
    max_seqlens: tuple[int, int],
    seqused: tuple[torch.Tensor | None, torch.Tensor | None],
    page_table: torch.Tensor | None = None,
) -> dict[str, Any]:
    """The options of a packed call. Each pair is the queries' and then the keys'."""
    (q_starts, kv_starts), (max_q_len, max_kv_len), (q_lens, kv_lens) = cu_seqlens, max_seqlens, seqused
    # flash-attn's forward never reads max_seqlen_k, so programs get away with one that is too low. Its backward does.
    if max_kv_len is not None and not TORCH.wants_gradients(qkv, None, {}):
        max_kv_len = max(max_kv_len, _CHEAP_PAIRS // max(len(qkv[0]), 1))
    layout = {"cu_seqlens_q": q_starts, "q_lens": q_lens, "kv_lens": kv_lens}
    if page_table is None:
        layout["cu_seqlens_kv"] = kv_starts
    elif kv_lens is None and kv_starts is not None:
        layout["kv_lens"] = kv_starts.diff()
    options = {name: value.contiguous() for name, value in layout.items() if value is not None}
    return {**options, "max_q_len": max_q_len, "max_kv_len": max_kv_len, "page_table": page_table}


def splitting(num_splits: int) -> dict[str, Any]:
    """1 gives what callers want from it, a result that is independent of the rest of the batch. Others only tune."""
    return {"batch_invariant": True} if num_splits == 1 else {}


def places_of_tokens(starts: torch.Tensor, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The sequence of each packed token, and its position there. A token of no sequence is put in the last."""
    sequences = torch.bucketize(tokens, starts[1:-1].contiguous(), right=True)
    return sequences, tokens - starts[sequences]
