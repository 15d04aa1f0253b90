"""From a whole sequence to one rank's tokens, and back."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.autograd.function import once_differentiable

from maskl._error import Error
from maskl.experimental.distributed._exchange import Exchange
from maskl.experimental.distributed._partition import Partition
from maskl.experimental.distributed._ranks import Group, agree, check_shard, rank_in


def shard(whole: torch.Tensor, partition: Partition, dim: int, *, group: Group = None) -> torch.Tensor:
    """This rank's tokens of a tensor that has the whole sequence on axis `dim`. Nothing is sent."""
    rank = rank_in(group, partition)
    _check_axis(whole, dim)
    if whole.shape[dim] != partition.length:
        raise Error(f"the partition has {partition.length} tokens, but axis {dim} of {list(whole.shape)} does not")
    device = whole.device
    held = partition._once(("positions", rank, device), lambda: partition.positions(rank).to(device))
    return whole.index_select(dim, held)


def unshard(
    tokens: torch.Tensor, partition: Partition, dim: int, *, group: Group = None, check: bool | None = None
) -> torch.Tensor:
    """The whole sequence, in order, from every rank's shard. Each rank must call it, and each gets all of it.

    A shard's gradient is the sum of those that the ranks give for its tokens.
    """

    def describe() -> dict[str, object]:
        rank = rank_in(group, partition)
        _check_axis(tokens, dim)
        check_shard("the shard", tokens, dim, partition, rank)
        return {
            "the sizes of the other axes": list(tokens.movedim(dim, 0).shape[1:]),
            "the dtype": tokens.dtype,
            "the need for a gradient": torch.is_grad_enabled() and tokens.requires_grad,
        }

    agree("unshard", describe, tokens, partition, group, check)
    rank, device = rank_in(group, partition), tokens.device
    everything = np.broadcast_to(True, partition.needs.shape)
    exchange = partition._once(("everything", rank, device), lambda: Exchange(partition, everything, rank, device))
    whole: torch.Tensor = _Unshard.apply(tokens, exchange, dim, group)  # type: ignore[no-untyped-call]
    return whole


class _Unshard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: torch.Tensor, exchange: Exchange, dim: int, group: Group) -> torch.Tensor:
        ctx.call = exchange, dim, group
        return exchange.fetch(tokens, dim, group).contiguous().detach()  # a view could not be changed in place

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        exchange, dim, group = ctx.call
        return exchange.give_back(gradient, dim, group), None, None, None


def _check_axis(tensor: object, dim: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise Error(f"a sequence must be a torch tensor, not {type(tensor).__name__}")
    if not (isinstance(dim, int) and -tensor.ndim <= dim < tensor.ndim):
        raise Error(f"dim must be an axis of the shape {list(tensor.shape)}, not {dim!r}")
