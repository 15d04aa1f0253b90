"""torch.func's transforms: rules for vmap, and autograd functions of the form that grad and vjp need."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map

from maskl import _op
from maskl._flat_call import LENGTH, FlatCall, named_values, restored
from maskl._gradients import refuse_second_derivative
from maskl._program import load


class _Form:
    """A call without its tensors. A transform would look inside a tuple."""

    def __init__(self, call: FlatCall) -> None:
        self._call = call._replace(q=None, k=None, v=None, tensors=[])

    def filled(self, inputs: Sequence[torch.Tensor]) -> FlatCall:
        q, k, v, *tensors = inputs
        return self._call._replace(q=q, k=k, v=v, tensors=tensors)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def attend(*arguments: Any) -> Any:
    """Takes the fields of a FlatCall."""
    call = FlatCall(*arguments)
    innermost = torch._C._functorch.peek_interpreter_stack()
    if innermost is not None and innermost.key() == torch._C._functorch.TransformType.Functionalize:
        return _op.attend(call)  # that transform takes no autograd function
    return _Forward.apply(_Form(call), call.q, call.k, call.v, *call.tensors)  # type: ignore[no-untyped-call]


class _Forward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(form: _Form, *inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return _op.attend(form.filled(inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
        ctx.form = inputs[0]
        ctx.save_for_backward(*output, *inputs[1:])

    @staticmethod
    def backward(ctx: Any, d_out: torch.Tensor, d_lse: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        saved = ctx.saved_tensors
        wanted = [index for index, needed in enumerate(ctx.needs_input_grad[4:]) if needed]
        dq, dk, dv, *rest = _Backward.apply(ctx.form, frozenset(wanted), d_out, d_lse, *saved)  # type: ignore[no-untyped-call]
        by_index = dict(zip(wanted, rest, strict=True))
        return None, dq, dk, dv, *[by_index.get(index) for index in range(len(saved) - 5)]


class _Backward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(form: _Form, wanted: frozenset[int], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        d_out, d_lse, out, lse, *inputs = tensors
        call = form.filled(inputs)
        return tuple(_op.operator("backward", call)(*call, out, lse, d_out, d_lse, sorted(wanted)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        refuse_second_derivative()


def _folds(call: FlatCall, axes: FlatCall) -> bool:
    """Whether the mapped axis can join the batch: nothing but q, k and v may tell one sequence from another."""
    options = named_values(call)["options"]
    return (
        all(axis is None for axis in axes.tensors)
        and not any(torch.is_tensor(value) for name, value in options.items() if name != "sinks")
        and not options.get("dropout")
        and "b" not in load(restored(call)[0]).native.variables()
    )


def _mapped(name: str, size: int, axes: tuple[Any, ...], arguments: tuple[Any, ...], folds: bool) -> Any:
    call = FlatCall(*arguments[:LENGTH])
    run = _op.operator(name, call)
    if not folds:

        def one(index: int) -> Any:
            return run(*tree_map(lambda x, axis: x if axis is None else x.select(axis, index), arguments, axes))

        return [torch.stack(each) for each in zip(*map(one, range(size)), strict=True)]

    def fold(value: Any, axis: int | None) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return (value.expand(size, *value.shape) if axis is None else value.movedim(axis, 0)).flatten(0, 1)

    folded = list(map(fold, arguments, axes))
    folded[LENGTH : LENGTH + 2] = [each.contiguous() for each in folded[LENGTH : LENGTH + 2]]  # backward's out and lse
    return [each.unflatten(0, (size, -1)) for each in run(*folded)]


def _vmap_forward(info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[Any, Any]:
    folds = _folds(FlatCall(*arguments), FlatCall(*axes))
    return tuple(_mapped("forward", info.batch_size, axes, arguments, folds)), (0, 0)


def _vmap_backward(info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[Any, Any]:
    # A parameter's gradient sums over the batch, but not over the mapped axis.
    folds = not arguments[-1] and _folds(FlatCall(*arguments[:LENGTH]), FlatCall(*axes[:LENGTH]))
    results = _mapped("backward", info.batch_size, axes, arguments, folds)
    return results, [0] * len(results)


for _overload in _op.OVERLOADS:
    torch.library.register_vmap(f"maskl::forward{_overload}", _vmap_forward, lib=_op.LIBRARY)
    torch.library.register_vmap(f"maskl::backward{_overload}", _vmap_backward, lib=_op.LIBRARY)
