"""The custom operators through which torch.compile and torch.export see a call. Eager calls do not come this way."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from maskl import _autograd
from maskl._attention import Attention
from maskl._error import Error
from maskl._plan import Plan, find_plan
from maskl._torch import TORCH


class _Call(NamedTuple):
    """The arguments that every operator starts with.

    An operator takes no dicts, so named values travel in three lists. `slots` says, for each in turn, which dict it
    belongs to, its name, and which list holds it: "params:doc:tensor options:q_offset:int".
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


_CALL = (
    "str mask, str score, Tensor q, Tensor k, Tensor v, str slots, Tensor[] tensors, SymInt[] ints, float[] floats, "
    "Tensor? plan"
)
_CALL_LENGTH = len(_Call._fields)
_TENSORS = _Call._fields.index("tensors")


def attend(
    attention: Attention,
    qkv: tuple[Any, Any, Any],
    params: Mapping[str, Any] | None,
    options: Mapping[str, Any],
    plan: Plan | None,
    outputs: tuple[Any, Any, Any],
) -> None:
    mask, score, q, k, v, slots, tensors, *rest = _flattened(attention, qkv, params, options, plan)
    q, k, v, *tensors = [each.detach() for each in (q, k, v, *tensors)]
    torch.ops.maskl.attention(mask, score, q, k, v, slots, tensors, *rest, *outputs)


def attend_with_gradients(
    attention: Attention,
    qkv: tuple[Any, Any, Any],
    params: Mapping[str, Any] | None,
    options: Mapping[str, Any],
    plan: Plan | None,
    out: Any,
    workspace: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    if out is not None:  # an operator that writes to its arguments cannot have gradients
        attend(attention, qkv, params, options, plan, (out, None, workspace))
    result, lse = torch.ops.maskl.forward(*_flattened(attention, qkv, params, options, plan))
    return result, lse


def _flattened(
    attention: Attention,
    qkv: tuple[Any, Any, Any],
    params: Mapping[str, Any] | None,
    options: Mapping[str, Any],
    plan: Plan | None,
) -> _Call:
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
                tensors.append(value)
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
    memory = None if plan is None else plan._memory
    return _Call(attention.mask or "", attention.score or "", *qkv, " ".join(slots), tensors, ints, floats, memory)


def _restored(call: _Call) -> tuple[Attention, tuple[Any, Any, Any], dict[str, Any], dict[str, Any], Plan | None]:
    """What `_flattened` was given."""
    lists: dict[str, Any] = {"tensor": iter(call.tensors), "int": iter(call.ints), "float": iter(call.floats)}
    lists["bool"] = map(bool, lists["int"])
    groups: dict[str, dict[str, Any]] = {"constants": {}, "params": {}, "options": {}}
    for slot in call.slots.split():
        group, name, kind = slot.split(":")
        groups[group][name] = "end" if kind == "end" else next(lists[kind])
    plan = None if call.plan is None else find_plan(call.plan, call.tensors)
    attention = Attention(call.mask, call.score, groups["constants"])
    return attention, (call.q, call.k, call.v), groups["params"], groups["options"], plan


def _attention(*arguments: Any) -> None:
    attention, qkv, params, options, plan = _restored(_Call(*arguments[:_CALL_LENGTH]))
    attention._run(TORCH, qkv, params, options, plan, arguments[_CALL_LENGTH:])


def _forward(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    attention, qkv, params, options, plan = _restored(_Call(*arguments))
    out, lse = TORCH.new_results(qkv, options, None, with_lse=True, trains=True)
    attention._run(TORCH, qkv, params, options, plan, (out, lse, None))
    return out, lse


def _fake_forward(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    call = _Call(*arguments)
    return TORCH.new_results((call.q, call.k, call.v), {}, None, with_lse=True)


def _backward(*arguments: Any) -> list[torch.Tensor]:
    call = _Call(*arguments[:_CALL_LENGTH])
    out, lse, d_out, d_lse, wanted = arguments[_CALL_LENGTH:]
    slots = [slot.split(":") for slot in call.slots.split()]
    keys = [(group, name) for group, name, kind in slots if kind == "tensor"]
    return _autograd.gradients(*_restored(call), (out, lse), d_out, d_lse, [keys[index] for index in wanted])


def _fake_backward(*arguments: Any) -> list[torch.Tensor]:
    call = _Call(*arguments[:_CALL_LENGTH])
    values = [call.tensors[index] for index in arguments[-1]]
    d_qkv = [TORCH.empty_output(each, each.shape[-1]) for each in (call.q, call.k, call.v)]
    return d_qkv + [value.new_empty(value.shape) for value in values]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    call = _Call(*inputs)
    ctx.save_for_backward(*output, call.q, call.k, call.v, call.plan, *call.tensors)
    ctx.call = call._replace(q=None, k=None, v=None, plan=None, tensors=[])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: torch.Tensor | None, d_lse: torch.Tensor | None) -> tuple[Any, ...]:
    out, lse, q, k, v, plan, *tensors = ctx.saved_tensors
    call = ctx.call._replace(q=q, k=k, v=v, plan=plan, tensors=tensors)
    wanted = [index for index, needed in enumerate(ctx.needs_input_grad[_TENSORS]) if needed]
    dq, dk, dv, *rest = torch.ops.maskl.backward(*call, out, lse, d_out, d_lse, wanted)
    by_index = dict(zip(wanted, rest, strict=True))
    # torch takes an empty list of numbers for a list of tensors, and wants one back.
    numbers: list[Any] = [None if values else [] for values in (call.ints, call.floats)]
    return None, None, dq, dk, dv, None, [by_index.get(index) for index in range(len(tensors))], *numbers, None


_LIBRARY = torch.library.Library("maskl", "DEF")  # type: ignore[no-untyped-call]


def _define(name: str, more_arguments: str, results: str, run: Any, fake: Any) -> None:
    _LIBRARY.define(f"{name}({_CALL}{more_arguments}) -> {results}")  # type: ignore[no-untyped-call]
    torch.library.impl(f"maskl::{name}", "default", run, lib=_LIBRARY)
    torch.library.register_fake(f"maskl::{name}", fake, lib=_LIBRARY)


_define("attention", ", Tensor(a!) out, Tensor(b!)? lse, Tensor(c!)? workspace", "()", _attention, lambda *_: None)
_define("forward", "", "(Tensor, Tensor)", _forward, _fake_forward)
_define(
    "backward",
    ", Tensor out, Tensor lse, Tensor? d_out, Tensor? d_lse, int[] wanted",
    "Tensor[]",
    _backward,
    _fake_backward,
)
torch.library.register_autograd("maskl::forward", _differentiate, setup_context=_save, lib=_LIBRARY)
