"""What ATen's elementwise operators and factories mean in MaskL. A rule takes its operator, then ATen's arguments."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from maskl._trace import terms
from maskl._trace.context import current
from maskl._trace.terms import BOOL, FLOAT, HALVES, INT, Term, cannot_trace, make
from maskl._trace.values import Value, as_term, combined, common_dtype, filled, from_start, result_dtype

Rule: TypeAlias = Callable[..., Any]
"""Gives NotImplemented for arguments that it leaves to torch's decomposition."""


def _operand(value: Any, dtype: torch.dtype) -> Value:
    return value.cast(dtype) if isinstance(value, Value) else filled(current().number(value, dtype))


def _factor(value: Any, dtype: torch.dtype) -> Value:
    """torch's 16-bit kernels keep such a number in float32."""
    return _operand(value, FLOAT if dtype in HALVES and not isinstance(value, Value) else dtype)


def _divisor(value: Any, dtype: torch.dtype) -> Value:
    return _operand(value, dtype) if isinstance(value, Value) else filled(current().divisor(value, dtype))


def _apply(template: str, dtype: torch.dtype, operands: Sequence[Value], exact: bool = False) -> Value:
    """An exact operation cannot leave the range or the precision of its operands' dtype."""

    def element(*arguments: Term) -> Term:
        result = make(template, dtype, *arguments)
        return result if exact else terms.narrowed(result)

    return combined(element, dtype, *operands)


def _by_dtype(
    ints: str | None,
    floats: str | None,
    bools: str | None = None,
    *,
    exact: bool = False,
    last: Callable[[Any, torch.dtype], Value] = _operand,
) -> Rule:
    """An operation whose operands take the dtype of its result, with a template for each kind of dtype."""

    def rule(operator: Any, *values: Any, **keywords: Any) -> Any:
        dtype = result_dtype(operator, *values, **keywords)
        template = floats if dtype.is_floating_point else bools if dtype == BOOL else ints
        if template is None:
            return NotImplemented
        return _apply(template, dtype, [*[_operand(x, dtype) for x in values[:-1]], last(values[-1], dtype)], exact)

    return rule


def _plain(rule: Rule, count: int) -> Rule:
    """The rule, for calls that have just `count` operands and no option."""
    return lambda operator, *values, **options: (
        rule(operator, *values) if len(values) == count and not options else NotImplemented
    )


def _unary(ints: str | None, floats: str | None, bools: str | None = None, exact: bool = False) -> Rule:
    return _plain(_by_dtype(ints, floats, bools, exact=exact), 1)


def _binary(ints: str | None, floats: str | None, bools: str | None = None, **options: Any) -> Rule:
    return _plain(_by_dtype(ints, floats, bools, **options), 2)


def _comparison(template: str) -> Rule:
    def rule(_: Any, left: Any, right: Any) -> Value:
        dtype = common_dtype(left, right)
        operands = [_operand(each, dtype) for each in (left, right)]
        return _apply(template, BOOL, [each.cast(INT) if dtype == BOOL else each for each in operands])

    return rule


def _logical(template: str) -> Rule:
    return lambda _, *values: _apply(template, BOOL, [each.cast(BOOL) for each in values])


def _classification(template: str) -> Rule:
    def rule(_: Any, value: Value) -> Value:
        if not value.dtype.is_floating_point:
            return filled(terms.number(False, BOOL), value.shape)
        return _apply(template, BOOL, [value])

    return rule


def _sum(template: str, reflected: bool = False) -> Rule:
    def rule(operator: Any, left: Any, right: Any, alpha: Any = 1) -> Value:
        is_scaled = not isinstance(alpha, (int, float)) or alpha != 1
        dtype = result_dtype(operator, left, right, **({"alpha": alpha} if is_scaled else {}))
        operand = _factor if current().device.type == "cuda" else _operand
        first, second = [operand(each, dtype) for each in ((right, left) if reflected else (left, right))]
        if is_scaled:
            product = "({0} && {1})" if dtype == BOOL else terms.MULTIPLY
            second = _apply(product, dtype, [second, operand(alpha, dtype)], exact=True)
        return _apply("({0} || {1})" if dtype == BOOL else template, dtype, [first, second])

    return rule


