"""A call in the only form that torch's operators take: strings, tensors, and lists of one type."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from maskl._arrays import QKV
from maskl._error import Error
from maskl._gradients import Key
from maskl._plan import Plan
from maskl._program import Source


class FlatCall(NamedTuple):
    """The arguments that every operator starts with.

    Named values travel in three lists. `slots` says, for each in turn, which dict it belongs to, its name, and which
    list holds it: "params:doc:tensor options:q_offset:int".
    """

    mask: str
    score: str
    q: Any
    k: Any
    v: Any
    slots: str
    tensors: list[Any]
    ints: list[int]
    floats: list[float]
    plan: Any


SCHEMA = (
    "str mask, str score, Tensor q, Tensor k, Tensor v, str slots, Tensor[] tensors, SymInt[] ints, float[] floats, "
    "Tensor? plan"
)
LENGTH = len(FlatCall._fields)


def flattened(
    source: Source, qkv: QKV, params: Mapping[str, Any], options: Mapping[str, Any], plan: Plan | None
) -> FlatCall:
    for name, value in (("k", qkv[1]), ("v", qkv[2])):
        if not isinstance(value, torch.Tensor):
            raise Error(f"when torch records a call, {name} must be a tensor, not {type(value).__name__}")
    slots: list[str] = []
    tensors: list[torch.Tensor] = []
    ints: list[int] = []
    floats: list[float] = []
    bundle = {source.bundle: source.allow_compiling} if source.bundle else {}
    for group, values in (
        ("bundle", bundle),
        ("constants", source.constants),
        ("params", params),
        ("options", options),
    ):
        for name, given in values.items():
            value = _from_numpy(given)
            if value is None:
                continue
            if isinstance(value, torch.Tensor):
                kind = "tensor"
                tensors.append(value)
            elif isinstance(value, (int, torch.SymInt)):
                kind = "bool" if isinstance(value, bool) else "int"
                ints.append(int(value) if isinstance(value, bool) else value)  # type: ignore[arg-type]
            elif isinstance(value, (float, torch.SymFloat)):
                if _varies(value):
                    # torch compiles again for each float that an operator is given, but not for one in arithmetic.
                    kind = "varying"
                    tensors.append(torch.ones((), dtype=torch.float64, device="cpu") * value)  # type: ignore[operator]
                else:
                    kind = "float"
                    floats.append(value)  # type: ignore[arg-type]
            elif isinstance(value, str) and value == "end":
                kind = "end"
            else:
                raise Error(f"when torch records a call, {name} must be a tensor or a number")
            slots.append(f"{group}:{name}:{kind}")
    memory = None if plan is None else plan._memory
    return FlatCall(source.mask or "", source.score or "", *qkv, " ".join(slots), tensors, ints, floats, memory)


def _from_numpy(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy())
    return value.item() if isinstance(value, np.generic) else value


def _varies(number: Any) -> bool:
    if not torch.compiler.is_compiling():
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(number)


def holds_varying_floats(call: FlatCall) -> bool:
    return ":varying " in call.slots + " "


def tensor_keys(call: FlatCall) -> list[Key]:
    """What each of `call.tensors` is."""
    slots = [slot.split(":") for slot in call.slots.split()]
    return [(group, name) for group, name, kind in slots if kind in ("tensor", "varying")]


def named_values(call: FlatCall) -> dict[str, dict[str, Any]]:
    """The dicts that were flattened. A float that varies stays in its tensor."""
    lists: dict[str, Any] = {"tensor": iter(call.tensors), "int": iter(call.ints), "float": iter(call.floats)}
    lists["bool"], lists["varying"] = map(bool, lists["int"]), lists["tensor"]
    groups: dict[str, dict[str, Any]] = {"bundle": {}, "constants": {}, "params": {}, "options": {}}
    for slot in call.slots.split():
        group, name, kind = slot.split(":")
        groups[group][name] = "end" if kind == "end" else next(lists[kind])
    return groups


def restored(call: FlatCall) -> tuple[Source, QKV, dict[str, Any], dict[str, Any]]:
    """What `flattened` was given, but for the plan. The tensors must have memory."""
    groups = named_values(call)
    for slot in call.slots.split() if holds_varying_floats(call) else ():
        group, name, kind = slot.split(":")
        if kind == "varying":
            groups[group][name] = groups[group][name].item()
    source = Source(call.mask, call.score, groups["constants"], *next(iter(groups["bundle"].items()), ()))
    return source, (call.q, call.k, call.v), groups["params"], groups["options"]
