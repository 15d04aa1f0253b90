"""What the layers of one forward pass share."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from maskl._attention import Attention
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


def attend_alone(layer: Layer, mask: Mask) -> torch.Tensor:
    device = layer.qkv[0].device
    params = _on(device, {**mask.params, **layer.params})
    attention = Attention(mask.text, layer.score)
    return attention(*layer.qkv, params=params, **_on(device, mask.layout), **layer.options)


class SharedPlans:
    """Plans that last for one pass, which ends when a layer comes again. Whatever changes between passes is seen."""

    def __init__(self) -> None:
        self._served: set[int] = set()
        self._entries: dict[Hashable, tuple[Attention, Mask, Plan, tuple[Any, ...]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedPlans, ()

    def attend(self, layer: Layer, make_mask: Callable[..., Mask], *sources: Any) -> torch.Tensor:
        """Layers with the very same `sources` have the same mask, which is `make_mask(layer, *sources)`."""
        if torch.compiler.is_compiling():
            return attend_alone(layer, make_mask(layer, *sources))
        if id(layer.module) in self._served:
            self._served, self._entries = set(), {}
        self._served.add(id(layer.module))

        q, k, v = layer.qkv
        kind = (q.shape, k.shape, v.shape, q.dtype, q.device, layer.is_trained, layer.score, id(layer.custom))
        key = (*kind, *map(id, sources))
        if (entry := self._entries.get(key)) is None:
            mask = make_mask(layer, *sources)
            mask = Mask(mask.text, _on(q.device, mask.params), _on(q.device, mask.layout))
            attention = Attention(mask.text, layer.score)
            params = {**_on(q.device, layer.params), **mask.params}
            plan = attention.plan(q, k, v, params=params, **mask.layout, **layer.options)
            # The entry holds what its key has the ids of, so that no other object can get one of them.
            entry = self._entries[key] = (attention, mask, plan, (layer.custom, *sources))
        attention, mask, plan, _ = entry
        params = {**_on(q.device, layer.params), **mask.params} if layer.params else mask.params
        return attention(q, k, v, params=params, plan=plan, **mask.layout, **layer.options)
