"""Lets the layers of a model share a plan through a mask object, where the caller knows nothing of plans."""

from collections.abc import Hashable
from typing import Any

import torch

from maskl._arrays import QKV, version_of
from maskl._attention import Attention
from maskl._plan import Plan, is_capturing, planned_values
from maskl._program import Program
from maskl._torch import TORCH, with_contiguous_rows


class PlanCache:
    """Holds the latest plan for each program, and reuses it only while it can tell that nothing has changed."""

    def __init__(self) -> None:
        self._plans: dict[Program, tuple[Hashable, Plan]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return PlanCache, ()

    def attend(self, attention: Attention, qkv: QKV, params: dict[str, Any], **options: Any) -> Any:
        q, k, v = [with_contiguous_rows(each) for each in TORCH.autocast(qkv, options)]
        return_lse = options.pop("return_lse", False)
        plan = None
        # A CUDA graph must hold the planning too, so that its replays follow the parameters.
        if TORCH.is_concrete(q) and not is_capturing(q):
            plan = self._plan(attention, (q, k, v), params, options)
        return attention(q, k, v, params=params, plan=plan, return_lse=return_lse, **options)

    def _plan(self, attention: Attention, qkv: QKV, params: dict[str, Any], options: dict[str, Any]) -> Plan | None:
        q, k, v = qkv
        program = attention._program
        key: list[Any] = [q.shape, k.shape, v.shape, q.dtype, k.dtype, q.device, TORCH.stream(q)]
        for name, value in planned_values(program, params, options):
            if not isinstance(value, torch.Tensor):
                key.append((name, type(value), value))
            elif (version := version_of(value)) is not None:
                key.append((name, value.data_ptr(), value.shape, value.stride(), value.dtype, version))
            else:
                return None
        entry = self._plans.get(program)
        trains = TORCH.will_run_backward(qkv, params, options)
        if entry is None or entry[0] != tuple(key) or (trains and not entry[1]._serves_backward):
            entry = self._plans[program] = tuple(key), attention.plan(q, k, v, params=params, **options)
        return entry[1]
