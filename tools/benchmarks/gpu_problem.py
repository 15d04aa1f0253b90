"""How a workload of gpu.py is described. Each is written twice: as MaskL's text, and as functions for the others."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Shape:
    batch: int
    length: int
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    dtype: torch.dtype = torch.bfloat16
    keys: int | None = None
    """If they are not as many as the queries. The last query lines up with the last key."""
    latent: int | None = None
    """If a value is the first so many dims of its key (MLA)."""

    @property
    def kv_len(self) -> int:
        return self.keys or self.length

    @property
    def value_dim(self) -> int:
        return self.latent or self.dim


@dataclass(frozen=True)
class Cache:
    """MaskL reads shuffled pages. The others get the same numbers in one contiguous tensor of the queries' dtype."""

    page_size: int = 16
    dtype: torch.dtype | None = None
    shared_keys: int = 0
    """Every sequence starts with these, in the same pages."""


@dataclass(frozen=True)
class Flags:
    """A causal mask in the terms of kernels that take no function."""

    window: int | None = None
    document_lengths: list[int] | None = None


@dataclass(frozen=True)
class Workload:
    shape: Shape
    mask: str | None = None
    mask_mod: MaskMod | None = None
    params: dict[str, Any] = field(default_factory=dict)
    heads_alike: int = 1
    """So many neighbouring heads have one mask."""
    flags: Flags | None = None
    score: str | None = None
    score_mod: Callable[..., Tensor] | None = None
    """It also takes the tables, by name."""
    tables: dict[str, Tensor] = field(default_factory=dict)
    """The score's parameters. A score that has any only adds to its argument."""
    cache: Cache | None = None
    trains: bool = True
    flex_kernel_options: Any = None

    @property
    def key_dtype(self) -> torch.dtype:
        return self.cache.dtype if self.cache and self.cache.dtype else self.shape.dtype

    def indices(self, sequences: Tensor, rows: Tensor, head_step: int = 1) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """b, h, q and kv, which broadcast to [sequences, heads, rows, keys]."""
        shape, device = self.shape, rows.device
        h, kv = torch.arange(0, shape.heads, head_step, device=device), torch.arange(shape.kv_len, device=device)
        q = rows + shape.kv_len - shape.length
        return sequences.view(-1, 1, 1, 1), h.view(1, -1, 1, 1), q.view(1, 1, -1, 1), kv.view(1, 1, 1, -1)


def at_or_before(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
    return kv <= q
