"""flash-attn's block-sparse interface, whose layout has blocks of 16 queries and 256 keys."""

from typing import Any

import torch

from maskl._attention import attention_of
from maskl._error import Error
from maskl.flash._call import attend, unpacked
from maskl.flash._probabilities import padded, signed_weights

__all__ = ["convert_blockmask", "flash_blocksparse_attn_func"]

_ROWS, _COLUMNS = 16, 256
_LAYOUT = f"layout[q // {_ROWS}, kv // {_COLUMNS}]"
_FLAG_BITS, _FIRST_IN_ROW, _LAST_IN_ROW = 2, 1, 2


def convert_blockmask(blockmask: torch.Tensor, causal: bool) -> torch.Tensor:
    """From [rows, columns] of 0 and 1 to int32 [columns, rows], which lists each column's kept rows and then -1.

    An entry is 4 times the row, plus 1 if the block is the first of its row, and 2 if it is the last. `causal` changes
    nothing here, as the call applies it.
    """
    kept = _checked(blockmask) != 0
    rows = len(kept)
    so_far = kept.cumsum(1)
    entries = torch.arange(rows, device=kept.device)[:, None] << _FLAG_BITS
    entries = entries + _FIRST_IN_ROW * (so_far == 1) + _LAST_IN_ROW * (so_far == so_far[:, -1:])
    unused = rows << _FLAG_BITS
    listed = entries.where(kept, unused).T.sort().values
    return listed.where(listed != unused, -1).int().contiguous()


def _layout_of(converted: torch.Tensor) -> torch.Tensor:
    columns, rows = _checked(converted).shape
    if converted.dtype != torch.int32:
        raise Error(f"with convert_mask=False, blockmask must come from convert_blockmask, but holds {converted.dtype}")
    listed = torch.where(converted < 0, rows, converted >> _FLAG_BITS).T.long()
    return converted.new_zeros((rows + 1, columns), dtype=torch.bool).scatter_(0, listed, True)[:rows]


def _checked(blockmask: torch.Tensor) -> torch.Tensor:
    if blockmask.ndim != 2:
        raise Error(f"blockmask must have 2 axes, but its shape is {tuple(blockmask.shape)}")
    return blockmask


def flash_blocksparse_attn_func(
    qkv: torch.Tensor,
    cu_seqlens: torch.Tensor,
    blockmask: torch.Tensor,
    dropout_p: float,
    max_s: int,
    softmax_scale: float | None = None,
    causal: bool = False,
    return_attn_probs: bool = False,
    convert_mask: bool = True,
) -> Any:
    """qkv is [tokens, 3, heads, dim]. With `return_attn_probs`: the output, the signed weights and the log-sum-exp."""
    layout = _checked(blockmask) != 0 if convert_mask else _layout_of(blockmask)
    if len(layout) * _ROWS < max_s or layout.shape[1] * _COLUMNS < max_s:
        raise Error(f"a layout of {tuple(layout.shape)} blocks, {_ROWS} x {_COLUMNS} each, cannot cover max_s={max_s}")
    q, k, v = unpacked("qkv", qkv, 4)
    text = attention_of(f"causal && {_LAYOUT}" if causal else _LAYOUT), {"layout": layout}
    options: dict[str, Any] = {"scale": softmax_scale, "dropout": dropout_p, "q_offset": 0}
    options.update(cu_seqlens_q=cu_seqlens, cu_seqlens_kv=cu_seqlens, max_q_len=max_s, max_kv_len=max_s)
    out, lse = attend(text, (q, k, v), options, return_attn_probs)
    if not return_attn_probs:
        return out
    length = -(-max_s // _COLUMNS) * _COLUMNS
    return out, signed_weights(text, q, k, options, (length, length)), padded(lse.T, cu_seqlens, length).transpose(1, 2)
