"""The pieces of MaskL text that tracing builds, each with the dtype that PyTorch would give it.

torch.compile reads this module, _operations.py and _trace.py as it reads the user's function, so they keep to plain
Python.
"""

import math
import sys
from types import FrameType
from typing import Any

import torch

from maskl._error import Error

FLOAT = torch.float32
INT = torch.int64
BOOL = torch.bool
MOST_AXES = 6

# The lowest value and the number of values of each int that is narrower than MaskL's.
_NARROW = {torch.uint8: (0, 2**8), torch.int8: (-(2**7), 2**8), torch.int16: (-(2**15), 2**16)}
_NARROW[torch.int32] = (-(2**31), 2**32)
_LONGEST_INLINE = 120  # longer text gets a name, so that a value used twice cannot double the size at each step
_MOST_PARAMETERS = 24  # then numbers are written out, which leaves a mask and a score room under the language's limit
_PASSING_THROUGH = ("maskl._", "torch._tensor", "torch.overrides", "torch.nn.functional", "torch.utils._device")


def cannot_trace(what: str) -> Error:
    return Error(f"cannot trace {what}", "unsupported")


class Term:
    """Text that is safe to use as an operand, and `needs`: the parameters and definitions that it names, in order."""

    def __init__(self, text: str, dtype: torch.dtype, needs: dict[str, Any], axes: int = 0, weak: bool = False) -> None:
        self.text = text
        self.dtype = dtype
        self.needs = needs
        self.axes = axes  # of a tensor that is not fully indexed yet
        self.weak = weak  # a Python number, which takes the width of what it meets


def common_dtype(*terms: Term) -> torch.dtype:
    if any(term.dtype == FLOAT for term in terms):
        return FLOAT
    ints = [term for term in terms if term.dtype != BOOL]
    sized = [term.dtype for term in ints if not term.weak]
    dtype = sized[0] if sized else INT if ints else BOOL
    for other in sized:
        dtype = torch.promote_types(dtype, other)
    return dtype


