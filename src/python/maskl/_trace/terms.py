"""Scalar expressions of MaskL, each with the dtype that torch would give it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from maskl._error import Error

BOOL = torch.bool
INT = torch.int64
FLOAT = torch.float32
DOUBLE = torch.float64
HALVES = (torch.bfloat16, torch.float16)
SYMBOLIC_NUMBERS = (torch.SymInt, torch.SymFloat)

# The language has no 16-bit arithmetic: such a value is a float that was rounded.
CONVERSIONS = {FLOAT: "float({0})", DOUBLE: "double({0})", torch.bfloat16: "bf16({0})", torch.float16: "f16({0})"}
# The lowest value and the number of values of each int.
_RANGES = {
    torch.uint8: (0, 2**8),
    torch.int8: (-(2**7), 2**8),
    torch.int16: (-(2**15), 2**16),
    torch.int32: (-(2**31), 2**32),
    INT: (-(2**63), 2**64),
}
_MOST_AXES = 6

ADD = "({0} + {1})"
SUBTRACT = "({0} - {1})"
MULTIPLY = "({0} * {1})"
DIVIDE = "({0} / {1})"
NEGATE = "(-{0})"
EQUAL = "({0} == {1})"
UNEQUAL = "({0} != {1})"
CHOOSE = "({0} ? {1} : {2})"
DETACH = "detach({0})"


def cannot_trace(what: str) -> Error:
    return Error(f"cannot trace {what}", "unsupported")


@dataclass(eq=False, slots=True, repr=False)
class Term:
    template: str
    """Text that is safe to use as an operand, with a numbered hole for each of its own."""
    dtype: torch.dtype
    operands: tuple[Term, ...] = ()
    bound: Any = None
    """The tensor or number of a parameter, which is named when the text is written."""
    learns: bool = False
    """Whether a gradient may pass through it."""
    varies: bool = False
    """Whether it depends on q or kv."""


def make(template: str, dtype: torch.dtype, *operands: Term) -> Term:
    learns = dtype.is_floating_point and any(each.learns for each in operands)
    return Term(template, dtype, operands, None, learns, any(each.varies for each in operands))


def post_order(root: Term) -> Iterator[Term]:
    """Each term once, after its operands. A loop in the traced function makes chains too long for recursion."""
    seen = {root}
    stack = [(root, iter(root.operands))]
    while stack:
        operand = next((each for each in stack[-1][1] if each not in seen), None)
        if operand is None:
            yield stack.pop()[0]
        else:
            seen.add(operand)
            stack.append((operand, iter(operand.operands)))


def check_dtype(dtype: torch.dtype) -> None:
    if dtype != BOOL and dtype not in _RANGES and dtype not in CONVERSIONS:
        raise cannot_trace(f"a value of {dtype}")


def narrowed(term: Term) -> Term:
    """Overflows or rounds as the term's dtype does."""
    if term.dtype in HALVES:
        return make(CONVERSIONS[term.dtype], term.dtype, term)
    if term.dtype == INT or term.dtype not in _RANGES:
        return term
    low, count = _RANGES[term.dtype]
    return make(f"(({{0}} + {-low}) % {count} - {-low})" if low else f"({{0}} % {count})", term.dtype, term)


def cast(term: Term, dtype: torch.dtype) -> Term:
    if term.dtype == dtype:
        return term
    check_dtype(dtype)
    if dtype == BOOL:
        return make("({0} != 0)", BOOL, term)
    if term.dtype == BOOL:
        term = make("({0} ? 1 : 0)", INT if dtype.is_floating_point else dtype, term)
    if dtype.is_floating_point:
        return narrowed(make(CONVERSIONS[DOUBLE if dtype == DOUBLE else FLOAT], dtype, term))
    if term.dtype.is_floating_point:
        return narrowed(make("int({0})", dtype, term))
    widened = replace(term, dtype=dtype)
    return widened if torch.promote_types(term.dtype, dtype) == dtype else narrowed(widened)


def number(value: Any, dtype: torch.dtype, is_parameter: bool = False) -> Term:
    """A Python number as torch converts it to a dtype."""
    check_dtype(dtype)
    if isinstance(value, SYMBOLIC_NUMBERS):
        is_float = isinstance(value, torch.SymFloat)
        parameter = Term("", INT, bound=value)
        return cast(make(CONVERSIONS[DOUBLE], DOUBLE, parameter) if is_float else parameter, dtype)
    if dtype == BOOL:
        return Term("true" if value else "false", BOOL)
    if dtype.is_floating_point:
        value = float(value)
        # The cast keeps the number from taking the type of what it meets.
        bare = Term("", INT, bound=value) if is_parameter and math.isfinite(value) else Term(_spelled(value), INT)
        return cast(bare, dtype)
    low, count = _RANGES[dtype]
    value = (int(value) - low) % count + low
    return Term("", dtype, bound=value) if is_parameter else Term(_spelled(value), dtype)


def _spelled(value: float) -> str:
    if value != value:
        return "(inf - inf)"
    if isinstance(value, int) and value == _RANGES[INT][0]:
        return f"({value + 1} - 1)"
    return f"({value!r})" if math.copysign(1, value) < 0 else repr(value)


def read(table: torch.Tensor, positions: tuple[Term, ...]) -> Term:
    check_dtype(table.dtype)
    if table.ndim > _MOST_AXES:
        raise cannot_trace(f"a tensor with more than {_MOST_AXES} axes")
    element = subscript(Term("", table.dtype, bound=table, learns=table.dtype.is_floating_point), positions)
    if not table.dtype.is_floating_point:
        return element
    # The text is checked before anything is bound, when a parameter would pass for an int.
    return make(CONVERSIONS[DOUBLE if table.dtype == DOUBLE else FLOAT], table.dtype, element)


def subscript(table: Term, positions: tuple[Term, ...]) -> Term:
    if not positions:
        return table
    holes = ", ".join(f"{{{place + 1}}}" for place in range(len(positions)))
    return make(f"{{0}}[{holes}]", table.dtype, table, *positions)


def row_read(term: Term, position: Term, length: int) -> Term | None:
    """The row of `length` entries whose entry at `position` the term is, if it is just that."""
    if term.template in (CONVERSIONS[FLOAT], CONVERSIONS[DOUBLE]) and term.operands[0].dtype.is_floating_point:
        term = term.operands[0]
    if not term.template.startswith("{0}[") or term.operands[-1] is not position:
        return None
    row = subscript(term.operands[0], term.operands[1:-1])
    return row if term.operands[0].bound.shape[-1] == length and position not in post_order(row) else None


def choose(condition: Term, chosen: Term, other: Term) -> Term:
    return make(CHOOSE, chosen.dtype, condition, chosen, other)


def detach(term: Term) -> Term:
    return Term(DETACH, term.dtype, (term,), varies=term.varies) if term.learns else term


def with_gradient(value: Term, carrier: Term) -> Term:
    """The value of the first, and the gradient of the second."""
    if not carrier.learns:
        return detach(value)
    carrier = cast(carrier, DOUBLE if value.dtype == DOUBLE else FLOAT)
    return make("with_gradient({0}, {1})", value.dtype, detach(value), carrier)
