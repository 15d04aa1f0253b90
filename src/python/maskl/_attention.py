"""Compiling a mask and running it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from maskl import _block_mask
from maskl._arrays import Arrays, arrays_of, is_compiling
from maskl._block_mask import BlockMask
from maskl._error import Error
from maskl._plan import Plan
from maskl._program import Program, load
from maskl._types import Array, BlockSize, Options, Params, Tensor

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Attention:
    """A checked mask and score, which `maskl.compile` makes. Immutable, and safe to share between threads."""

    __module__ = "maskl"

    def __init__(self, mask: str | None, score: str | None, constants: Mapping[str, float] | None = None) -> None:
        self._mask = mask
        self._score = score
        self._constants = dict(constants or {})
        if not is_compiling():
            self._program = load(mask, score, self._constants)

    @cached_property
    def _program(self) -> Program:
        return load(self._mask, self._score, self._constants)

    @property
    def mask(self) -> str | None:
        return self._mask

    @property
    def score(self) -> str | None:
        return self._score

    @property
    def parameters(self) -> tuple[str, ...]:
        """The names that a call must bind."""
        return self._program.names

    @overload
    def __call__(
        self,
        q: Array,
        k: Array,
        v: Array,
        *,
        params: Params | None = ...,
        plan: Plan | None = ...,
        out: Array | None = ...,
        return_lse: Literal[False] = ...,
        workspace: Array | None = ...,
        **options: Unpack[Options],
    ) -> Array: ...

    @overload
    def __call__(
        self,
        q: Array,
        k: Array,
        v: Array,
        *,
        params: Params | None = ...,
        plan: Plan | None = ...,
        out: Array | None = ...,
        return_lse: Literal[True],
        workspace: Array | None = ...,
        **options: Unpack[Options],
    ) -> tuple[Array, Array]: ...

    def __call__(
        self,
        q: Any,
        k: Any,
        v: Any,
        *,
        params: Params | None = None,
        plan: Plan | None = None,
        out: Any = None,
        return_lse: bool = False,
        workspace: Any = None,
        **options: Unpack[Options],
    ) -> Any:
        """Attention on q's device and the current stream. Without a plan it plans first.

        The output is laid out like q. With `return_lse` the result is (output, log-sum-exp), the second in float32.
        """
        arrays = arrays_of(q)
        concrete = arrays.is_concrete(q)
        has_unused_rows = options.get("q_lens") is not None
        if out is None:
            if not (q.ndim and getattr(v, "ndim", 0)):
                raise Error("q and v must be tensors of [batch, heads, length, dim], or of [tokens, heads, dim]")
            out = arrays.empty_output(q, v.shape[-1])
            if has_unused_rows:
                out[...] = 0
        elif concrete:
            arrays.mark_changed(out)
        lse = None
        if return_lse:
            lse = arrays.empty_lse(q)
            if has_unused_rows:
                lse[...] = -math.inf
        if plan is not None:
            if not isinstance(plan, Plan):
                raise Error(f"plan must come from Attention.plan, but is a {type(plan).__name__}")
            if plan._options.get("batch_invariant"):
                options["batch_invariant"] = True

        qkv = (q, k, v)
        if concrete:
            self._run(arrays, qkv, params, options, plan, (out, lse, workspace))
        else:
            import maskl._op as op

            op.attend(self, qkv, params, options, plan, (out, lse, workspace))
        out = arrays.guard_gradients(out, qkv, params, options)
        return (out, arrays.guard_gradients(lse, qkv, params, options)) if return_lse else out

    def _run(
        self,
        arrays: Arrays,
        qkv: tuple[Any, Any, Any],
        params: Params | None,
        options: Mapping[str, Any],
        plan: Plan | None,
        outputs: tuple[Any, ...],
    ) -> None:
        q, k, v = qkv
        out, lse, workspace = outputs
        program = self._program
        stream = arrays.stream(q)
        native_plan = None if plan is None else plan._for_running(stream)
        program.native.forward((q, k, v, params, options, stream), native_plan, out, lse, workspace, arrays.allocate)
        if native_plan is None:
            program.check_offset(q, k, options)

    def plan(
        self,
        q: Array,
        k: Array,
        v: Array,
        *,
        params: Params | None = None,
        workspace: Array | None = None,
        **options: Unpack[Options],
    ) -> Plan:
        """Plans for these shapes, offsets and mask parameters. The data of q, k and v is not read.

        A `workspace` of `plan_bytes` becomes the plan's home for its whole life.
        """
        plan = Plan(params, options)
        if arrays_of(q).is_concrete(q):
            plan._build(self._program, (q, k, v), workspace)
            self._program.check_offset(q, k, options)
        return plan

    def prepare(
        self, q: Array, k: Array, v: Array, *, params: Params | None = None, **options: Unpack[Options]
    ) -> None:
        """Compiles the kernels for these types and head dims now, for every length. Other threads run meanwhile."""
        self._program.native.prepare((q, k, v, params, options, 0))

    def plan_bytes(
        self, q: Array, k: Array, v: Array, *, params: Params | None = None, **options: Unpack[Options]
    ) -> int:
        """The size of the workspace that `plan` needs."""
        return self._program.native.plan_bytes((q, k, v, params, options, 0))

    def workspace_bytes(
        self, q: Array, k: Array, v: Array, *, params: Params | None = None, **options: Unpack[Options]
    ) -> int:
        """The size of the workspace that a call needs with a plan. Without one it needs `plan_bytes` more."""
        return self._program.native.workspace_bytes((q, k, v, params, options, 0))

    def block_mask(
        self,
        q: Tensor,
        k: Tensor,
        *,
        params: Params | None = None,
        block_size: BlockSize = 128,
        **options: Unpack[Options],
    ) -> BlockMask:
        """The exact block mask, at any block size. Reads only the shapes of q and k, and waits for the stream."""
        size = _block_mask.rows_and_columns(block_size)
        call = (q, k, k, params, options, arrays_of(q).stream(q))
        return _block_mask.from_native(self._program.native.block_mask(call, *size), size)

    def picture(self, length: int = 2048, *, params: Params | None = None) -> BlockMask:
        """The mask of one sequence and one head, in blocks small enough to look at in a notebook."""
        tables = [value for value in (params or {}).values() if getattr(value, "ndim", 0)]
        like = tables[0] if tables else np.empty(0)
        q = arrays_of(like).shaped(like, (1, 1, length, 64))
        return self.block_mask(q, q, params=params, block_size=_block_mask.picture_block_size(length, length))

    def _repr_png_(self) -> bytes | None:
        return None if self._program.mask_names else self.picture()._repr_png_()

    def __repr__(self) -> str:
        given = {"mask": self._mask, "score": self._score, "constants": self._constants}
        return f"maskl.compile({', '.join(f'{name}={value!r}' for name, value in given.items() if value)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Attention, (self._mask, self._score, self._constants)


def compile(
    mask: str | None = None, score: str | None = None, *, constants: Mapping[str, float] | None = None
) -> Attention:
    """Parses and checks a mask and a score, either of which may be None. Kernels are made at first use.

    `constants` are numbers to bake into the kernels, which calls do not bind again.
    """
    return Attention(mask, score, constants)


@overload
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: str | None = ...,
    score: str | None = ...,
    *,
    params: Params | None = ...,
    out: Array | None = ...,
    return_lse: Literal[False] = ...,
    **options: Unpack[Options],
) -> Array: ...


@overload
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: str | None = ...,
    score: str | None = ...,
    *,
    params: Params | None = ...,
    out: Array | None = ...,
    return_lse: Literal[True],
    **options: Unpack[Options],
) -> tuple[Array, Array]: ...


def attention(q: Any, k: Any, v: Any, mask: str | None = None, score: str | None = None, **arguments: Any) -> Any:
    """Compiles, plans and runs in one call. Text that was seen before is not compiled again."""
    return Attention(mask, score)(q, k, v, **arguments)
