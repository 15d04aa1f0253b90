"""Merging partial results by their log-sum-exps."""

import math
from typing import Any

from maskl import _native
from maskl._error import Error
from maskl._libraries import arrays_of
from maskl._types import Array


def merge(
    first: tuple[Array, Array], second: tuple[Array, Array], *, into: tuple[Array, Array] | None = None
) -> tuple[Array, Array]:
    """From the (output, log-sum-exp) of attention over two disjoint sets of keys, makes that of their union.

    A row whose log-sum-exp is -inf adds nothing. `into` receives the result, and may be either part.
    """
    for name, pair in (("first", first), ("second", second), ("into", first if into is None else into)):
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not all(getattr(each, "ndim", 0) for each in pair):
            raise Error(f"{name} must be a pair of tensors (output, log-sum-exp), as return_lse=True gives")
        if pair[0].shape != first[0].shape or pair[1].shape != first[0].shape[:-1]:
            shapes = f"{tuple(pair[0].shape)} and {tuple(pair[1].shape)}"
            raise Error(f"{name} must have the shape {tuple(first[0].shape)}, and that without its dim; got {shapes}")
    like: Any = first[0]
    arrays = arrays_of(like)
    if not arrays.is_direct(*first, *second, *(into or ())):
        merged = _merge_in_torch(first, second)
        return merged if into is None else _copied(merged, into)
    if into is None:
        into = arrays.empty_output(like, like.shape[-1]), arrays.empty_lse(like)
    else:
        for each in into:
            arrays.mark_changed(each)
    _native.merge(first, second, into, arrays.stream(like))
    return into[0], into[1]


def _merge_in_torch(*parts: tuple[Any, Any]) -> tuple[Any, Any]:
    """What autograd and torch.compile can follow. No NaN arises, not even in a gradient, where a part has no keys."""
    top = parts[0][1].maximum(parts[1][1]).detach()
    empty = top == -math.inf
    top = top.masked_fill(empty, 0)
    shares = [(lse - top).exp() for _, lse in parts]
    total = (shares[0] + shares[1]).masked_fill(empty, 1)
    one, other = [
        out.float().masked_fill(share[..., None] == 0, 0) * (share / total)[..., None]
        for (out, _), share in zip(parts, shares, strict=True)
    ]
    return (one + other).to(parts[0][0].dtype), (top + total.log()).masked_fill(empty, -math.inf)


def _copied(merged: tuple[Any, Any], into: tuple[Any, Any]) -> tuple[Any, Any]:
    return into[0].copy_(merged[0]), into[1].copy_(merged[1])
