"""Attention on one rank's rows: fetch the keys and values that they keep, then launch once."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

import torch

from maskl._arrays import QKV, SEEDS
from maskl._attention import attention_of
from maskl._autograd import Sharing, attend
from maskl._error import Error, unsupported
from maskl._plan_cache import PlanCache
from maskl._torch import TORCH, with_contiguous_rows
from maskl._types import Params
from maskl.experimental.distributed._exchange import Exchange
from maskl.experimental.distributed._partition import Partition, checked_params, copied_to
from maskl.experimental.distributed._ranks import Group, agree, check_shard, rank_in
from maskl.experimental.distributed._relocate import relocate

if TYPE_CHECKING:
    from typing_extensions import Unpack

_TOKENS = 2  # the axis
_GOLDEN_RATIO = 0x9E3779B97F4A7C15


class Options(TypedDict, total=False):
    """Those of maskl.Options that make sense for a sharded sequence, and two more."""

    scale: float | None
    sinks: torch.Tensor | None
    dropout: float | None
    seed: int | torch.Tensor | None
    deterministic: bool | None
    check_reads: bool | None
    threads: int | None
    group: Group
    """The ranks that share the sequence; all of them unless given."""
    check: bool | None
    """Whether ranks compare their arguments. By default each call on a CPU does, and on a GPU a partition's first."""


@overload
def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    partition: Partition,
    score: str | None = ...,
    *,
    params: Params | None = ...,
    return_lse: Literal[False] = ...,
    **options: Unpack[Options],
) -> torch.Tensor: ...


@overload
def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    partition: Partition,
    score: str | None = ...,
    *,
    params: Params | None = ...,
    return_lse: Literal[True],
    **options: Unpack[Options],
) -> tuple[torch.Tensor, torch.Tensor]: ...


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    partition: Partition,
    score: str | None = None,
    *,
    params: Params | None = None,
    return_lse: bool = False,
    **options: Unpack[Options],
) -> Any:
    """This rank's rows of attention over the whole sequence, under the partition's mask. Every rank must call it.

    q, k and v are this rank's shards, [batch, heads, its tokens, dim]. `params` are the score's, and are not sharded;
    the score can read the mask's too. Their gradients and the sinks' are this rank's share, to be summed over ranks.
    """
    run = torch.compiler.disable(_attention) if torch.compiler.is_compiling() else _attention  # type: ignore[no-untyped-call]
    results = run((q, k, v), partition, score, {} if params is None else params, dict(options))
    return results if return_lse else results[0]


class _Route:
    """What the layers on one rank share."""

    def __init__(self, partition: Partition, rank: int, device: torch.device) -> None:
        self.exchange = Exchange(partition, partition.needs, rank, device)
        self.q_positions, self.kv_positions = (
            torch.from_numpy(partition._positions_in(blocks)).int().to(device)
            for blocks in (partition.owners == rank, partition.needs[rank])
        )
        self.mask_params = {name: copied_to(device, value) for name, value in partition._params.items()}
        self.plans = PlanCache([self.q_positions, self.kv_positions, *self.mask_params.values()])


def _route_of(partition: Partition, rank: int, device: torch.device) -> _Route:
    return partition._once(("attention", rank, device), lambda: _Route(partition, rank, device))


def _attention(qkv: QKV, partition: Partition, score: str | None, params: Params, options: dict[str, Any]) -> Any:
    group, check = options.pop("group", None), options.pop("check", None)
    agree("attention", lambda: _checked(qkv, partition, score, params, options, group), qkv[0], partition, group, check)

    q, k, v = TORCH.autocast(qkv, options)
    rank = rank_in(group, partition)
    route = _route_of(partition, rank, q.device)
    mask_names = frozenset(route.mask_params)
    text = relocate(partition.mask, mask_names, score, mask_names.union(params))
    local = attention_of(text.mask, text.score)
    places = {text.q_positions: route.q_positions, text.kv_positions: route.kv_positions}
    params = {**params, **route.mask_params, **places, text.length: partition.length}
    options["q_offset"] = 0  # positions come from the tables
    if options.get("dropout"):
        options["seed"] = _seed_of(rank, q, options.get("seed"))

    q = with_contiguous_rows(q)
    fetched = (q, _with_tokens(k, len(route.kv_positions)), _with_tokens(v, len(route.kv_positions)))
    plan = None if TORCH.is_capturing(q) else route.plans._plan(local, fetched, params, options)
    return attend(
        local._source, local._program, (q, k, v), params, options, plan, None, None, _AcrossRanks(route.exchange, group)
    )


