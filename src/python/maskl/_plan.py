"""Plans, and the checks that keep a stale one from running."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from threading import get_ident
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary, ref

from maskl import _block_mask, _native
from maskl._arrays import QKV, Arrays, version_of
from maskl._block_mask import BlockMask
from maskl._error import Error, as_mapping, unsupported
from maskl._program import Program
from maskl._types import BlockSize, Options, Params

if TYPE_CHECKING:
    from typing_extensions import Unpack

_PLANNED_OPTIONS = [name for name, is_planned in _native.options() if is_planned]

UPDATED_TOO_SOON = "the plan was updated between forward and backward; update it later, or make another plan"

# torch's operators take only tensors, so a plan passes through a compiled graph as its memory.
_by_address: WeakValueDictionary[int, Plan] = WeakValueDictionary()


def planned_values(program: Program, params: Mapping[str, Any], options: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """The arguments that a plan depends on, besides shapes."""
    values = [(name, value) for name, value in params.items() if name in program.mask_names]
    return values + [(name, options[name]) for name in _PLANNED_OPTIONS if options.get(name) is not None]


def find_plan(memory: Any, tensors: Iterable[Any]) -> Plan | None:
    """None if torch has copied the plan's memory or tensors, as it does for the CUDA graphs that it makes itself."""
    plan = _by_address.get(memory.data_ptr())
    return plan if plan is not None and plan._was_made_from(tensors) else None


class _BackwardPass:
    """Autograd alone holds one, to call it when its pass ends. If that pass raises instead, autograd drops it."""

    number: int | None = None

    def __call__(self) -> None:
        self.number = None


