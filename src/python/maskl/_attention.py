"""Compiling a mask and running it."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from maskl import _block_mask
from maskl._arrays import QKV, Arrays, arrays_of, is_compiling
from maskl._block_mask import BlockMask
from maskl._error import Error, as_mapping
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
        self._constants = dict(as_mapping("constants", constants))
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
        Both have gradients, which reach q, k, v, the sinks and the score's parameters.
        """
        arrays = arrays_of(q)
        qkv = arrays.autocast((q, k, v), options) if out is None else (q, k, v)
        if plan is not None:
            if not isinstance(plan, Plan):
                raise Error(f"plan must come from Attention.plan, but is a {type(plan).__name__}")
            if plan._options.get("batch_invariant"):
                options["batch_invariant"] = True
        if (dropout := options.get("dropout")) is not None:
            if getattr(dropout, "ndim", 0):
                raise Error("dropout must be one number, not an array of them")
            if dropout and options.get("seed") is None:
                options["seed"] = arrays.new_seed(q)

        if not arrays.wants_gradients(qkv, params, options):
            results = self._attend(arrays, qkv, params, options, plan, out, workspace, with_lse=return_lse)
        elif arrays.is_concrete(q):
            import maskl._autograd as autograd

            results = autograd.attend(self, qkv, params, options, plan, out, workspace)
        else:
            import maskl._op as op

            results = op.attend_with_gradients(self, qkv, params, options, plan, out, workspace)
        return results if return_lse else results[0]

    def _attend(
        self,
        arrays: Arrays,
        qkv: QKV,
        params: Params | None,
        options: Mapping[str, Any],
        plan: Plan | None,
        out: Any,
        workspace: Any,
        *,
        with_lse: bool,
        trains: bool = False,
    ) -> tuple[Any, Any]:
        """The output and the log-sum-exp, without gradients."""
        results = arrays.new_results(qkv, options, out, with_lse, trains)
        if arrays.is_concrete(qkv[0]):
            if out is not None:
                arrays.mark_changed(out)
            self._run(arrays, qkv, params, options, plan, (*results, workspace))
        else:
            import maskl._op as op

            op.attend(self, qkv, params, options, plan, (*results, workspace))
        return results

    def _run(
        self,
        arrays: Arrays,
        qkv: QKV,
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

        A `workspace` of `plan_bytes` becomes the plan's home for its whole life. The plan also serves backward if
        something that it is given requires grad.
        """
        plan = Plan(params, options)
        if arrays_of(q).is_concrete(q):
            plan._build(self._program, *_planned_call((q, k, v), params, options), workspace)
            self._program.check_offset(q, k, options)
        return plan

    def prepare(
        self, q: Array, k: Array, v: Array, *, params: Params | None = None, **options: Unpack[Options]
    ) -> None:
        """Compiles the kernels for these types and head dims now, for every length. Other threads run meanwhile.

        That includes backward, for whatever requires grad.
        """
        self._program.native.prepare(self._signature(q, k, v, params=params, **options))

    def is_prepared(
        self, q: Array, k: Array, v: Array, *, params: Params | None = None, **options: Unpack[Options]
    ) -> bool:
        """Whether `prepare` has nothing left to do. It does not wait for a thread that is compiling."""
        return self._program.native.is_prepared(self._signature(q, k, v, params=params, **options))

    def _signature(
        self, q: Any, k: Any, v: Any, *, params: Params | None = None, **options: Any
    ) -> tuple[Any, bool, list[str]]:
        call, backward = _planned_call((q, k, v), params, options)
        scored = [name for name in params or () if name in self._program.score_names] if backward else []
        return call, backward, [name for name in scored if getattr(call[3][name], "requires_grad", False)]

    def plan_bytes(
        self, q: Array, k: Array, v: Array, *, params: Params | None = None, **options: Unpack[Options]
    ) -> int:
        """The size of the workspace that `plan` needs."""
        return self._program.native.plan_bytes(*_planned_call((q, k, v), params, options))

    def workspace_bytes(
        self, q: Array, k: Array, v: Array, *, params: Params | None = None, **options: Unpack[Options]
    ) -> int:
        """The size of the workspace that a call needs with a plan. Without one it needs `plan_bytes` more."""
        return self._program.native.workspace_bytes(*_planned_call((q, k, v), params, options))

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


def _planned_call(qkv: QKV, params: Params | None, options: Mapping[str, Any]) -> tuple[Any, bool]:
    """The native arguments of a call that is yet to come, and whether backward will follow it."""
    arrays = arrays_of(qkv[0])
    call = (*arrays.autocast(qkv, options), params, options, arrays.stream(qkv[0]))
    return call, arrays.will_run_backward(qkv, params, options)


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
