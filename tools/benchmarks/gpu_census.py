"""What a workload's mask keeps, found by trying every pair, a stripe of rows at a time."""

from collections.abc import Iterator

import torch
from gpu_problem import MaskMod, Workload
from torch import Tensor

BLOCK = 128  # FlexAttention's
STRIPE_ELEMENTS = 2**24


def extent_of(workload: Workload, function: MaskMod, device: torch.device) -> tuple[int, int, int]:
    """The sequences, heads and rows for which the function has to be evaluated: 1 where it ignores them."""
    shape = workload.shape
    two = torch.zeros(2, dtype=torch.int64, device=device)
    b, h, q, kv = workload.indices(two, two)
    batch, heads, rows, _ = function(b, h, q, kv[..., :1]).shape
    return shape.batch if batch > 1 else 1, heads, shape.length if rows > 1 else 1


def stripes(workload: Workload, function: MaskMod, device: torch.device, head_step: int = 1) -> Iterator[Tensor]:
    """The function's values, as [sequences or 1, heads or 1, rows or 1, keys], for whole blocks of rows."""
    batch, heads, rows = extent_of(workload, function, device)
    height = BLOCK * max(1, STRIPE_ELEMENTS * head_step // (batch * heads * BLOCK * workload.shape.kv_len))
    for part in torch.split(torch.arange(rows, device=device), height):
        values = function(*workload.indices(torch.arange(batch, device=device), part, head_step))
        yield values.expand(-1, -1, -1, workload.shape.kv_len)


class Census:
    def __init__(self, workload: Workload, device: torch.device) -> None:
        shape = workload.shape
        self.density = self.keys_read = 1.0
        """The shares of the pairs that are kept, and of the keys that some query keeps."""
        self.blocks: tuple[Tensor, Tensor] | None = None
        """Which blocks have a kept pair, and which have no other, as [sequences or 1, heads or 1, rows, columns]."""
        if workload.mask_mod is None:
            return
        counts, read, some, full, pairs = [], [], [], [], 0
        for stripe in stripes(workload, workload.mask_mod, device, workload.heads_alike):
            kept = stripe.expand(-1, -1, shape.length, -1) if pairs == 0 and stripe.shape[2] == 1 else stripe
            pairs += kept.numel()
            counts.append(kept.count_nonzero())
            read.append(kept.any(2))
            padded = torch.nn.functional.pad(kept, (0, -kept.shape[3] % BLOCK, 0, -kept.shape[2] % BLOCK))
            blocks = padded.view(*kept.shape[:2], -1, BLOCK, padded.shape[3] // BLOCK, BLOCK)
            some.append(blocks.any(5).any(3))
            full.append(blocks.all(5).all(3))
        self.density = int(torch.stack(counts).sum()) / pairs
        by_head = torch.stack(read).any(0)
        by_key_head = by_head.view(len(by_head), min(by_head.shape[1], shape.kv_heads), -1, shape.kv_len).any(2)
        self.keys_read = float(by_key_head.float().mean())
        if self.density < 1:
            copies = workload.heads_alike if by_head.shape[1] > 1 else 1
            self.blocks = (
                torch.cat(some, 2).repeat_interleave(copies, 1),
                torch.cat(full, 2).repeat_interleave(copies, 1),
            )


def least_work(workload: Workload, census: Census) -> dict[str, dict[str, float]]:
    """For each direction, the operations on kept pairs, and the bytes that must move once."""
    shape, cache = workload.shape, workload.cache
    rows = shape.batch * shape.heads * shape.length
    pairs = rows * shape.kv_len * census.density
    keys = shape.batch * shape.kv_len * census.keys_read - (shape.batch - 1) * (cache.shared_keys if cache else 0)
    key_bytes = shape.dim * (1 if shape.latent else 2) * workload.key_dtype.itemsize
    moved = rows * (shape.dim + shape.value_dim) * shape.dtype.itemsize + keys * shape.kv_heads * key_bytes
    tables = sum(table.nbytes for table in workload.tables.values())
    learned = sum(table.nbytes for table in workload.tables.values() if table.requires_grad)
    return {
        "forward": {"operations": pairs * 2 * (shape.dim + shape.value_dim), "bytes": moved + tables},
        "backward": {
            "operations": pairs * 2 * (3 * shape.dim + 2 * shape.value_dim),
            "bytes": 2 * moved + tables + learned,
        },
    }
