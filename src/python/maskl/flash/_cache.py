"""A cache of keys and values, to which a call adds its new tokens before it attends."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from maskl._error import Error
from maskl._torch import TORCH
from maskl.flash._call import places_of_tokens

# torch would count a negative index from the end. Its remainder by this is out of range instead.
_PAST_EVERY_INDEX = 2**40


class Rotary(NamedTuple):
    cos: torch.Tensor
    sin: torch.Tensor
    interleaved: bool
    advances_queries: bool
    """Whether each query takes its own position, as under a causal or local mask, or all take the first."""
    first: torch.Tensor | None
    """The position of each sequence's first new token, if that is not the length of its cache."""

    def turned(self, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """`positions` has the shape of x without its heads and dim."""
        width = 2 * self.cos.shape[1]
        if width > x.shape[-1]:
            raise Error(f"rotary_cos turns {width} dims, but a head has {x.shape[-1]}")
        cos, sin = [table[positions].unsqueeze(-2).float() for table in (self.cos, self.sin)]
        axis = -1 if self.interleaved else -2
        pairs = torch.unflatten(x[..., :width].float(), -1, (-1, 2) if self.interleaved else (2, -1))
        real, imaginary = pairs.unbind(axis)
        turned = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], axis).flatten(-2).to(x.dtype)
        return turned if width == x.shape[-1] else torch.cat([turned, x[..., width:]], -1)


def rotary_of(
    cos: torch.Tensor | None, sin: torch.Tensor | None, interleaved: bool, advances_queries: bool, first: Any = None
) -> Rotary | None:
    if cos is None and sin is None:
        return None
    if cos is None or sin is None or cos.ndim != 2 or cos.shape != sin.shape:
        raise Error("rotary_cos and rotary_sin must both be [positions, rotary dim / 2]")
    return Rotary(cos, sin, interleaved, advances_queries, first)


@dataclass
class Cache:
    k: torch.Tensor
    v: torch.Tensor
    lengths: torch.Tensor | None
    page_table: torch.Tensor | None
    has_lengths: bool
    """Whether the caller gave the lengths."""

    @property
    def options(self) -> dict[str, Any]:
        return {"kv_lens": self.lengths, "page_table": self.page_table}

    def check_room(self, new: torch.Tensor | None) -> None:
        """Waits for the device, where that is possible."""
        lengths, table = self.lengths, self.page_table
        if lengths is None or table is None or not len(lengths):
            return
        if self.has_lengths and TORCH.is_concrete(lengths) and not TORCH.is_capturing(lengths):
            longest, room = int(lengths.max()) + (0 if new is None else new.shape[1]), table.shape[1] * self.k.shape[1]
            if longest > room:
                raise Error(f"a sequence has {longest} keys, but its row of block_table has room for {room}")

    def advance(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        rotary: Rotary | None,
        q_starts: torch.Tensor | None = None,
        new_starts: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Appends k and v, if they are given, and returns q. `rotary` turns q and k."""
        if k is None and v is None:
            if rotary is not None:
                raise Error("rotary_cos and rotary_sin need new k and v to append")
            return q
        if k is None or v is None or self.lengths is None or not self.has_lengths:
            raise Error("appending needs all of k, v and cache_seqlens")
        _check_new("k", k, self.k, len(self.lengths), new_starts)
        _check_new("v", v, self.v, len(self.lengths), new_starts)
        if new_starts is None:
            sequences, steps = _places_in_batch(k)
        else:
            # Tokens past the last sequence write the last token again, as leaving them out would wait for the device.
            tokens = torch.arange(len(k), device=k.device).minimum(new_starts[-1] - 1).clamp(min=0)
            k, v, (sequences, steps) = k[tokens], v[tokens], places_of_tokens(new_starts, tokens)
        try:
            if rotary is not None:
                first = self.lengths if rotary.first is None else rotary.first
                k = rotary.turned(k, first[sequences] + steps)
                q = rotary.turned(q, _query_positions(q, q_starts, first, rotary.advances_queries))
            self._write(k, v, sequences, self.lengths[sequences] + steps)
        except IndexError as error:
            raise Error(f"a new token lies outside the cache, its pages or the rotary tables: {error}") from None
        self.lengths = self.lengths + (k.shape[1] if new_starts is None else new_starts.diff())
        return q

    def _write(self, k: torch.Tensor, v: torch.Tensor, sequences: torch.Tensor, positions: torch.Tensor) -> None:
        pages, slots = sequences, positions % _PAST_EVERY_INDEX
        if self.page_table is not None:
            size = self.k.shape[1]
            pages, slots = self.page_table[sequences, slots // size].long() % _PAST_EVERY_INDEX, slots % size
        self.k[pages, slots] = k
        self.v[pages, slots] = v


def cache_of(
    k: torch.Tensor,
    v: torch.Tensor,
    batch: int,
    lengths: int | torch.Tensor | None,
    batch_idx: torch.Tensor | None,
    page_table: torch.Tensor | None,
) -> Cache:
    if k.ndim != 4 or v.ndim != 4:
        raise Error(f"k_cache and v_cache must have 4 axes, but their shapes are {tuple(k.shape)} and {tuple(v.shape)}")
    if batch_idx is not None:  # without pages, a sequence that is chosen by its index is one large page
        page_table = batch_idx[:, None] if page_table is None else page_table[batch_idx]
    has_lengths = lengths is not None
    if page_table is None:
        k, v = (k, v) if len(k) == batch else (k[:batch], v[:batch])
    elif lengths is None:
        lengths = page_table.shape[1] * k.shape[1]
    if lengths is not None and not isinstance(lengths, torch.Tensor):
        lengths = torch.full((batch,), lengths, dtype=torch.int32, device=k.device)
    if lengths is not None and lengths.shape != (batch,):
        raise Error(f"cache_seqlens must be an int or [{batch}], but its shape is {tuple(lengths.shape)}")
    return Cache(k, v, None if lengths is None else lengths.contiguous(), page_table, has_lengths)


def _check_new(name: str, new: torch.Tensor, cache: torch.Tensor, batch: int, starts: torch.Tensor | None) -> None:
    fits = new.ndim == 3 if starts is not None else new.ndim == 4 and len(new) == batch
    if not fits or new.shape[-2:] != cache.shape[-2:] or new.dtype != cache.dtype:
        outer = f"{batch}, length" if starts is None else "tokens"
        wanted = f"{cache.dtype} [{outer}, {cache.shape[2]}, {cache.shape[3]}]"
        raise Error(f"the new {name} must be {wanted}, but is {new.dtype} {list(new.shape)}")


def _places_in_batch(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.arange(x.shape[0], device=x.device)[:, None], torch.arange(x.shape[1], device=x.device)


def _query_positions(q: torch.Tensor, starts: torch.Tensor | None, first: torch.Tensor, advance: bool) -> torch.Tensor:
    if starts is None:
        sequences, steps = _places_in_batch(q)
    else:
        tokens = torch.arange(len(q), device=q.device).minimum(starts[-1] - 1).clamp(min=0)
        sequences, steps = places_of_tokens(starts, tokens)
    return first[sequences] + steps if advance else first[sequences]
