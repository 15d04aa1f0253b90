"""torch's lists of blocks: made by MaskL's generator, and read back as a table of each block's kind."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.attention import flex_attention as torch_flex

from maskl._attention import Attention
from maskl._block_mask import BlockMask as Blocks
from maskl._torch import TORCH
from maskl._trace import Traced

_MOST_COPIED = 2**28  # bytes


def generate(mask: Traced, shape: tuple[int, ...], block_size: tuple[int, int], device: torch.device) -> Blocks:
    q, k = (TORCH.shaped(torch.empty(0, device=device), (*shape[:2], length, 64)) for length in shape[2:])
    params = {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in mask.params.items()}
    return Attention(mask.text, None).block_mask(q, k, params=params, block_size=block_size, q_offset=0)


def _block_kinds(
    text: str, names: str, values: list[torch.Tensor], shape: list[int], block_size: list[int], device: torch.device
) -> torch.Tensor:
    params = dict(zip(names.split(), values, strict=True))
    blocks = generate(Traced(text, params), tuple(shape), (block_size[0], block_size[1]), device).blocks
    return torch.from_numpy(blocks).to(device).expand(*shape[:2], -1, -1).contiguous()


def _fake_block_kinds(text: str, names: str, values: Any, shape: Any, block_size: Any, device: Any) -> torch.Tensor:
    counts = [(length + size - 1) // size for length, size in zip(shape[2:], block_size, strict=True)]
    return torch.empty((*shape[:2], *counts), dtype=torch.uint8, device=device)


# An operator, so that a compiled function can ask for the lists too.
_LIBRARY = torch.library.Library("maskl", "FRAGMENT")  # type: ignore[no-untyped-call]
_LIBRARY.define(  # type: ignore[no-untyped-call]
    "block_kinds(str text, str names, Tensor[] values, SymInt[] shape, int[] block_size, Device device) -> Tensor",
    tags=[torch.Tag.cudagraph_unsafe],
)
torch.library.impl("maskl::block_kinds", "default", _block_kinds, lib=_LIBRARY)
torch.library.register_fake("maskl::block_kinds", _fake_block_kinds, lib=_LIBRARY)


class Creation:
    """A mask as `create_block_mask` saw it. Its lists are made only on request, but are those of that time."""

    def __init__(
        self,
        mask: Traced,
        shape: tuple[int, int, int, int],
        block_size: tuple[int, int],
        device: torch.device,
        separate_full_blocks: bool,
        dq_kv_order: bool | None,
    ) -> None:
        self.shape = shape
        self.block_size = block_size
        self._device = device
        self._separate_full_blocks = separate_full_blocks
        self._dq_kv_order = dq_kv_order
        self._text = mask.text
        self._kinds: torch.Tensor | None = None
        tensors = {name: value for name, value in mask.params.items() if isinstance(value, torch.Tensor)}
        self._params = mask.params
        if not torch.compiler.is_compiling() and sum([each.nbytes for each in tensors.values()]) > _MOST_COPIED:
            self.kinds()
        else:
            self._params = {**mask.params, **{name: each.detach().clone() for name, each in tensors.items()}}

    def kinds(self) -> torch.Tensor:
        if self._kinds is not None:
            return self._kinds
        values = [_as_tensor(each) for each in self._params.values()]
        arguments = (self._text, " ".join(self._params), values, list(self.shape), list(self.block_size), self._device)
        kinds: torch.Tensor = torch.ops.maskl.block_kinds(*arguments)
        if TORCH.is_concrete(kinds):
            self._kinds, self._params = kinds, {}
        return kinds

    def lists(self) -> torch_flex.BlockMask:
        """New ones each time, since the caller may edit them."""
        kinds = self.kinds()
        # torch's kernels read a full block whole, so one that hangs over an edge has to count as partial.
        rows, columns = (torch.arange(count, device=kinds.device) for count in kinds.shape[2:])
        is_whole = (rows < self.shape[2] // self.block_size[0])[:, None] & (
            columns < self.shape[3] // self.block_size[1]
        )
        full = (kinds == Blocks.FULL) & is_whole if self._separate_full_blocks else None
        partial = kinds != Blocks.EMPTY if full is None else (kinds != Blocks.EMPTY) & ~full
        lists = torch_flex._create_sparse_block_from_block_mask((partial, full), None, self.shape[2:], *self.block_size)
        write_order = getattr(torch_flex, "_compute_dq_write_order_from_block_mask", None)
        if self._dq_kv_order is not None and write_order is not None:
            orders = zip(("dq_write_order", "dq_write_order_full"), write_order(lists, self._dq_kv_order), strict=True)
            vars(lists).update(orders, dq_kv_order_spt=self._dq_kv_order)
        return lists


def _as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach()
    return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.int64, device="cpu")


def _listed(counts: torch.Tensor, indices: torch.Tensor, columns: int, kind: int) -> torch.Tensor:
    """A listed block may be no block at all, such as the -1 of a page that is not reserved yet."""
    in_use = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    padded = indices.new_zeros((*in_use.shape[:-1], columns + 2), dtype=torch.uint8)
    padded.scatter_(-1, torch.where(in_use, indices, -1).clamp(-1, columns).long() + 1, kind)
    return padded[(None,) * (4 - padded.ndim)][..., 1:-1]


def kinds_listed(mask: torch_flex.BlockMask, columns: int) -> torch.Tensor:
    """uint8 [batch, heads, rows, columns]: what the lists say of each block."""
    kinds = _listed(mask.kv_num_blocks, mask.kv_indices, columns, Blocks.PARTIAL)
    if mask.full_kv_num_blocks is None or mask.full_kv_indices is None:
        return kinds
    return torch.maximum(kinds, _listed(mask.full_kv_num_blocks, mask.full_kv_indices, columns, Blocks.FULL))


def restricted(mask: Traced, kinds: torch.Tensor, block_size: tuple[int, int]) -> Traced:
    """As in torch's kernels, the mask_mod decides only in the partial blocks."""
    b, h = ("b" if kinds.shape[0] > 1 else "0"), ("h" if kinds.shape[1] > 1 else "0")
    kind = f"m_blocks[{b}, {h}, q // {block_size[0]}, kv // {block_size[1]}]"
    definitions, newline, keep = mask.text.rpartition("\n")
    text = f"{definitions}{newline}({kind} == {Blocks.FULL} || {kind} == {Blocks.PARTIAL} && {keep})"
    return Traced(text, {**mask.params, "m_blocks": kinds})
