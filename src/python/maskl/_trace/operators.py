"""Stand-in tensors, and the allow-list of ATen operators on them.

torch parses the arguments, expands composite functions and runs autograd, so what arrives here has one spelling. An
operator has a rule, or decomposes into some that have, or is refused.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._C import DispatchKey
from torch._decomp import decomposition_table
from torch._library.custom_ops import OPDEFS
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import TorchDispatchMode

from maskl._trace import terms
from maskl._trace.context import current
from maskl._trace.gradients import with_backward
from maskl._trace.pointwise import IDENTITIES, RULES
from maskl._trace.reductions import REDUCTIONS
from maskl._trace.shapes import GATHERS, VIEWS, concatenate, reshape
from maskl._trace.terms import cannot_trace
from maskl._trace.values import Value, combined, filled

aten = torch.ops.aten


@dataclass
class _Storage:
    value: Value
    is_captured: bool


class StandIn(torch.Tensor):
    """What a traced function computes with. It claims to be on the CPU, so that no device is ever touched."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    held: _Storage
    viewing: Callable[[Value], Value] | None
    """How a view follows from its storage, which an operation in place may have changed since."""
    cuts_gradient: bool
    known_backward: Any = None
    """The node of an autograd Function that made it, once its value has that node's gradient."""

    @staticmethod
    def of(value: Value, requires_grad: bool = False, is_captured: bool = False) -> StandIn:
        made: StandIn = torch.Tensor._make_wrapper_subclass(
            StandIn, value.shape, dtype=value.dtype, device=torch.device("cpu"), requires_grad=requires_grad
        )
        torch._C._set_throw_on_mutable_data_ptr(made)  # it has no memory for an extension's kernel to touch
        made.held, made.viewing, made.cuts_gradient = _Storage(value, is_captured), None, False
        made._seen = (value, value)
        return made

    @property
    def value(self) -> Value:
        if self.viewing is None:
            return self.held.value
        if self._seen[0] is not self.held.value:
            self._seen: tuple[Value, Value] = (self.held.value, self.viewing(self.held.value))
        return self._seen[1]

    def rebind(self, value: Value) -> None:
        self.held, self.viewing, self.cuts_gradient = _Storage(value, False), None, False

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _evaluate(operator, args, kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a traced value>"


class Intercepting(TorchDispatchMode):  # type: ignore[no-untyped-call]
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # a trace is hidden from it already, and importing it takes seconds


class Evaluating(Intercepting):  # type: ignore[no-untyped-call]
    """Also takes the operators that have no stand-in among their arguments, such as those that make a constant."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for each in leaves((args, kwargs)) if operator is not aten.detach.default else ():
            node = each.grad_fn if isinstance(each, StandIn) else None
            if isinstance(node, BackwardCFunction) and node is not each.known_backward:
                raise cannot_trace(f"{node.name()} inside another operator")
        return _evaluate(operator, args, kwargs or {})


def leaves(nest: Any) -> Iterator[Any]:
    if isinstance(nest, (tuple, list, dict, slice)):
        parts = (nest.start, nest.stop, nest.step) if isinstance(nest, slice) else nest
        for each in parts.values() if isinstance(parts, dict) else parts:
            yield from leaves(each)
    else:
        yield nest


def replacing(kind: Any, change: Callable[[Any], Any], nest: Any) -> Any:
    """The nest, with each leaf of a kind changed."""
    if isinstance(nest, kind):
        return change(nest)
    if type(nest) in (tuple, list):
        return type(nest)([replacing(kind, change, each) for each in nest])
    if type(nest) is dict:
        return {name: replacing(kind, change, each) for name, each in nest.items()}
    if type(nest) is slice:
        return slice(*replacing(kind, change, [nest.start, nest.stop, nest.step]))
    return nest


def is_composite(operator: Any) -> bool:
    return bool(operator.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd))


def refuse_if_random(operator: Any) -> None:
    if torch.Tag.nondeterministic_seeded in operator.tags:
        raise cannot_trace(f"the random draw {operator.name()}; draw a table beforehand, and index it")


def _stops_gradients() -> bool:
    return current().differentiates and not torch.is_grad_enabled()


def _operand(tensor: StandIn) -> Value:
    return tensor.value.mapped(terms.detach) if _stops_gradients() else tensor.value


def _evaluate(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    context = current()
    context.operators_seen += 1
    if operator is aten.lift_fresh.default and not isinstance(args[0], StandIn):
        return StandIn.of(_constant(args[0]))
    args, kwargs = replacing(torch.Tensor, context.stand_in_for, (tuple(args), kwargs))
    if operator is aten._local_scalar_dense.default:
        return context.number_in(args[0])
    if is_composite(operator):
        with Evaluating():
            return operator.decompose(*args, **kwargs)
    refuse_if_random(operator)
    if operator is aten.detach_.default and not torch.is_grad_enabled():  # new_tensor ends with it
        return args[0]
    if operator is aten.squeeze_.dim and not args[0].held.is_captured:  # a row times a matrix ends with it
        return _squeeze_in_place(*args)
    if operator._schema.is_mutable:
        return _in_place(operator, args, kwargs)
    if operator in VIEWS:
        return _view(operator, args[0], args[1:], kwargs)

    result = _by_rule(RULES, operator, args, kwargs)
    if result is not NotImplemented:
        return result
    operands = [each for each in leaves((args, kwargs)) if isinstance(each, StandIn)]
    learns = context.differentiates and torch.is_grad_enabled() and any(x.requires_grad for x in operands)
    if learns and _is_elementwise(operator) and not context.decomposing:
        return _with_torchs_gradient(operator, args, kwargs)
    return _decomposed(operator, args, kwargs)


def _constant(tensor: torch.Tensor) -> Value:
    """A tensor that a function has just made from Python numbers."""
    entries = [filled(current().number(each, tensor.dtype), [1]) for each in tensor.flatten().tolist()]
    return reshape(concatenate(entries, 0), tensor.shape)


def _name(operator: Any) -> str | None:
    return str(operator.overloadpacket.__name__) if operator.namespace == "aten" else None


def _by_rule(rules: dict[str, Any], operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    rule = rules.get(_name(operator) or "") or GATHERS.get(operator) or REDUCTIONS.get(operator)
    if rule is None:
        return NotImplemented
    args, kwargs = replacing(StandIn, _operand, (args, kwargs))
    return replacing(Value, StandIn.of, rule(operator, *args, **kwargs))


def _view(operator: Any, base: StandIn, args: Any, kwargs: dict[str, Any]) -> Any:
    earlier, stops = base.viewing, _stops_gradients()

    def follow(value: Value) -> Any:
        return VIEWS[operator](value.mapped(terms.detach) if stops else value, *args, **kwargs)

    def view(value: Value, place: int | None) -> StandIn:
        def viewing(stored: Value) -> Value:
            result = follow(stored if earlier is None else earlier(stored))
            return result if place is None else result[place]  # type: ignore[no-any-return]

        made = StandIn.of(value)
        made.held, made.viewing, made._seen = base.held, viewing, (base.held.value, value)
        made.cuts_gradient = base.cuts_gradient or stops or operator is aten.detach.default
        return made

    result = follow(base.value)
    return view(result, None) if isinstance(result, Value) else [view(x, place) for place, x in enumerate(result)]


def _squeeze_in_place(target: StandIn, dim: int) -> StandIn:
    view = _view(aten.squeeze.dim, target, (dim,), {})
    target.viewing, target._seen = view.viewing, view._seen
    with torch._C._DisableTorchDispatch():
        aten.squeeze_.dim(target, dim)
    return target


def _in_place(operator: Any, args: Any, kwargs: dict[str, Any]) -> StandIn:
    name = _name(operator) or ""
    is_out = "out" in kwargs
    target = kwargs["out"] if is_out else args[0]
    plain = name if is_out else name.replace("__i", "__") if name.startswith("__") else name.removesuffix("_")
    has_plain_form = (is_out or plain != name) and hasattr(aten, plain)
    if not (has_plain_form and isinstance(target, StandIn)) or torch.Tag.inplace_view in operator.tags:
        raise cannot_trace(f"the operation {operator.name()}")
    with Evaluating():
        result = getattr(aten, plain)(*args, **{key: each for key, each in kwargs.items() if key != "out"})
    if result.shape != target.shape or not torch.can_cast(result.dtype, target.dtype):
        raise cannot_trace(f"{name}, whose result does not fit the shape or the dtype of its target")

    stored, value = target.held.value, result.value.cast(target.dtype)
    if target.held.is_captured:
        raise cannot_trace(f"{name}, which writes to a captured tensor")
    if target.viewing is not None:
        if not (stored.is_single and value.is_single):
            raise cannot_trace(f"{name}, which writes to a part of a row; clone the part first")
        value = reshape(value, stored.shape)
    if target.cuts_gradient or _stops_gradients():  # autograd does not see the write
        value = combined(terms.with_gradient, value.dtype, value, stored)
    target.held.value = value
    return target


def _is_elementwise(operator: Any) -> bool:
    if operator.namespace != "aten":
        return False
    return torch.Tag.pointwise in operator.tags or _name(operator) in ("hardswish", "log_sigmoid_forward", "softshrink")


def _decomposition(operator: Any) -> Any:
    if operator.namespace == "prims":  # where torch's decompositions end; ATen implements each
        return operator.impl_aten
    if operator.namespace == "aten":
        return decomposition_table.get(operator)
    device = current().device.type
    if (custom := OPDEFS.get(operator.name())) is not None:
        return custom._backend_fns.get(device, custom._backend_fns.get(None))
    # A kernel for every device is written with other operators, unlike one for this device.
    for_all, for_this = DispatchKey.CompositeExplicitAutograd, DispatchKey.CUDA if device == "cuda" else DispatchKey.CPU
    if operator.has_kernel_for_dispatch_key(for_all) and not operator.has_kernel_for_dispatch_key(for_this):
        return functools.partial(operator._op_dk, for_all)
    return None


def _decomposed(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    result = _by_rule(IDENTITIES, operator, args, kwargs) if _name(operator) in IDENTITIES else NotImplemented
    if result is not NotImplemented:
        return result
    parts, pending = _decomposition(operator), current().decomposing
    if parts is None or operator in pending or len(pending) > 32:
        raise cannot_trace(f"the operation {operator.name()}")
    pending.add(operator)
    try:
        with Evaluating():
            result = parts(*args, **kwargs)
    finally:
        pending.remove(operator)
    if result is NotImplemented:
        raise cannot_trace(f"the operation {operator.name()} with these arguments")
    if operator.is_view:
        return result
    return replacing(StandIn, lambda each: StandIn.of(each.value), result)


def _with_torchs_gradient(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A decomposition has the operator's value, but at a kink it may have another slope."""
    inputs: dict[int, Value] = {}

    def leaf(tensor: StandIn) -> StandIn:
        made = StandIn.of(tensor.value.mapped(terms.detach), requires_grad=tensor.dtype.is_floating_point)
        inputs[id(made)] = tensor.value
        return made

    args, kwargs = replacing(StandIn, leaf, (args, kwargs))
    pending = current().decomposing
    pending.add(None)
    try:
        with torch._C._SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False), Evaluating():
            results = operator(*args, **kwargs)
    finally:
        pending.remove(None)
    first = results[0] if isinstance(results, tuple) else results
    value, node = first.value, first.grad_fn
    if node is not None:
        arriving = terms.number(1, first.dtype)
        with torch.no_grad(), Evaluating():
            found = node(StandIn.of(filled(arriving, first.shape)))
        edges = zip(node.next_functions, found if isinstance(found, tuple) else [found], strict=True)
        shares = [(inputs[id(to.variable)], x.value) for (to, _), x in edges if to is not None and x is not None]
        value = with_backward(value, arriving, shares)
    rest = [StandIn.of(each.value) for each in results[1:]] if isinstance(results, tuple) else None
    return StandIn.of(value) if rest is None else (StandIn.of(value), *rest)
