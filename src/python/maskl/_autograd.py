"""Gradients of a call on torch tensors, and the autograd function that eager calls go through."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch.autograd.function import once_differentiable

from maskl._attention import Attention
from maskl._error import Error, unsupported
from maskl._plan import Plan
from maskl._torch import TORCH

Key: TypeAlias = tuple[str, str]
"""("params", name) or ("options", name)."""

_ROW_ALIGNMENT = 16  # bytes


def gradients(
    attention: Attention,
    qkv: Sequence[torch.Tensor],
    params: Mapping[str, Any],
    options: Mapping[str, Any],
    plan: Plan | None,
    results: Sequence[torch.Tensor],
    d_out: torch.Tensor | None,
    d_lse: torch.Tensor | None,
    wanted: Sequence[Key] = (),
) -> list[torch.Tensor]:
    """dq, dk, dv and then one gradient for each of `wanted`, from a forward call's arguments and its (out, lse).

    A plan that does not serve backward is passed over.
    """
    q, k, v = qkv
    out, lse = results
    program, stream = attention._program, TORCH.stream(q)
    for group, name in wanted:
        if group == "options" and name != "sinks":
            raise unsupported(f"a gradient for {name}; detach it, or make it a parameter of the score")
    values = [params[name] if group == "params" else options[name] for group, name in wanted]
    sums = {
        key: q.new_zeros(value.shape, dtype=torch.float32)  # what only the mask reads stays 0
        for key, value in zip(wanted, values, strict=True)
    }
    d_params = {name: each for (group, name), each in sums.items() if group == "params" and name in program.score_names}
    if options.get("deterministic") is None and torch.are_deterministic_algorithms_enabled():
        options = {**options, "deterministic": True}

    d_qkv = [TORCH.empty_output(each, each.shape[-1]) for each in qkv]
    given = (_readable(d_out, out), d_lse, *d_qkv, d_params, sums.get(("options", "sinks")))
    native_plan = plan._for_running(stream) if plan is not None and plan._serves_backward else None
    program.native.backward((q, k, v, params, options, stream), native_plan, out, lse, given, TORCH.allocate)
    return d_qkv + [each.to(value) for each, value in zip(sums.values(), values, strict=True)]


def _readable(d_out: torch.Tensor | None, out: torch.Tensor) -> torch.Tensor:
    """Autograd hands over any layout, such as one expanded number after sum(). The GPU reads whole aligned rows."""
    if d_out is None:
        return torch.zeros_like(out)
    *outer, last = d_out.stride()
    steps = [stride * d_out.element_size() for stride in outer]
    if last == 1 and all(step > 0 and step % _ROW_ALIGNMENT == 0 for step in (d_out.data_ptr(), *steps)):
        return d_out
    return d_out.clone(memory_format=torch.contiguous_format)


class Sharing:
    """How a call's k and v become those that the kernels read, in each pass. In one process they are the same."""

    def fetch(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def give_back(self, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


_UNSHARED = Sharing()


def attend(
    attention: Attention,
    qkv: tuple[Any, Any, Any],
    params: Mapping[str, Any] | None,
    options: Mapping[str, Any],
    plan: Plan | None,
    out: Any,
    workspace: Any,
    sharing: Sharing = _UNSHARED,
) -> tuple[torch.Tensor, torch.Tensor]:
    groups = {"params": dict(params or {}), "options": dict(options)}
    keys = [(group, name) for group in groups for name, value in groups[group].items() if torch.is_tensor(value)]
    tensors = [groups[group].pop(name) for group, name in keys]
    call = _Call(attention, groups, keys, plan, sharing)
    results: tuple[torch.Tensor, torch.Tensor] = _Attend.apply(call, (out, workspace), *qkv, *tensors)  # type: ignore[no-untyped-call]
    return results


class _Call:
    """A call without its tensors, which autograd must hold itself, or checkpointing could not drop them."""

    def __init__(
        self,
        attention: Attention,
        others: dict[str, dict[str, Any]],
        keys: list[Key],
        plan: Plan | None,
        sharing: Sharing,
    ) -> None:
        self.attention = attention
        self.keys = keys
        self.plan = plan
        self.plan_updates = 0 if plan is None else plan._updates
        self.sharing = sharing
        self._others = others

    def params_and_options(self, tensors: Sequence[torch.Tensor]) -> tuple[dict[str, Any], dict[str, Any]]:
        groups = {group: dict(values) for group, values in self._others.items()}
        for (group, name), tensor in zip(self.keys, tensors, strict=True):
            groups[group][name] = tensor
        return groups["params"], groups["options"]


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, buffers: tuple[Any, Any], *inputs: Any) -> tuple[torch.Tensor, torch.Tensor]:
        q, k, v, *tensors = inputs
        params, options = call.params_and_options(tensors)
        k, v = call.sharing.fetch(k), call.sharing.fetch(v)
        out, lse = call.attention._attend(
            TORCH, (q, k, v), params, options, call.plan, *buffers, with_lse=True, trains=True
        )
        if out is buffers[0]:
            out = out.detach()  # the caller's buffer stays out of the graph
        ctx.call = call
        ctx.save_for_backward(out, lse, *inputs)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: torch.Tensor | None, d_lse: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        call: _Call = ctx.call
        plan = call.plan
        if plan is not None and plan._updates != call.plan_updates:
            raise Error("the plan was updated between forward and backward; update it later, or make another plan")
        out, lse, q, k, v, *tensors = ctx.saved_tensors
        if plan is not None and not plan._was_made_from(tensors):
            plan = None  # checkpointing or offloading has made the tensors again, elsewhere
        wanted = [key for key, needed in zip(call.keys, ctx.needs_input_grad[5:], strict=True) if needed]
        params, options = call.params_and_options(tensors)
        k, v = call.sharing.fetch(k), call.sharing.fetch(v)
        dq, dk, dv, *rest = gradients(
            call.attention, (q, k, v), params, options, plan, (out, lse), d_out, d_lse, wanted
        )
        del k, v
        dk, dv = call.sharing.give_back(dk), call.sharing.give_back(dv)
        by_key = dict(zip(wanted, rest, strict=True))
        return None, None, dq, dk, dv, *[by_key.get(key) for key in call.keys]
