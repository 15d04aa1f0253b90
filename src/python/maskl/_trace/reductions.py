"""ATen's reductions and searches. Most are written out for the length of their row; `in` and `segment` take any."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from maskl._trace import terms
from maskl._trace.shapes import reshape, unsqueeze
from maskl._trace.terms import BOOL, FLOAT, HALVES, INT, Term, cannot_trace, make
from maskl._trace.values import Index, Value, as_term, axis_of, combined, common_dtype, indices, result_dtype

aten = torch.ops.aten
_Dims: TypeAlias = int | Sequence[int] | None


def _reduced(value: Value, dims: _Dims, keepdim: bool, dtype: torch.dtype, reduce: Callable[[Value], Term]) -> Value:
    """`reduce` gets the elements that make up one of the result's, with the reduced axes in their order."""
    given = [dims] if isinstance(dims, int) else dims or range(value.ndim)
    axes = sorted({axis_of(value, dim) for dim in given if value.ndim})

    def element(outer: Index) -> Term:
        def source(inner: Index) -> Index:
            within, others = iter(inner), (x for axis, x in enumerate(outer) if not (keepdim and axis in axes))
            return tuple(next(within if axis in axes else others) for axis in range(value.ndim))

        return reduce(value.moved([value.shape[axis] for axis in axes], source))

    shape = [1 if axis in axes else size for axis, size in enumerate(value.shape) if keepdim or axis not in axes]
    return Value(shape, dtype, element)


def _entries(row: Value) -> list[Term]:
    return [row.at(index) for index in indices(row.shape)]


def fold(template: str, dtype: torch.dtype, entries: Sequence[Term], empty: float | None = None) -> Term:
    if not entries:
        if empty is None:
            raise cannot_trace("the extreme of no elements")
        return terms.number(empty, dtype)
    if len(entries) == 1:
        return entries[0]
    half = len(entries) // 2
    return make(template, dtype, fold(template, dtype, entries[:half]), fold(template, dtype, entries[half:]))


