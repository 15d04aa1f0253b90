"""Which rank holds each block of a sequence, and which blocks of keys each rank needs."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from maskl._attention import Attention
from maskl._block_mask import BlockMask
from maskl._error import Error
from maskl._torch import TORCH
from maskl._types import Params
from maskl.experimental.distributed._deal import Ints, deal

_Made = TypeVar("_Made")

# The sizes that a block mask may depend on, and the names by which a mask reads each.
_SIZES = {"batch": {"b"}, "heads": {"h", "num_heads"}, "kv_heads": {"num_kv_heads"}}


class _Blocks:
    """A mask over a whole sequence, with its own copy of its parameters."""

    def __init__(
        self,
        mask: str | None,
        params: Params | None,
        length: int,
        block_size: int,
        sizes: dict[str, int | None],
        device: torch.device | str | None,
    ) -> None:
        attention = Attention(mask, None)
        self.sizes = {}
        for name, size in sizes.items():
            if read := _SIZES[name].intersection(attention._program.native.variables()):
                if size is None:
                    raise Error(f"the mask reads {min(read)}, so its partition needs {name}=")
                self.sizes[name] = _checked_int(name, size, least=1)

        given = {name: _as_tensor(value) for name, value in checked_params(params).items()}
        tables = [value for value in given.values() if isinstance(value, torch.Tensor) and value.ndim]
        like = torch.empty(0, device=device or (tables[0].device if tables else "cpu"))
        self.trained = {name for name, value in given.items() if getattr(value, "requires_grad", False)}
        self.params = {name: copied_to(like.device, value) for name, value in given.items()}

        batch, kv_heads = self.sizes.get("batch", 1), self.sizes.get("kv_heads", 1)
        q, k = (TORCH.shaped(like, (batch, n, length, 64)) for n in (self.sizes.get("heads", kv_heads), kv_heads))
        blocks = attention.block_mask(q, k, params=self.params, block_size=block_size).blocks
        self.kept = np.zeros(blocks.shape[2:], np.bool_)
        self.work = np.zeros(blocks.shape[2], np.int64)
        for plane in np.ndindex(blocks.shape[:2]):
            visited = blocks[plane] != BlockMask.EMPTY
            self.kept |= visited
            self.work += np.count_nonzero(visited, axis=1)


class Partition:
    """A sequence's blocks of tokens, dealt out to ranks under a mask. `partition` makes one, and layers share it.

    It is immutable, and it can be pickled.
    """

    __module__ = "maskl.experimental.distributed"

    def __init__(
        self, mask: str | None, blocks: _Blocks, owners: Ints, *, length: int, ranks: int, block_size: int
    ) -> None:
        self.mask = mask
        self.length = length
        self.ranks = ranks
        self.block_size = block_size
        self.owners = _frozen(owners)
        """[blocks]: the rank that holds each block of queries, keys and values."""
        self.needs = _frozen(np.array([blocks.kept[owners == rank].any(0) for rank in range(ranks)]))
        """[ranks, blocks]: whether a rank's rows keep a key of that block, in any sequence or head."""
        self.work = _frozen(np.array([blocks.work[owners == rank].sum() for rank in range(ranks)]))
        """[ranks]: how many tiles each computes. Sequences and heads that have the same mask count once."""
        self._params, self._trained, self._sizes = blocks.params, blocks.trained, blocks.sizes
        self._made: dict[Hashable, Any] = {}
        self._agreed: set[str] = set()

    @property
    def imbalance(self) -> float:
        """The heaviest rank's work over the mean, which is 1 at best."""
        return float(self.work.max() / self.work.mean()) if self.work.any() else 1.0

    @property
    def received(self) -> Ints:
        """[ranks]: how many tokens' keys and values each receives from the others, in one exchange."""
        return self._tokens_in(self.needs & (self.owners != np.arange(self.ranks)[:, None]))

    def positions(self, rank: int) -> torch.Tensor:
        """Where in the sequence a rank's tokens lie, in the rising order in which it holds them: int64, on the CPU."""
        if _checked_int("rank", rank, least=0) >= self.ranks:
            raise Error(f"rank must be less than the partition's {self.ranks} ranks, not {rank}")
        return torch.from_numpy(self._positions_in(self.owners == rank))

    def with_mask(
        self,
        mask: str | None,
        *,
        params: Params | None = None,
        batch: int | None = None,
        heads: int | None = None,
        kv_heads: int | None = None,
        device: torch.device | str | None = None,
    ) -> Partition:
        """The same shards under another mask, for a model whose layers differ. The work is not balanced anew."""
        sizes = {"batch": batch, "heads": heads, "kv_heads": kv_heads}
        blocks = _Blocks(mask, params, self.length, self.block_size, sizes, device)
        return Partition(mask, blocks, self.owners, length=self.length, ranks=self.ranks, block_size=self.block_size)

    def _positions_in(self, chosen: NDArray[np.bool_]) -> Ints:
        positions = (np.flatnonzero(chosen)[:, None] * self.block_size + np.arange(self.block_size)).ravel()
        return positions[: int(self._tokens_in(chosen))]

    def _tokens_in(self, chosen: NDArray[np.bool_]) -> Ints:
        """Sums over the last axis, which says for each block whether it counts."""
        starts = np.arange(len(self.owners)) * self.block_size
        return np.asarray(chosen @ np.diff(starts, append=self.length))

    @cached_property
    def _digest(self) -> str:
        scalars = sorted((name, value) for name, value in self._params.items() if not isinstance(value, torch.Tensor))
        described = repr((self.mask, scalars, self.length, self.ranks, self.block_size)).encode()
        return hashlib.sha256(described + self.owners.tobytes() + self.needs.tobytes()).hexdigest()[:16]

    def _once(self, key: Hashable, make: Callable[[], _Made]) -> _Made:
        """What the layers share. Tensors that were made in inference mode could not serve training later."""
        if key not in self._made:
            with torch.inference_mode(False):
                self._made[key] = make()
        made: _Made = self._made[key]
        return made

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_made": {}, "_agreed": set()}

    def __repr__(self) -> str:
        shape = f"{self.length} tokens over {self.ranks} ranks"
        return f"<Partition of {shape} under {self.mask!r}, imbalance {self.imbalance:.3f}>"


