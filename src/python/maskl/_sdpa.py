"""torch's scaled_dot_product_attention on MaskL."""

import math
from typing import Any

import torch

from maskl._arrays import QKV
from maskl._attention import Attention, attention_of
from maskl._error import Error, as_mapping, unsupported
from maskl._torch import TORCH, is_exporting, with_contiguous_rows
from maskl._types import Params

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_MOST_BATCH_INDICES = 3  # with h, q and kv, all the axes that a table may have


def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | str | Attention | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    params: Params | None = None,
) -> torch.Tensor:
    """As torch's function. `attn_mask` may also be a mask's text or an `Attention`, whose names `params` binds.

    There `h` is the third axis from the end, `b` counts through the axes before it, and positions start at 0.
    """
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, torch.Tensor) or tensor.ndim < 2:
            raise Error(f"{name} must be a torch tensor of [..., length, dim]")
    options: dict[str, Any] = {"scale": scale, "q_offset": 0}
    if dropout_p and dropout_p != 1:
        options["dropout"] = dropout_p
    qkv = TORCH.autocast((query, key, value), options)
    if qkv[0].dtype not in DTYPES:
        raise unsupported(f"attention in {qkv[0].dtype}; use float32, bfloat16 or float16, or torch's own function")
    outer, qkv = _batched(qkv, enable_gqa)

    if isinstance(attn_mask, (str, Attention)):
        if is_causal:
            raise Error("with text as attn_mask, write `causal` in it instead of passing is_causal")
        attention, bound = attention_of(attn_mask) if isinstance(attn_mask, str) else attn_mask, params
    elif as_mapping("params", params):
        raise Error("params are for an attn_mask that is text or an Attention")
    elif attn_mask is None:
        attention, bound = attention_of("causal" if is_causal else None), None
    elif hasattr(attn_mask, "seq_len_kv"):
        attention, bound, options["q_offset"] = attention_of("causal"), None, _offset_of(attn_mask, qkv)
    else:
        attention, bound = _expression(attn_mask, is_causal, (*outer, query.shape[-2], key.shape[-2]))

    out: torch.Tensor = attention._attend(TORCH, qkv, bound, options)[0]
    if len(outer) != 2:
        out = out.reshape(*outer, *out.shape[2:])
    return out * 0 if dropout_p == 1 else out


