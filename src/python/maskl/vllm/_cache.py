"""vLLM's cache of keys and values, as MaskL reads it, and the writes to it on a CPU, where vLLM has no operator."""

import torch

_FP8 = torch.float8_e4m3fn


def typed(cache: torch.Tensor) -> torch.Tensor:
    """vLLM holds fp8 as bytes."""
    return cache.view(_FP8) if cache.dtype == torch.uint8 else cache


def dtype_of(kv_cache_dtype: str, activations: torch.dtype) -> torch.dtype:
    return _FP8 if kv_cache_dtype.startswith("fp8") else activations


def write_on_cpu(pages: torch.Tensor, rows: torch.Tensor, slots: torch.Tensor, scale: torch.Tensor) -> None:
    """Puts [tokens, heads, dim] into [pages, heads, page size, dim]. A slot of -1 is padding."""
    is_real = slots >= 0
    rows, slots = rows[: len(slots)][is_real], slots[is_real]
    if pages.dtype == _FP8:
        largest = torch.finfo(_FP8).max
        rows = (rows.float() / scale.reshape(-1, 1)).clamp(-largest, largest).to(_FP8).view(torch.uint8)
        pages = pages.view(torch.uint8)
    pages[slots // pages.shape[2], :, slots % pages.shape[2]] = rows.to(pages.dtype)
