"""What each of PyTorch's operations means in MaskL. Each takes the recorder, then torch's own arguments."""

from collections.abc import Callable
from typing import Any

import torch

from maskl._terms import BOOL, FLOAT, INT, Recorder, Term, cannot_trace, common_dtype

Operation = Callable[..., Term]


def _promoted(rec: Recorder, *values: Any, bools: bool = True) -> list[Term]:
    terms = [rec.scalar(value) for value in values]
    dtype = common_dtype(*terms)
    return [rec.cast(term, INT if dtype == BOOL and not bools else dtype) for term in terms]


def _by_dtype(
    name: str, ints: str | None, floats: str | None, bools: str | None = None, wraps: bool = False
) -> Operation:
    """An operation whose operands and result share one dtype, with a template for each kind that it takes."""

    def operation(rec: Recorder, *values: Any) -> Term:
        terms = _promoted(rec, *values)
        dtype = terms[0].dtype
        template = floats if dtype == FLOAT else bools if dtype == BOOL else ints
        if template is None:
            raise cannot_trace(f"{name} of {dtype}")
        result = rec.make(template, dtype, *terms)
        return rec.wrapped(result) if wraps else result

    return operation


def _converting(template: str, operands: torch.dtype, result: torch.dtype) -> Operation:
    def operation(rec: Recorder, *values: Any) -> Term:
        return rec.make(template, result, *[rec.cast(rec.scalar(value), operands) for value in values])

    return operation


def _comparison(sign: str) -> Operation:
    def operation(rec: Recorder, left: Any, right: Any) -> Term:
        return rec.make(f"({{}} {sign} {{}})", BOOL, *_promoted(rec, left, right, bools=False))

    return operation


def _with_alpha(plain: Operation) -> Operation:
    def operation(rec: Recorder, left: Any, right: Any, *, alpha: Any = None) -> Term:
        return plain(rec, left, right if alpha is None else _multiply(rec, right, alpha))

    return operation


def _conversion(dtype: torch.dtype) -> Operation:
    return lambda rec, value: rec.cast(rec.scalar(value), dtype)


def _rounding(template: str) -> Operation:
    return _by_dtype("rounding", "{0}", template)


_TRUNCATED = "({0} < 0 ? ceil({0}) : floor({0}))"
_TRUNCATED_QUOTIENT = "(sign({0}) * sign({1}) * (abs({0}) // abs({1})))"

_multiply = _by_dtype("mul", "({0} * {1})", "({0} * {1})", "({0} && {1})", wraps=True)
_true_divide = _converting("({0} / {1})", FLOAT, FLOAT)
_floor_divide = _by_dtype("floor_divide", "({0} // {1})", "floor({0} / {1})")
_truncating_divide = _by_dtype("div", _TRUNCATED_QUOTIENT, _TRUNCATED.replace("{0}", "({0} / {1})"))
_minimum = _by_dtype("minimum", "min({0}, {1})", "min({0}, {1})", "({0} && {1})")
_maximum = _by_dtype("maximum", "max({0}, {1})", "max({0}, {1})", "({0} || {1})")


def _divide(rec: Recorder, left: Any, right: Any, *, rounding_mode: str | None = None) -> Term:
    modes = {None: _true_divide, "floor": _floor_divide, "trunc": _truncating_divide}
    if rounding_mode not in modes:
        raise cannot_trace(f"div with rounding_mode={rounding_mode!r}")
    return modes[rounding_mode](rec, left, right)


def _power(rec: Recorder, base: Any, exponent: Any) -> Term:
    if isinstance(exponent, int) and exponent >= 0:
        (term,) = _promoted(rec, base, bools=False)
        return rec.wrapped(rec.make(f"({{}} ** {int(exponent)})", term.dtype, term))
    terms = _promoted(rec, base, exponent, bools=False)
    if terms[0].dtype == FLOAT:
        return rec.make("pow({}, {})", FLOAT, *terms)
    if isinstance(base, int) and base == 2:
        return rec.wrapped(rec.make("(1 << {})", terms[1].dtype, terms[1]))
    raise cannot_trace("pow of two ints, unless the base is 2 or the exponent a number >= 0; make the base a float")


def _clamp(rec: Recorder, value: Any, min: Any = None, max: Any = None) -> Term:
    term = rec.scalar(value)
    term = term if min is None else _maximum(rec, term, min)
    return term if max is None else _minimum(rec, term, max)


