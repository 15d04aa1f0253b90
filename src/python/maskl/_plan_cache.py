"""Lets the layers of a model share a plan through a mask object, where the caller knows nothing of plans."""

from collections.abc import Hashable, Iterable
from typing import Any

import torch

from maskl._arrays import QKV
from maskl._attention import Attention
from maskl._plan import Plan, planned_values
from maskl._program import Program
from maskl._torch import TORCH, with_contiguous_rows


class PlanCache:
    """Holds the latest plan for each program, if nothing that it was made from can change.

    A write through NumPy or `.data` leaves no trace, so a mask that reads a tensor is planned for each call, unless
    that tensor is `private`: one that nobody but the cache's owner can reach, and that the owner never writes.
    """

    def __init__(self, private: Iterable[Any] = ()) -> None:
        self.private = list(private)
        self._plans: dict[Program, tuple[Hashable, Plan]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return PlanCache, ()

    def attend(self, attention: Attention, qkv: QKV, params: dict[str, Any], **options: Any) -> Any:
        q, k, v = [with_contiguous_rows(each) for each in TORCH.autocast(qkv, options)]
        returns = {name: options.pop(name, False) for name in ("return_lse", "return_max_scores")}
        plan = None
        # A CUDA graph must hold the planning too, as it may outlive the plan.
        if TORCH.is_concrete(q, k, v, *params.values(), *options.values()) and not TORCH.is_capturing(q):
            plan = self._plan(attention, (q, k, v), params, options)
        return attention(q, k, v, params=params, plan=plan, **returns, **options)

    def _plan(self, attention: Attention, qkv: QKV, params: dict[str, Any], options: dict[str, Any]) -> Plan | None:
        q, k, v = qkv
        program = attention._program
        key: list[Any] = [q.shape, k.shape, v.shape, q.dtype, k.dtype, q.device, TORCH.stream(q)]
        for name, value in planned_values(program, params, options):
            if isinstance(value, (int, float, str)):
                key.append((name, repr(value)))
            elif isinstance(value, torch.Tensor) and any(value is each for each in self.private):
                key.append((name, id(value)))  # the plan keeps it alive
            else:
                return None
        entry = self._plans.get(program)
        trains = TORCH.will_run_backward(qkv, params, options)
        if entry is None or entry[0] != tuple(key) or (trains and not entry[1]._serves_backward):
            entry = self._plans[program] = tuple(key), attention.plan(q, k, v, params=params, **options)
        return entry[1]