def _batched(qkv: QKV, enable_gqa: bool) -> tuple[tuple[int, ...], QKV]:
    """The output's axes before its last two, and q, k and v as [batch, heads, length, dim]."""
    q, k, v = qkv
    if q.ndim == k.ndim == v.ndim == 4:
        of_q, of_k, of_v = q.shape, k.shape, v.shape
        if of_q[0] == of_k[0] == of_v[0] and of_k[1] == of_v[1] and (enable_gqa or of_q[1] == of_k[1]):
            return (of_q[0], of_q[1]), (with_contiguous_rows(q), k, v)

    rank = max(q.ndim, k.ndim, v.ndim)
    q, k, v = [each[(None,) * (max(rank, 4) - each.ndim)] for each in qkv]
    heads, k_heads, v_heads = [each.shape[-3] for each in (q, k, v)]
    try:
        batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])  # type: ignore[no-untyped-call]
        if not enable_gqa:
            (heads,) = torch.broadcast_shapes((heads,), (k_heads,), (v_heads,))  # type: ignore[no-untyped-call]
    except RuntimeError:
        shapes = ", ".join(str(tuple(each.shape)) for each in qkv)
        advice = "" if enable_gqa else "; for fewer key heads than query heads, pass enable_gqa=True"
        raise Error(f"the shapes of query, key and value, {shapes}, do not broadcast{advice}") from None
    if heads and not (k_heads and v_heads and heads % k_heads == heads % v_heads == 0):
        raise Error(f"query's {heads} heads must be a multiple of key's {k_heads} and of value's {v_heads}")
    kv_heads = k_heads if k_heads == v_heads else math.lcm(k_heads, v_heads)

    def flat(tensor: torch.Tensor, count: int) -> torch.Tensor:
        if tensor.shape[-3] not in (1, count):
            tensor = tensor.repeat_interleave(count // tensor.shape[-3], -3)
        return with_contiguous_rows(tensor).expand(*batch, count, -1, -1).flatten(0, -4)

    whole = (*batch, heads)
    return whole[len(whole) + 2 - rank :], (flat(q, heads), flat(k, kv_heads), flat(v, kv_heads))


def _offset_of(bias: Any, qkv: QKV) -> int | str:
    """For a CausalBias of torch.nn.attention.bias, a tensor that holds nothing but its lengths and its corner."""
    lengths = qkv[0].shape[2], qkv[1].shape[2]
    if (bias.seq_len_q, bias.seq_len_kv) != lengths:
        raise Error(f"attn_mask is for lengths {bias.seq_len_q} x {bias.seq_len_kv}, but the call has {lengths}")
    return "end" if bias.variant.name == "LOWER_RIGHT" else 0


def _expression(table: Any, is_causal: bool, shape: tuple[int, ...]) -> tuple[Attention, dict[str, Any]]:
    if not isinstance(table, torch.Tensor) or not (table.dtype == torch.bool or table.is_floating_point()):
        given = getattr(table, "dtype", type(table).__name__)
        raise Error(f"attn_mask must be a bool or a float tensor, a mask's text or an Attention, not {given}")
    sizes = zip(table.shape[::-1], shape[::-1], strict=False)
    if table.ndim > len(shape) or any(size != 1 and size != whole for size, whole in sizes):
        raise Error(f"attn_mask has the shape {tuple(table.shape)}, which does not broadcast to {shape}")
    shape = (1,) * (4 - len(shape)) + shape
    indices, params = _indexed(table[(None,) * (len(shape) - table.ndim)], shape)
    element = f"attn_mask[{', '.join(indices)}]" if indices else "attn_mask"

    keep, score = ["causal"] if is_causal else [], None
    if table.dtype == torch.bool:
        keep.append(element)
    else:
        score = f"score + {element}"
        if "kv" in indices and "q" not in indices:  # padding, whose tiles a plan can skip for little work
            keep.append(f"{element} != -inf")
    return attention_of(" && ".join(keep), score), params


def _indexed(table: torch.Tensor, shape: tuple[int, ...]) -> tuple[list[str], dict[str, Any]]:
    """The indices of a pair's entry, and what they need bound. Axes that broadcast drop out, so plans need not ask."""
    # An expanded tensor has a gradient for each entry, and only torch.compile notices when other strides come.
    trusts_strides = not table.requires_grad and (
        TORCH.is_concrete(table) or (torch.compiler.is_dynamo_compiling() and not is_exporting())
    )
    sizes, strides = table.shape, table.stride()
    varies = [size != 1 and not (trusts_strides and size and not strides[axis]) for axis, size in enumerate(sizes)]
    batch = shape[:-3]
    axes = [axis for axis in range(len(batch)) if varies[axis]]
    table = table[tuple([slice(None) if each else 0 for each in varies])]
    indices, params = [], {}
    if axes and (len(axes) == len(batch) or len(axes) > _MOST_BATCH_INDICES):
        spread = table[tuple([slice(None) if each else None for each in varies[: len(batch)]])]
        table = spread.expand(*batch, *spread.shape[len(batch) :]).flatten(0, len(batch) - 1)
        indices.append("b")
    else:
        for axis in axes:
            indices.append(f"b // step{axis} % size{axis}")
            params.update({f"step{axis}": math.prod(batch[axis + 1 :]), f"size{axis}": batch[axis]})
    indices += [name for name, each in zip(("h", "q", "kv"), varies[-3:], strict=True) if each]
    return indices, {"attn_mask": table, **params}