def _accumulation(template: str, empty: int) -> Callable[..., Value]:
    def rule(operator: Any, value: Value, dims: _Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
        dtype = dtype or result_dtype(aten.sum.default, value)
        working = INT if dtype == BOOL else dtype

        def reduce(row: Value) -> Term:
            return terms.cast(terms.narrowed(fold(template, working, _entries(row), empty)), dtype)

        return _reduced(value.cast(dtype).cast(working), dims, keepdim, dtype, reduce)

    return rule


_sum = _accumulation(terms.ADD, 0)
_product = _accumulation(terms.MULTIPLY, 1)


def _membership(row: Value, comparison: str) -> Term | None:
    """`x in row`, if each element compares one x with an entry of a whole row."""
    long_axes = [axis for axis, size in enumerate(row.shape) if size != 1]
    if len(long_axes) != 1:
        return None
    position = Term("", INT)
    test = row.at(tuple(position if axis in long_axes else 0 for axis in range(row.ndim)))
    if test.template == comparison:
        for entry, sought in (test.operands, test.operands[::-1]):
            searched = terms.row_read(entry, position, row.shape[long_axes[0]])
            if searched is not None and position not in terms.post_order(sought):
                return make("({0} in {1})", BOOL, sought, searched)
    return None


def _quantifier(is_any: bool) -> Callable[..., Value]:
    def reduce(row: Value) -> Term:
        found = _membership(row, terms.EQUAL if is_any else terms.UNEQUAL)
        if found is None:
            return fold("({0} || {1})" if is_any else "({0} && {1})", BOOL, _entries(row), not is_any)
        return found if is_any else make("(!{0})", BOOL, found)

    def rule(operator: Any, value: Value, dims: _Dims = None, keepdim: bool = False) -> Value:
        conditions = value.cast(BOOL)
        result = conditions if dims == [] else _reduced(conditions, dims, keepdim, BOOL, reduce)
        return result.cast(result_dtype(aten.any.default, value))

    return rule


_any, _all = _quantifier(True), _quantifier(False)


def _extreme(name: str) -> Callable[..., Value]:
    def reduce(row: Value) -> Term:
        entries = _entries(row)
        best = fold(name + "({0}, {1})", row.dtype, entries)
        if not best.learns:
            return best
        # Ties share the gradient evenly, so the carrier is their mean.
        ties = [make(terms.EQUAL, BOOL, each, terms.detach(best)) for each in entries]
        zero = terms.number(0, row.dtype)
        total = fold(terms.ADD, row.dtype, [terms.choose(x, y, zero) for x, y in zip(ties, entries, strict=True)])
        count = fold(terms.ADD, INT, [terms.cast(each, INT) for each in ties])
        return terms.with_gradient(best, make(terms.DIVIDE, row.dtype, total, count))

    def rule(operator: Any, value: Value, dims: _Dims = None, keepdim: bool = False) -> Value:
        if value.dtype == BOOL:
            return (_any if name == "max" else _all)(operator, value, dims or None, keepdim)
        return _reduced(value, dims, keepdim, value.dtype, reduce)

    return rule


def _first_extreme(sign: str, value: Value, dim: int | None = None, keepdim: bool = False) -> tuple[Value, Value]:
    """The value and the place of the first extreme, which a NaN is too."""
    numbers = value.cast(INT) if value.dtype == BOOL else value

    def search(row: Value) -> tuple[Term, Term]:
        entries = _entries(row)
        best, place = fold("", row.dtype, entries[:1]), as_term(0)
        for position, entry in enumerate(entries[1:], 1):
            beats = make(f"({{1}} == {{1}} && !({{1}} {sign}= {{0}}))", BOOL, entry, best)
            best, place = terms.choose(beats, entry, best), terms.choose(beats, as_term(position), place)
        return best, place

    values = _reduced(numbers, dim, keepdim, numbers.dtype, lambda row: search(row)[0])
    return values.cast(value.dtype), _reduced(numbers, dim, keepdim, INT, lambda row: search(row)[1])


def _norm(
    operator: Any, value: Value, order: float = 2, dims: _Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    if order < 1 or math.isinf(order):
        return NotImplemented
    dtype = result_dtype(operator, value, dtype=dtype)
    power = {1: "abs({0})", 2: "({0} * {0})"}.get(order, f"pow(abs({{0}}), {float(order)})")  # type: ignore[call-overload]
    root = {1: "{0}", 2: "sqrt({0})"}.get(order, f"pow({{0}}, {1 / order})")  # type: ignore[call-overload]

    def reduce(row: Value) -> Term:
        total = fold(terms.ADD, dtype, [make(power, dtype, each) for each in _entries(row)], 0)
        return terms.narrowed(make(f"({{0}} == 0 ? 0.0 : {root})", dtype, total))  # the slope at 0 is 0

    return _reduced(value.cast(dtype), dims, keepdim, dtype, reduce)


def _contraction(operator: Any, left: Value, right: Value) -> Value:
    """dot, mv, mm and bmm."""
    dtype = result_dtype(operator, left, right)
    axis = -1 if right.ndim == 1 else -2
    if left.shape[-1] != right.shape[axis]:
        raise cannot_trace(f"a product of shapes {list(left.shape)} and {list(right.shape)}")
    if right.ndim > 1:
        left, right = unsqueeze(left, -1), unsqueeze(right, -3)
    working = FLOAT if dtype in HALVES else dtype
    products = combined(lambda x, y: make(terms.MULTIPLY, working, x, y), working, left, right)
    return _sum(operator, products, axis, dtype=working).cast(dtype)


def _is_in(operator: Any, sought: Value, among: Value, assume_unique: bool = False, invert: bool = False) -> Value:
    dtype = common_dtype(sought, among)
    comparison = terms.UNEQUAL if invert else terms.EQUAL
    operands = unsqueeze(sought.cast(dtype), -1), reshape(among.cast(dtype), [-1])
    tests = combined(lambda x, y: make(comparison, BOOL, x, y), BOOL, *operands)
    return (_all if invert else _any)(operator, tests, -1)


def _rank(row: Value, sought: Term, right: bool) -> Term:
    """How many entries of a sorted row are below the sought value, or with `right` not above it."""
    length, position = int(row.shape[0]), Term("", INT)
    whole = terms.row_read(row.at((position,)), position, length)
    if whole is not None and not whole.varies and not row.dtype.is_floating_point:
        return make("(segment({0}, {1}) + 1)" if right else "(segment({0}, {1} - 1) + 1)", INT, whole, sought)
    count = as_term(0)
    for step in [1 << bit for bit in reversed(range(length.bit_length()))]:
        more = make(f"min({{0}} + {step}, {length})", INT, count)
        entry = row.at((make("({0} - 1)", INT, more),))
        count = terms.choose(make("({0} > {1})" if right else "({0} >= {1})", BOOL, entry, sought), count, more)
    return count


def _search(
    _: Any,
    rows: Value,
    sought: Value,
    out_int32: bool = False,
    right: bool = False,
    side: Any = None,
    sorter: Any = None,
) -> Any:
    if sorter is not None or side not in (None, "left", "right") or (right and side == "left"):
        return NotImplemented
    if rows.ndim != 1 and (not rows.ndim or rows.shape[:-1] != sought.shape[:-1]):
        raise cannot_trace(f"a search of shape {list(rows.shape)} for values of shape {list(sought.shape)}")
    dtype = common_dtype(rows, sought)
    rows, sought = rows.cast(dtype), sought.cast(dtype)

    def element(index: Index) -> Term:
        row = rows.moved(rows.shape[-1:], lambda last: index[: rows.ndim - 1] + last)
        return _rank(row, sought.at(index), right or side == "right")

    return Value(sought.shape, INT, element).cast(torch.int32 if out_int32 else INT)


REDUCTIONS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys([aten.sum.default, aten.sum.dim_IntList], _sum),
    **dict.fromkeys([aten.prod.default, aten.prod.dim_int], _product),
    **dict.fromkeys([aten.any.default, aten.any.dim, aten.any.dims], _any),
    **dict.fromkeys([aten.all.default, aten.all.dim, aten.all.dims], _all),
    **dict.fromkeys([aten.amax.default, aten.max.default], _extreme("max")),
    **dict.fromkeys([aten.amin.default, aten.min.default], _extreme("min")),
    **dict.fromkeys([aten.dot.default, aten.mv.default, aten.mm.default, aten.bmm.default], _contraction),
    aten.max.dim: lambda _, *args: _first_extreme(">", *args),
    aten.min.dim: lambda _, *args: _first_extreme("<", *args),
    aten.argmax.default: lambda _, *args: _first_extreme(">", *args)[1],
    aten.argmin.default: lambda _, *args: _first_extreme("<", *args)[1],
    aten.linalg_vector_norm.default: _norm,
    aten.isin.Tensor_Tensor: _is_in,
    aten.searchsorted.Tensor: _search,
    aten.bucketize.Tensor: lambda operator, sought, rows, **options: _search(operator, rows, sought, **options),
}
