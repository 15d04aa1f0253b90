"""The autograd function that eager calls go through."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from maskl import _op, _passes
from maskl._arrays import QKV, version_of
from maskl._error import Error
from maskl._gradients import Key, gradients, refuse_second_derivative
from maskl._plan import UPDATED_TOO_SOON, Plan, planned_values
from maskl._program import Program, Source
from maskl._torch import TORCH

_SMALL_TABLE = 2**16  # elements


class Sharing:
    """How a call's k and v become those that the kernels read, in each pass. In one process they are the same."""

    def fetch(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def give_back(self, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


_UNSHARED = Sharing()


def attend(
    source: Source,
    program: Program,
    qkv: QKV,
    params: Mapping[str, Any],
    options: Mapping[str, Any],
    plan: Plan | None,
    out: Any,
    workspace: Any,
    sharing: Sharing = _UNSHARED,
) -> tuple[torch.Tensor, torch.Tensor]:
    groups = {"params": dict(params), "options": dict(options)}
    keys = [(group, name) for group in groups for name, value in groups[group].items() if torch.is_tensor(value)]
    tensors = [groups[group].pop(name) for group, name in keys]
    call = _Call(source, program, groups, keys, plan, sharing)
    results: tuple[torch.Tensor, torch.Tensor] = _Attend.apply(call, (out, workspace), *qkv, *tensors)  # type: ignore[no-untyped-call]
    return results


class _Call:
    """A call without its tensors, which autograd must hold itself, or checkpointing could not drop them."""

    def __init__(
        self,
        source: Source,
        program: Program,
        others: dict[str, dict[str, Any]],
        keys: list[Key],
        plan: Plan | None,
        sharing: Sharing,
    ) -> None:
        self.source = source
        self.program = program
        self.keys = keys
        self.plan = plan
        self.plan_updates = 0 if plan is None else plan._updates
        self.sharing = sharing
        self._others = others
        self._snapshots: dict[Key, tuple[Any, int | None]] = {}

    def groups(self, tensors: Sequence[torch.Tensor]) -> dict[str, dict[str, Any]]:
        """The params and the options."""
        groups = {group: dict(values) for group, values in self._others.items()}
        for (group, name), tensor in zip(self.keys, tensors, strict=True):
            groups[group][name] = tensor
        return groups

    def take_snapshots(self, groups: Mapping[str, Mapping[str, Any]], q: torch.Tensor) -> None:
        """Copies what could change unseen before backward: torch counts no write through NumPy or `.data`.

        A plan that serves backward notices a change by itself, and a table of pairs would cost too much to copy.
        """
        unplanned = self.plan is None or not self.plan._serves_backward
        in_mask = planned_values(self.program, groups["params"], groups["options"]) if unplanned else []
        largest = max(_SMALL_TABLE, q.numel() // 8)
        small = {id(value): value for _, value in in_mask if torch.is_tensor(value) and value.numel() <= largest}
        copies = {identity: value.clone() for identity, value in small.items()}
        for group, values in groups.items():
            for name, value in values.items():
                if id(value) in copies:
                    self._snapshots[group, name] = copies[id(value)], version_of(value)
                elif isinstance(value, np.ndarray):
                    self._snapshots[group, name] = value.copy(), None

    def restore_snapshots(self, groups: Mapping[str, dict[str, Any]]) -> None:
        """Fails on a change that shows without waiting for a GPU. Any other does no harm, as the copy is used."""
        for (group, name), (copy, version) in self._snapshots.items():
            now = groups[group][name]
            if isinstance(now, np.ndarray):
                changed = now.tobytes() != copy.tobytes()
            else:
                may_differ = now.is_cpu or version_of(now) != version
                changed = may_differ and not torch.equal(now.nan_to_num(), copy.nan_to_num())
                groups[group][name] = copy
            if changed:
                raise Error(f"{name} was changed between forward and backward; change it later, or pass a copy")


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, buffers: tuple[Any, Any], *inputs: Any) -> tuple[torch.Tensor, torch.Tensor]:
        q, k, v, *tensors = inputs
        groups = call.groups(tensors)
        qkv = q, call.sharing.fetch(k), call.sharing.fetch(v)
        out, lse = _passes.attend(
            TORCH, call.program, qkv, groups["params"], groups["options"], call.plan, *buffers, True
        )
        if out is buffers[0]:
            out = out.detach()  # the caller's buffer stays out of the graph
        call.take_snapshots(groups, q)
        ctx.call = call
        ctx.save_for_backward(out, lse, *inputs)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: torch.Tensor | None, d_lse: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        call: _Call = ctx.call
        if call.plan is not None and call.plan._updates != call.plan_updates:
            raise Error(UPDATED_TOO_SOON)
        saved = ctx.saved_tensors
        wanted = [key for key, needed in zip(call.keys, ctx.needs_input_grad[5:], strict=True) if needed]
        if torch.is_grad_enabled():
            found = _Final.apply(lambda: _differentiate(call, saved, d_out, d_lse, wanted), *saved, d_out, d_lse)  # type: ignore[no-untyped-call]
        else:
            found = _differentiate(call, saved, d_out, d_lse, wanted)
        by_key = dict(zip(wanted, found[3:], strict=True))
        return None, None, *found[:3], *[by_key.get(key) for key in call.keys]


def _differentiate(
    call: _Call, saved: Sequence[torch.Tensor], d_out: Any, d_lse: Any, wanted: list[Key]
) -> tuple[torch.Tensor, ...]:
    out, lse, q, k, v, *tensors = saved
    plan = call.plan
    if plan is not None and not plan._was_made_from(tensors):
        plan = None  # checkpointing or offloading has made the tensors again, elsewhere
    groups = call.groups(tensors)
    call.restore_snapshots(groups)
    qkv = q, call.sharing.fetch(k), call.sharing.fetch(v)
    rest = groups["params"], groups["options"], plan, (out, lse), d_out, d_lse, wanted
    if TORCH.is_concrete(q, d_out, d_lse):
        dq, dk, dv, *others = gradients(TORCH, call.program, qkv, *rest)
    else:
        dq, dk, dv, *others = _op.gradients(call.source, qkv, *rest)
    del qkv
    return dq, call.sharing.give_back(dk), call.sharing.give_back(dv), *others


class _Final(torch.autograd.Function):
    """Ties gradients to all that they came from, so that every way of differentiating them again meets the refusal."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], tuple[torch.Tensor, ...]], *_: Any) -> tuple[torch.Tensor, ...]:
        return compute()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        refuse_second_derivative()
