"""The gradients of a call on torch tensors."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import torch

from maskl import _passes
from maskl._arrays import QKV, Arrays
from maskl._error import unsupported
from maskl._plan import Plan
from maskl._program import Program

Key: TypeAlias = tuple[str, str]
"""("params", name) or ("options", name)."""

_ROW_ALIGNMENT = 16  # bytes


def gradients(
    arrays: Arrays,
    program: Program,
    qkv: QKV,
    params: Mapping[str, Any],
    options: Mapping[str, Any],
    plan: Plan | None,
    results: tuple[torch.Tensor, torch.Tensor],
    d_out: torch.Tensor | None,
    d_lse: torch.Tensor | None,
    wanted: Sequence[Key] = (),
) -> list[torch.Tensor]:
    """dq, dk, dv and then one gradient for each of `wanted`, from a forward call's arguments and its (out, lse)."""
    for group, name in wanted:
        if group == "options" and name != "sinks":
            raise unsupported(f"a gradient for {name}; detach it, or make it a parameter of the score")
    values = [params[name] if group == "params" else options[name] for group, name in wanted]
    sums = {key: _room_for(key, value, program, qkv[0]) for key, value in zip(wanted, values, strict=True)}
    d_params = {name: each for (group, name), each in sums.items() if group == "params" and name in program.score_names}
    if options.get("deterministic") is None and torch.are_deterministic_algorithms_enabled():
        options = {**options, "deterministic": True}

    d_qkv = [arrays.empty_output(each, each.shape[-1]) for each in qkv]
    given = (_readable(d_out, results[0]), d_lse, *d_qkv, d_params, sums.get(("options", "sinks")))
    _passes.backward(arrays, program, qkv, params, options, plan, results, given)
    return d_qkv + [each.to(value) for each, value in zip(sums.values(), values, strict=True)]


def _room_for(key: Key, value: torch.Tensor, program: Program, q: torch.Tensor) -> torch.Tensor:
    group, name = key
    if group == "params" and name not in program.score_names:
        return q.new_zeros(value.shape, dtype=value.dtype)  # only the mask reads it
    is_narrow_table = group == "params" and value.dim() > 0 and value.dtype in (torch.float16, torch.bfloat16)
    return q.new_empty(value.shape, dtype=value.dtype if is_narrow_table else torch.float32)


def _readable(d_out: torch.Tensor | None, out: torch.Tensor) -> torch.Tensor:
    """Autograd hands over any layout, such as one expanded number after sum(). The GPU reads whole aligned rows."""
    if d_out is None:
        return torch.zeros_like(out)
    *outer, last = d_out.stride()
    steps = [stride * d_out.element_size() for stride in outer]
    if last == 1 and all(step > 0 and step % _ROW_ALIGNMENT == 0 for step in (d_out.data_ptr(), *steps)):
        return d_out
    return d_out.clone(memory_format=torch.contiguous_format)


def refuse_second_derivative(*_: Any) -> NoReturn:
    raise unsupported("second derivatives, so attention's gradients cannot be differentiated again")
