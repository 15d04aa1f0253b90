"""One call of a mask_mod or a score_mod on stand-ins."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._ops import _len_torch_dispatch_stack_pre_dispatch
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from maskl._error import Error
from maskl._trace import terms, values
from maskl._trace.context import CURRENT, Context
from maskl._trace.gradients import with_backward
from maskl._trace.operators import Evaluating, Intercepting, StandIn, is_composite, leaves, refuse_if_random, replacing
from maskl._trace.shapes import subscript
from maskl._trace.steps import Steps, tensors_in, without_saving_hooks
from maskl._trace.terms import BOOL, FLOAT, INT, Term, cannot_trace
from maskl._trace.text import Traced, write
from maskl._trace.values import Value

_OF_TYPE = frozenset(["dtype", "ndim", "dim", "ndimension", "is_floating_point", "is_complex", "result_type", "layout"])
_OF_TYPE |= {"requires_grad", "is_nested", "is_sparse", "is_meta", "itemsize", "element_size"}
_OF_SHAPE = frozenset(["shape", "size", "numel", "nelement", "__len__"])
_OF_DEVICE: dict[str, Callable[[torch.device], Any]] = {
    "device": lambda device: device,
    "is_cuda": lambda device: device.type == "cuda",
    "is_cpu": lambda device: device.type == "cpu",
}
_AS_NUMBER = "a Python number made from a traced value; use torch's functions, and index tensors"
_REFUSED = {
    "__bool__": "a Python condition (if, and, or, not, min, max or a chain of comparisons) on a traced value; "
    "use torch.where, &, |, ~, torch.minimum and torch.maximum",
    "__contains__": "the operator in; use torch.isin",
    **dict.fromkeys(["__index__", "__int__", "__float__"], _AS_NUMBER),
    **{name: f"{name}, {_AS_NUMBER}" for name in ("item", "tolist", "numpy", "__array__")},
    **{name: f"the operation {name}" for name in ("backward", "grad", "requires_grad_", "detach_", "register_hook")},
}
_PASSING_THROUGH = ("maskl._", "torch._tensor", "torch._ops", "torch.overrides", "torch.nn.functional", "torch.utils._")


class _Watching(Intercepting):  # type: ignore[no-untyped-call]
    """Lets operators on real tensors run, and notes what they write to."""

    def __init__(self) -> None:
        super().__init__()
        self.written: list[torch.Tensor] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in operator.tags and is_composite(operator):
            with self:  # dropout, which draws only in training
                return operator.decompose(*args, **kwargs)
        refuse_if_random(operator)
        if operator._schema.is_mutable:
            self.written += tensors_in(kwargs.get("out", args[:1]))
        return operator(*args, **kwargs)


def has_dispatch_modes() -> bool:
    return bool(torch._C._len_torch_dispatch_stack() or _len_torch_dispatch_stack_pre_dispatch())  # type: ignore[no-untyped-call]


@contextmanager
def _unobserved() -> Iterator[None]:
    """Hides the work on stand-ins from whatever is recording or transforming the program around the trace."""
    with ExitStack() as stack:
        stack.enter_context(torch._C.DisableTorchFunction())
        stack.enter_context(torch._C._DisableAutocast())
        if has_dispatch_modes():
            stack.enter_context(_disable_current_modes())
        if torch._C._are_functorch_transforms_active():
            stack.enter_context(temporarily_clear_interpreter_stack())
        yield


def _name_of(function: Any) -> str:
    name = str(getattr(function, "__name__", function))
    return str(function.__self__.__name__) if name == "__get__" else name


def _captured_numbers(arguments: Any) -> list[Any]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_PASSING_THROUGH):
        frame = frame.f_back
    written = [] if frame is None else [(type(each), each) for each in frame.f_code.co_consts]
    numbers = [each for each in leaves(arguments) if isinstance(each, (int, float, np.number))]
    return [each for each in numbers if not isinstance(each, bool) and (type(each), each) not in written]


def _reads_one_element(args: Any) -> bool:
    """Such a subscript has the same text whatever the table's shape."""
    entries = args[1] if isinstance(args[1], tuple) else (args[1],)
    is_scalar = [type(each) is int or (isinstance(each, torch.Tensor) and not each.ndim) for each in entries]
    return len(entries) == args[0].ndim and all(is_scalar)


