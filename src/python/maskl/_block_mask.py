"""A block mask in host memory, and its picture."""

from __future__ import annotations

import struct
import zlib
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from maskl._error import Error
from maskl._types import BlockSize

_PICTURE_SIDE = 512
_PALETTE = bytes.fromhex("f2f2f2 8fb8de 1f4e79")  # empty, partial, full


def rows_and_columns(block_size: BlockSize) -> tuple[int, int]:
    sizes = block_size if isinstance(block_size, tuple | list) else (block_size, block_size)
    if len(sizes) != 2 or not all(isinstance(size, int | np.integer) and abs(size) < 2**63 for size in sizes):
        raise Error(f"block_size must be an int or a pair (rows, columns), not {block_size!r}")
    return int(sizes[0]), int(sizes[1])


def picture_block_size(q_len: int, kv_len: int) -> tuple[int, int]:
    """The smallest blocks of which a picture can show every one."""
    return max(1, -(-q_len // _PICTURE_SIDE)), max(1, -(-kv_len // _PICTURE_SIDE))


@dataclass(frozen=True, eq=False)
class BlockMask:
    """An exact block mask, judged on the pairs that are in range. A notebook shows its first sequence and head."""

    EMPTY: ClassVar[int] = 0
    """A block that keeps no pair."""
    PARTIAL: ClassVar[int] = 1
    """One that keeps some."""
    FULL: ClassVar[int] = 2
    """One that keeps all."""

    blocks: NDArray[np.uint8]
    """[batch, heads, rows, columns]. Batch and heads are 1 where they all have the same mask."""
    block_size: tuple[int, int]
    """The queries and the keys of a block."""

    def _repr_png_(self) -> bytes | None:
        if self.blocks.size == 0:
            return None
        plane = self.blocks[0, 0]
        zoom = max(1, _PICTURE_SIDE // max(plane.shape))
        return _png(plane.repeat(zoom, 0).repeat(zoom, 1))


def from_native(result: tuple[bytearray, tuple[int, ...]], block_size: tuple[int, int]) -> BlockMask:
    blocks, shape = result
    return BlockMask(np.frombuffer(blocks, np.uint8).reshape(shape), block_size)


def _png(pixels: NDArray[np.uint8]) -> bytes:
    height, width = pixels.shape
    unfiltered_rows = np.pad(pixels, ((0, 0), (1, 0)))
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 3, 0, 0, 0),  # 8 bits a pixel, which index the palette
        b"PLTE" + _PALETTE,
        b"IDAT" + zlib.compress(unfiltered_rows.tobytes()),
        b"IEND",
    ]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
