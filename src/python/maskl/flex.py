"""FlexAttention's interface on MaskL: `from maskl.flex import create_block_mask, flex_attention`.

Each call traces its mask_mod and score_mod, so they see what their closures hold at that time. Nothing here needs
torch.compile, and all of it works inside it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, and_masks, create_mask, noop_mask, or_masks
from torch.nn.attention.flex_attention import BlockMask as TorchBlockMask

from maskl import _block_mask
from maskl._attention import Attention
from maskl._error import Error, unsupported
from maskl._plan_cache import PlanCache
from maskl._torch import TORCH
from maskl._trace import Traced, default_device, trace_mask, trace_score
from maskl._types import BlockSize

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "and_masks",
    "create_block_mask",
    "create_mask",
    "flex_attention",
    "noop_mask",
    "or_masks",
]

_Mod = Callable[..., Any]


def _mask_mod_of_a_slice(b: Any, h: Any, q: Any, kv: Any) -> Any:
    raise Error("a sliced BlockMask has no mask_mod; set one that adds the slice's offset to the original mask_mod")


class BlockMask:
    """A mask_mod with its lengths, and the plans that calls share.

    Block lists are made only when asked for: `to_torch` gives them, and its attributes can be read here too.
    """

    def __init__(
        self, mask_mod: _Mod, shape: tuple[int, int, int, int], block_size: tuple[int, int], device: torch.device
    ) -> None:
        self.mask_mod = mask_mod
        self.seq_lengths = (shape[2], shape[3])
        self.BLOCK_SIZE = block_size
        self._created = (mask_mod, shape)
        self._device = device
        self._slices: tuple[Any, ...] = ()
        self._lists: TorchBlockMask | None = None
        self._plans = PlanCache()

    @staticmethod
    def from_kv_blocks(*args: Any, **kwargs: Any) -> TorchBlockMask:
        """torch's own BlockMask, which `flex_attention` takes too."""
        made: TorchBlockMask = TorchBlockMask.from_kv_blocks(*args, **kwargs)
        return made

    @property
    def shape(self) -> tuple[int, ...]:
        outer = self._block_lists().kv_indices.shape[:-2] if self._slices else self._created[1][:2]
        return (*outer, *self.seq_lengths)

    def __getitem__(self, index: Any) -> BlockMask:
        """Selects sequences, heads and query blocks. As in torch, set the result's mask_mod and seq_lengths."""
        sliced = self.to(self._device)
        sliced.mask_mod = _mask_mod_of_a_slice
        sliced._slices = (*self._slices, index)
        return sliced

    def to(self, device: torch.device | str) -> BlockMask:
        """As in torch, the tensors that the mask_mod captures stay where they are."""
        moved = BlockMask(*self._created, self.BLOCK_SIZE, torch.device(device))
        moved.mask_mod, moved.seq_lengths, moved._slices = self.mask_mod, self.seq_lengths, self._slices
        return moved

    def _adjust(self, new_q_len: int, new_kv_len: int) -> BlockMask:
        """Crops to the upper left corner. torch's error messages advise this, so callers use it."""
        batch, heads = self.shape[:2]
        return BlockMask(self.mask_mod, (batch, heads, new_q_len, new_kv_len), self.BLOCK_SIZE, self._device)

    def to_torch(self) -> TorchBlockMask:
        """A BlockMask for torch's own kernels, from MaskL's generator."""
        lists = self._block_lists()
        tensors = {name: getattr(lists, name) for name in vars(lists) if name.endswith(("_num_blocks", "_indices"))}
        return TorchBlockMask(self.seq_lengths, **tensors, BLOCK_SIZE=self.BLOCK_SIZE, mask_mod=self.mask_mod)

    def _block_lists(self) -> TorchBlockMask:
        if self._lists is None:
            lists = _generate(*self._created, self.BLOCK_SIZE, self._device)
            for index in self._slices:
                lists = lists[index]
            self._lists = lists
        return self._lists

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not (hasattr(TorchBlockMask, name) or name in TorchBlockMask.__annotations__):
            raise AttributeError(f"'BlockMask' object has no attribute {name!r}")
        return getattr(self.to_torch(), name)

    def __str__(self) -> str:
        return str(self.to_torch())

    def __repr__(self) -> str:
        return f"maskl.flex.BlockMask(shape={self.shape}, BLOCK_SIZE={self.BLOCK_SIZE})"

    def _repr_png_(self) -> bytes | None:
        mask_mod, (_, _, q_len, kv_len) = self._created
        size = _block_mask.picture_block_size(q_len, kv_len)
        return None if self._slices else _blocks(mask_mod, (1, 1, q_len, kv_len), size, self._device)._repr_png_()


def _blocks(
    mask_mod: _Mod, shape: tuple[int, int, int, int], block_size: tuple[int, int], device: torch.device
) -> _block_mask.BlockMask:
    text, params = trace_mask(mask_mod, device)
    q, k = (TORCH.shaped(torch.empty(0, device=device), (*shape[:2], length, 64)) for length in shape[2:])
    params = {name: value.to(device) if isinstance(value, torch.Tensor) else value for name, value in params.items()}
    return Attention(text, None).block_mask(q, k, params=params, block_size=block_size)


