"""FlexAttention's interface on MaskL: `from maskl.flex import create_block_mask, flex_attention`.

Each call sees what its mask_mod and score_mod capture at that time. Nothing here needs torch.compile, and all of it
works inside it. The names that MaskL does not replace, private ones too, are torch's own.
"""

from typing import Any as _Any

from torch.nn.attention import flex_attention as _torch_flex
from torch.nn.attention.flex_attention import (
    AuxOutput,
    AuxRequest,
    FlexKernelOptions,
    and_masks,
    create_mask,
    noop_mask,
    or_masks,
)

from maskl.flex._attention import flex_attention
from maskl.flex._block_mask import BlockMask, create_block_mask

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "FlexKernelOptions",
    "and_masks",
    "create_block_mask",
    "create_mask",
    "flex_attention",
    "noop_mask",
    "or_masks",
]


def __getattr__(name: str) -> _Any:
    if name.startswith("__") or not hasattr(_torch_flex, name):
        raise AttributeError(f"module 'maskl.flex' has no attribute {name!r}")
    return getattr(_torch_flex, name)
