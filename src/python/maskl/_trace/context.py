"""What the operations of one trace need to know about it."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from maskl._trace import terms
from maskl._trace.terms import Term, cannot_trace


@dataclass
class Context:
    differentiates: bool
    """Whether anyone will ask for gradients. If not, grad mode leaves no mark in the text."""
    device: torch.device
    stand_in_for: Callable[[torch.Tensor], torch.Tensor]
    number_in: Callable[[torch.Tensor], Any]
    captured_numbers: list[Any] = field(default_factory=list)
    """Those of the present call's arguments that are not written in the caller, and so may differ next time."""
    divisors: dict[tuple[Any, torch.dtype], Term] = field(default_factory=dict)
    decomposing: set[Any] = field(default_factory=set)
    operators_seen: int = 0

    def is_captured(self, value: Any) -> bool:
        return isinstance(value, terms.SYMBOLIC_NUMBERS) or (
            not isinstance(value, bool) and value in self.captured_numbers
        )

    def number(self, value: Any, dtype: torch.dtype) -> Term:
        return terms.number(value, dtype, self.is_captured(value))

    def divisor(self, value: Any, dtype: torch.dtype) -> Term:
        """Equal divisors share a parameter, so that the compiler sees that `q // n` and `kv % n` tile alike."""
        if not self.is_captured(value):
            return terms.number(value, dtype)
        return self.divisors.setdefault((repr(value), dtype), self.number(value, dtype))


CURRENT: ContextVar[Context | None] = ContextVar("trace", default=None)


def current() -> Context:
    context = CURRENT.get()
    if context is None:
        raise cannot_trace("a value that was kept from another trace")
    return context