def _where(rec: Recorder, condition: Any, input: Any, other: Any) -> Term:
    choices = _promoted(rec, input, other)
    return rec.make("({} ? {} : {})", choices[0].dtype, rec.cast(rec.scalar(condition), BOOL), *choices)


def _masked_fill(rec: Recorder, input: Any, mask: Any, value: Any) -> Term:
    term = rec.scalar(input)
    return _where(rec, mask, rec.cast(rec.scalar(value), term.dtype), term)


def _is_in(rec: Recorder, element: Any, row: Any) -> Term:
    table = rec.term(row)
    if table.axes != 1:
        raise cannot_trace("isin, unless it searches a tensor with one axis")
    return rec.make("({} in {})", BOOL, rec.scalar(element), table)


def _to(rec: Recorder, value: Any, *targets: Any, dtype: Any = None, device: Any = None) -> Term:
    """Traced values are wherever the call runs, so only a dtype changes anything."""
    for target in targets:
        if isinstance(target, (torch.dtype, torch.Tensor, Term)):
            dtype = target if isinstance(target, torch.dtype) else target.dtype
    return rec.term(value) if dtype is None else rec.cast(rec.scalar(value), dtype)


def _full_like(rec: Recorder, like: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Term:
    filled = rec.cast(rec.scalar(fill_value), dtype or like.dtype)
    return Term(filled.text, filled.dtype, filled.needs)


def _new_full(rec: Recorder, like: Any, size: Any, fill_value: Any, **keywords: Any) -> Term:
    if len(size):
        raise cannot_trace("a new tensor with axes")
    return _full_like(rec, like, fill_value, **keywords)


_ZERO = Term("false", BOOL, {})
_ONE = Term("true", BOOL, {})

OPERATIONS: dict[str, Operation] = {
    "add": _with_alpha(_by_dtype("add", "({0} + {1})", "({0} + {1})", "({0} || {1})", wraps=True)),
    "sub": _with_alpha(_by_dtype("sub", "({0} - {1})", "({0} - {1})", wraps=True)),
    "mul": _multiply,
    "div": _divide,
    "floor_divide": _floor_divide,
    "remainder": _by_dtype("remainder", "({0} % {1})", "({0} - {1} * floor({0} / {1}))"),
    "fmod": _by_dtype(
        "fmod", "(sign({0}) * (abs({0}) % abs({1})))", "({0} - {1} * " + _TRUNCATED.replace("{0}", "({0} / {1})") + ")"
    ),
    "pow": _power,
    "square": lambda rec, value: _power(rec, value, 2),
    "neg": _by_dtype("neg", "(-{0})", "(-{0})", wraps=True),
    "abs": _by_dtype("abs", "abs({0})", "abs({0})", wraps=True),
    "sign": _by_dtype("sign", "sign({0})", "sign({0})", "{0}"),
    "minimum": _minimum,
    "maximum": _maximum,
    "clamp": _clamp,
    "clamp_min": lambda rec, value, min: _maximum(rec, value, min),
    "clamp_max": lambda rec, value, max: _minimum(rec, value, max),
    "relu": lambda rec, value, inplace=False: _maximum(rec, value, _ZERO),
    "floor": _rounding("floor({0})"),
    "ceil": _rounding("ceil({0})"),
    "round": _rounding("round({0})"),
    "trunc": _rounding(_TRUNCATED),
    # MaskL refuses x ^ 2, which is usually a misspelt power.
    "bitwise_xor": _by_dtype("bitwise_xor", "({0} ^ ({1} + 0))", None, "({0} != {1})"),
    "bitwise_and": _by_dtype("bitwise_and", "({0} & {1})", None, "({0} && {1})"),
    "bitwise_or": _by_dtype("bitwise_or", "({0} | {1})", None, "({0} || {1})"),
    "bitwise_not": _by_dtype("bitwise_not", "(-1 - {0})", None, "(!{0})", wraps=True),
    "bitwise_left_shift": _by_dtype("<<", "({0} << {1})", None, wraps=True),
    "bitwise_right_shift": _by_dtype(">>", "({0} >> {1})", None),
    "logical_and": _converting("({0} && {1})", BOOL, BOOL),
    "logical_or": _converting("({0} || {1})", BOOL, BOOL),
    "logical_xor": _converting("({0} != {1})", BOOL, BOOL),
    "logical_not": _converting("(!{0})", BOOL, BOOL),
    "eq": _comparison("=="),
    "ne": _comparison("!="),
    "lt": _comparison("<"),
    "le": _comparison("<="),
    "gt": _comparison(">"),
    "ge": _comparison(">="),
    "isnan": _converting("({0} != {0})", FLOAT, BOOL),
    "isinf": _converting("(abs({0}) == inf)", FLOAT, BOOL),
    "isneginf": _converting("({0} == -inf)", FLOAT, BOOL),
    "isfinite": _converting("(abs({0}) < inf)", FLOAT, BOOL),
    "isin": _is_in,
    "where": _where,
    "masked_fill": _masked_fill,
    "getitem": lambda rec, table, indices: rec.index(table, indices),
    "reciprocal": _converting("(1.0 / {0})", FLOAT, FLOAT),
    "log10": _converting("(log2({0}) * 0.3010299956639812)", FLOAT, FLOAT),
    "to": _to,
    "float": _conversion(FLOAT),
    "long": _conversion(INT),
    "int": _conversion(torch.int32),
    "short": _conversion(torch.int16),
    "bool": _conversion(BOOL),
    "clone": lambda rec, value: rec.term(value),
    "detach": lambda rec, value: rec.detached(rec.term(value)),
    "full_like": _full_like,
    "ones_like": lambda rec, like, **keywords: _full_like(rec, like, _ONE, **keywords),
    "zeros_like": lambda rec, like, **keywords: _full_like(rec, like, _ZERO, **keywords),
    "new_full": _new_full,
    "new_ones": lambda rec, like, size, **keywords: _new_full(rec, like, size, _ONE, **keywords),
    "new_zeros": lambda rec, like, size, **keywords: _new_full(rec, like, size, _ZERO, **keywords),
}
for _name in ("exp", "exp2", "log", "log2", "log1p", "sqrt", "rsqrt", "tanh", "sigmoid", "erf", "sin", "cos"):
    OPERATIONS[_name] = _converting(_name + "({0})", FLOAT, FLOAT)

# Python's operators, by the names of their special methods.
_BINARY_OPERATORS = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "pow",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}
_OTHER_OPERATORS = {"neg": "neg", "pos": "clone", "abs": "abs", "invert": "bitwise_not", "getitem": "getitem"}
_OTHER_OPERATORS.update({name: name for name in ("eq", "ne", "lt", "le", "gt", "ge")})

