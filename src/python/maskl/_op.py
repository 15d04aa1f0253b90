"""The custom operators through which torch's compilers, modes and tensor subclasses see a call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from maskl import _flops, _gradients, _pass_plans, _passes
from maskl._arrays import QKV
from maskl._flat_call import LENGTH, SCHEMA, FlatCall, flattened, holds_varying_floats, restored, tensor_keys
from maskl._plan import Plan, find_plan
from maskl._program import Program, Source, load
from maskl._torch import IN_OPERATOR, TORCH

_TENSORS = FlatCall._fields.index("tensors")


def operator(name: str, call: FlatCall) -> Any:
    overloads = getattr(torch.ops.maskl, name)
    return overloads.varying if holds_varying_floats(call) else overloads.default


def attend_into(call: FlatCall, out: Any, lse: Any, workspace: Any) -> None:
    """An operator that writes to its arguments cannot have gradients."""
    mask, score, q, k, v, slots, tensors, *rest = call
    q, k, v, *tensors = [each.detach() for each in (q, k, v, *tensors)]
    operator("attention", call)(mask, score, q, k, v, slots, tensors, *rest, out, lse, workspace)


def attend(call: FlatCall) -> tuple[torch.Tensor, torch.Tensor]:
    out, lse = operator("forward", call)(*call)
    return out, lse


def gradients(
    source: Source,
    qkv: QKV,
    params: Mapping[str, Any],
    options: Mapping[str, Any],
    plan: Plan | None,
    results: tuple[torch.Tensor, torch.Tensor],
    d_out: torch.Tensor | None,
    d_lse: torch.Tensor | None,
    wanted: Sequence[_gradients.Key],
) -> list[torch.Tensor]:
    call = flattened(source, qkv, params, options, plan)
    indices = [tensor_keys(call).index(key) for key in wanted]
    return list(operator("backward", call)(*call, *results, d_out, d_lse, indices))


def _restored(
    call: FlatCall, backward: bool = False
) -> tuple[Program, QKV, dict[str, Any], dict[str, Any], Plan | None]:
    source, qkv, params, options = restored(call)
    program, plan = load(source), None
    if call.plan is not None and call.plan.dtype == _pass_plans.TOKEN_TYPE:
        plan = _pass_plans.shared(call.plan, program, qkv, params, options, backward)
    elif call.plan is not None:
        plan = find_plan(call.plan, call.tensors)
    return program, qkv, params, options, plan


def _attention(*arguments: Any) -> None:
    out, lse, workspace = arguments[LENGTH:]
    _passes.attend(IN_OPERATOR, *_restored(FlatCall(*arguments[:LENGTH])), out, workspace, lse is not None, lse)


def _forward(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return _passes.attend(IN_OPERATOR, *_restored(FlatCall(*arguments)), None, None, True)


def _fake_forward(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    call = FlatCall(*arguments)
    return TORCH.new_results((call.q, call.k, call.v), {}, None, with_lse=True)


def _backward(*arguments: Any) -> list[torch.Tensor]:
    call = FlatCall(*arguments[:LENGTH])
    out, lse, d_out, d_lse, wanted = arguments[LENGTH:]
    keys = tensor_keys(call)
    chosen = [keys[index] for index in wanted]
    return _gradients.gradients(IN_OPERATOR, *_restored(call, True), (out, lse), d_out, d_lse, chosen)


def _fake_backward(*arguments: Any) -> list[torch.Tensor]:
    call = FlatCall(*arguments[:LENGTH])
    values = [call.tensors[index] for index in arguments[-1]]
    d_qkv = [TORCH.empty_output(each, each.shape[-1]) for each in (call.q, call.k, call.v)]
    return d_qkv + [value.new_empty(value.shape) for value in values]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    call = FlatCall(*inputs)
    ctx.save_for_backward(*output, call.q, call.k, call.v, call.plan, *call.tensors)
    ctx.call = call._replace(q=None, k=None, v=None, plan=None, tensors=[])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: torch.Tensor | None, d_lse: torch.Tensor | None) -> tuple[Any, ...]:
    out, lse, q, k, v, plan, *tensors = ctx.saved_tensors
    call = ctx.call._replace(q=q, k=k, v=v, plan=plan, tensors=tensors)
    wanted = [index for index, needed in enumerate(ctx.needs_input_grad[_TENSORS]) if needed]
    dq, dk, dv, *rest = operator("backward", call)(*call, out, lse, d_out, d_lse, wanted)
    by_index = dict(zip(wanted, rest, strict=True))
    # torch takes an empty list of numbers for a list of tensors, and wants one back.
    numbers: list[Any] = [None if values else [] for values in (call.ints, call.floats)]
    return None, None, dq, dk, dv, None, [by_index.get(index) for index in range(len(tensors))], *numbers, None


LIBRARY = torch.library.Library("maskl", "DEF")  # type: ignore[no-untyped-call]

# A CUDA graph would freeze the floats that ".varying" reads from host tensors.
OVERLOADS = {"": (), ".varying": (torch.Tag.cudagraph_unsafe,)}


def _define(name: str, more_arguments: str, results: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    for overload, tags in OVERLOADS.items():
        LIBRARY.define(f"{name}{overload}({SCHEMA}{more_arguments}) -> {results}", tags=tags)  # type: ignore[no-untyped-call]
        torch.library.impl(f"maskl::{name}{overload}", "default", run, lib=LIBRARY)
        torch.library.register_fake(f"maskl::{name}{overload}", fake, lib=LIBRARY)


_define("attention", ", Tensor(a!) out, Tensor(b!)? lse, Tensor(c!)? workspace", "()", _attention, lambda *_: None)
_define("forward", "", "(Tensor, Tensor)", _forward, _fake_forward)
_define(
    "backward",
    ", Tensor out, Tensor lse, Tensor? d_out, Tensor? d_lse, int[] wanted",
    "Tensor[]",
    _backward,
    _fake_backward,
)
for _overload in OVERLOADS:
    torch.library.register_autograd(f"maskl::forward{_overload}", _differentiate, setup_context=_save, lib=LIBRARY)
    torch.library.register_autograd(f"maskl::backward{_overload}", _gradients.refuse_second_derivative, lib=LIBRARY)

# Each run needs a new token. `unique` keeps torch from merging two of them, and the tag from folding one to a constant.
LIBRARY.define("new_token(int unique, Device device) -> Tensor", tags=(torch.Tag.nondeterministic_seeded,))  # type: ignore[no-untyped-call]
torch.library.impl("maskl::new_token", "default", _pass_plans.new_token, lib=LIBRARY)
torch.library.register_fake(
    "maskl::new_token", lambda _, device: torch.empty(1, dtype=_pass_plans.TOKEN_TYPE, device=device), lib=LIBRARY
)
_flops.register(torch.ops.maskl)
