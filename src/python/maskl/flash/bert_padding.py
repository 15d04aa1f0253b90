"""flash-attn's helpers that take the padding out of a batch, and put it back."""

import torch

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """The rows of `input` that `indices` lists."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: torch.Tensor, indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Those rows, and `input` itself."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: torch.Tensor, indices: torch.Tensor, first_axis_dim: int) -> torch.Tensor:
    """Zeros with `first_axis_dim` rows, and `values` in the rows that `indices` lists."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def unpad_input(
    hidden_states: torch.Tensor, attention_mask: torch.Tensor, unused_mask: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int, torch.Tensor]:
    """The packed tokens, their indices in the flattened batch, cu_seqlens, the longest length, and seqused.

    Tokens that `unused_mask` marks are packed too, but seqused leaves them out.
    """
    used = attention_mask != 0
    packed = used if unused_mask is None else used | (unused_mask != 0)
    return *_pack(hidden_states, packed, packed.sum(-1)), used.sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: torch.Tensor, attention_mask_in_length: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int]:
    """Each row of the mask lists the lengths of the sequences that its row of tokens holds, and then zeros."""
    lengths = attention_mask_in_length
    packed = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _pack(hidden_states, packed, lengths[lengths != 0])


def pad_input(hidden_states: torch.Tensor, indices: torch.Tensor, batch: int, seqlen: int) -> torch.Tensor:
    """Undoes `unpad_input`, with zeros for the padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).view(batch, seqlen, *hidden_states.shape[1:])


def _pack(
    hidden_states: torch.Tensor, packed: torch.Tensor, lengths: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int]:
    indices = packed.flatten().nonzero()[:, 0]
    from_zero = torch.cat([lengths.new_zeros(1), lengths])
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return tokens, indices, from_zero.cumsum(0, dtype=torch.int32), int(from_zero.max())
