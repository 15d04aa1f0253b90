"""Arrays of terms whose elements are made on demand, so that a row costs only what is read of it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch

from maskl._trace import terms
from maskl._trace.terms import BOOL, INT, Term, cannot_trace, make

Position: TypeAlias = int | Term
"""A term may be negative, and then counts from the end."""
Index: TypeAlias = tuple[Position, ...]

_MOST_ELEMENTS = 512


class Value:
    def __init__(self, shape: Sequence[int], dtype: torch.dtype, element: Callable[[Index], Term]) -> None:
        terms.check_dtype(dtype)
        self.shape = tuple(shape)
        self.dtype = dtype
        self._element = element
        self._made: dict[Index, Term] = {}
        if not shape:  # at once, or a long chain of scalars would overflow the stack
            self.at(())

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_single(self) -> bool:
        return all(size == 1 for size in self.shape)

    def at(self, index: Index) -> Term:
        if index not in self._made:
            self._made[index] = self._element(index)
        return self._made[index]

    def broadcast_at(self, index: Index) -> Term:
        last = index[len(index) - self.ndim :]
        return self.at(tuple(0 if size == 1 else each for each, size in zip(last, self.shape, strict=True)))

    def only(self) -> Term:
        return self.at((0,) * self.ndim)

    def mapped(self, change: Callable[[Term], Term], dtype: torch.dtype | None = None) -> Value:
        return Value(self.shape, dtype or self.dtype, lambda index: change(self.at(index)))

    def cast(self, dtype: torch.dtype) -> Value:
        return self if dtype == self.dtype else self.mapped(lambda term: terms.cast(term, dtype), dtype)

    def moved(self, shape: Sequence[int], source: Callable[[Index], Index]) -> Value:
        return Value(shape, self.dtype, lambda index: self.at(source(index)))


def filled(term: Term, shape: Sequence[int] = ()) -> Value:
    return Value(shape, term.dtype, lambda _: term)


def table(tensor: torch.Tensor) -> Value:
    return Value(tensor.shape, tensor.dtype, lambda index: terms.read(tensor, tuple(map(as_term, index))))


def broadcast_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        longer = [size for size in sizes if size != 1]
        if any(size != longer[0] for size in longer):
            raise cannot_trace(f"shapes that do not broadcast: {' and '.join(str(tuple(each)) for each in shapes)}")
        result.append(longer[0] if longer else 1)
    return tuple(reversed(result))


def combined(combine: Callable[..., Term], dtype: torch.dtype, *values: Value) -> Value:
    """Elementwise, with broadcasting."""
    shape = broadcast_shape(*[each.shape for each in values])
    if all(each.is_single for each in values):
        return filled(combine(*[each.only() for each in values]), shape)
    return Value(shape, dtype, lambda index: combine(*[each.broadcast_at(index) for each in values]))


def indices(shape: Sequence[int]) -> Iterator[Index]:
    count = 1
    for size in shape:
        count *= int(size)
    if count > _MOST_ELEMENTS:
        raise cannot_trace(f"an operation that combines {count} elements for each pair; the limit is {_MOST_ELEMENTS}")
    return itertools.product(*map(range, shape))


def as_term(position: Position) -> Term:
    return position if isinstance(position, Term) else terms.number(position, INT)


def from_start(position: Position, size: int) -> Position:
    if not isinstance(position, Term):
        return position + int(size) if position < 0 else position
    return make("({0} < 0 ? {0} + {1} : {0})", INT, position, as_term(size))


def affine(position: Position, factor: int, offset: Position) -> Position:
    if not isinstance(position, Term) and not isinstance(offset, Term):
        return position * factor + offset
    return make("({0} * {1} + {2})", INT, as_term(position), as_term(factor), as_term(offset))


def divided(position: Position, size: int) -> tuple[Position, Position]:
    if not isinstance(position, Term):
        return divmod(position, int(size))
    return make("({0} // {1})", INT, position, as_term(size)), make("({0} % {1})", INT, position, as_term(size))


def below(position: Term, bound: int) -> Term:
    return make("({0} < {1})", BOOL, position, as_term(bound))


def replaced(items: Sequence[Any], axis: int, *others: Any) -> tuple[Any, ...]:
    return (*items[:axis], *others, *items[axis + 1 :])


def axis_of(value: Value, dim: int, extra: int = 0) -> int:
    count = max(value.ndim + extra, 1)
    if not -count <= dim < count:
        raise cannot_trace(f"dimension {dim} of a value with {value.ndim}")
    return dim % count


def probe(value: Any) -> Any:
    """Something real that torch promotes as it would the value, so that torch itself says what dtype results."""
    if isinstance(value, Value):
        return torch.ones((1,) * value.ndim, dtype=value.dtype, device="cpu")
    if isinstance(value, terms.SYMBOLIC_NUMBERS):
        return 1.0 if isinstance(value, torch.SymFloat) else 1
    return [probe(each) for each in value] if isinstance(value, (list, tuple)) else value


def result_dtype(operator: Any, *args: Any, **kwargs: Any) -> torch.dtype:
    dtype: torch.dtype = operator(*probe(args), **{name: probe(each) for name, each in kwargs.items()}).dtype
    return dtype


def common_dtype(left: Any, right: Any) -> torch.dtype:
    return torch.result_type(probe(left), probe(right))
