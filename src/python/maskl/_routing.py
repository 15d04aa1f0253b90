"""Chooses the way for a call that torch has to see: one with gradients, special tensors, or a recorder."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.autograd import forward_ad

from maskl import _autograd, _jagged, _op, _passes
from maskl._arrays import QKV
from maskl._error import Error, unsupported
from maskl._flat_call import flattened
from maskl._plan import Plan
from maskl._program import Program, Source, load
from maskl._torch import TORCH as TORCH
from maskl._torch import is_exporting


def _joined(q: torch.Tensor, tail: Any) -> torch.Tensor:
    """Joined here, both parts get their gradients, and whatever else torch does to q."""
    if not isinstance(tail, torch.Tensor) or tail.dtype != q.dtype or tail.shape[:-1] != q.shape[:-1]:
        raise Error(f"q_tail must be a tensor of q's dtype {q.dtype}, and its shape {tuple(q.shape)} but for its dim")
    if tail.device != q.device:
        raise Error(f"q_tail is on {tail.device}, but q is on {q.device}")
    return torch.cat([q, tail], -1)


def attend(
    source: Source,
    program: Program | None,
    qkv: QKV,
    params: Mapping[str, Any],
    options: Mapping[str, Any],
    plan: Plan | None,
    out: Any,
    workspace: Any,
    with_lse: bool,
) -> tuple[Any, Any]:
    """`program` is the source's, if the caller has it."""
    for name, buffer in (("out", out), ("workspace", workspace)):
        if isinstance(buffer, torch.Tensor) and buffer.requires_grad and torch.is_grad_enabled():
            raise Error(f"{name} requires grad, and would keep a history that no longer holds; detach it")
    if options.get("q_tail") is not None:
        qkv = (_joined(qkv[0], options["q_tail"]), qkv[1], qkv[2])
        options = {name: value for name, value in options.items() if name != "q_tail"}
    values = (*qkv, out, workspace, *params.values(), *options.values())
    trains = TORCH.wants_gradients(qkv, params, options)
    if TORCH.is_concrete(*values) and not qkv[0].is_nested:
        program = program or load(source)
        if trains:
            return _autograd.attend(source, program, qkv, params, options, plan, out, workspace)
        return _passes.attend(TORCH, program, qkv, params, options, plan, out, workspace, with_lse)

    def attend_plain(text: Source, qkv: QKV, params: Any, options: Any) -> tuple[Any, Any]:
        same = None if program is None or text is not source else program
        return attend(text, same, qkv, params, options, None, None, workspace, with_lse)

    tensors = [each for each in values if isinstance(each, torch.Tensor)]
    if any(hasattr(each, "device_mesh") for each in tensors):
        import maskl._sharded as sharded

        _refuse_out(out, "with a DTensor")
        return sharded.attend(attend_plain, source, qkv, params, options)
    if any(each.is_nested for each in tensors):
        _refuse_out(out, "with a nested tensor")
        return _jagged.attend(attend_plain, source, qkv, params, options)
    if torch._C._are_functorch_transforms_active():
        import maskl._transforms as transforms

        _refuse_out(out, "under a transform of torch.func")
        result, lse = transforms.attend(*flattened(source, qkv, params, options, None))
        return result, lse
    if forward_ad._current_level >= 0 and any(map(_has_tangent, tensors)):
        raise unsupported("forward mode differentiation")

    call = flattened(source, qkv, params, options, plan)
    if out is None:
        return _op.attend(call)
    # torch.compile guards on what requires grad, but an exported program may be run on anything.
    if trains or (is_exporting() and torch.is_grad_enabled()):
        _op.attend_into(call, out, None, workspace)
        return _op.attend(call)
    results = TORCH.new_results(qkv, options, out, with_lse)
    _op.attend_into(call, *results, workspace)
    return results


def _has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def _refuse_out(out: Any, when: str) -> None:
    if out is not None:
        raise unsupported(f"out= {when}")
