"""ATen's operators that only move elements: views, which alias their first argument, and gathers, which copy."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from maskl._trace import terms
from maskl._trace.context import current
from maskl._trace.terms import BOOL, INT, Term, cannot_trace, make
from maskl._trace.values import (
    Index,
    Position,
    Value,
    affine,
    as_term,
    axis_of,
    below,
    broadcast_shape,
    divided,
    from_start,
    replaced,
    result_dtype,
)

aten = torch.ops.aten


def _part(value: Value, axis: int, position: Position) -> Value:
    return value.moved(replaced(value.shape, axis), lambda index: (*index[:axis], position, *index[axis:]))


def _select(value: Value, dim: int, position: int) -> Value:
    chosen = current().number(position, INT) if current().is_captured(position) else position
    return _part(value, axis_of(value, dim), chosen)


def _slice(value: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Value:
    axis = axis_of(value, dim)
    kept = range(value.shape[axis])[start:end:step]
    if len(kept) == value.shape[axis]:
        return value
    return _strided(value, axis, len(kept), kept.start, step)


def _strided(value: Value, axis: int, size: int, start: int, step: int) -> Value:
    def source(index: Index) -> Index:
        return replaced(index, axis, affine(from_start(index[axis], size), step, start))

    return value.moved(replaced(value.shape, axis, size), source)


def reshape(value: Value, wanted: Sequence[int]) -> Value:
    count, known = math.prod(value.shape), math.prod(size for size in wanted if size != -1)
    shape = [count // max(known, 1) if size == -1 else size for size in wanted]
    if math.prod(shape) != count:
        raise cannot_trace(f"a view of shape {list(wanted)} on a value of shape {list(value.shape)}")
    sizes = [size for size in shape if size != 1]
    old_sizes = [size for size in value.shape if size != 1]

    def source(index: Index) -> Index:
        positions = [each for each, size in zip(index, shape, strict=True) if size != 1]
        if sizes != old_sizes:
            flat: Position = 0
            for position, size in zip(positions, sizes, strict=True):
                flat = affine(flat, size, from_start(position, size))
            positions = []
            for size in reversed(old_sizes[1:]):
                flat, rest = divided(flat, size)
                positions.insert(0, rest)
            positions.insert(0, flat)
        remaining = iter(positions)
        return tuple(0 if size == 1 else next(remaining) for size in value.shape)

    return value.moved(shape, source)


def unsqueeze(value: Value, dim: int) -> Value:
    axis = axis_of(value, dim, extra=1)
    return value.moved((*value.shape[:axis], 1, *value.shape[axis:]), lambda index: replaced(index, axis))


def _squeeze(value: Value, dims: int | Sequence[int] | None = None) -> Value:
    given = range(value.ndim) if dims is None else dims if isinstance(dims, Sequence) else [dims]
    axes = [axis_of(value, dim) for dim in given]
    return reshape(value, [size for axis, size in enumerate(value.shape) if size != 1 or axis not in axes])


def _expand(value: Value, wanted: Sequence[int], implicit: bool = False) -> Value:
    shape = broadcast_shape(value.shape, [1 if size == -1 else size for size in wanted])
    return Value(shape, value.dtype, value.broadcast_at)


def _permute(value: Value, dims: Sequence[int]) -> Value:
    axes = [axis_of(value, dim) for dim in dims]
    shape = [value.shape[axis] for axis in axes]
    return value.moved(shape, lambda index: tuple(index[axes.index(axis)] for axis in range(value.ndim)))


def _transpose(value: Value, dim0: int = 0, dim1: int = -1) -> Value:
    swapped = {axis_of(value, dim0): axis_of(value, dim1), axis_of(value, dim1): axis_of(value, dim0)}
    return _permute(value, [swapped.get(axis, axis) for axis in range(value.ndim)])


def _unbind(value: Value, dim: int = 0) -> list[Value]:
    axis = axis_of(value, dim)
    return [_part(value, axis, position) for position in range(value.shape[axis])]


def _split(value: Value, sizes: int | Sequence[int], dim: int = 0) -> list[Value]:
    length = int(value.shape[axis_of(value, dim)])
    bounds = [0, *itertools.accumulate(sizes)] if isinstance(sizes, Sequence) else [*range(0, length, sizes), length]
    if bounds[-1] != length:
        raise cannot_trace(f"a split into {sizes} of an axis of {length}")
    return [_slice(value, dim, start, end) for start, end in itertools.pairwise(bounds)]


VIEWS: dict[Any, Callable[..., Any]] = {
    aten.alias.default: lambda value: value,
    aten.detach.default: lambda value: value.mapped(terms.detach),
    aten.select.int: _select,
    aten.slice.Tensor: _slice,
    aten.view.default: reshape,
    aten._unsafe_view.default: reshape,
    aten.unsqueeze.default: unsqueeze,
    aten.squeeze.default: _squeeze,
    aten.squeeze.dim: _squeeze,
    aten.squeeze.dims: _squeeze,
    aten.expand.default: _expand,
    aten.permute.default: _permute,
    aten.transpose.int: _transpose,
    aten.t.default: _transpose,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    aten.unbind.int: _unbind,
}


def _position(term: Term) -> Term:
    if term.dtype in (BOOL, torch.uint8) or term.dtype.is_floating_point:
        raise cannot_trace(f"an index of dtype {term.dtype}")
    return term


def _index(_: Any, value: Value, given: Sequence[Value | None]) -> Value:
    if len(given) > value.ndim:
        raise cannot_trace("more indices than the tensor has axes")
    chosen = {axis: each for axis, each in enumerate(given) if each is not None}
    inner = broadcast_shape(*[each.shape for each in chosen.values()])
    rest = [size for axis, size in enumerate(value.shape) if axis not in chosen]
    # As in NumPy, the indices' axes replace those that they index if these are adjacent, and otherwise come first.
    first = min(chosen) if max(chosen) - min(chosen) < len(chosen) else 0

    def source(index: Index) -> Index:
        within, others = index[first : first + len(inner)], iter(index[:first] + index[first + len(inner) :])
        return tuple(
            _position(chosen[axis].broadcast_at(within)) if axis in chosen else next(others)
            for axis in range(value.ndim)
        )

    return value.moved([*rest[:first], *inner, *rest[first:]], source)


def _gather(_: Any, value: Value, dim: int, positions: Value, sparse_grad: bool = False) -> Any:
    if sparse_grad or positions.ndim != value.ndim or not value.ndim:
        return NotImplemented
    axis = axis_of(value, dim)
    return value.moved(positions.shape, lambda index: replaced(index, axis, _position(positions.at(index))))


def _embedding(
    _: Any, weight: Value, rows: Value, padding: int = -1, scaled: bool = False, sparse: bool = False
) -> Any:
    if scaled or sparse:
        raise cannot_trace("embedding with scale_grad_by_freq or sparse")

    def element(index: Index) -> Term:
        row = _position(rows.at(index[:-1]))
        entry = weight.at((row, index[-1]))
        if padding < 0:
            return entry
        return terms.choose(make(terms.EQUAL, BOOL, row, as_term(padding)), terms.detach(entry), entry)

    return Value([*rows.shape, weight.shape[1]], weight.dtype, element)


def _flip(_: Any, value: Value, dims: Sequence[int]) -> Value:
    for axis in [axis_of(value, dim) for dim in dims if value.ndim]:
        value = _strided(value, axis, value.shape[axis], value.shape[axis] - 1, -1)
    return value


def concatenate(given: Sequence[Value], dim: int) -> Value:
    axis, dtype = axis_of(given[0], dim), result_dtype(aten.cat.default, given, dim)
    parts = [each.cast(dtype) for each in given]
    if any(replaced(each.shape, axis) != replaced(parts[0].shape, axis) for each in parts):
        raise cannot_trace("cat or stack of shapes that do not match")
    *starts, size = itertools.accumulate([int(each.shape[axis]) for each in parts], initial=0)
    filled = [(start, each) for start, each in zip(starts, parts, strict=True) if each.shape[axis]]

    def element(index: Index) -> Term:
        position = from_start(index[axis], size)
        result = None
        for start, part in filled:
            if isinstance(position, Term) or start <= position < start + part.shape[axis]:
                entry = part.at(replaced(index, axis, affine(position, 1, -start)))
                result = entry if result is None else terms.choose(below(as_term(position), start), result, entry)
        if result is None:
            raise cannot_trace(f"index {position} of an axis of {size}")
        return result

    return Value(replaced(parts[0].shape, axis, size), dtype, element)


GATHERS: dict[Any, Callable[..., Any]] = {
    aten.index.Tensor: _index,
    aten.gather.default: _gather,
    aten.take.default: lambda operator, value, positions: _index(operator, reshape(value, [-1]), [positions]),
    aten.embedding.default: _embedding,
    aten.flip.default: _flip,
    aten.cat.default: lambda _, parts, dim=0: concatenate(parts, dim),
    aten.stack.default: lambda _, parts, dim=0: concatenate([unsqueeze(each, dim) for each in parts], dim),
}


def subscript(table: torch.Tensor, given: Any) -> torch.Tensor:
    """`table[given]`, but an int tensor without axes is gathered by, where torch would make a Python int of it."""
    entries = list(given) if isinstance(given, tuple) else [given]
    widths = [_axes_taken(each) for each in entries]
    widths = [table.ndim - sum(widths) if each is Ellipsis else n for each, n in zip(entries, widths, strict=True)]
    scalars = {
        place: each
        for place, each in enumerate(entries)
        if isinstance(each, torch.Tensor) and widths[place] and not each.ndim
    }
    if not scalars:
        return table[given]
    axes: list[torch.Tensor | None] = [None] * (sum(widths[: max(scalars)]) + 1)
    for place, each in scalars.items():
        axes[sum(widths[:place])] = (
            each if each.dtype in (torch.int32, INT) or each.is_floating_point() else each.long()
        )
    gathered: torch.Tensor = aten.index.Tensor(table, axes)
    rest = tuple(each for place, each in enumerate(entries) if place not in scalars)
    return gathered[rest].clone() if rest else gathered


def _axes_taken(entry: Any) -> int:
    if isinstance(entry, torch.Tensor) and entry.dtype == BOOL:
        return entry.ndim
    return 0 if entry is None or entry is Ellipsis or isinstance(entry, bool) else 1
