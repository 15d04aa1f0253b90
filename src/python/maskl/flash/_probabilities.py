"""The attention weights that `return_attn_probs` gives, by which flash-attn's tests learn what dropout dropped."""

from typing import Any

import torch

from maskl.flash._call import Expression, attend, places_of_tokens

_KEYS_A_PASS = 128


@torch.no_grad()
def signed_weights(
    text: Expression, q: torch.Tensor, k: torch.Tensor, options: dict[str, Any], lengths: tuple[int, int]
) -> torch.Tensor:
    """[batch, heads, queries, keys], negative where dropped. Both lengths are rounded up to 128, as in flash-attn.

    `options` are those of the call, with its seed. A value that is 1 in one column alone puts its key's weight there.
    """
    rows, columns = [-(-int(length) // _KEYS_A_PASS) * _KEYS_A_PASS for length in lengths]
    positions = _positions(k, options.get("cu_seqlens_kv"))
    parts = []
    for first in range(0, max(columns, 1), _KEYS_A_PASS):
        chosen = positions[:, None, None] == torch.arange(first, first + _KEYS_A_PASS, device=k.device)
        v = chosen.expand(*k.shape[:-1], -1).to(k.dtype).contiguous()
        weights, _ = attend(text, (q, k, v), {**options, "dropout": None, "seed": None}, False)
        kept, _ = attend(text, (q, k, v), dict(options), False)
        parts.append(torch.where(kept == 0, -weights, weights))
    return padded(torch.cat(parts, -1)[..., :columns], options.get("cu_seqlens_q"), rows).transpose(1, 2)


def _positions(k: torch.Tensor, starts: torch.Tensor | None) -> torch.Tensor:
    tokens = torch.arange(k.shape[-3], device=k.device)
    return tokens if starts is None else places_of_tokens(starts, tokens)[1]


def padded(x: torch.Tensor, starts: torch.Tensor | None, rows: int) -> torch.Tensor:
    """[batch, rows, ...] from [batch, length, ...], or with `starts` from packed tokens."""
    result = x.new_zeros(len(x) if starts is None else len(starts) - 1, rows, *x.shape[2 if starts is None else 1 :])
    if starts is None:
        result[:, : x.shape[1]] = x
    else:
        used = int(starts[-1])
        result[places_of_tokens(starts, torch.arange(used, device=x.device))] = x[:used]
    return result
