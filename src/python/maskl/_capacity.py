"""The bounds that one plan can be made for, from shapes alone."""

from __future__ import annotations

import operator
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from maskl._error import Error, as_mapping
from maskl._libraries import arrays_of
from maskl._plan import Plan
from maskl._program import Program
from maskl._types import Params

_SIZES = "head_dim value_dim heads kv_heads batch max_q_len max_kv_len q_tokens kv_tokens page_size".split()  # noqa: SIM905


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """What `Attention.plan_for` plans for. Every call has these types and heads, and at most these sizes."""

    __module__ = "maskl"

    dtype: Any
    """Of q: torch's, or NumPy's for NumPy arrays."""
    device: Any = "cpu"
    heads: int
    head_dim: int
    kv_heads: int | None = None
    value_dim: int | None = None
    kv_dtype: Any = None
    batch: int
    max_q_len: int
    max_kv_len: int
    q_tokens: int | None = None
    """The tokens of a packed q. None means that it is not packed."""
    kv_tokens: int | None = None
    page_size: int | None = None
    params: Params = field(default_factory=dict)
    """Only their types and shapes are read, so meta tensors will do. Every call gives the mask's in these shapes."""


def _empty(dtype: Any, device: Any) -> Any:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(dtype, torch.dtype):
        return torch.empty(1, dtype=dtype, device=device)
    if str(device) != "cpu":
        raise Error(f"a capacity on {device} needs one of torch's dtypes, not {dtype!r}")
    return np.empty(1, dtype)


def _is_meta(value: Any) -> bool:
    return bool(getattr(value, "is_meta", False))


def native_capacity(
    program: Program, capacity: Capacity, options: Mapping[str, Any]
) -> tuple[tuple[Any, ...], list[int]]:
    """A call whose tensors give the types and the device, and the sizes."""
    if not isinstance(capacity, Capacity):
        raise Error(f"capacity must be a maskl.Capacity, not {type(capacity).__name__}")
    q = _empty(capacity.dtype, capacity.device)
    k = q if capacity.kv_dtype is None else _empty(capacity.kv_dtype, capacity.device)
    params = {
        name: q.new_empty((), dtype=value.dtype).expand(value.shape) if _is_meta(value) else value
        for name, value in as_mapping("params", capacity.params).items()
    }
    sizes = [operator.index(getattr(capacity, name) or 0) for name in _SIZES]
    return arrays_of(q).native_call((q, k, k), params, options, program.status), sizes


def plan_for(program: Program, capacity: Capacity, workspace: Any, options: Mapping[str, Any]) -> Plan:
    call, sizes = native_capacity(program, capacity, options)
    q, arrays = call[0], arrays_of(call[0])
    if workspace is None:
        workspace = arrays.allocate(q, program.native.plan_bytes_for(call, sizes))
    plan = Plan({name: value for name, value in capacity.params.items() if not _is_meta(value)}, options)
    plan._has_capacity = True
    native = program.native.plan_for(call, sizes, workspace)
    plan._adopt(native, workspace, arrays, program, q, (capacity.max_q_len, capacity.max_kv_len))
    return plan
