"""Writes a term as MaskL text, and names its parameters."""

from typing import Any, NamedTuple

import torch

from maskl._trace.terms import DOUBLE, INT, Term, post_order

_LONGEST_INLINE = 120  # longer text gets a name, so that a value used twice cannot double the size at each step
_MOST_PARAMETERS = 24  # then numbers share a table, which leaves a mask and a score room under the language's limit


class Traced(NamedTuple):
    """MaskL text, and the values to bind. A mask's names and a score's differ, so their params can be merged."""

    text: str
    params: dict[str, Any]


class _Parameters:
    def __init__(self, prefix: str) -> None:
        self.values: dict[str, Any] = {}
        self.tables: dict[tuple[str, torch.dtype], list[float]] = {}
        self._prefix = prefix
        self._tensors: dict[int, str] = {}

    def name(self, value: Any) -> str:
        name = f"{self._prefix}{len(self.values)}"
        if isinstance(value, torch.Tensor):
            name = self._tensors.setdefault(id(value), name)
        elif type(value) in (int, float) and len(self.values) >= _MOST_PARAMETERS:
            name, dtype = (f"{self._prefix}_ints", INT) if type(value) is int else (f"{self._prefix}_floats", DOUBLE)
            entries = self.tables.setdefault((name, dtype), [])
            entries.append(value)
            return f"{name}[{len(entries) - 1}]"
        self.values[name] = value
        return name


def write(root: Term, prefix: str, device: torch.device) -> tuple[Traced, list[torch.Tensor]]:
    """The text, which ends in one operand so that more can be appended, and the tables that were made for numbers."""
    parameters = _Parameters(prefix)
    texts: dict[Term, str] = {}
    definitions: dict[str, str] = {}
    for term in post_order(root):
        if term.bound is not None:
            texts[term] = parameters.name(term.bound)
            continue
        text = term.template.format(*[texts[each] for each in term.operands])
        texts[term] = text if len(text) <= _LONGEST_INLINE else definitions.setdefault(text, f"v{len(definitions)}")
    tables = {
        name: torch.tensor(entries, dtype=dtype, device=device) for (name, dtype), entries in parameters.tables.items()
    }
    lines = [f"let {name} = {text};\n" for text, name in definitions.items()]
    return Traced("".join(lines) + texts[root], parameters.values | tables), list(tables.values())