_TRUNCATED = "({0} < 0 ? ceil({0}) : floor({0}))"
_FLOOR_DIVISION = _by_dtype("({0} // {1})", "({0} // {1})", last=_divisor)
_DIVISIONS = {
    None: _by_dtype(None, terms.DIVIDE, last=_factor),
    "floor": _FLOOR_DIVISION,
    "trunc": _by_dtype(
        "(sign({0}) * sign({1}) * (abs({0}) // abs({1})))", _TRUNCATED.replace("{0}", terms.DIVIDE), last=_divisor
    ),
}


def _divide(operator: Any, left: Any, right: Any, **mode: Any) -> Any:
    return _DIVISIONS[mode.get("rounding_mode")](operator, left, right, **mode)


def _power(operator: Any, base: Any, exponent: Any) -> Value:
    dtype = result_dtype(operator, base, exponent)
    if isinstance(exponent, int) and exponent >= 0 and dtype != BOOL:
        return _apply(f"({{0}} ** {int(exponent)})", dtype, [_operand(base, dtype)])
    if dtype.is_floating_point:
        return _apply("pow({0}, {1})", dtype, [_operand(base, dtype), _operand(exponent, dtype)])
    if isinstance(base, int) and base > 1 and base.bit_count() == 1:
        return _apply(f"(1 << min({{0}}, 64) * {base.bit_length() - 1})", dtype, [_operand(exponent, dtype)])
    raise cannot_trace("pow of two ints, unless the base is a power of 2 or the exponent a number; use a float base")


def _wraps_bounds() -> bool:
    """Whether this torch takes a negative bound of bytes modulo 256, as older ones do."""
    with torch._C._DisableTorchDispatch():
        return bool(torch.zeros((), dtype=torch.uint8, device="cpu").clamp(min=-1))


def _clamp(operator: Any, value: Value, *bounds: Any) -> Any:
    dtype = result_dtype(operator, value, *bounds)
    low, high = (None, *bounds) if operator.overloadpacket is torch.ops.aten.clamp_max else (*bounds, None)[:2]
    if dtype.is_floating_point:
        limits = (-math.inf if low is None else low, math.inf if high is None else high)
        return _apply("clamp({0}, {1}, {2})", dtype, [_operand(each, dtype) for each in (value, *limits)], exact=True)
    if dtype != BOOL:  # a number beyond the dtype's range bounds nothing
        if type(low) is int and low < torch.iinfo(dtype).min and not (dtype == torch.uint8 and _wraps_bounds()):
            low = None
        if type(high) is int and high > torch.iinfo(dtype).max:
            high = None
    result = value.cast(dtype)
    for bound, ints, bools in ((low, "max({0}, {1})", "({0} || {1})"), (high, "min({0}, {1})", "({0} && {1})")):
        if bound is not None:
            result = _apply(bools if dtype == BOOL else ints, dtype, [result, _operand(bound, dtype)], exact=True)
    return result


def _where(operator: Any, condition: Value, chosen: Value, other: Value) -> Value:
    dtype = result_dtype(operator, condition, chosen, other)
    return combined(terms.choose, dtype, condition.cast(BOOL), chosen.cast(dtype), other.cast(dtype))


def _masked_fill(operator: Any, value: Value, mask: Value, fill: Any) -> Value:
    dtype = result_dtype(operator, value, mask, fill)
    return combined(terms.choose, dtype, mask, _operand(fill, dtype), value)


def _gelu(operator: Any, value: Value, approximate: str = "none") -> Value:
    dtype = result_dtype(operator, value, approximate=approximate)
    return _apply("gelu({0})" if approximate == "none" else "gelu_tanh({0})", dtype, [value])


def _leaky_relu(operator: Any, value: Value, slope: Any = 0.01) -> Value:
    dtype = result_dtype(operator, value, slope)
    return _apply("leaky_relu({0}, {1})", dtype, [value, _factor(slope, dtype)])


def _shrink_backward(_: Any, gradient: Value, value: Value, bound: Any) -> Value:
    is_inside = _apply("(abs({0}) <= {1})", BOOL, [value, _operand(bound, value.dtype)])
    return combined(terms.choose, gradient.dtype, is_inside, _operand(0, gradient.dtype), gradient)


