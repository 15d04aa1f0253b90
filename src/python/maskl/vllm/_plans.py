"""Runs the layers' calls, on one plan a step and in memory that was taken during warm-up."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from vllm.logger import init_logger

import maskl
from maskl import _faults
from maskl._arrays import QKV
from maskl._torch import TORCH
from maskl.vllm._batch import Batch

_logger = init_logger("vllm.maskl")
_FAILED = "MaskL gave one request NaN, so its tokens mean nothing: %s"


@dataclass
class Call:
    """`kind` is equal for calls whose masks are, so they take turns in one piece of memory."""

    kind: Hashable
    attention: maskl.Attention
    qkv: QKV
    batch: Batch
    params: dict[str, Any]
    options: dict[str, Any]

    def arguments(self) -> dict[str, Any]:
        tables = {name: table for name, table in self.batch.tables.items() if name in self.attention.parameters}
        return {"params": self.params | tables, **self.batch.layout, **self.options}


@dataclass
class _Planned:
    key: Hashable
    plan: maskl.Plan
    has_scratch: set[maskl.Attention] = field(default_factory=set)


class Plans:
    def __init__(self) -> None:
        self._memory: dict[Hashable, torch.Tensor] = {}
        self._outgrown: list[torch.Tensor] = []  # a graph may still point there
        self._has_run = False
        self._planned: dict[Hashable, _Planned] = {}
        self._served: set[Hashable] = set()

    def forget(self) -> None:
        self._planned, self._served = {}, set()

    def begin_step(self) -> None:
        """A replayed graph runs no Python, so this is where a GPU's faults come to light."""
        self.forget()
        try:
            _faults.UNHELD.poll()
        except maskl.Error as problem:
            _logger.error(_FAILED, str(problem))

    def reserve(self, calls: list[Call]) -> None:
        """Compiles, and takes the memory for the largest of these calls of one kind, which are never run."""
        sized = [(call.attention, call.qkv, call.arguments()) for call in calls]
        attention, qkv, arguments = sized[0]
        attention.prepare(*qkv, **arguments)
        self._take(calls[0].kind, qkv[0], max(each.plan_bytes(*qkv, **given) for each, qkv, given in sized))
        self._take("scratch", qkv[0], max(each.workspace_bytes(*qkv, **given) for each, qkv, given in sized))

    def _take(self, use: Hashable, like: torch.Tensor, size: int) -> torch.Tensor:
        held = self._memory.get(use)
        if held is None or held.numel() < size:
            if held is not None and self._has_run:
                self._outgrown.append(held)
            with torch.inference_mode(False):
                held = self._memory[use] = like.new_empty(max(size, 1), dtype=torch.uint8)
        return held

    def attend(self, caller: Hashable, call: Call, out: Any, *, is_shared: bool = True, with_lse: bool = False) -> Any:
        """A caller that comes again begins another pass over the model, on which the lengths may have changed."""
        if caller in self._served:
            self.forget()
        self._served.add(caller)
        self._has_run = True
        try:
            return self._run(call, out, is_shared, with_lse)
        except maskl.Error as problem:
            if problem.code != "bad_read" or call.qkv[0].is_cuda:
                raise
        self._planned.pop(call.kind, None)
        results = _attend_request_by_request(call, out)
        return results if with_lse else results[0]

    def _run(self, call: Call, out: Any, is_shared: bool, with_lse: bool) -> Any:
        attention, qkv, arguments = call.attention, call.qkv, call.arguments()
        key = (call.batch.key, qkv[0].shape, qkv[1].shape, TORCH.is_capturing(qkv[0]))
        planned = self._planned.get(call.kind)
        if planned is None or planned.key != key or not is_shared:
            home = self._take(call.kind, qkv[0], attention.plan_bytes(*qkv, **arguments))
            planned = self._planned[call.kind] = _Planned(key, attention.plan(*qkv, workspace=home, **arguments))
        if attention not in planned.has_scratch:
            self._take("scratch", qkv[0], attention.workspace_bytes(*qkv, **arguments))
            planned.has_scratch.add(attention)
        scratch = self._memory["scratch"]
        return attention(*qkv, plan=planned.plan, out=out, return_lse=with_lse, workspace=scratch, **arguments)


def _attend_request_by_request(call: Call, out: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Does what a GPU does by itself, where the CPU refuses the whole call for one bad request."""
    q, _, v = call.qkv
    out = q.new_zeros(*q.shape[:2], v.shape[-1]) if out is None else out
    lse = q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)
    starts = call.batch.layout["cu_seqlens_q"].tolist()
    for index, rows in enumerate(map(slice, starts, starts[1:])):
        alone = replace(call, batch=call.batch.of_requests(index, index + 1))
        try:
            lse[rows] = call.attention(*call.qkv, out=out, return_lse=True, **alone.arguments())[1][rows]
        except maskl.Error as problem:
            if problem.code != "bad_read":
                raise
            out[rows] = lse[rows] = torch.nan
            _logger.error_once(_FAILED, str(problem))
    return out, lse
