"""Turns a FlexAttention mask_mod or score_mod into MaskL text, by calling it on stand-ins for its arguments."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from maskl._error import Error
from maskl._operations import BINARY_OPERATORS, OPERATIONS, OTHER_OPERATORS
from maskl._terms import BOOL, FLOAT, INT, Recorder, Term, cannot_trace


class Traced(NamedTuple):
    """MaskL text, and the values to bind. A mask's names and a score's differ, so their params can be merged."""

    text: str
    params: dict[str, Any]


class _StandIn(Term):
    """Behaves like a tensor with one element."""

    def __init__(self, recorder: Recorder, term: Term) -> None:
        super().__init__(term.text, term.dtype, term.needs, term.axes)
        self.recorder = recorder
        self.device = recorder.device

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> "_StandIn":
        kwargs = dict(kwargs or {})
        if "input" in kwargs and not args:
            args = (kwargs.pop("input"),)
        if function is torch.Tensor.where:
            args = (args[1], args[0], *args[2:])
        return _stand_ins_among(args, kwargs)[0].apply(function.__name__, args, kwargs)

    def apply(self, name: str, args: Any, kwargs: dict[str, Any]) -> "_StandIn":
        if name not in OPERATIONS:
            raise cannot_trace(f"the operation {name}")
        if "other" in kwargs and name != "where":
            args = (*args, kwargs.pop("other"))
        try:
            return _StandIn(self.recorder, OPERATIONS[name](self.recorder, *args, **kwargs))
        except (TypeError, IndexError) as problem:
            raise cannot_trace(f"{name} with these arguments") from problem

    def where(self, condition: Any, other: Any) -> "_StandIn":
        return self.apply("where", (condition, self, other), {})

    def __getattr__(self, name: str) -> Callable[..., "_StandIn"]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in OPERATIONS:
            raise cannot_trace(f"Tensor.{name}")
        return lambda *args, **kwargs: self.apply(name, (self, *args), kwargs)

    def __bool__(self) -> NoReturn:
        raise cannot_trace(
            "a Python condition (if, and, or, not, min, max or a chain of comparisons) on a traced value; "
            "use torch.where, &, |, ~, torch.minimum and torch.maximum"
        )

    def __index__(self) -> NoReturn:
        raise cannot_trace("a Python number made from a traced value; use torch's functions, and index tensors")

    def __iter__(self) -> NoReturn:
        raise cannot_trace("a loop over a traced value")

    def __contains__(self, value: Any) -> NoReturn:
        raise cannot_trace("the operator in; use torch.isin")


def _operator(name: str) -> Callable[..., _StandIn]:
    return lambda self, *others: self.apply(name, (self, *others), {})


for _name in [*BINARY_OPERATORS, *OTHER_OPERATORS, *(f"r{name}" for name in BINARY_OPERATORS)]:
    setattr(_StandIn, f"__{_name}__", _operator(f"__{_name}__"))


def _stand_ins_among(args: Any, kwargs: Any) -> list[_StandIn]:
    given = [*args, *(kwargs or {}).values()]
    flat = [each for value in given for each in (value if isinstance(value, (tuple, list)) else (value,))]
    return [value for value in flat if isinstance(value, _StandIn)]


class _SearchingIndices(TorchFunctionMode):
    """Left to itself, torch.compile misses the stand-ins in `table[b, q]`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _stand_ins_among(args, kwargs):
            return _StandIn.__torch_function__(function, types, args, kwargs)
        return function(*args, **(kwargs or {}))


def _record(function: Callable[..., Any], recorder: Recorder, *leading: Term) -> Term:
    terms = [*leading, *[Term(name, INT, {}) for name in ("b", "h", "q", "kv")]]
    with _SearchingIndices() if torch.compiler.is_compiling() else nullcontext():
        return recorder.scalar(function(*[_StandIn(recorder, term) for term in terms]))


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
