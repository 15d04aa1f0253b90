"""Plans that calls share during one run of a compiled graph, where no Python object passes from call to call.

The graph makes a token, and gives it to calls in place of a plan. Whoever does so promises that calls with one token,
text and shape have masks of equal contents.
"""

import sys
import weakref
from collections.abc import Hashable
from typing import Any

import torch

from maskl._arrays import QKV
from maskl._plan import Plan, planned_values
from maskl._program import Program
from maskl._torch import TORCH

TOKEN_TYPE = torch.int8  # a plan's own memory is uint8

_by_token: dict[int, dict[Hashable, tuple[dict[str, Any], Plan]]] = {}


def new_token(_unique: int, device: torch.device) -> torch.Tensor:
    token = torch.empty(1, dtype=TOKEN_TYPE, device=device)
    if not _may_be_captured(token):
        _by_token[token.data_ptr()] = {}
        weakref.finalize(token.untyped_storage(), _by_token.pop, token.data_ptr(), None)
    return token


def _may_be_captured(token: torch.Tensor) -> bool:
    """The CUDA graphs that torch makes itself allow no memory to outlive an operator, even while they warm up."""
    if not token.is_cuda:
        return False
    trees = getattr(sys.modules.get("torch._inductor.cudagraph_trees"), "local", None)
    return TORCH.is_capturing(token) or bool(getattr(trees, "tree_manager_containers", None))


def shared(
    token: torch.Tensor, program: Program, qkv: QKV, params: dict[str, Any], options: dict[str, Any], backward: bool
) -> Plan | None:
    """Puts the plan's copies of the mask's tensors into `params` and `options`: the graph reuses its own memory."""
    plans = _by_token.get(token.data_ptr())
    if plans is None:
        return None
    planned = planned_values(program, params, options)
    values = [(name, value.shape if isinstance(value, torch.Tensor) else value) for name, value in planned]
    key = (program, backward, *[(each.shape, each.dtype, each.device) for each in qkv], *values)
    copies, plan = plans.get(key) or ({name: value.clone() for name, value in planned if torch.is_tensor(value)}, None)
    for name, copy in copies.items():
        (params if name in program.mask_names else options)[name] = copy
    if plan is None:
        plan = Plan(params, options)
        plan._build(TORCH, program, qkv, backward)
        plans[key] = copies, plan
    return plan
