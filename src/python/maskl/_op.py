"""The custom operators through which torch.compile and torch.export see a call. Eager calls do not come this way."""

from collections.abc import Mapping
from typing import Any

import torch

from maskl._attention import Attention
from maskl._error import Error
from maskl._plan import Plan, find_plan

# An operator takes no dicts, so named values travel in three lists. `slots` says, for each in turn, which dict it
# belongs to, its name, and which list holds it: "params:doc:tensor options:q_offset:int".
_LIBRARY = torch.library.Library("maskl", "DEF")  # type: ignore[no-untyped-call]
_LIBRARY.define(  # type: ignore[no-untyped-call]
    "attention(str mask, str score, Tensor q, Tensor k, Tensor v, str slots, Tensor[] tensors, SymInt[] ints, "
    "float[] floats, Tensor? plan, Tensor(a!) out, Tensor(b!)? lse, Tensor(c!)? workspace) -> ()"
)
# torch.compile traces the backward pass along with the forward one, so the refusal has to wait in an operator.
_LIBRARY.define("backward(Tensor gradient) -> Tensor")  # type: ignore[no-untyped-call]


def attend(
    attention: Attention,
    qkv: tuple[Any, Any, Any],
    params: Mapping[str, Any] | None,
    options: Mapping[str, Any],
    plan: Plan | None,
    outputs: tuple[Any, Any, Any],
) -> None:
    slots: list[str] = []
    tensors: list[torch.Tensor] = []
    ints: list[int] = []
    floats: list[float] = []
    for group, values in (("constants", attention._constants), ("params", params or {}), ("options", options)):
        for name, value in values.items():
            if value is None:
                continue
            if isinstance(value, torch.Tensor):
                kind = "tensor"
                tensors.append(value.detach())
            elif isinstance(value, (int, torch.SymInt)):
                kind = "bool" if isinstance(value, bool) else "int"
                ints.append(int(value) if isinstance(value, bool) else value)  # type: ignore[arg-type]
            elif isinstance(value, float):
                kind = "float"
                floats.append(value)
            elif isinstance(value, str) and value == "end":
                kind = "end"
            else:
                raise Error(f"when torch records a call, {name} must be a tensor or a Python number")
            slots.append(f"{group}:{name}:{kind}")
    q, k, v = [each.detach() for each in qkv]
    memory = None if plan is None else plan._memory
    mask, score = attention.mask or "", attention.score or ""
    torch.ops.maskl.attention(mask, score, q, k, v, " ".join(slots), tensors, ints, floats, memory, *outputs)


def backward(gradient: torch.Tensor) -> torch.Tensor:
    missing: torch.Tensor = torch.ops.maskl.backward(gradient)
    return missing


def _attention(
    mask: str,
    score: str,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    slots: str,
    tensors: list[torch.Tensor],
    ints: list[int],
    floats: list[float],
    memory: torch.Tensor | None,
    *outputs: torch.Tensor | None,
) -> None:
    from maskl._torch import TORCH

    lists: dict[str, Any] = {"tensor": iter(tensors), "int": iter(ints), "float": iter(floats)}
    lists["bool"] = map(bool, lists["int"])
    groups: dict[str, dict[str, Any]] = {"constants": {}, "params": {}, "options": {}}
    for slot in slots.split():
        group, name, kind = slot.split(":")
        groups[group][name] = "end" if kind == "end" else next(lists[kind])
    plan = None if memory is None else find_plan(memory, tensors)
    attention = Attention(mask, score, groups["constants"])
    attention._run(TORCH, (q, k, v), groups["params"], groups["options"], plan, outputs)


def _backward(gradient: torch.Tensor) -> torch.Tensor:
    raise Error(
        "MaskL has no backward pass yet, so it cannot give gradients; use another attention for training", "unsupported"
    )


torch.library.impl("maskl::attention", "default", _attention, lib=_LIBRARY)
torch.library.impl("maskl::backward", "default", _backward, lib=_LIBRARY)
torch.library.register_fake("maskl::attention", lambda *_: None, lib=_LIBRARY)
torch.library.register_fake("maskl::backward", lambda gradient: gradient.new_empty(()), lib=_LIBRARY)
