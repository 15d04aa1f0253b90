"""Plans, and the checks that keep a stale one from running."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from maskl import _block_mask, _native
from maskl._arrays import arrays_of, version_of
from maskl._block_mask import BlockMask
from maskl._error import Error, as_mapping, unsupported
from maskl._program import Program
from maskl._types import BlockSize, Options, Params

if TYPE_CHECKING:
    from typing_extensions import Unpack

_PLANNED_OPTIONS = ("q_offset", "kv_offset", "cu_seqlens_q", "cu_seqlens_kv", "q_lens", "kv_lens")

# torch's operators take only tensors, so a plan passes through a compiled graph as its memory.
_by_address: WeakValueDictionary[int, Plan] = WeakValueDictionary()


def planned_values(program: Program, params: Mapping[str, Any], options: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """The arguments that a plan depends on, besides shapes."""
    values = [(name, value) for name, value in params.items() if name in program.mask_names]
    return values + [(name, options[name]) for name in _PLANNED_OPTIONS if options.get(name) is not None]


def is_capturing(tensor: Any) -> bool:
    if not getattr(tensor, "is_cuda", False):
        return False
    import torch

    return torch.cuda.is_current_stream_capturing()


def find_plan(memory: Any, tensors: Iterable[Any]) -> Plan | None:
    """None if torch has copied the plan's memory or tensors, as it does for the CUDA graphs that it makes itself."""
    plan = _by_address.get(memory.data_ptr())
    return plan if plan is not None and plan._was_made_from(tensors) else None


class Plan:
    """Which tiles to visit, for given shapes, offsets and mask parameters. `Attention.plan` makes one.

    Running never writes to a plan, so layers, threads and streams may share one. It keeps its tensors alive.
    """

    __module__ = "maskl"
    _program: Program

    def __init__(self, params: Params | None, options: Mapping[str, Any]) -> None:
        # A plan made inside torch.compile stays like this, and each call that is given it plans for itself.
        self._params = dict(as_mapping("params", params))
        self._options = dict(options)
        self._native: _native.Plan | None = None
        self._memory: Any = None
        self._serves_backward = False
        self._updates = 0

    def _build(self, program: Program, call: Any, for_backward: bool, workspace: Any) -> None:
        q, k, *_, stream = call
        if workspace is None:
            workspace = arrays_of(q).allocate(q, program.native.plan_bytes(call, for_backward))
        self._memory = workspace
        self._native = program.native.plan(call, for_backward, workspace)
        self._serves_backward = for_backward
        self._program = program
        self._streams = {stream}
        self._replayed = False
        self._picture_blocks = _block_mask.picture_block_size(*_longest(q, k, self._options))
        self._watch()
        if hasattr(self._memory, "data_ptr"):
            _by_address[self._memory.data_ptr()] = self

    def _watch(self) -> None:
        # Once a CUDA graph holds the planning, each replay refreshes the plan without Python seeing it.
        self._replayed = self._replayed or is_capturing(self._memory)
        planned = [] if self._replayed else planned_values(self._program, self._params, self._options)
        self._watched = [(name, value, seen) for name, value in planned if (seen := version_of(value)) is not None]

    def _was_made_from(self, tensors: Iterable[Any]) -> bool:
        """Whether the torch tensors that the plan reads are among these, and not just copies of them."""
        planned = [] if self._native is None else planned_values(self._program, self._params, self._options)
        needed = {value.data_ptr() for _, value in planned if hasattr(value, "data_ptr")}
        return needed <= {tensor.data_ptr() for tensor in tensors}

    def _use_on(self, stream: int) -> None:
        """Keeps torch from reusing the plan's memory while another stream may still read it."""
        if stream not in self._streams and getattr(self._memory, "is_cuda", False):
            import torch

            self._memory.record_stream(torch.cuda.current_stream(self._memory.device))
            self._streams.add(stream)

    def _for_running(self, stream: int) -> _native.Plan | None:
        if self._native is not None:
            self._use_on(stream)
            for name, tensor, version in self._watched:
                if tensor._version != version:
                    raise Error(f"{name} was changed in place after the plan was made; call plan.update() first")
        return self._native

    def _built(self) -> tuple[_native.Plan, int]:
        if self._native is None:
            raise unsupported("updating or reading a plan that was made inside torch.compile")
        stream = arrays_of(self._memory).stream(self._memory)
        self._use_on(stream)
        return self._native, stream

    def update(self, *, params: Params | None = None, **options: Unpack[Options]) -> None:
        """Builds the plan again in place, after the contents of its tensors changed. A CUDA graph can capture this.

        What is given replaces the plan's own parameter or option of that name. Shapes and types must stay the same.
        """
        native, stream = self._built()
        new_params, new_options = {**self._params, **as_mapping("params", params)}, {**self._options, **options}
        native.update(new_params, new_options, stream)
        self._params, self._options = new_params, new_options
        # A backward pass that waits on this plan sees the count, or in a compiled graph the memory's version.
        self._updates += 1
        arrays_of(self._memory).mark_changed(self._memory)
        self._watch()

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
