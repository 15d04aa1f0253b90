"""DTensors. Each rank attends to its own sequences and heads, and the text still sees the whole tensor's b and h."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from maskl._arrays import QKV, SEEDS
from maskl._error import Error
from maskl._program import Source
from maskl._text import substitute

_BATCH, _HEADS = 0, 1
# What a tensor's last axes run along.
_SPLIT_LIKE: dict[str, tuple[int | None, ...]] = {
    **dict.fromkeys(["q_offset", "kv_offset", "q_lens", "kv_lens"], (_BATCH,)),
    **dict.fromkeys(["q_scale", "k_scale", "v_scale"], (_BATCH, _HEADS)),
    "page_table": (_BATCH, None),
    "sinks": (_HEADS,),
}
_GOLDEN_RATIO = 0x9E3779B97F4A7C15

_substituted = torch.compiler.assume_constant_result(lambda text, pairs: text and substitute(text, dict(pairs)))  # type: ignore[no-untyped-call]


def attend(
    attend_plain: Callable[..., tuple[Any, Any]],
    source: Source,
    qkv: QKV,
    params: Mapping[str, Any],
    options: Mapping[str, Any],
) -> tuple[Any, Any]:
    q, k, _ = qkv
    if not all(isinstance(each, DTensor) and each.device_mesh == getattr(q, "device_mesh", None) for each in qkv):
        raise Error(
            "with a DTensor, q, k and v must all be DTensors on one mesh; or pass its to_local() or full_tensor()"
        )
    mesh = q.device_mesh
    placements, shares, mine = _split(q, k, options.get("page_table") is not None)

    def whole(value: Any) -> Any:
        """Each rank reads all of a table, and adds its own share to the gradient."""
        if not isinstance(value, DTensor):
            if not getattr(value, "requires_grad", False):
                return value
            value = DTensor.from_local(value, mesh, [Replicate()] * mesh.ndim)
        elif value.device_mesh != mesh:
            raise Error("every DTensor of a call must be on q's mesh")
        summed = [Partial() if each.is_shard() else each for each in placements]
        return value.full_tensor(grad_placements=summed)

    local_options = {name: whole(value) for name, value in options.items()}
    for name, axes in _SPLIT_LIKE.items():
        for place, axis in enumerate(axes, -len(axes)):
            value = local_options.get(name)
            if axis is None or not isinstance(value, torch.Tensor) or value.ndim < -place or value.shape[place] == 1:
                continue
            if value.shape[place] % shares[axis]:
                raise Error(f"{name} has {value.shape[place]} entries, which do not fit q's shape {tuple(q.shape)}")
            local_options[name] = value.chunk(shares[axis], place)[mine[axis]]
    if options.get("dropout") and not isinstance(local_options["seed"], float):
        # Dropout goes by the local b and h, so one seed would repeat one pattern.
        share = mine[_BATCH] * shares[_HEADS] + mine[_HEADS]
        local_options["seed"] = local_options["seed"] ^ (share * _GOLDEN_RATIO % SEEDS)

    local = tuple([each.redistribute(placements=placements).to_local() for each in qkv])
    local_params = {name: whole(value) for name, value in params.items()}
    results = attend_plain(_shifted(source, q, k, shares, mine), local, local_params, local_options)
    out, lse = [None if each is None else DTensor.from_local(each, mesh, placements) for each in results]
    return out, lse


def _split(q: Any, k: Any, paged: bool) -> tuple[list[Placement], list[int], list[int]]:
    """q's placements where they split the batch or the heads evenly; for each, the number of shares and this rank's."""
    mesh = q.device_mesh
    has_batch_axis = q.ndim == k.ndim == 4 and not paged
    placements: list[Placement] = []
    shares, mine = [1, 1], [0, 0]
    for index, placement in enumerate(q.placements):
        axis = placement.dim if type(placement) is Shard else None
        ranks = mesh.size(index)
        splits = axis == _HEADS or (axis == _BATCH and has_batch_axis)
        if axis is not None and splits and all(x.shape[axis] % (shares[axis] * ranks) == 0 for x in (q, k)):
            shares[axis] *= ranks
            mine[axis] = mine[axis] * ranks + mesh.get_local_rank(index)
            placements.append(placement)
        else:
            placements.append(Replicate())
    return placements, shares, mine


def _shifted(source: Source, q: Any, k: Any, shares: list[int], mine: list[int]) -> Source:
    meanings = []
    if shares[_BATCH] > 1:
        meanings.append(("b", f"b + {int(q.shape[0]) // shares[_BATCH] * mine[_BATCH]}"))
    if shares[_HEADS] > 1:
        meanings.append(("h", f"h + num_heads * {mine[_HEADS]}"))
        meanings += [(name, f"{name} * {shares[_HEADS]}") for name in ("num_heads", "num_kv_heads")]
    mask, score = _substituted(source.mask, tuple(meanings)), _substituted(source.score, tuple(meanings))
    if mask == source.mask and score == source.score:
        return source
    if not source.allow_compiling:
        raise Error("text that reads b or h needs new kernels for a shard, and this bundle does not allow compiling")
    return Source(mask, score, source.constants)
