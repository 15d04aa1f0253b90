"""The operator's mask and score, from the "maskl" entry of vLLM's additional_config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from maskl import _compose
from maskl._attention import Attention
from maskl._error import Error, as_mapping

_WHERE = 'additional_config["maskl"]'
_TEXT_KEYS = ("mask", "score", "params")


@dataclass(frozen=True, eq=False)
class Custom:
    """The text for some layers. Its numbers are defined at its start, so the prover and the kernels know them."""

    mask: str | None
    score: str | None
    tables: dict[str, torch.Tensor]
    by_request: tuple[str, ...]

    def check_steps(self, flags: list[str]) -> None:
        """`flags` would stop vLLM from computing one prompt in several steps, or from reusing its keys."""
        properties = Attention(self.mask, self.score).properties()
        if properties.reads_lengths:
            raise Error(f"{_WHERE} reads a length or an offset, which depends on how vLLM cuts a request into steps")
        if flags and self.mask is not None and properties.looks_ahead:
            raise Error(
                f"the mask of {_WHERE} may let a query see later keys, which are not there yet when vLLM takes a "
                f"prompt in parts; write `causal && (...)` if that is not meant, or else {' and '.join(flags)}"
            )


class Config:
    def __init__(self, given: Any, layer_count: int, request_names: tuple[str, ...]) -> None:
        top = _with_keys(_WHERE, given, (*_TEXT_KEYS, "layers"))
        shared = as_mapping(f"{_WHERE}'s params", top.get("params"))
        self._values_used: set[str] = set()
        self._request_names = request_names
        self.default = self._custom(top, shared)
        self._by_layer: dict[int, Custom | None] = {}
        for layers, entry in as_mapping(f"{_WHERE}'s layers", top.get("layers")).items():
            own = _with_keys(f"{_WHERE}'s entry for layers {layers}", entry, _TEXT_KEYS)
            params = as_mapping(f"the params for layers {layers}", own.get("params"))
            custom = self._custom({**top, **own}, {**shared, **params})
            _check_used(params, self._values_used)
            for index in _indices(str(layers), layer_count):
                if index in self._by_layer:
                    raise Error(f"{_WHERE} names layer {index} twice")
                self._by_layer[index] = custom
        _check_used([*shared, *request_names], self._values_used)

    @property
    def customs(self) -> list[Custom]:
        return [each for each in dict.fromkeys([self.default, *self._by_layer.values()]) if each is not None]

    def for_layer(self, name: str) -> Custom | None:
        if not self._by_layer:
            return self.default
        index = next((int(part) for part in name.split(".") if part.isdecimal()), None)
        if index is None:
            raise Error(f"{_WHERE} has text by layer, but the layer {name} has no number")
        return self._by_layer.get(index, self.default)

    def _custom(self, entry: Mapping[str, Any], params: Mapping[str, Any]) -> Custom | None:
        mask, score = entry.get("mask") or None, entry.get("score") or None
        attention = Attention(mask, score)
        needed = attention.parameters
        if mask is None and score is None:
            return None
        if attention.properties().varies_by_sequence:
            raise Error(f"{_WHERE} reads b, q_start or kv_start, but a request has another place in each step's batch")
        _compose.check_names(needed)
        self._values_used.update(needed)
        by_request = tuple(name for name in needed if name in self._request_names)
        if twice := [name for name in by_request if name in params]:
            raise Error(f"{twice[0]} is both in {_WHERE}'s params and a parameter of requests", "binding")
        if missing := [name for name in needed if name not in params and name not in by_request]:
            raise Error(f"{_WHERE} needs a value for {', '.join(missing)} in its params", "binding")

        values = {name: _value(name, params[name]) for name in needed if name in params}
        numbers = "".join(f"let {name} = {value}; " for name, value in values.items() if isinstance(value, str))
        tables = {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}
        return Custom(mask and numbers + mask, score and numbers + score, tables, by_request)


def _with_keys(what: str, given: Any, keys: tuple[str, ...]) -> Mapping[str, Any]:
    entry = as_mapping(what, given)
    if unknown := [key for key in entry if key not in keys]:
        raise Error(f"{what} has the key {unknown[0]!r}; its keys may be {', '.join(keys)}")
    return entry


def _check_used(names: Any, used: set[str]) -> None:
    if unused := [name for name in names if name not in used]:
        raise Error(f"no mask or score of {_WHERE} reads the parameter {unused[0]}", "binding")


def _indices(layers: str, count: int) -> list[int]:
    indices: list[int] = []
    for part in layers.split(","):
        ends = [each.strip() for each in part.split("-")]
        if len(ends) > 2 or not all(each.isdecimal() for each in ends) or not int(ends[0]) <= int(ends[-1]) < count:
            raise Error(f'{_WHERE} names the layers "{layers}"; write numbers from 0 to {count - 1}, as in "0,4-7"')
        indices += range(int(ends[0]), int(ends[-1]) + 1)
    return indices


def _value(name: str, given: Any) -> str | torch.Tensor:
    """A number's text, or a table."""
    try:
        array = np.load(given) if isinstance(given, str) else np.asarray(given)
        table = torch.from_numpy(np.ascontiguousarray(array))
    except (OSError, TypeError, ValueError) as problem:
        raise Error(
            f"the parameter {name} must be a number, lists of numbers or the path of a .npy file: {problem}", "binding"
        ) from problem
    if array.ndim:
        return table
    if np.isnan(array):
        raise Error(f"the parameter {name} is NaN", "binding")
    return repr(array.item())
