"""Plans for small calls that repeat, whose planning would otherwise be half of their time on the host.

Only a plan that was made from shapes and numbers alone is kept, so none can go stale.
"""

from collections.abc import Hashable, Mapping
from typing import Any

from maskl._arrays import QKV, Arrays
from maskl._plan import Plan
from maskl._program import Program

_MOST_CALLS = 32
_MOST_BYTES = 2**20  # of one plan
_NUMBERS = frozenset([type(None), bool, int, float, str])
_NO_PART_OF_A_PLAN = ("sinks", "seed")

# False for a call that was seen once, and None for one whose plan is too large.
_plans: dict[Hashable, Plan | bool | None] = {}


def plan_for(
    arrays: Arrays, program: Program, qkv: QKV, params: Mapping[str, Any], options: Mapping[str, Any]
) -> Plan | None:
    q, k, v = qkv
    if type(k) is not type(q) or type(v) is not type(q):
        return None
    key = [program, q.shape, k.shape, v.shape, q.dtype, k.dtype, v.dtype, arrays.queue(q)]
    for name, value in params.items():
        if name in program.mask_names:
            if type(value) not in _NUMBERS:
                return None
            key += name, repr(value)  # 1, 1.0 and True are equal, but their reprs differ
    for name, value in options.items():
        if type(value) in _NUMBERS:
            key += name, value
        elif name not in _NO_PART_OF_A_PLAN:
            return None
    call = tuple(key)
    plan = _plans.get(call, True)
    if plan is True:
        if len(_plans) >= _MOST_CALLS:
            _plans.clear()
        _plans[call] = False
        return None
    if plan is None or arrays.is_capturing(q):  # a CUDA graph may outlive the plan
        return None
    if plan is False:
        plan = _plans[call] = _made(arrays, program, qkv, params, options)
    return plan


def _made(arrays: Arrays, program: Program, qkv: QKV, params: Any, options: Mapping[str, Any]) -> Plan | None:
    if program.native.plan_bytes(arrays.native_call(qkv, params, options, program.status), False) > _MOST_BYTES:
        return None
    plan = Plan(params, options)
    plan._build(arrays, program, qkv, for_backward=False)
    plan._params, plan._options = {}, {}  # the score's tensors are not the plan's to keep alive
    return plan