def _generate(
    mask_mod: _Mod, shape: tuple[int, int, int, int], block_size: tuple[int, int], device: torch.device
) -> TorchBlockMask:
    kinds = torch.from_numpy(_blocks(mask_mod, shape, block_size, device).blocks).to(device)
    # torch's kernels read a full block whole, so one that hangs over an edge has to count as partial.
    kinds[:, :, shape[2] // block_size[0] :].clamp_(max=_block_mask.BlockMask.PARTIAL)
    kinds[:, :, :, shape[3] // block_size[1] :].clamp_(max=_block_mask.BlockMask.PARTIAL)
    lists = []
    for kind in (_block_mask.BlockMask.PARTIAL, _block_mask.BlockMask.FULL):
        chosen = (kinds == kind).to(torch.int8)
        for each in (chosen.sum(-1), chosen.argsort(dim=-1, descending=True, stable=True)):
            lists.append(each.int().expand(*shape[:2], *each.shape[2:]).contiguous())
    return BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=block_size, mask_mod=mask_mod, seq_lengths=shape[2:])


def create_block_mask(
    mask_mod: _Mod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | int | None = None,
    BLOCK_SIZE: BlockSize = 128,
    _compile: bool = False,
) -> BlockMask:
    """As torch's, but no pair is evaluated yet, and the generator is compiled whatever `_compile` says."""
    place = default_device() if device is None else torch.device(device)
    trace_mask(mask_mod, place)  # what cannot be traced should fail here, not at the first call
    return BlockMask(mask_mod, (B or 1, H or 1, Q_LEN, KV_LEN), _block_mask.rows_and_columns(BLOCK_SIZE), place)


def _listed(counts: torch.Tensor, indices: torch.Tensor, columns: int) -> torch.Tensor:
    """bool [batch, heads, rows, columns]: which blocks the lists name."""
    in_use = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    table = indices.new_zeros((*counts.shape, columns + 1), dtype=torch.bool)
    table.scatter_(-1, torch.where(in_use, indices, columns).long().clamp(max=columns), True)
    return table[(None,) * (4 - table.ndim)][..., :columns]


def _trace_block_mask(block_mask: BlockMask | TorchBlockMask, device: torch.device) -> Traced:
    text, params = trace_mask(block_mask.mask_mod, device)
    if isinstance(block_mask, BlockMask):
        return Traced(text, params)
    # torch's lists may have been written by hand, and then they say more than the mask_mod does.
    rows, columns = block_mask.BLOCK_SIZE
    count = -(-block_mask.seq_lengths[1] // columns)
    params["partial"] = _listed(block_mask.kv_num_blocks, block_mask.kv_indices, count)
    batch, heads = params["partial"].shape[:2]
    block = f"[{'b' if batch > 1 else 0}, {'h' if heads > 1 else 0}, q // {rows}, kv // {columns}]"
    text += f" && partial{block}"
    if block_mask.full_kv_num_blocks is not None and block_mask.full_kv_indices is not None:
        params["full"] = _listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, count)
        text += f" || full{block}"
    return Traced(text, params)


def flex_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: _Mod | None = None,
    block_mask: BlockMask | TorchBlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """As torch's: the output, or the output with the log-sum-exp or an AuxOutput."""
    if kernel_options:
        raise unsupported("kernel_options, which tune torch's kernels; leave them out")
    if return_aux is not None and return_aux.max_scores:
        raise unsupported("AuxRequest(max_scores=True)")
    if return_aux is not None and return_lse:
        raise Error("give return_lse or return_aux, not both")
    if query.ndim != 4 or key.ndim != 4 or value.ndim != 4:
        raise Error("query, key and value must be [batch, heads, length, dim]")
    if query.shape[1] != key.shape[1] and not enable_gqa:
        raise Error(f"query has {query.shape[1]} heads and key has {key.shape[1]}; pass enable_gqa=True")
    if key.shape[0] == 1 and value.shape[0] == 1:
        key, value = key.expand(query.shape[0], -1, -1, -1), value.expand(query.shape[0], -1, -1, -1)

    mask = score = Traced("", {})
    if block_mask is not None:
        made_for, given = tuple(block_mask.seq_lengths), (query.shape[2], key.shape[2])
        if made_for != given:
            raise Error(f"block_mask has seq_lengths {made_for}, but the query and key lengths are {given}")
        mask = _trace_block_mask(block_mask, query.device)
    if score_mod is not None:
        score = trace_score(score_mod, query.device)

    wants_lse = return_lse or (return_aux is not None and return_aux.lse)
    plans = block_mask._plans if isinstance(block_mask, BlockMask) else PlanCache()
    attention, params = Attention(mask.text, score.text), {**mask.params, **score.params}
    result = plans.attend(attention, (query, key, value), params, scale=scale, q_offset=0, return_lse=wants_lse)
    if return_aux is None:
        return result
    return (result[0], AuxOutput(lse=result[1])) if wants_lse else (result, AuxOutput())