class Recorder:
    """Names the tensors, numbers and long values of one trace."""

    def __init__(self, prefix: str, device: torch.device) -> None:
        self.device = device
        self._prefix = prefix
        self._tensors: list[tuple[torch.Tensor, str]] = []
        self._parameters = 0
        self._definitions = 0

    def make(self, template: str, dtype: torch.dtype, *operands: Term, axes: int = 0) -> Term:
        needs: dict[str, Any] = {}
        for operand in operands:
            needs.update(operand.needs)
        text = template.format(*[operand.text for operand in operands])
        if len(text) > _LONGEST_INLINE and axes == 0:
            name = f"v{self._definitions}"
            self._definitions += 1
            needs[name], text = text, name
        return Term(text, dtype, needs, axes)

    def scalar(self, value: Any) -> Term:
        """One value for each pair, from a term, a Python number or a captured tensor with one element."""
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            return self.index(value, (Term("0", INT, {}),) * value.ndim)
        term = self.term(value)
        if term.axes:
            raise cannot_trace("an operation on a whole tensor or row; index it down to one element first")
        return term

    def term(self, value: Any) -> Term:
        if isinstance(value, Term):
            return value
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, bool):
            return Term("true" if value else "false", BOOL, {}, weak=True)
        if isinstance(value, (int, float, torch.SymInt)):
            return self._number(value)
        if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
            return self.term(torch.as_tensor(value) if torch.compiler.is_compiling() else value.item())
        raise cannot_trace(f"a value of type {type(value).__name__}; use numbers and torch tensors")

    def index(self, table: Any, indices: Any) -> Term:
        term = self.term(table)
        for index in indices if isinstance(indices, tuple) else (indices,):
            if index is None or index is Ellipsis or isinstance(index, slice):
                raise cannot_trace("a slice or a new axis among traced indices; take the slice first")
            position = self.scalar(index)
            if position.dtype in (BOOL, FLOAT):
                raise cannot_trace(f"an index of dtype {position.dtype}")
            if term.axes == 0:
                raise cannot_trace("more indices than the tensor has axes")
            term = self._element(term, position)
        return term

    def cast(self, term: Term, dtype: torch.dtype) -> Term:
        if term.dtype == dtype:
            return term
        if dtype == BOOL:
            return self.make("({} != 0)", BOOL, term)
        if dtype != FLOAT and dtype != INT and dtype not in _NARROW:
            raise cannot_trace(f"a conversion to {dtype}; floats are float32 throughout")
        if term.dtype == BOOL:
            return self.make("({} ? 1.0 : 0.0)" if dtype == FLOAT else "({} ? 1 : 0)", dtype, term)
        if dtype == FLOAT:
            return self.make("float({})", FLOAT, term)
        if term.dtype == FLOAT:
            return self.wrapped(self.make("int({})", dtype, term))
        widened = Term(term.text, dtype, term.needs)
        return widened if term.weak or torch.promote_types(term.dtype, dtype) == dtype else self.wrapped(widened)

    def detached(self, term: Term) -> Term:
        """The language cannot stop a gradient, so this is only for values that have none. A mask's never do."""
        if self._prefix == "m" or term.dtype != FLOAT or not torch.is_grad_enabled():
            return term
        texts = [term.text, *[each for each in term.needs.values() if isinstance(each, str)]]
        learns = [each.requires_grad for each in term.needs.values() if isinstance(each, torch.Tensor)]
        if any(learns) or "score" in " ".join(texts):
            raise cannot_trace("detach on a value that has a gradient; detach a captured tensor before indexing it")
        return term

    def wrapped(self, term: Term) -> Term:
        """Overflows as the term's dtype does."""
        if term.dtype not in _NARROW:
            return term
        low, count = _NARROW[term.dtype]
        return self.make(f"(({{}} + {-low}) % {count} - {-low})" if low else f"({{}} % {count})", term.dtype, term)

    def _element(self, table: Term, position: Term) -> Term:
        element = self.make("{}[{}]", table.dtype, table, position, axes=table.axes - 1)
        return self._typed(element)

    def _typed(self, term: Term) -> Term:
        """The text is checked before anything is bound, when a parameter would pass for an int."""
        return self.make("float({})", FLOAT, term) if term.dtype == FLOAT and term.axes == 0 else term

    def _new_parameter(self) -> str:
        self._parameters += 1
        return f"{self._prefix}{self._parameters - 1}"

    def _tensor(self, tensor: torch.Tensor) -> Term:
        if tensor.ndim > MOST_AXES:
            raise cannot_trace(f"a tensor with more than {MOST_AXES} axes, or a Python builtin on a traced value")
        names = [name for seen, name in self._tensors if seen is tensor]
        name = names[0] if names else self._new_parameter()
        if not names:
            self._tensors.append((tensor, name))
        dtype = FLOAT if tensor.dtype.is_floating_point else tensor.dtype
        return self._typed(Term(name, dtype, {name: tensor}, tensor.ndim))

    def _number(self, number: Any) -> Term:
        dtype = FLOAT if isinstance(number, float) else INT
        if _is_literal(number) or self._parameters >= _MOST_PARAMETERS:
            return Term(_spelled(number), dtype, {}, weak=True)
        name = self._new_parameter()
        return self._typed(Term(name, dtype, {name: number}, weak=True))


def _is_literal(number: Any) -> bool:
    """Whether a number is written in the function being traced. One that it captured may differ next time."""
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import has_static_value

        return has_static_value(number)
    if isinstance(number, torch.SymInt):
        return False
    if not math.isfinite(number):
        return True
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_PASSING_THROUGH):
        frame = frame.f_back
    written = () if frame is None else frame.f_code.co_consts
    return any(type(constant) is type(number) and constant == number for constant in written)


def _spelled(number: float) -> str:
    if number != number:
        return "(inf - inf)"
    text = "inf" if abs(number) > 3.4028235e38 else f"{abs(number)}"
    return f"(-{text})" if number < 0 else text