def partition(
    mask: str | None,
    length: int,
    ranks: int,
    *,
    params: Params | None = None,
    batch: int | None = None,
    heads: int | None = None,
    kv_heads: int | None = None,
    block_size: int = 128,
    tolerance: float = 0.01,
    device: torch.device | str | None = None,
) -> Partition:
    """Deals a sequence's blocks out to ranks: as many to each, of equal work under the mask, and needing few keys.

    It needs no process group, and gives the same result on every machine. `params` describe the whole sequence, and are
    copied. `batch`, `heads` and `kv_heads` are needed if the mask reads them. To move fewer keys, the heaviest rank may
    pass the mean by `tolerance`. The block mask is made on `device`, by default where the parameters are.
    """
    length = _checked_int("length", length, least=0)
    ranks = _checked_int("ranks", ranks, least=1)
    block_size = min(_checked_int("block_size", block_size, least=1), max(length, 1))
    if not (isinstance(tolerance, Real) and 0 <= tolerance <= 1):
        raise Error(f"tolerance must be a number from 0 to 1, not {tolerance!r}")
    blocks = _Blocks(mask, params, length, block_size, {"batch": batch, "heads": heads, "kv_heads": kv_heads}, device)
    owners = deal(blocks.work, blocks.kept, ranks, tolerance)
    return Partition(mask, blocks, owners, length=length, ranks=ranks, block_size=block_size)


def checked_params(params: Params | None) -> Params:
    if not isinstance(params, Mapping | None):
        raise Error(f"params must be a dict, not {type(params).__name__}")
    return params or {}


def copied_to(device: torch.device, value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    with torch.inference_mode(False):
        return value.detach().to(device, copy=True)


def _as_tensor(value: Any) -> Any:
    return torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value


def _checked_int(name: str, value: object, least: int) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise Error(f"{name} must be an int of {least} or more, not {value!r}")
    return int(value)


def _frozen(array: NDArray[Any]) -> NDArray[Any]:
    array.flags.writeable = False
    return array
