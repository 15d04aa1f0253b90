"""Compiling a mask and running it."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from maskl import _block_mask, _max_scores, _native, _passes
from maskl._arrays import QKV, Arrays
from maskl._block_mask import BlockMask
from maskl._capacity import Capacity, native_capacity, plan_for
from maskl._error import Error, as_mapping
from maskl._libraries import arrays_of, is_compiling
from maskl._plan import Plan
from maskl._program import Program, Source, load, open_bundle
from maskl._text import MaskProperties
from maskl._types import Array, BlockSize, Options, Params, Tensor

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Attention:
    """A checked mask and score, which `maskl.compile` makes. Immutable, and safe to share between threads."""

    __module__ = "maskl"

    def __init__(self, mask: str | None, score: str | None, constants: Mapping[str, float] | None = None) -> None:
        self._source = Source(mask, score, dict(as_mapping("constants", constants)))
        if not is_compiling():
            self._program = self._loaded()

    @staticmethod
    def _from_bundle(bundle: bytes, allow_compiling: bool) -> Attention:
        attention = object.__new__(Attention)
        attention._source, program = open_bundle(bundle, allow_compiling)
        attention._program = program.held()
        return attention

    @cached_property
    def _program(self) -> Program:
        return self._loaded()

    def _loaded(self) -> Program:
        return load(self._source).held()

    @property
    def mask(self) -> str | None:
        """The mask's text, as it was given."""
        return self._source.mask

    @property
    def score(self) -> str | None:
        """The score's text, as it was given."""
        return self._source.score

    @property
    def parameters(self) -> tuple[str, ...]:
        """The names that a call must bind."""
        return self._program.names

    def properties(self, params: Params | None = None) -> MaskProperties:
        """What is proved for these numbers, whatever the tensors hold and whatever the other parameters are."""
        return MaskProperties(*_native.properties(self._program.native, as_mapping("params", params)))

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
        return_lse: bool = ...,
        return_max_scores: Literal[True],
        workspace: Array | None = ...,
        **options: Unpack[Options],
    ) -> tuple[Array, ...]: ...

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
        return_max_scores: bool = False,
        workspace: Any = None,
        **options: Unpack[Options],
    ) -> Any:
        """Attention on q's device and the current stream. Without a plan it plans first.

        q, k and v are [batch, heads, length, dim] with any strides, and k and v may have fewer heads. `params` binds
        the text's free names to numbers or tensors, and `Options` lists other keywords. `out` receives the output, and
        `workspace`, a contiguous tensor of `workspace_bytes`, serves in place of the library's allocator.

        The output is laid out like q. With `return_lse` the result is (output, log-sum-exp), the second in float32.
        Both have gradients, which reach q, k, v, the sinks and the score's parameters. `return_max_scores` appends
        each row's largest score, in float32 and without a gradient, at the cost of a second pass.
        """
        arrays = arrays_of(q)
        qkv = arrays.autocast((q, k, v), options) if out is None else (q, k, v)
        results = self._attend(arrays, qkv, params, options, return_lse, plan, out, workspace)
        if return_max_scores:
            return *results[: 2 if return_lse else 1], self._max_scores(arrays, qkv, params, options)
        return results if return_lse else results[0]

    def _attend(
        self,
        arrays: Arrays,
        qkv: QKV,
        params: Params | None,
        options: Any,
        with_lse: bool = False,
        plan: Plan | None = None,
        out: Any = None,
        workspace: Any = None,
    ) -> tuple[Any, Any]:
        """The output, and the log-sum-exp if that is wanted, without autocast. It may add to the dict of options."""
        if type(params) is not dict:
            params = {} if params is None else dict(as_mapping("params", params))
        if plan is not None:
            if not isinstance(plan, Plan):
                raise Error(f"plan must come from Attention.plan, but is a {type(plan).__name__}")
            if plan._options.get("batch_invariant"):
                options["batch_invariant"] = True
            if plan._awaits_call and arrays.is_concrete(*qkv, *params.values(), *options.values()):
                plan._build_copy(arrays, self._program, qkv, params, options)
        if (dropout := options.get("dropout")) is not None:
            if getattr(dropout, "ndim", 0):
                raise Error("dropout must be one number, not an array of them")
            if dropout and options.get("seed") is None:
                options["seed"] = arrays.new_seed(qkv[0])

        if arrays.is_direct(*qkv, out, workspace, *params.values(), *options.values()):
            return _passes.attend(arrays, self._program, qkv, params, options, plan, out, workspace, with_lse)
        import maskl._routing as routing

        program = None if is_compiling() else self._program
        return routing.attend(self._source, program, qkv, params, options, plan, out, workspace, with_lse)

    def _max_scores(self, arrays: Arrays, qkv: QKV, params: Params | None, options: Mapping[str, Any]) -> Any:
        if not self._source.allow_compiling:
            raise Error("return_max_scores needs a kernel that no bundle holds, and compiling is not allowed")
        sharpened = _Unheld(self.mask, _max_scores.sharpened(self.score), self._source.constants)
        with arrays.no_gradients():
            _, lse = sharpened._attend(arrays, qkv, params, _max_scores.options_of(options), True)
            return _max_scores.from_lse(lse)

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
        plan, arrays = Plan(params, options), arrays_of(q)
        if arrays.is_concrete(q, k, v, *plan._params.values(), *options.values()):
            qkv = arrays.autocast((q, k, v), options)
            plan._build(arrays, self._program, qkv, arrays.will_run_backward((q, k, v), params, options), workspace)
        return plan

    def plan_for(
        self, capacity: Capacity, *, workspace: Any = None, batch_invariant: bool = False, trust_reads: bool = False
    ) -> Plan:
        """One plan, at a fixed address and with a fixed layout, for every batch up to those bounds.

        It is empty until its `update` is given a step's lengths. A call must have the same, but in any tensors, and
        with any number of idle sequences after them. A `workspace` of `plan_bytes_for` becomes its home.
        """
        options = {"batch_invariant": batch_invariant, "trust_reads": trust_reads}
        return plan_for(self._program, capacity, workspace, options)

    def plan_bytes_for(self, capacity: Capacity, *, batch_invariant: bool = False) -> int:
        """The size of the workspace that `plan_for` needs."""
        call, sizes = native_capacity(self._program, capacity, {"batch_invariant": batch_invariant})
        return self._program.native.plan_bytes_for(call, sizes)

    def workspace_bytes_for(self, capacity: Capacity, *, batch_invariant: bool = False) -> int:
        """The size of the workspace that every call with such a plan needs."""
        call, sizes = native_capacity(self._program, capacity, {"batch_invariant": batch_invariant})
        return self._program.native.workspace_bytes_for(call, sizes)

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

    def _planned_call(self, qkv: QKV, params: Params | None, options: Mapping[str, Any]) -> tuple[Any, bool]:
        """The native arguments of a call that is yet to come, and whether backward will follow it."""
        arrays = arrays_of(qkv[0])
        call = arrays.native_call(arrays.autocast(qkv, options), params, options, self._program.status)
        return call, arrays.will_run_backward(qkv, params, options)

    def _signature(
        self, q: Any, k: Any, v: Any, *, params: Params | None = None, **options: Any
    ) -> tuple[Any, bool, list[str]]:
        call, backward = self._planned_call((q, k, v), params, options)
        scored = [name for name in params or () if name in self._program.score_names] if backward else []
        return call, backward, [name for name in scored if getattr(call[3][name], "requires_grad", False)]

    def plan_bytes(
        self, q: Array, k: Array, v: Array, *, params: Params | None = None, **options: Unpack[Options]
    ) -> int:
        """The size of the workspace that `plan` needs."""
        return self._program.native.plan_bytes(*self._planned_call((q, k, v), params, options))

    def workspace_bytes(
        self, q: Array, k: Array, v: Array, *, params: Params | None = None, **options: Unpack[Options]
    ) -> int:
        """The size of the workspace that a call needs with a plan. Without one it needs `plan_bytes` more."""
        return self._program.native.workspace_bytes(*self._planned_call((q, k, v), params, options))

    def check(self) -> None:
        """Waits for the GPU, and raises once the latest fault of this attention's calls and plans."""
        self._program.status.check()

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
        call = arrays_of(q).native_call((q, k, k), params, options, self._program.status)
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
        given = {"mask": self.mask, "score": self.score, "constants": self._source.constants}
        return f"maskl.compile({', '.join(f'{name}={value!r}' for name, value in given.items() if value)})"

    def __reduce__(self) -> tuple[Any, ...]:
        if self._source.bundle:
            return Attention._from_bundle, (self._program.bundle, self._source.allow_compiling)
        return Attention, (self.mask, self.score, self._source.constants)


class _Unheld(Attention):
    """One that the user never sees, and unrelated calls share."""

    def _loaded(self) -> Program:
        return load(self._source)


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
    return_lse: bool = ...,
    return_max_scores: Literal[True],
    **options: Unpack[Options],
) -> tuple[Array, ...]: ...


def attention(q: Any, k: Any, v: Any, mask: str | None = None, score: str | None = None, **arguments: Any) -> Any:
    """`compile(mask, score)(q, k, v, ...)` in one call. Text that was seen before is not compiled again.

    `mask` says which pairs of a query and a key to keep, and `score` what becomes of their scaled product. The keywords
    are those of `Attention.__call__`.
    """
    return attention_of(mask, score)(q, k, v, **arguments)


def attention_of(mask: str | None, score: str | None = None) -> Attention:
    """`compile` for callers that name the same text at every call."""
    if is_compiling() or type(mask) not in _TEXT or type(score) not in _TEXT:
        return _Unheld(mask, score)
    return _shared(mask, score)


_TEXT = (str, type(None))
_shared = lru_cache(maxsize=1024)(_Unheld)
