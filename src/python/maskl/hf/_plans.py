"""What the layers of one forward pass share."""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

import maskl._op  # noqa: F401 (registers the operators)
from maskl._attention import Attention, attention_of
from maskl._plan import Plan
from maskl.hf._layer import Layer


@dataclass
class Mask:
    """A mask's text with its parameters, and the options that say where its queries and keys are."""

    text: str
    params: dict[str, Any] = field(default_factory=dict)
    layout: dict[str, Any] = field(default_factory=dict)


def _on(device: torch.device, values: dict[str, Any]) -> dict[str, Any]:
    """The layers of a model may be on several devices."""
    return {name: value.to(device) if isinstance(value, torch.Tensor) else value for name, value in values.items()}


def attend_alone(layer: Layer, mask: Mask, plan: Plan | None = None) -> torch.Tensor:
    device = layer.qkv[0].device
    params = _on(device, {**mask.params, **layer.params})
    return layer.attend(attention_of(mask.text, layer.score), params, plan, _on(device, mask.layout))


_numbers = itertools.count()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _next_number() -> int:
    return next(_numbers)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _graph_being_compiled() -> str:
    return str(torch._guards.CompileContext.current_compile_id())


class SharedPlans:
    """Plans that last for one pass, which ends when a layer comes again. Whatever changes between passes is seen."""

    def __init__(self, device: torch.device | None = None) -> None:
        """With a device, layers also share within the graph that torch.compile is making now."""
        self._token: tuple[str, torch.Tensor] | None = None
        if device is not None and torch.compiler.is_dynamo_compiling():
            self._token = _graph_being_compiled(), torch.ops.maskl.new_token(_next_number(), device)
        self._served: set[int] = set()
        self._entries: dict[Hashable, tuple[Attention, Mask, Plan, tuple[Any, ...]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedPlans, ()

    def attend(self, layer: Layer, make_mask: Callable[..., Mask], *sources: Any) -> torch.Tensor:
        """Layers with the very same `sources` have the same mask, which is `make_mask(layer, *sources)`."""
        if torch.compiler.is_compiling():
            return attend_alone(layer, make_mask(layer, *sources), self._plan_in_graph(layer))
        if id(layer.module) in self._served:
            self._served, self._entries = set(), {}
        self._served.add(id(layer.module))

        q, k, v = layer.qkv
        kind = (q.shape, k.shape, v.shape, q.dtype, q.device, layer.is_trained, layer.score, id(layer.custom))
        key = (*kind, *map(id, sources))
        if (entry := self._entries.get(key)) is None:
            mask = make_mask(layer, *sources)
            mask = Mask(mask.text, _on(q.device, mask.params), _on(q.device, mask.layout))
            attention = attention_of(mask.text, layer.score)
            params = {**_on(q.device, layer.params), **mask.params}
            plan = attention.plan(q, k, v, params=params, **mask.layout, **layer.options)
            # The entry holds what its key has the ids of, so that no other object can get one of them.
            entry = self._entries[key] = (attention, mask, plan, (layer.custom, *sources))
        attention, mask, plan, _ = entry
        params = {**_on(q.device, layer.params), **mask.params} if layer.params else mask.params
        return layer.attend(attention, params, plan, mask.layout)

    def _plan_in_graph(self, layer: Layer) -> Plan | None:
        """Under one text, a user's tables may differ from layer to layer."""
        own = () if layer.custom is None or layer.custom.mask is None else layer.custom.params.values()
        if self._token is None or self._token[0] != _graph_being_compiled() or any(map(torch.is_tensor, own)):
            return None
        plan = Plan(None, {})
        plan._memory = self._token[1]
        return plan
