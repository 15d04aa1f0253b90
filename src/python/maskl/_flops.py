"""FLOP formulas for torch's counter. As in torch's own, every pair counts, whatever the mask."""

from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.flop_counter import register_flop_formula

from maskl._flat_call import LENGTH, FlatCall, named_values


def _lengths(tensor: torch.Tensor, starts: Any, used: Any, bound: Any, pages: Any = None) -> list[int]:
    """Of each sequence. Where the lengths have no values to read, the most that it may have."""
    if type(used) is torch.Tensor and not used.is_meta:
        return used.tolist()
    if starts is None:
        return [tensor.shape[2]] * len(tensor) if pages is None else [pages.shape[1] * tensor.shape[2]] * len(pages)
    if type(starts) is torch.Tensor and not starts.is_meta:
        return starts.diff().tolist()
    return [tensor.shape[0] if bound is None else bound] * (len(starts) - 1)


def _count(arguments: tuple[Any, ...], key_products: int, value_products: int) -> int:
    call = FlatCall(*arguments[:LENGTH])
    option = named_values(call)["options"].get
    queries = _lengths(call.q, option("cu_seqlens_q"), option("q_lens"), option("max_q_len"))
    keys = _lengths(call.k, option("cu_seqlens_kv"), option("kv_lens"), option("max_kv_len"), option("page_table"))
    pairs = call.q.shape[1] * sum(rows * columns for rows, columns in zip(queries, keys, strict=True))
    flops: int = 2 * pairs * (key_products * call.q.shape[-1] + value_products * call.v.shape[-1])
    return flops


def _forward(*arguments: Any, out_val: Any = None) -> int:
    return _count(arguments, key_products=1, value_products=1)


def _backward(*arguments: Any, out_val: Any = None) -> int:
    return _count(arguments, key_products=3, value_products=2)


def register(operators: Any) -> None:
    formulas = {operators.attention: _forward, operators.forward: _forward, operators.backward: _backward}
    for operator, formula in formulas.items():
        register_flop_formula(operator, get_raw=True)(formula)
    # A counter copies the formulas when it is made, and the first call, which registers these, may be inside one.
    for mode in _get_current_dispatch_mode_stack():
        if hasattr(getattr(mode, "counter", None), "flop_registry"):
            mode.counter.flop_registry.update(formulas)  # type: ignore[attr-defined]
