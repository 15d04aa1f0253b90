"""FlexAttention's BlockMask, with lists that are made only when someone reads them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeGuard, TypeVar

import torch
from torch.nn.attention import flex_attention as torch_flex
from torch.nn.attention.flex_attention import BlockMask as TorchBlockMask

from maskl._block_mask import BlockMask as Blocks
from maskl._block_mask import picture_block_size, rows_and_columns
from maskl._error import Error
from maskl._plan_cache import PlanCache
from maskl._torch import TORCH
from maskl._trace import Traced, default_device, trace_mask
from maskl._types import BlockSize
from maskl.flex._lists import Creation, generate, kinds_listed, restricted

_Mask = TypeVar("_Mask", bound=TorchBlockMask)
_KEPT = ("seq_lengths", "BLOCK_SIZE", "mask_mod")
_DEFERRED = tuple(name for name in (*TorchBlockMask._TENSOR_ATTRS, *TorchBlockMask._CONTEXT_ATTRS) if name not in _KEPT)


class _Interchangeable(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        """torch's helpers give masks of torch's class, and models check them against the class that they imported."""
        return isinstance(instance, TorchBlockMask) if cls is BlockMask else type.__instancecheck__(cls, instance)


class BlockMask(TorchBlockMask, metaclass=_Interchangeable):
    """torch's BlockMask. One from `create_block_mask` follows its mask_mod alone, until its lists are edited."""

    _creation: Creation | None = None
    _has_lists = True
    """Whether they were given, handed out or assigned."""
    _changes: tuple[tuple[str, tuple[Any, ...]], ...]
    """The methods of torch's, with their arguments, that lead from the created lists to this mask's."""
    _extent: tuple[int, int, int]
    """Sequences, heads and rows of blocks."""
    _device: torch.device
    _plans: PlanCache
    _kinds_given: torch.Tensor | None = None
    """What the lists said when they were handed out."""

    def __getattr__(self, name: str) -> Any:
        if name not in _DEFERRED or self._creation is None:
            raise AttributeError(f"'BlockMask' object has no attribute {name!r}")
        lists = self._fresh_lists(self._creation)
        if not self._has_lists:
            self._kinds_given = kinds_listed(lists, _columns(self))
        for each in _DEFERRED:
            if each not in self.__dict__:
                setattr(self, each, getattr(lists, each))
        return getattr(lists, name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)
        if name in _DEFERRED and self._creation is not None:
            object.__setattr__(self, "_has_lists", True)

    def _fresh_lists(self, creation: Creation) -> TorchBlockMask:
        lists = creation.lists()
        for method, arguments in self._changes:
            lists = getattr(lists, method)(*arguments)
        return lists

    def _derived(self, creation: Creation, method: str, *arguments: Any) -> BlockMask:
        made = _deferred(creation, self.mask_mod, self.seq_lengths, self._extent, self._device)
        made._changes = (*self._changes, (method, arguments))
        return made

    def to_torch(self) -> TorchBlockMask:
        """The same mask as an instance of torch's own class."""
        lists = self if self._creation is None or self._has_lists else self._fresh_lists(self._creation)
        return _as_class(TorchBlockMask, lists, self)

    @property
    def shape(self) -> tuple[int, ...]:
        outer = self.kv_indices.shape[:-2] if self._has_lists else self._extent[:2]
        return (*outer, *self.seq_lengths)

    def __getitem__(self, index: Any) -> BlockMask:
        """Selects sequences, heads and query blocks. As in torch, set the result's mask_mod."""
        entries = index if isinstance(index, tuple) else (index,)
        is_mask = [isinstance(each, torch.Tensor) and each.dtype in (torch.bool, torch.uint8) for each in entries]
        if self._creation is None or self._has_lists or any(is_mask):
            lists = self.to_torch()[index]
            return _as_class(BlockMask, lists, lists)
        # torch says what shape results, from lists that cost nothing.
        counts = torch.zeros(self._extent, dtype=torch.int32, device="cpu")
        blank = TorchBlockMask.from_kv_blocks(
            counts, counts[..., None], BLOCK_SIZE=self.BLOCK_SIZE, seq_lengths=self.seq_lengths, compute_q_blocks=False
        )
        outline = blank[tuple([torch.zeros_like(x, device="cpu") if torch.is_tensor(x) else x for x in entries])]
        kept = tuple([each.clone() if torch.is_tensor(each) else each for each in entries])
        sliced = self._derived(self._creation, "__getitem__", kept)
        sliced.mask_mod, sliced.seq_lengths = outline.mask_mod, outline.seq_lengths
        sliced._extent = tuple(outline.kv_num_blocks.shape)
        return sliced

    def to(self, device: torch.device | str) -> BlockMask:
        """As in torch, the tensors that the mask_mod captures stay where they are."""
        if self._creation is None or self._has_lists:
            moved = _as_class(BlockMask, self.to_torch().to(device), self)
            if self._kinds_given is not None:
                moved._kinds_given = self._kinds_given.to(device)
            return moved
        return self._derived(self._creation, "to", device)

    def _adjust(self, new_q_len: int, new_kv_len: int) -> BlockMask:
        """Crops to the upper left corner. torch's error messages advise this, so callers use it."""
        if self._creation is None or self._has_lists:
            lists = self.to_torch()._adjust(new_q_len, new_kv_len)
            cropped = _as_class(BlockMask, lists, self)
        else:
            cropped = self._derived(self._creation, "_adjust", new_q_len, new_kv_len)
            cropped._extent = (*self._extent[:2], min(self._extent[2], -(-new_q_len // self.BLOCK_SIZE[0])))
        cropped.seq_lengths = (new_q_len, new_kv_len)
        return cropped

    # These only look, so they leave the mask without lists that someone could edit.

    def sparsity(self) -> float:
        return self.to_torch().sparsity()

    def to_dense(self) -> torch.Tensor:
        return self.to_torch().to_dense()

    def __repr__(self) -> str:
        return repr(self.to_torch())

    def _repr_png_(self) -> bytes | None:
        if self._creation is None or self._changes:
            return None
        shape, size = (1, 1, *self.seq_lengths), picture_block_size(*self.seq_lengths)
        return generate(trace_block_mask(self, self._device), shape, size, self._device)._repr_png_()


def _as_class(kind: type[_Mask], lists: TorchBlockMask, rest: TorchBlockMask) -> _Mask:
    return kind(**{name: getattr(lists, name) for name in _DEFERRED}, **{name: getattr(rest, name) for name in _KEPT})


def _deferred(
    creation: Creation, mask_mod: Any, lengths: tuple[int, int], extent: tuple[int, int, int], device: torch.device
) -> BlockMask:
    mask = object.__new__(BlockMask)
    mask.seq_lengths, mask.BLOCK_SIZE, mask.mask_mod = lengths, creation.block_size, mask_mod
    mask._creation, mask._changes, mask._extent, mask._device = creation, (), extent, device
    mask._plans, mask._has_lists = PlanCache(), False
    return mask


def _columns(mask: TorchBlockMask) -> int:
    return (mask.seq_lengths[1] + mask.BLOCK_SIZE[1] - 1) // mask.BLOCK_SIZE[1]


def create_block_mask(
    mask_mod: Callable[..., Any],
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | int | None = None,
    BLOCK_SIZE: BlockSize = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> BlockMask:
    """As torch's, from a `mask_mod(b, h, q_idx, kv_idx)` that is true for the pairs to keep.

    No pair is evaluated until the lists are read, and their generator is compiled whatever `_compile` says.
    """
    if not isinstance(dq_kv_order, bool):
        raise Error("dq_kv_order must be a bool")
    place = default_device() if device is None else torch.device(device)
    shape, size = (1 if B is None else B, 1 if H is None else H, Q_LEN, KV_LEN), rows_and_columns(BLOCK_SIZE)
    if min(size) < 1 or min(shape) < 0:
        raise Error(f"a BlockMask cannot have the shape {shape} and blocks of {size}")
    order = dq_kv_order if compute_dq_write_order else None
    creation = Creation(trace_mask(mask_mod, place), shape, size, place, separate_full_blocks, order)
    return _deferred(creation, mask_mod, (Q_LEN, KV_LEN), (*shape[:2], (Q_LEN + size[0] - 1) // size[0]), place)


def is_deferred(mask: Any) -> TypeGuard[BlockMask]:
    return type(mask) is BlockMask and not mask._has_lists


def trace_block_mask(mask: TorchBlockMask, device: torch.device) -> Traced:
    """The pairs that a BlockMask of either class keeps."""
    if mask.mask_mod is torch_flex._sliced_mask_mod_error:
        raise Error("Cannot use mask_mod from a sliced BlockMask; set one that adds the slice's offset to the original")
    traced = trace_mask(mask.mask_mod, device)
    if is_deferred(mask):
        return traced
    kinds, given = kinds_listed(mask, _columns(mask)), getattr(mask, "_kinds_given", None)
    # An edit through NumPy, .data or a kernel leaves no trace, so the contents are compared, and on their own device.
    if given is not None and given.shape == kinds.shape and given.device == kinds.device:
        if kinds.is_cpu and TORCH.is_concrete(kinds) and torch.equal(kinds, given):
            return traced
        kinds = torch.where((kinds != given).any(), kinds, Blocks.PARTIAL)
    return restricted(traced, kinds, mask.BLOCK_SIZE)