def _full(shape: Sequence[int], fill: Any, dtype: torch.dtype | None, **placement: Any) -> Value:
    """Traced values are wherever the call runs, so only the layout of the placement could matter."""
    if placement.get("layout") not in (None, torch.strided):
        raise cannot_trace(f"the layout {placement['layout']}")
    dtype = dtype or common_dtype(fill, False)
    return filled(_operand(fill, dtype).only(), shape)


def _convert(_: Any, value: Value, *, dtype: torch.dtype | None = None, **placement: Any) -> Any:
    return value.cast(dtype or value.dtype) if placement.get("layout") in (None, torch.strided) else NotImplemented


def _copy(_: Any, target: Value, source: Any, non_blocking: bool = False) -> Value:
    return combined(lambda _, term: term, target.dtype, target, _operand(source, target.dtype))


def _arange(_: Any, *bounds: Any, dtype: torch.dtype | None = None, **placement: Any) -> Any:
    if dtype not in (None, INT) or any(isinstance(each, (float, torch.SymFloat)) for each in bounds):
        return NotImplemented
    numbers = range(*bounds)
    template = f"({numbers.start} + {numbers.step} * {{0}})"
    return Value([len(numbers)], INT, lambda index: make(template, INT, as_term(from_start(index[0], len(numbers)))))


RULES: dict[str, Rule] = {
    "add": _sum(terms.ADD),
    "sub": _sum(terms.SUBTRACT),
    "rsub": _sum(terms.SUBTRACT, reflected=True),
    "mul": _binary(terms.MULTIPLY, terms.MULTIPLY, "({0} && {1})", last=_factor),
    "div": _divide,
    "floor_divide": _FLOOR_DIVISION,
    "remainder": _binary("({0} % {1})", "({0} % {1})", last=_divisor),
    "fmod": _binary("(sign({0}) * (abs({0}) % abs({1})))", "fmod({0}, {1})", exact=True, last=_divisor),
    "pow": _power,
    "reciprocal": _unary(None, "(1.0 / {0})"),
    "neg": _unary(terms.NEGATE, terms.NEGATE),
    "abs": _unary("abs({0})", "abs({0})"),
    "sign": _unary("sign({0})", "({0} == {0} ? sign({0}) : 0.0)", "{0}", exact=True),
    "minimum": _binary("min({0}, {1})", "minimum({0}, {1})", "({0} && {1})", exact=True),
    "maximum": _binary("max({0}, {1})", "maximum({0}, {1})", "({0} || {1})", exact=True),
    "relu": _unary("max({0}, 0)", "relu({0})", exact=True),
    "leaky_relu": _leaky_relu,
    "gelu": _gelu,
    "floor": _unary("{0}", "floor({0})", exact=True),
    "ceil": _unary("{0}", "ceil({0})", exact=True),
    "round": _unary("{0}", "round({0})", exact=True),
    "trunc": _unary("{0}", _TRUNCATED, exact=True),
    "log10": _unary(None, f"(log2({{0}}) * {math.log10(2)})"),
    # MaskL refuses x ^ 2, which is usually a misspelt power.
    "bitwise_xor": _binary("({0} ^ ({1} + 0))", None, terms.UNEQUAL, exact=True),
    "bitwise_and": _binary("({0} & {1})", None, "({0} && {1})", exact=True),
    "bitwise_or": _binary("({0} | {1})", None, "({0} || {1})", exact=True),
    "bitwise_not": _unary("(-1 - {0})", None, "(!{0})"),
    "bitwise_left_shift": _binary("({0} << {1})", None),
    "bitwise_right_shift": _binary("({0} >> {1})", None, exact=True),
    "logical_and": _logical("({0} && {1})"),
    "logical_or": _logical("({0} || {1})"),
    "logical_xor": _logical(terms.UNEQUAL),
    "logical_not": _logical("(!{0})"),
    "eq": _comparison(terms.EQUAL),
    "ne": _comparison(terms.UNEQUAL),
    "lt": _comparison("({0} < {1})"),
    "le": _comparison("({0} <= {1})"),
    "gt": _comparison("({0} > {1})"),
    "ge": _comparison("({0} >= {1})"),
    "isnan": _classification("({0} != {0})"),
    "isinf": _classification("(abs({0}) == inf)"),
    "isposinf": _classification("({0} == inf)"),
    "isneginf": _classification("({0} == -inf)"),
    "signbit": lambda _, value: _apply("({0} < 0 || 1.0 / {0} < 0)", BOOL, [value.cast(terms.DOUBLE)]),
    "hardshrink_backward": _shrink_backward,
    "softshrink_backward": _shrink_backward,
    "where": _where,
    "masked_fill": _masked_fill,
    "_to_copy": _convert,
    "clone": lambda _, value, memory_format=None: value,
    "copy": _copy,
    "fill": _copy,
    "zero": lambda operator, value: _copy(operator, value, False),
    "arange": _arange,
    "scalar_tensor": lambda _, fill, dtype=None, **rest: _full((), fill, dtype or torch.get_default_dtype(), **rest),
    "full": lambda _, shape, fill, dtype=None, **rest: _full(shape, fill, dtype, **rest),
    "full_like": lambda _, like, fill, dtype=None, **rest: _full(like.shape, fill, dtype or like.dtype, **rest),
    "new_full": lambda _, like, shape, fill, dtype=None, **rest: _full(shape, fill, dtype or like.dtype, **rest),
}
RULES["sgn"] = RULES["sign"]
RULES["__lshift__"], RULES["__rshift__"] = RULES["bitwise_left_shift"], RULES["bitwise_right_shift"]

