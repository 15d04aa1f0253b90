"""The types of a call's arguments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, TypeVar

import numpy as np

if TYPE_CHECKING:
    import torch

    Tensor: TypeAlias = torch.Tensor | np.ndarray[Any, Any]
else:
    Tensor = Any

Array = TypeVar("Array", bound=Tensor)
Value: TypeAlias = bool | int | float | np.generic | Tensor
Params: TypeAlias = Mapping[str, Value]
BlockSize: TypeAlias = int | tuple[int, int]


class Options(TypedDict, total=False):
    """The keywords that calls and plans share. None stands for the default."""

    scale: float | None
    """1 / sqrt(dim) unless given."""
    q_offset: int | Tensor | Literal["end"] | None
    """The position of the first query, for all sequences or each. "end" lines up the last query and the last key."""
    kv_offset: int | Tensor | None
    """The position of the first key."""
    cu_seqlens_q: Tensor | None
    """int32 [batch + 1], for a packed q of [tokens, heads, dim]."""
    cu_seqlens_kv: Tensor | None
    """The same for k and v. Either side may be packed alone."""
    q_lens: Tensor | None
    """int32 [batch]: how many of each sequence's rows are in use."""
    kv_lens: Tensor | None
    """The same for keys."""
    max_q_len: int | None
    """An upper bound on one sequence's length, which keeps plans small. A longer sequence is a fault."""
    max_kv_len: int | None
    """The same for keys."""
    page_table: Tensor | None
    """int32 [batch, pages per sequence], for k and v of [pages, kv_heads, page size, dim]. Needs kv_lens."""
    q_scale: float | Tensor | None
    """What float8 queries are multiplied by: a number, or float32 that broadcasts to [batch, kv_heads]."""
    k_scale: float | Tensor | None
    v_scale: float | Tensor | None
    """The same for values."""
    q_tail: Tensor | None
    """MLA: the rest of each query, where it lies apart. q's dims and then these make up k's."""
    sinks: Tensor | None
    """Floats, [heads]: one more logit in each row's softmax, which carries no value."""
    dropout: float | None
    """The probability, below 1, of dropping a weight after softmax. It applies whenever it is given."""
    seed: int | Tensor | None
    """An int or a 0-d int64 tensor that decides what is dropped. Unless given, each call draws one."""
    deterministic: bool | None
    """Makes backward on a GPU bitwise repeatable. Unless given, it follows torch.use_deterministic_algorithms."""
    batch_invariant: bool | None
    """Makes each sequence's result bitwise independent of the rest of its batch."""
    check_reads: bool | None
    """Fails at once, and names the pair, on a parameter read that is out of range and affects a result. Slow."""
    trust_reads: bool | None
    """Makes a parameter read that is out of range give 0, instead of being a fault."""
    threads: int | None
    """CPU threads. Unless given, torch's count for torch tensors, and every core for NumPy arrays."""
