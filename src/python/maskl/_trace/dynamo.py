"""Tracing inside torch.compile and strict export.

Dynamo reads the function, and guards what it captures, as it does any other. Then, still at compile time, the nodes
that it has added to the graph are traced as in eager mode. Those that involve a stand-in become text, and leave the
graph; the others stay, and give the parameters.
"""

import operator
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.variables import ConstantVariable, TupleVariable
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.tensor import SymNodeVariable
from torch.fx import Node, Proxy, map_arg
from torch.overrides import TorchFunctionMode

from maskl._error import Error
from maskl._trace.context import CURRENT
from maskl._trace.operators import StandIn, leaves
from maskl._trace.session import Session
from maskl._trace.shapes import subscript
from maskl._trace.steps import Steps, tensors_in
from maskl._trace.terms import SYMBOLIC_NUMBERS
from maskl._trace.text import Traced


def _argument(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.zeros((), dtype=dtype, device=device, requires_grad=dtype.is_floating_point).clone()


def _returned(result: Any) -> torch.Tensor:
    return torch.empty(())


def _subscript(table: torch.Tensor, indices: Any) -> torch.Tensor:
    is_traced = CURRENT.get() is not None and any(isinstance(each, StandIn) for each in leaves((table, indices)))
    return table[indices] if is_traced else subscript(table, indices)


torch.compiler.allow_in_graph([_argument, _returned, _subscript])  # type: ignore[no-untyped-call]


def _constant(value: Any) -> Any:
    return value


class _Gathering(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Strict export passes Python's operator.
        if function is torch.Tensor.__getitem__ or (function is operator.getitem and torch.is_tensor(args[0])):
            return _subscript(*args)
        return function(*args, **(kwargs or {}))


def _translator(context: ComptimeContext) -> Any:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator()


def _enter_mode(context: ComptimeContext) -> None:
    translator = _translator(context)
    translator.symbolic_torch_function_state.push_torch_function_mode(translator.symbolic_locals["mode"])


def _leave_mode(context: ComptimeContext) -> None:
    _translator(context).symbolic_torch_function_state.pop_torch_function_mode()


def trace(function: Callable[..., Any], is_score: bool, device: torch.device) -> Traced:
    dtypes = [torch.float32] * is_score + [torch.int64] * 4
    arguments = [_argument(dtype, device) for dtype in dtypes]
    mode = _Gathering()  # noqa: F841
    comptime(_enter_mode)  # a with statement would count as a side effect, which checkpointing forbids
    try:
        result = function(*arguments)
    finally:
        comptime(_leave_mode)
    end = _returned(result)  # noqa: F841
    text, names, values, refusal = "", (), (), ""
    comptime(_translate)  # which reads the variables above, and sets the last four
    if refusal:
        torch._dynamo.graph_break(msg=refusal)
    return Traced(text, dict(zip(names, values, strict=True)))


class _Replay:
    """Runs the nodes from the last argument to `end`, on stand-ins and on Dynamo's fake tensors."""

    def __init__(self, translator: Any, session: Session, arguments: list[Node], end: Node) -> None:
        self.traced: dict[Node, Any] = {}
        self.sources: dict[Any, Node] = {}
        self._translator = translator
        self._session = session
        self._arguments = arguments
        self._end = end
        self._values: dict[Node, Any] = {}

    def __call__(self, *stand_ins: StandIn) -> Any:
        self._values = dict(zip(self._arguments, stand_ins, strict=True))
        self.traced = dict(self._values)
        node = self._arguments[-1].next
        while node is not self._end:
            if node.op in ("call_function", "call_method"):
                self._run(node)
            node = node.next
        self.traced[node] = stand_ins[0]
        return map_arg(node.args[0], self._value)

    def _value(self, node: Node) -> Any:
        if node not in self._values:
            is_subgraph = node.op == "get_attr" and "example_value" not in node.meta
            value = self._translator.output.get_submodule(node.target) if is_subgraph else node.meta["example_value"]
            self._keep(node, value)
        return self._values[node]

    def _keep(self, node: Node, value: Any) -> None:
        self._values[node] = value
        self.sources.setdefault(_identity(value), node)

    def _run(self, node: Node) -> None:
        has_traced_input = any(
            isinstance(x, StandIn) for each in node.all_input_nodes for x in leaves(self._value(each))
        )
        if not has_traced_input and isinstance(node.meta.get("example_value"), SYMBOLIC_NUMBERS):
            return  # running it again might make another symbol
        args, kwargs = map_arg((node.args, node.kwargs), self._value)
        before = self._session.calls_traced
        if node.op == "call_method":
            value = getattr(args[0], str(node.target))(*args[1:], **kwargs)
        else:
            value = node.target(*args, **kwargs)  # type: ignore[operator]
        if has_traced_input or self._session.calls_traced > before:
            self._values[node] = self.traced[node] = value
        else:
            self._keep(node, value)


def _identity(value: Any) -> Any:
    return str(value) if isinstance(value, SYMBOLIC_NUMBERS) else id(value)


def _retire(node: Node, value: Any, in_subgraph: bool) -> None:
    """Dynamo may yet make any node of a subgraph an output, so there it stays, with nothing to do."""
    node.op, node.kwargs = "call_function", {}
    if not (node.users or in_subgraph):
        node.graph.erase_node(node)
    elif tensors_in(value) or value is None:
        node.target, node.args = torch.empty, ((),)
    else:  # a size, which other nodes may use
        node.target, node.args = _constant, (_specialized(value),)


def _specialized(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return tuple(_specialized(each) for each in value)
    return (
        int(value) if isinstance(value, torch.SymInt) else float(value) if isinstance(value, torch.SymFloat) else value
    )


def _translate(context: ComptimeContext) -> None:
    translator = _translator(context)
    local = translator.symbolic_locals
    arguments = [each.node for each in local["arguments"].as_proxy()]
    end = local["end"].as_proxy()
    device = arguments[0].meta["example_value"].device
    session = Session(len(arguments) == 5, device, Steps([]), captures_numbers=False)
    replay = _Replay(translator, session, arguments, end.node)
    symbols = translator.output.shape_env
    try:
        with translator.fake_mode, nullcontext() if symbols is None else symbols.ignore_fresh_unbacked_symbols():
            text, params = session.trace(replay)
            if any(isinstance(each, torch.Tensor) and id(each) not in replay.sources for each in params.values()):
                raise Error("cannot trace a function that makes or reads a tensor out of torch.compile's sight")
    except Error as refusal:
        local["refusal"] = ConstantVariable.create(f"MaskL {refusal}")
        return

    def variable(value: Any) -> Any:
        source = replay.sources.get(_identity(value)) if not isinstance(value, (int, float)) else None
        if source is None:
            return ConstantVariable.create(_specialized(value))
        proxy = Proxy(source, end.tracer)
        if isinstance(value, SYMBOLIC_NUMBERS):
            return SymNodeVariable.create(translator, proxy, value)
        alias = translator.output.create_proxy("call_function", torch.ops.aten.alias.default, (proxy,), {})
        return wrap_fx_proxy(translator, alias)

    for node, value in reversed(replay.traced.items()):
        _retire(node, value, in_subgraph=end.tracer.parent is not None)
    local["text"], local["names"] = ConstantVariable.create(text), ConstantVariable.create(tuple(params))
    local["values"] = TupleVariable([variable(each) for each in params.values()])
