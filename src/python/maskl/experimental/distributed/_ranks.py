"""This process's place among the ranks, and the check that they all make the same call."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from typing import TypeAlias

import torch
import torch.distributed as dist

from maskl._error import Error
from maskl.experimental.distributed._partition import Partition

Group: TypeAlias = "dist.ProcessGroup | None"

_MOST_FACTS = 16  # every call sends as many, so that ranks which are in different calls still meet


def rank_in(group: Group, partition: Partition) -> int:
    if not isinstance(partition, Partition):
        raise Error(f"partition must come from distributed.partition, but is a {type(partition).__name__}")
    rank, ranks = _place_in(group)
    if ranks != partition.ranks:
        raise Error(f"the partition is for {partition.ranks} ranks, but the group has {ranks}")
    return rank


def check_shard(name: str, tensor: torch.Tensor, dim: int, partition: Partition, rank: int) -> None:
    held = partition._once(("held", rank), lambda: len(partition.positions(rank)))
    if tensor.shape[dim] != held:
        raise Error(
            f"rank {rank} holds {held} of the partition's {partition.length} tokens, but {name} has "
            f"{tensor.shape[dim]} on axis {dim} of its shape {list(tensor.shape)}; distributed.shard picks them"
        )


def agree(
    call: str,
    describe: Callable[[], Mapping[str, object]],
    tensor: object,
    partition: Partition,
    group: Group,
    check: bool | None,
) -> None:
    """Raises on every rank if `describe` raises on one, or if the facts that it gives differ between them.

    Reading the answer waits for a GPU, so by default only a partition's first call there pays for it.
    """
    device = tensor.device if isinstance(tensor, torch.Tensor) else torch.device("cpu")
    if check is None:
        check = device.type == "cpu" or call not in getattr(partition, "_agreed", ())
    if not check:
        describe()
        return

    rank, ranks = _place_in(group)
    try:
        facts = {"the call": call, **describe(), "the partition, by its digest": partition._digest}
    except Exception:
        _gathered([-1] * _MOST_FACTS, ranks, device, group)
        raise
    ours = [_number_of(fact) for fact in facts.items()]
    everyones = _gathered(ours + [0] * (_MOST_FACTS - len(ours)), ranks, device, group)
    if refused := [other for other, theirs in enumerate(everyones) if theirs[0] < 0]:
        raise Error(f"the call failed on {_listed(refused)}, whose error says why")
    for at, (name, value) in enumerate(facts.items()):
        if others := [other for other, theirs in enumerate(everyones) if theirs[at] != ours[at]]:
            raise Error(f"ranks must agree on {name}: rank {rank} has {value!r}, unlike {_listed(others)}")
    partition._agreed.add(call)


def _place_in(group: Group) -> tuple[int, int]:
    if not (dist.is_available() and dist.is_initialized()):
        raise Error("there is no process group; call torch.distributed.init_process_group first")
    if (rank := dist.get_rank(group)) < 0:
        raise Error("this process is not a member of the group")
    return rank, dist.get_world_size(group)


def _number_of(fact: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(fact).encode()).digest()[:7], "little")


def _gathered(numbers: list[int], ranks: int, device: torch.device, group: Group) -> list[list[int]]:
    everyones = torch.empty(ranks * len(numbers), dtype=torch.int64, device=device)
    dist.all_gather_into_tensor(everyones, torch.tensor(numbers, device=device), group)
    return everyones.view(ranks, -1).tolist()


def _listed(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
