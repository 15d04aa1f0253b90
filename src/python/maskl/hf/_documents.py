"""Keeps documents apart that were packed into one row."""

import torch
from transformers.utils import is_tracing

from maskl.hf._layer import COLUMN, ROW
from maskl.hf._plans import Mask


def part_by_offsets(mask: Mask, q_starts: torch.Tensor, kv_starts: torch.Tensor) -> None:
    """The offsets count through the whole batch, row after row."""
    mask.text += f" && segment(maskl_q_starts, b * q_len + {ROW}) == segment(maskl_kv_starts, b * kv_len + {COLUMN})"
    mask.params.update(maskl_q_starts=q_starts, maskl_kv_starts=kv_starts)


def part_by_positions(mask: Mask, positions: torch.Tensor, is_real: torch.Tensor | None) -> None:
    """As for flash_attention_2, a document starts wherever a row's lowest position comes again.

    Both tensors have an entry for each query. Cached keys belong to the first document.
    """
    if is_real is None:
        is_real = torch.ones_like(positions, dtype=torch.bool)
    lowest = torch.where(is_real, positions, positions.max()).amin(-1, keepdim=True)
    starts = is_real & (positions == lowest) & (is_real.cumsum(-1) > 1)
    if is_tracing(starts) or starts.any():
        row = "b" if starts.shape[0] > 1 else "0"
        mask.text += f" && maskl_document[{row}, {ROW}] == maskl_document[{row}, clamp(kv - q_offset, 0, q_len - 1)]"
        mask.params["maskl_document"] = starts.cumsum(-1, dtype=torch.int32)
