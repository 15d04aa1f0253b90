"""Forward and backward in the native library, on tensors that have memory. Nothing here records a gradient."""

from collections.abc import Mapping
from typing import Any

from maskl import _faults
from maskl._arrays import QKV, Arrays
from maskl._native import Status
from maskl._plan import Plan
from maskl._program import Program

_STREAM = 5  # its place in a native call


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
    lse: Any = None,
) -> tuple[Any, Any]:
    """The output, and the log-sum-exp if that is wanted. Each is new unless it is given.

    The unused rows of a new output are cleared, so that they show no old memory.
    """
    is_new = out is None
    if not is_new:
        arrays.mark_changed(out)
    if lse is None:
        out, lse = arrays.new_results(qkv, options, out, with_lse)
    call = arrays.native_call(qkv, params, options, _status_of(program, plan))
    native_plan = None if plan is None else plan._for_running(call[_STREAM])
    with arrays.event("maskl.forward"):
        program.native.forward(call, native_plan, out, lse, workspace, arrays.allocate, is_new)
    return out, lse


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
    call = arrays.native_call(qkv, params, options, _status_of(program, plan))
    native_plan = plan._for_running(call[_STREAM]) if plan is not None and plan._serves_backward else None
    with arrays.event("maskl.backward"):
        program.native.backward(call, native_plan, *results, gradients, arrays.allocate)


def _status_of(program: Program, plan: Plan | None) -> Status:
    """Compiled code has only the text of an Attention, but its plan leads to the Attention's own status."""
    if program.status is not _faults.UNHELD:
        return program.status
    _faults.warn()
    return program.status if plan is None or plan._native is None else plan._program.status
