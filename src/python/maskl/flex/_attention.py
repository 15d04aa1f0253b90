"""flex_attention, and the checks of its arguments."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeGuard, get_args

import torch
from torch.nn.attention import flex_attention as torch_flex
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest
from torch.nn.attention.flex_attention import BlockMask as TorchBlockMask

from maskl._attention import attention_of
from maskl._error import Error, unsupported
from maskl._torch import TORCH, with_contiguous_rows
from maskl._trace import Traced, trace_score
from maskl.flex._block_mask import BlockMask, is_deferred, trace_block_mask

# These choose how torch's kernels compute, or promise them something about the mask, and never what results.
_TUNING = frozenset(torch_flex.FlexKernelOptions.__annotations__) | {
    *("FLOAT32_PRECISION", "FLYDSL_DQ_ACCUM_FP32", "IS_DIVISIBLE", "NUM_XCCS", "SPLIT_KV"),
    *("num_buffers_warp_spec", "num_consumer_groups"),
}
_BACKENDS = get_args(torch_flex._Backend)
_FEW_PAIRS = 2**24  # the plan of so few is small, and calls that repeat keep it anyway
_NOTHING = Traced("", {})


class _BadValue(Error, ValueError):
    """Where torch raises a ValueError."""


def _check_kernel_options(options: Mapping[str, Any]) -> None:
    for name in options:
        if name.removeprefix("fwd_").removeprefix("bwd_") not in _TUNING:
            raise unsupported(f"the kernel option {name}, which is not known to leave the result as it is")
    if options.get("BACKEND", "AUTO") not in _BACKENDS:
        raise _BadValue(f"Invalid BACKEND value {options['BACKEND']!r}; torch's are {_BACKENDS}")


def _check_fit(mask: TorchBlockMask, wanted: tuple[int, int, int, int]) -> None:
    if not isinstance(mask, TorchBlockMask):
        raise Error(f"block_mask must be a BlockMask, not {type(mask).__name__}")
    made = mask.shape
    batch, heads, q_len, kv_len = made if len(made) == 4 else (1, 1, *made)[-4:]
    # torch's empty mask is one huge block, which serves every length.
    fits = (q_len == wanted[2] and kv_len == wanted[3]) or min(mask.BLOCK_SIZE) == torch_flex._LARGE_SPARSE_BLOCK_SIZE
    if not (fits and (batch == 1 or batch == wanted[0]) and (heads == 1 or heads == wanted[1])):
        raise _BadValue(f"block_mask was created for {made}, but [batch, heads, queries, keys] is {wanted}")


def _keeps_its_plan(block_mask: Any, mask: Traced) -> TypeGuard[BlockMask]:
    """Nothing tells of a write to a captured tensor, so a mask that reads one is planned for each call."""
    return is_deferred(block_mask) and not any(isinstance(each, torch.Tensor) for each in mask.params.values())


def flex_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: TorchBlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """As torch's: attention over [batch, heads, length, dim], under a `score_mod(score, b, h, q_idx, kv_idx)`.

    The result is the output, or the output with the log-sum-exp or an AuxOutput. `kernel_options` change nothing.
    """
    if kernel_options:
        _check_kernel_options(kernel_options)
    if return_aux is not None and return_lse:
        raise _BadValue("Cannot specify both return_lse and return_aux")
    if query.ndim != 4 or key.ndim != 4 or value.ndim != 4:
        raise Error("query, key and value must be 4D tensors of [batch, heads, length, dim]")
    batch, heads, q_len, _ = query.shape
    kv_batch, kv_heads, kv_len, _ = key.shape
    if heads != kv_heads and not enable_gqa:
        raise _BadValue(f"query has {heads} heads and key has {kv_heads}; pass enable_gqa=True")
    if kv_batch != batch and kv_batch == 1 and value.shape[0] == 1:
        key, value = key.expand(batch, -1, -1, -1), value.expand(batch, -1, -1, -1)

    mask = score = _NOTHING
    device = query.device
    if block_mask is not None:
        _check_fit(block_mask, (batch, heads, q_len, kv_len))
        mask = trace_block_mask(block_mask, device)
    if score_mod is not None:
        score = trace_score(score_mod, device)

    attention = attention_of(mask.text, score.text)
    params = {**mask.params, **score.params}
    lse, largest = (return_lse, False) if return_aux is None else (return_aux.lse, return_aux.max_scores)
    qkv = with_contiguous_rows(query), key, value  # the output is laid out like the query
    options: dict[str, Any] = {"scale": scale, "q_offset": 0}
    if not torch.compiler.is_compiling() and q_len * kv_len > _FEW_PAIRS and _keeps_its_plan(block_mask, mask):
        results = block_mask._plans.attend(attention, qkv, params, return_lse=lse, return_max_scores=largest, **options)
    elif lse or largest:
        results = attention(*qkv, params=params, return_lse=lse, return_max_scores=largest, **options)  # type: ignore[call-overload]
    else:
        results = attention._attend(TORCH, TORCH.autocast(qkv, options), params, options)[0]
    if return_aux is None:
        return results
    if not (lse or largest):
        return results, AuxOutput()
    return results[0], AuxOutput(results[1] if lse else None, results[-1] if largest else None)