for _name in "exp exp2 expm1 log log2 log1p sqrt rsqrt tanh sigmoid erf sin cos tan atan silu softplus".split():  # noqa: SIM905
    RULES[_name] = _unary(None, _name + "({0})")


def _add_factories(name: str, fill: bool) -> None:
    RULES[name] = lambda _, shape, dtype=None, **rest: _full(shape, fill, dtype or torch.get_default_dtype(), **rest)
    RULES[f"{name}_like"] = lambda operator, like, **rest: RULES["full_like"](operator, like, fill, **rest)
    RULES[f"new_{name}"] = lambda operator, like, shape, **rest: RULES["new_full"](operator, like, shape, fill, **rest)


_add_factories("ones", True)
_add_factories("zeros", False)
_add_factories("empty", False)

# These give only the value. Like a decomposed operator, each gets its gradient from torch's own formula.
IDENTITIES: dict[str, Rule] = {
    **dict.fromkeys(["clamp", "clamp_min", "clamp_max"], _clamp),  # whose slope at a bound depends on torch's version
    "asin": _unary(None, "atan({0} / sqrt((1.0 - {0}) * (1.0 + {0})))"),
    "acos": _unary(None, "(2.0 * atan(sqrt((1.0 - {0}) / (1.0 + {0}))))"),
    "sinh": _unary(None, "((expm1({0}) - expm1(-{0})) / 2.0)"),
    "cosh": _unary(None, "((exp({0}) + exp(-{0})) / 2.0)"),
    "atanh": _unary(None, "((log1p({0}) - log1p(-{0})) / 2.0)"),
    "asinh": _unary(
        None, "(sign({0}) * log1p(abs({0}) + abs({0}) / (1.0 / abs({0}) + sqrt(1.0 + 1.0 / ({0} * {0})))))"
    ),
    "acosh": _unary(None, "log({0} + sqrt({0} - 1.0) * sqrt({0} + 1.0))"),
    "fmax": _binary("max({0}, {1})", "({1} != {1} || {0} >= {1} ? {0} : {1})", "({0} || {1})", exact=True),
    "fmin": _binary("min({0}, {1})", "({1} != {1} || {0} <= {1} ? {0} : {1})", "({0} && {1})", exact=True),
    "hypot": _binary(None, "sqrt({0} * {0} + {1} * {1})"),
    # 1 / x has the sign of x, even for a zero.
    "atan2": _binary(
        None,
        "(({0} == 0 ? {0} : atan({0} / {1})) + "
        f"({{1}} < 0 || 1.0 / {{1}} < 0 ? ({{0}} < 0 || 1.0 / {{0}} < 0 ? -{math.pi} : {math.pi}) : 0.0))",
    ),
}