class Plan:
    """Which tiles to visit, for given shapes, offsets and mask parameters. `Attention.plan` and `plan_for` make one.

    Running never writes to a plan, so layers, threads and streams may share one. It keeps its tensors alive.
    """

    __module__ = "maskl"
    _arrays: Arrays
    _program: Program

    def __init__(self, params: Params | None, options: Mapping[str, Any]) -> None:
        # A plan made while torch records or transforms a call stays like this, and its calls plan for themselves.
        self._params = dict(as_mapping("params", params))
        self._options = dict(options)
        self._native: _native.Plan | None = None
        self._memory: Any = None
        self._serves_backward = False
        self._awaits_call = False
        self._has_capacity = False
        self._updates = 0
        self._last_update: tuple[int, int] | None = None  # its thread, and autograd's next step there
        self._checked_pass: ref[_BackwardPass] | None = None  # one that has been seen to follow that update

    def __copy__(self) -> Plan:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy's tensors may end up at any address and on any device, so it is built for its first call."""
        if self._has_capacity:
            raise unsupported("copying a plan that was made for a capacity")
        state = {"_awaits_call": True, "_serves_backward": self._serves_backward}
        return Plan, (None, {"batch_invariant": self._options.get("batch_invariant")}), state

    def _build(self, arrays: Arrays, program: Program, qkv: QKV, for_backward: bool, workspace: Any = None) -> None:
        q, k, _ = qkv
        call = arrays.native_call(qkv, self._params, self._options, program.status)
        with arrays.event("maskl.plan"):
            if workspace is None:
                workspace = arrays.allocate(q, program.native.plan_bytes(call, for_backward))
            native = program.native.plan(call, for_backward, workspace)
        self._serves_backward = for_backward
        self._adopt(native, workspace, arrays, program, q, _longest(q, k, self._options))

    def _adopt(
        self, native: _native.Plan, memory: Any, arrays: Arrays, program: Program, q: Any, longest: tuple[int, int]
    ) -> None:
        self._memory = memory
        self._arrays = arrays
        self._place = arrays.allocate(q, 0)  # on the plan's device, as a workspace of another library may not say
        self._program = program
        self._streams = {arrays.stream(q)}
        self._replayed = False
        self._picture_blocks = _block_mask.picture_block_size(*longest)
        self._watch()
        self._native = native
        self._awaits_call = False
        if hasattr(self._memory, "data_ptr"):
            _by_address[self._memory.data_ptr()] = self

    def _build_copy(
        self, arrays: Arrays, program: Program, qkv: QKV, params: Params | None, options: Mapping[str, Any]
    ) -> None:
        self._params, self._options = dict(as_mapping("params", params)), dict(options)
        self._build(arrays, program, qkv, self._serves_backward)

    def _watch(self) -> None:
        # Once a CUDA graph holds the planning, each replay refreshes the plan without Python seeing it.
        self._replayed = self._replayed or self._arrays.is_capturing(self._place)
        planned = [] if self._replayed else planned_values(self._program, self._params, self._options)
        self._watched = [(name, value, seen) for name, value in planned if (seen := version_of(value)) is not None]

    def _was_made_from(self, tensors: Iterable[Any]) -> bool:
        """Whether the torch tensors that the plan reads are among these, and not just copies of them."""
        planned = [] if self._native is None else planned_values(self._program, self._params, self._options)
        needed = {value.data_ptr() for _, value in planned if hasattr(value, "data_ptr")}
        return needed <= {tensor.data_ptr() for tensor in tensors}

    def _use_on(self, stream: int) -> None:
        if stream not in self._streams:
            self._arrays.keep_for_stream(self._memory)
            self._streams.add(stream)

    def _for_running(self, stream: int) -> _native.Plan | None:
        if self._native is not None:
            self._use_on(stream)
            for name, tensor, version in self._watched:
                if tensor._version != version:
                    raise Error(f"{name} was changed in place after the plan was made; call plan.update() first")
            if self._last_update is not None:
                self._check_order(*self._last_update)
        return self._native

    def _check_order(self, thread: int, updated_before: int) -> None:
        """Checkpointing runs forward again during backward, where only autograd's order of steps shows an update."""
        step = self._arrays.step_in_backward()
        if step is None:
            if thread != get_ident():
                self._last_update = None  # each thread numbers its own steps
            return
        # A reentrant checkpoint runs a pass within the pass, whose steps a GPU's own thread has numbered.
        checked = getattr(self._checked_pass and self._checked_pass(), "number", None)
        if checked not in (None, self._arrays.backward_pass()):
            return
        if step < updated_before:
            raise Error(UPDATED_TOO_SOON)
        if checked is None:
            running = _BackwardPass()
            running.number = self._arrays.backward_pass(then=running)
            self._checked_pass = ref(running)

    def _built(self) -> tuple[_native.Plan, int]:
        if self._awaits_call:
            raise Error("a copy of a plan is built by the first call that is given it; make that call first")
        if self._native is None:
            raise unsupported("updating or reading a plan that was made while torch recorded or transformed the call")
        stream = self._arrays.stream(self._place)
        self._use_on(stream)
        return self._native, stream

    def update(self, *, params: Params | None = None, **options: Unpack[Options]) -> None:
        """Builds the plan again in place, after the contents of its tensors changed. A CUDA graph can capture this.

        What is given replaces the plan's own parameter or option of that name. Shapes and types must stay the same,
        but a plan that was made for a capacity takes any batch within it.
        """
        if self._awaits_call:
            return
        native, stream = self._built()
        arrays = self._arrays
        new_params, new_options = {**self._params, **as_mapping("params", params)}, {**self._options, **options}
        with arrays.event("maskl.plan"):
            native.update(new_params, arrays.with_defaults(self._place, new_options), stream)
        self._params, self._options = new_params, new_options
        # A backward pass that waits on this plan sees the count, or in a compiled graph the memory's version.
        self._updates += 1
        arrays.mark_changed(self._memory)
        step = arrays.next_step()
        self._last_update = None if step is None else (get_ident(), step)
        self._checked_pass = None
        self._watch()

    def check(self) -> None:
        """Waits for the GPU, and raises once the latest fault of the calls that were given this plan."""
        if self._native is not None:
            self._native.check()

    def block_mask(self, block_size: BlockSize = 128) -> BlockMask:
        """The mask that the plan's tensors describe now. Waits for the current stream."""
        native, stream = self._built()
        size = _block_mask.rows_and_columns(block_size)
        return _block_mask.from_native(native.block_mask(*size, stream), size)

    def _repr_png_(self) -> bytes | None:
        return None if self._native is None else self.block_mask(self._picture_blocks)._repr_png_()


def _longest(q: Any, k: Any, options: Mapping[str, Any]) -> tuple[int, int]:
    q_len, kv_len = (tensor.shape[2 if tensor.ndim == 4 else 0] for tensor in (q, k))
    if options.get("page_table") is not None:
        kv_len *= options["page_table"].shape[1]
    return min(q_len, options.get("max_q_len") or q_len), min(kv_len, options.get("max_kv_len") or kv_len)
