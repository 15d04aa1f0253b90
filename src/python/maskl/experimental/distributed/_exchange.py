"""Moves blocks of tokens to the ranks that need them, and their gradients back."""

from __future__ import annotations

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from maskl.experimental.distributed._partition import Partition
from maskl.experimental.distributed._ranks import Group


class Exchange:
    """One rank's part in an all-to-all, after which each rank has the blocks that its row of `needs` names, in order.

    Whatever needs the host is done here, so that moving tensors never waits for the device.
    """

    def __init__(self, partition: Partition, needs: NDArray[np.bool_], rank: int, device: torch.device) -> None:
        owned = partition.owners == rank
        held = partition._positions_in(owned)
        sent = [np.flatnonzero(row[held // partition.block_size]) for row in needs]
        self._held = len(held)
        self._sent = torch.from_numpy(np.concatenate(sent)).to(device)
        self._sent_counts = [len(tokens) for tokens in sent]

        sources = partition.owners[partition._positions_in(needs[rank]) // partition.block_size]
        self._received_counts = np.bincount(sources, minlength=partition.ranks).tolist()
        # Tokens arrive rank by rank. This is where in the result each belongs, unless that is where it already is.
        is_in_order = bool((np.diff(sources) >= 0).all())
        self._places = None if is_in_order else torch.from_numpy(np.argsort(sources, kind="stable")).to(device)

    def fetch(self, shard: torch.Tensor, dim: int, group: Group) -> torch.Tensor:
        """The tokens, along `dim`, that this rank needs."""
        tokens = shard.movedim(dim, 0)
        arrived = _all_to_all(tokens.index_select(0, self._sent), self._sent_counts, self._received_counts, group)
        if self._places is not None:
            arrived = torch.empty_like(arrived).index_copy_(0, self._places, arrived)
        return arrived.movedim(0, dim)

    def give_back(self, gradient: torch.Tensor, dim: int, group: Group) -> torch.Tensor:
        """The gradient of this rank's shard, from every rank's gradient of what it fetched."""
        tokens = gradient.movedim(dim, 0)
        if self._places is not None:
            tokens = tokens.index_select(0, self._places)
        arrived = _all_to_all(tokens, self._received_counts, self._sent_counts, group)
        wide = torch.promote_types(gradient.dtype, torch.float32)
        total = arrived.new_zeros((self._held, *arrived.shape[1:]), dtype=wide)
        # One rank's part holds no token twice, so adding them in turn fixes the order of every sum.
        by_rank = [torch.split(each, self._sent_counts) for each in (self._sent, arrived)]
        for rows, part in zip(*by_rank, strict=True):
            if len(rows):
                total.index_add_(0, rows, part.to(wide))
        return total.to(gradient.dtype).movedim(0, dim)


def _all_to_all(tokens: torch.Tensor, sent: list[int], received: list[int], group: Group) -> torch.Tensor:
    arrived = tokens.new_empty((sum(received), *tokens.shape[1:]))
    dist.all_to_all_single(arrived, tokens.contiguous(), received, sent, group)
    return arrived
