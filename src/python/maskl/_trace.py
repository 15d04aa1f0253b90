"""Turns a FlexAttention mask_mod or score_mod into MaskL text, by calling it on stand-ins for its arguments."""

import inspect
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from maskl._error import Error
from maskl._operations import IN_PLACE, OPERATIONS
from maskl._terms import BOOL, FLOAT, INT, MOST_AXES, Recorder, Term, cannot_trace


class Traced(NamedTuple):
    """MaskL text, and the values to bind. A mask's names and a score's differ, so their params can be merged."""

    text: str
    params: dict[str, Any]


# No table has this many axes, so a value computed from a stand-in behind the tracer's back cannot pass for one.
_STAND_IN_SHAPE = (1,) * (MOST_AXES + 1)
_ATTRIBUTES = ("dtype", "device", "is_cuda")
_AS_NUMBER = "a Python number made from a traced value; use torch's functions, and index tensors"
_ADVICE = {
    "__bool__": "a Python condition (if, and, or, not, min, max or a chain of comparisons) on a traced value; "
    "use torch.where, &, |, ~, torch.minimum and torch.maximum",
    "__contains__": "the operator in; use torch.isin",
    "__index__": _AS_NUMBER,
    "__int__": _AS_NUMBER,
    "__float__": _AS_NUMBER,
}


class _Tracing(TorchFunctionMode):
    """Turns each operation on a stand-in into a term, and lets the others run.

    Stand-ins are plain tensors, since torch.compile handles no other object as completely.
    """

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._stand_ins: list[torch.Tensor] = []
        self._terms: list[Term] = []

    def stand_in(self, term: Term) -> torch.Tensor:
        self._stand_ins.append(torch.empty(_STAND_IN_SHAPE, dtype=term.dtype, device=self._recorder.device))
        self._terms.append(term)
        return self._stand_ins[-1]

    def term_for(self, value: Any) -> Any:
        """The value, with terms in place of its stand-ins."""
        if isinstance(value, (tuple, list)):
            return tuple([self.term_for(each) for each in value])
        place = self._place_of(value)
        return value if place is None else self._terms[place]

    def _place_of(self, value: Any) -> int | None:
        if isinstance(value, torch.Tensor) and value.ndim > MOST_AXES:
            for place in range(len(self._stand_ins) - 1, -1, -1):
                if self._stand_ins[place] is value:
                    return place
        return None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        operands, keywords = self.term_for(args), {key: self.term_for(value) for key, value in kwargs.items()}
        if name == "__get__":
            name = function.__self__.__name__
        if name in _ATTRIBUTES or not _has_term((*operands, *keywords.values())):
            return function(*args, **kwargs)
        if function is torch.Tensor.where:
            operands = (operands[1], operands[0], *operands[2:])

        place = self._place_of(args[0]) if name in IN_PLACE else None
        if place is None:
            return self.stand_in(_apply(self._recorder, name, operands, keywords))
        result = _apply(self._recorder, IN_PLACE[name], operands, keywords)
        self._terms[place] = self._recorder.cast(result, self._terms[place].dtype)
        return args[0]


def _has_term(value: Any) -> bool:
    return any(_has_term(each) for each in value) if isinstance(value, tuple) else isinstance(value, Term)


def _apply(recorder: Recorder, name: str, operands: tuple[Any, ...], keywords: dict[str, Any]) -> Term:
    if name not in OPERATIONS:
        raise cannot_trace(_ADVICE.get(name, f"the operation {name}"))
    if "input" in keywords and not operands:
        operands = (keywords.pop("input"),)
    if "other" in keywords and name != "where":
        operands = (*operands, keywords.pop("other"))
    try:
        return OPERATIONS[name](recorder, *operands, **keywords)
    except (TypeError, IndexError) as problem:
        raise cannot_trace(f"{name} with these arguments") from problem


def _run(function: Callable[..., Any], recorder: Recorder, leading: tuple[Term, ...]) -> Term:
    tracing = _Tracing(recorder)
    terms = [*leading, *[Term(name, INT, {}) for name in ("b", "h", "q", "kv")]]
    arguments = [tracing.stand_in(term) for term in terms]
    with tracing:
        result = function(*arguments)
    return recorder.scalar(tracing.term_for(result))


@cache
def _run_uncompiled() -> Callable[..., Term]:
    hidden: Callable[..., Term] = torch.compiler.disable(_run)  # type: ignore[no-untyped-call]
    return hidden


def _record(function: Callable[..., Any], recorder: Recorder, *leading: Term) -> Term:
    """torch.compile reads a trace whole or not at all.

    It cannot resume inside a try block, so after a graph break it leaves this frame to Python, which hides the rest.
    """
    try:
        if torch.compiler.is_dynamo_compiling() or "torch._dynamo" not in sys.modules:
            return _run(function, recorder, leading)
        return _run_uncompiled()(function, recorder, leading)
    except TypeError as problem:
        raise cannot_trace(f"this function: {problem}") from problem


def _finished(term: Term) -> Traced:
    """The text ends in one operand, so more can be appended to it."""
    definitions = [f"let {name} = {text};\n" for name, text in term.needs.items() if isinstance(text, str)]
    params = {name: value for name, value in term.needs.items() if not isinstance(value, str)}
    return Traced("".join(definitions) + term.text, params)


def trace_mask(mask_mod: Callable[..., Any], device: torch.device) -> Traced:
    recorder = Recorder("m", device)
    keep = _record(mask_mod, recorder)
    if keep.dtype == FLOAT:
        raise Error("a mask_mod must give a bool, but this one gives a float", "type")
    return _finished(recorder.cast(keep, BOOL))


def trace_score(score_mod: Callable[..., Any], device: torch.device) -> Traced:
    recorder = Recorder("s", device)
    return _finished(recorder.cast(_record(score_mod, recorder, Term("score", FLOAT, {})), FLOAT))


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def trace(function: Callable[..., Any], device: torch.device | str | None = None) -> Traced:
    """The text and parameters of a `mask_mod(b, h, q, kv)` or a `score_mod(score, b, h, q, kv)`.

    Captured tensors and numbers become parameters, so a closure over other values gives the same text. `device` is
    what the function sees as its arguments' device: by default the GPU, if there is one.
    """
    parameters = inspect.signature(function).parameters.values()
    count = len([each for each in parameters if each.default is each.empty and each.kind != each.VAR_KEYWORD])
    if count not in (4, 5):
        raise Error(f"a mask_mod takes 4 arguments and a score_mod takes 5, but this function takes {count}")
    seen = default_device() if device is None else torch.device(device)
    return trace_mask(function, seen) if count == 4 else trace_score(function, seen)