_SYNONYMS = {
    "sub": ("subtract",),
    "mul": ("multiply",),
    "div": ("divide", "true_divide"),
    "neg": ("negative",),
    "abs": ("absolute",),
    "sign": ("sgn",),
    "minimum": ("min",),
    "maximum": ("max",),
    "clamp": ("clip",),
    "ne": ("not_equal",),
    "lt": ("less",),
    "le": ("less_equal",),
    "gt": ("greater",),
    "ge": ("greater_equal",),
    "full_like": ("new_tensor",),
    "to": ("type", "type_as"),
    "clone": ("contiguous",),
}
for _name, _others in _SYNONYMS.items():
    OPERATIONS.update(dict.fromkeys(_others, OPERATIONS[_name]))
for _special, _name in (_BINARY_OPERATORS | _OTHER_OPERATORS).items():
    OPERATIONS[f"__{_special}__"] = OPERATIONS[_name]


def _reflected(operation: Operation) -> Operation:
    return lambda rec, right, left: operation(rec, left, right)


for _special, _name in _BINARY_OPERATORS.items():
    OPERATIONS[f"__r{_special}__"] = _reflected(OPERATIONS[_name])
OPERATIONS["__rdiv__"] = OPERATIONS["__rtruediv__"]
for _special in ("and", "or", "xor"):  # as in `keep |= ...`, where keep starts as a real tensor
    OPERATIONS[f"__i{_special}__"] = OPERATIONS[f"__{_special}__"]

# What `x += y` and `x.add_(y)` are called, and the operation whose result they store.
IN_PLACE = {f"{name}_": name for name in OPERATIONS if not name.startswith("_")}
IN_PLACE.update({f"__i{special}__": name for special, name in _BINARY_OPERATORS.items()})
