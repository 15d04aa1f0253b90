"""Forward and backward in the native library, on tensors that have memory. Nothing here records a gradient."""

from collections.abc import Mapping
from typing import Any

from maskl._arrays import QKV, Arrays
from maskl._plan import Plan
from maskl._program import Program


def attend(
    arrays: Arrays,
    program: Program,
    qkv: QKV,
    params: Mapping[str, Any],
    options: Mapping[str, Any],
    plan: Plan | None,
    out: Any,
    workspace: Any,
    with_lse: bool,
    trains: bool = False,
) -> tuple[Any, Any]:
    """The output, which is new unless it is given, and the log-sum-exp if that is wanted."""
    results = arrays.new_results(qkv, options, out, with_lse, trains)
    if out is not None:
        arrays.mark_changed(out)
    forward(arrays, program, qkv, params, options, plan, *results, workspace)
    return results


def forward(
    arrays: Arrays,
    program: Program,
    qkv: QKV,
    params: Mapping[str, Any],
    options: Mapping[str, Any],
    plan: Plan | None,
    out: Any,
    lse: Any,
    workspace: Any,
) -> None:
    call = arrays.native_call(qkv, params, options)
    native_plan = None if plan is None else plan._for_running(call[-1])
    with arrays.event("maskl.forward"):
        program.native.forward(call, native_plan, out, lse, workspace, arrays.allocate)


def backward(
    arrays: Arrays,
    program: Program,
    qkv: QKV,
    params: Mapping[str, Any],
    options: Mapping[str, Any],
    plan: Plan | None,
    results: tuple[Any, Any],
    gradients: tuple[Any, ...],
) -> None:
    """A plan that does not serve backward is passed over."""
    call = arrays.native_call(qkv, params, options)
    native_plan = plan._for_running(call[-1]) if plan is not None and plan._serves_backward else None
    with arrays.event("maskl.backward"):
        program.native.backward(call, native_plan, *results, gradients, arrays.allocate)