class Session(TorchFunctionMode):
    """Sends each call that involves a stand-in to the operators' rules, and lets the others run."""

    def __init__(self, is_score: bool, device: torch.device, steps: Steps, captures_numbers: bool = True) -> None:
        super().__init__()
        self.calls_traced = 0
        self._is_score = is_score
        self._steps = steps
        self._captures_numbers = captures_numbers
        self._context = Context(is_score and torch.is_grad_enabled(), device, self._stand_in_for, self._number_in)
        self._stand_ins: dict[int, tuple[torch.Tensor, StandIn]] = {}
        self._own: dict[int, torch.Tensor] = {}  # real tensors whose memory the function allocated
        self._edges: dict[tuple[Any, int], Value] = {}  # the value of each output of each node of autograd

    def trace(self, function: Callable[..., Any]) -> Traced:
        """Once only."""
        token, device = CURRENT.set(self._context), self._context.device
        try:
            with without_saving_hooks():
                arguments = self._arguments()
                with self:
                    result = function(*arguments)
                term = self._result(result)
        except RecursionError as problem:
            raise cannot_trace("a chain of operations on rows that is this long") from problem
        finally:
            CURRENT.reset(token)
            del self._context  # which refers back, and would keep the captured tensors until garbage is collected
        traced, tables = write(term, "s" if self._is_score else "m", device)
        self._steps.add_constants(tables)
        return traced

    def _arguments(self) -> list[StandIn]:
        with _unobserved():
            names = ("b", "h", "q", "kv")
            arguments = [StandIn.of(values.filled(Term(name, INT, varies=name in ("q", "kv")))) for name in names]
            if self._is_score:
                score = values.filled(Term("score", FLOAT, learns=True, varies=True))
                arguments.insert(0, StandIn.of(score, self._context.differentiates).clone())  # type: ignore[arg-type]
            self._note_edges(arguments)
        return arguments

    def _result(self, result: Any) -> Term:
        if isinstance(result, (bool, int, float, np.bool_, np.number, *terms.SYMBOLIC_NUMBERS)):
            dtype = BOOL if isinstance(result, (bool, np.bool_)) else values.common_dtype(result, False)
            term = terms.number(result, dtype, self._captures_numbers)
        elif isinstance(result, torch.Tensor):
            self._take(result, with_shape=True)
            with _unobserved():
                value = self._stand_in_for(result).value
            if not value.is_single:
                raise cannot_trace("a result that is a whole tensor or row; index or reduce it to one element")
            term = value.only()
        else:
            raise cannot_trace(f"a result of type {type(result).__name__}; use numbers and torch tensors")
        if not self._is_score and term.dtype.is_floating_point:
            raise Error("a mask_mod must give a bool, but this one gives a float", "type")
        return terms.cast(term, FLOAT if self._is_score else BOOL)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(function), kwargs or {}
        tensors = tensors_in((args, kwargs))
        if not any(self._is_traced(each) for each in tensors):
            return self._run(function, name, args, kwargs)
        self.calls_traced += 1
        if name in _REFUSED:
            raise cannot_trace(_REFUSED[name])
        if name in _OF_DEVICE:
            return _OF_DEVICE[name](self._context.device)
        is_subscript = function is torch.Tensor.__getitem__
        for each in tensors:
            self._take(each, with_shape=not (is_subscript and _reads_one_element(args)))
        self._context.captured_numbers = _captured_numbers((args, kwargs)) if self._captures_numbers else []
        try:
            with _unobserved():
                return self._evaluate(subscript if is_subscript else function, name, args, kwargs)
        except Error as refusal:
            if name.strip("_") in str(refusal):
                raise
            raise Error(f"{refusal} (in {name})", refusal.code) from None
        except RecursionError:
            raise
        except (RuntimeError, IndexError, TypeError, ValueError) as problem:
            raise cannot_trace(f"{name} with these arguments: {problem}") from problem

    def _take(self, tensor: torch.Tensor, with_shape: bool) -> None:
        if isinstance(tensor, StandIn):
            self._settle(tensor)
        else:
            self._steps.depend_on(tensor, with_shape)

    def _evaluate(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = replacing(torch.Tensor, self._stand_in_for, (args, kwargs))
        if kwargs.get("device") is not None:
            kwargs["device"] = "cpu"
        before = self._context.operators_seen
        with Evaluating():
            if name in ("clamp", "clamp_", "clip", "clip_"):
                args, kwargs = _bounds_alike(args, kwargs)
            result = function(*args, **kwargs)
        is_understood = self._context.operators_seen > before or name in _OF_TYPE or name in _OF_SHAPE
        if not (is_understood or name in ("__format__", "__repr__") or _are_stand_ins(result)):
            raise cannot_trace(f"the operation {name}")
        self._note_edges(tensors_in((args, kwargs, result)))
        return result

    def _run(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs = tensors_in((args, kwargs))
        if name in _OF_TYPE or name in _OF_DEVICE or name in _OF_SHAPE:
            for each in inputs:
                self._steps.depend_on(each, with_shape=name in _OF_SHAPE)
            return function(*args, **kwargs)
        with _Watching() as watching:
            result = function(*args, **kwargs)
        with _unobserved():
            read = [tensor for tensor, _ in self._stand_ins.values()]
            if any(_shares_memory(each, read) for each in watching.written):
                raise cannot_trace(f"{name}, which writes to a tensor that traced values have read")
            for each in tensors_in(result):
                if not _shares_memory(each, inputs):
                    self._own[id(each)] = each
                elif not any(each is given for given in inputs):  # a write to a stand-in would not reach this view
                    self._own = {key: own for key, own in self._own.items() if not _shares_memory(own, [each])}
        self._steps.record(function, (args, kwargs), result, bool(watching.written))
        return result

    def _is_traced(self, tensor: torch.Tensor) -> bool:
        """A real tensor of the function's own is traced too, once a traced value was written to it."""
        if isinstance(tensor, StandIn):
            return True
        _, stand_in = self._stand_ins.get(id(tensor), (None, None))
        return stand_in is not None and stand_in.held.value is not stand_in._seen[0]

    def _stand_in_for(self, tensor: torch.Tensor) -> StandIn:
        if isinstance(tensor, StandIn):
            return tensor
        if id(tensor) not in self._stand_ins:
            self._steps.depend_on(tensor, with_shape=False)
            is_plain = type(tensor) is torch.Tensor and not (tensor.requires_grad or tensor.is_meta)
            if is_plain and not tensor.ndim and self._steps.is_constant(tensor):
                value = values.filled(terms.number(tensor.item(), tensor.dtype, is_parameter=True))
            else:
                value = values.table(tensor)
            learns = self._context.differentiates and tensor.requires_grad
            self._stand_ins[id(tensor)] = tensor, StandIn.of(value, learns, is_captured=id(tensor) not in self._own)
        return self._stand_ins[id(tensor)][1]

    def _number_in(self, stand_in: torch.Tensor) -> Any:
        """Where a function wants a number, torch takes a tensor too, and reads it."""
        for tensor, own in self._stand_ins.values():
            if own is stand_in and type(tensor) is torch.Tensor and not self._is_traced(tensor):
                self._steps.is_repeatable = False
                self._context.captured_numbers.append(tensor.item())
                return self._context.captured_numbers[-1]
        raise cannot_trace(_AS_NUMBER)

    def _note_edges(self, tensors: list[Any]) -> None:
        for each in tensors if self._context.differentiates else ():
            if (
                isinstance(each, StandIn)
                and each.grad_fn is not None
                and not isinstance(each.grad_fn, BackwardCFunction)
            ):
                self._edges.setdefault((each.grad_fn, each.output_nr), each.value)

    def _settle(self, tensor: StandIn) -> None:
        """Gives the result of an autograd Function the gradient of its own backward. Only its forward was seen."""
        with _unobserved():
            node, output = tensor.grad_fn, tensor.output_nr
            if node is not None and "CppNode" in node.name():
                raise cannot_trace(f"{node.name()}, whose backward is written in C++")
            if not isinstance(node, BackwardCFunction):
                return
            tensor.known_backward = node
            if (node, output) in self._edges:
                return
            value = tensor.value
            if not value.is_single:
                raise cannot_trace(f"{node.name()}, which gives a row; apply it to one element")
            arriving = terms.number(1, value.dtype)
            gradient = StandIn.of(values.filled(arriving, value.shape))
        self._edges[node, output] = value  # for now, as the backward may read its forward's result
        tensor.rebind(with_backward(value, arriving, self._shares(node, output, gradient), node.name()))
        self._edges[node, output] = tensor.value

    def _shares(self, node: Any, output: int, gradient: StandIn) -> list[tuple[Value, Value]]:
        """Each input, with what the node's backward gives it."""
        with _unobserved():
            zeros = [values.filled(terms.number(0, each.dtype), each.shape) for each in node._input_metadata]
            gradients = values.replaced([StandIn.of(each) for each in zeros], output, gradient)
        with torch.no_grad(), self:
            found = node.apply(*gradients)
        wanted = zip(found if isinstance(found, tuple) else [found], node.needs_input_grad, strict=False)
        edges = [edge for edge in node.next_functions if edge[0] is not None]
        shares = []
        for edge, share in zip(edges, [each for each, is_needed in wanted if is_needed], strict=True):
            if share is not None:
                with _unobserved():
                    share, operand = self._stand_in_for(share), self._value_at(*edge)
                if operand is not None:
                    shares.append((operand, share.value))
                elif isinstance(edge[0], BackwardCFunction):
                    shares += self._shares(edge[0], edge[1], share)
                else:
                    raise cannot_trace(f"{node.name()}, which has a gradient for an input that its forward ignores")
        return shares

    def _value_at(self, node: Any, output: int) -> Value | None:
        if hasattr(node, "variable"):
            return self._stand_in_for(node.variable).value
        for tensor, stand_in in self._stand_ins.values():
            if tensor.grad_fn is node and tensor.output_nr == output:
                return stand_in.value
        return self._edges.get((node, output))


def _are_stand_ins(result: Any) -> bool:
    return all(isinstance(each, StandIn) for each in leaves(result))


def _shares_memory(tensor: torch.Tensor, others: list[torch.Tensor]) -> bool:
    return any(tensor is each or torch._C._is_alias_of(tensor, each) for each in others)  # type: ignore[attr-defined]


def _bounds_alike(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """With a number for one bound and a tensor for the other, torch would make a Python number of the tensor."""
    first, *others = tensors_in((args, kwargs))
    if not others:
        return args, kwargs
    numbers = (int, float, *terms.SYMBOLIC_NUMBERS)
    changed: tuple[Any, dict[str, Any]] = replacing(
        numbers, lambda bound: torch.scalar_tensor(bound, dtype=torch.result_type(first, bound)), (args, kwargs)
    )
    return changed