def _checked(
    qkv: QKV, partition: Partition, score: str | None, params: Params, options: Mapping[str, Any], group: Group
) -> dict[str, object]:
    """Refuses a bad call before anything is sent, and gives what must be the same on every rank."""
    rank = rank_in(group, partition)
    if unknown := sorted(options.keys() - Options.__annotations__.keys()):
        raise unsupported(f"{unknown[0]} in distributed attention, which takes {', '.join(Options.__annotations__)}")
    for name, tensor in zip("qkv", qkv, strict=True):
        if not (isinstance(tensor, torch.Tensor) and tensor.ndim == 4):
            raise Error(f"{name} must be a torch tensor of [batch, heads, this rank's tokens, dim]")
        if tensor.device != qkv[0].device or tensor.element_size() == 1:
            raise Error(
                f"{name} must hold floats of 16 or 32 bits on q's device, not {tensor.dtype} on {tensor.device}"
            )
        check_shard(name, tensor, _TOKENS, partition, rank)
    q, k, v = TORCH.autocast(qkv, options)
    sizes = {"batch": q.shape[0], "heads": q.shape[1], "kv_heads": k.shape[1]}
    for name, size in partition._sizes.items():
        if sizes[name] != size:
            raise Error(f"the partition was made for {name}={size}, but this call has {sizes[name]}")

    whole = attention_of(partition.mask, score)
    if twice := checked_params(params).keys() & partition._params.keys():
        raise Error(
            f"'{min(twice)}' is the mask's, so the partition binds it; for other values, make another", "binding"
        )
    if torch.is_grad_enabled() and (lost := partition._trained & whole._program.score_names):
        raise unsupported(f"a gradient for '{min(lost)}', which the partition copied; give the score's another name")
    # This judges the text, and the tables' lengths, as one process would. It compiles nothing.
    bound = {**params, **_route_of(partition, rank, q.device).mask_params}
    whole.workspace_bytes(*[_with_tokens(each, partition.length) for each in (q, k, v)], params=bound, **options)

    return {
        "the mask": partition.mask,
        "the score": score,
        "the batch, heads and key heads": tuple(sizes.values()),
        "the dims of k and v": (k.shape[-1], v.shape[-1]),
        "the dtype": q.dtype,
        "the score's parameters": _outline(params),
        "the options": _outline({name: options.get(name) for name in ("scale", "sinks", "dropout")}),
        "the need for gradients": TORCH.wants_gradients(qkv, params, options),
    }


def _outline(values: Mapping[str, Any]) -> dict[str, Any]:
    """Numbers as they are, and tensors by their shapes."""
    return {name: list(value.shape) if hasattr(value, "__len__") else value for name, value in sorted(values.items())}


def _with_tokens(tensor: torch.Tensor, tokens: int) -> torch.Tensor:
    """Stands in for a tensor of another length, where its data is not read."""
    batch, heads, _, dim = tensor.shape
    return tensor.new_empty(dim).expand(batch, heads, tokens, dim).requires_grad_(tensor.requires_grad)


def _seed_of(rank: int, q: torch.Tensor, seed: Any) -> Any:
    """Dropout goes by rows and columns, which every rank counts from 0, so one seed would repeat one pattern."""
    seed = TORCH.new_seed(q) if seed is None else seed
    return seed if isinstance(seed, float) else seed ^ (rank * _GOLDEN_RATIO % SEEDS)  # the call refuses a float


@dataclass
class _AcrossRanks(Sharing):
    """Autograd keeps only the shard, and backward fetches again, or every layer might keep the whole sequence."""

    exchange: Exchange
    group: Group

    def fetch(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.exchange.fetch(tensor, _TOKENS, self.group)

    def give_back(self, gradient: torch.Tensor) -> torch.Tensor:
        return self.exchange.give_back(gradient, _TOKENS, self.group)
