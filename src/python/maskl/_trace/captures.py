"""Describes all that a function can read besides its arguments, so that a trace is reused only while it holds.

The bytecode says which cells, globals and attributes a function reads. Their values are described anew for each call,
so a closure that was made again, over other tensors, is recognised too. Whatever cannot be described in full, such as a
NumPy array or a call of `getattr`, makes the function opaque, and then each call traces it.
"""

import builtins
import dis
import enum
import functools
import math
import operator
from collections.abc import Hashable
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any, TypeAlias, cast

import numpy as np
import torch

_Paths: TypeAlias = tuple[tuple[str, ...], ...]
"""The chains of attributes that are read from one variable. The empty chain is any other use."""

_LONGEST_KEY = 8192
_DEEPEST = 48
_MOST_CODES = 4096
_BY_VALUE = frozenset([type(None), type(...), bool, int, str, bytes, range, torch.dtype, torch.device, torch.Size])
_TENSORS = (torch.Tensor, torch.nn.Parameter)
_SIDE_EFFECTS = ("IMPORT_", "LOAD_NAME", "LOAD_BUILD_CLASS", "STORE_GLOBAL", "STORE_SUBSCR", "STORE_SLICE", "DELETE_")
_PURE_MODULES = ("torch.nn.functional", "torch.functional", "torch.autograd.function")
_READING_METHODS = ("get", "items", "keys", "values", "index", "count")
_BUILTINS = "abs all any bool divmod enumerate float int isinstance len list max min pow range reversed round slice"

_pure_functions = [
    *[getattr(builtins, name) for name in f"{_BUILTINS} sorted str sum tuple zip".split()],
    *[each for each in vars(builtins).values() if isinstance(each, type) and issubclass(each, Exception)],
    *[getattr(torch._C._VariableFunctions, name) for name in dir(torch._C._VariableFunctions)],
    *[each for module in (math, operator, torch._C._nn, torch.special, torch.linalg) for each in vars(module).values()],
    *(functools.reduce, torch.Tensor, torch.finfo, torch.iinfo, torch.no_grad, torch.enable_grad, torch.is_tensor),
]
_PURE = {
    id(each): each
    for each in _pure_functions
    if callable(each) and each not in (operator.attrgetter, operator.methodcaller) and not each.__name__.startswith("_")
}


class _Opaque(Exception):
    pass


class _Reads:
    """The variables that a code object, or one nested in it, loads."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.is_opaque = False
        self._locals: dict[str, dict[tuple[str, ...], None]] = {}
        self._globals: dict[str, dict[tuple[str, ...], None]] = {}
        self._scan(code)
        self.cells = [(place, self.paths(name)) for place, name in enumerate(code.co_freevars)]
        self.globals = [(name, tuple(paths)) for name, paths in self._globals.items()]
        self.positional = code.co_varnames[: code.co_argcount]
        self.named = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]

    def paths(self, name: str) -> _Paths:
        return tuple(self._locals.get(name, ()))

    def _scan(self, code: CodeType) -> None:
        instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
        for place, instruction in enumerate(instructions):
            opname, value = instruction.opname, instruction.argval
            if opname.startswith(_SIDE_EFFECTS) or (opname == "STORE_DEREF" and value in self.code.co_freevars):
                self.is_opaque = True
            elif opname == "LOAD_GLOBAL" or "LOAD_FAST" in opname or ("LOAD" in opname and "DEREF" in opname):
                path = []
                for following in instructions[place + 1 :]:
                    if following.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
                        break
                    path.append(following.argval)
                uses = self._globals if opname == "LOAD_GLOBAL" else self._locals
                *others, last = value if isinstance(value, tuple) else (value,)  # from Python 3.13, two at once
                for name, chain in [*[(each, ()) for each in others], (last, tuple(path))]:
                    uses.setdefault(name, {})[chain] = None
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                self._scan(constant)


_reads_by_code: dict[int, _Reads] = {}


class _Description:
    __slots__ = ("key", "places", "tensors")

    def __init__(self, key: list[Any]) -> None:
        self.key = key
        self.tensors: list[torch.Tensor] = []
        self.places: dict[int, int] = {}

    def function(self, function: FunctionType, depth: int, args: tuple[Any, ...] = (), keywords: Any = None) -> None:
        """`args` and `keywords` are bound beforehand, by a method or a partial."""
        code = function.__code__
        reads = _reads_by_code.get(id(code))
        if reads is None:
            if len(_reads_by_code) >= _MOST_CODES:
                _reads_by_code.clear()
            reads = _reads_by_code[id(code)] = _Reads(code)
        if reads.is_opaque or depth > _DEEPEST or len(self.key) > _LONGEST_KEY:
            raise _Opaque
        self.key.append(reads)
        for place, paths in reads.cells:
            self.follow(function.__closure__[place].cell_contents, paths, depth)  # type: ignore[index]
        for name, paths in reads.globals:
            scope = function.__globals__ if name in function.__globals__ else cast("Any", function).__builtins__
            self.follow(scope[name], paths, depth)
        if args or keywords or function.__defaults__ or function.__kwdefaults__ or function.__dict__:
            defaults = zip(reversed(reads.positional), reversed(function.__defaults__ or ()), strict=False)
            given = dict(zip(reads.positional, args, strict=False))
            bound = {**dict(defaults), **(function.__kwdefaults__ or {}), **given, **(keywords or {})}
            self.key.append((len(args), *(keywords or ()), None, *bound))
            for name, value in bound.items():
                self.follow(value, reads.paths(name) if name in reads.named else ((),), depth)
            self.value((args[len(given) :], function.__dict__), depth + 1)

    def follow(self, variable: Any, paths: _Paths, depth: int) -> None:
        for path in paths:
            value = variable
            for name in path:
                if type(value) in _TENSORS:
                    break  # the trace sees what is asked of a tensor
                value = getattr(value, name)
            self.value(value, depth + 1)

    def value(self, value: Any, depth: int) -> None:
        kind = type(value)
        if kind in _BY_VALUE:
            self.key += (kind, value)
        elif kind in _TENSORS:
            place = self.places.setdefault(id(value), len(self.tensors))
            if place == len(self.tensors):
                self.tensors.append(value)
            self.key.append((place, value.dtype, value.ndim, value.device, value.requires_grad))
            if value.__dict__:
                self.value(value.__dict__, depth + 1)
        elif id(value) in _PURE:
            self.key.append(value)
        elif kind is FunctionType:
            if value.__globals__.get("__name__") in _PURE_MODULES and not value.__closure__:
                self.key.append(value)
            else:
                self.function(value, depth)
        elif kind is float:
            self.key += (kind, value.hex())  # which tells the zeros apart, and equals itself for NaN
        elif depth > _DEEPEST:
            raise _Opaque
        elif kind is tuple or kind is list or kind is dict:
            self.key += (kind, len(value))
            if len(self.key) + len(value) > _LONGEST_KEY:
                raise _Opaque
            for each in value.items() if kind is dict else value:
                self.value(each, depth + 1)
        elif isinstance(value, (np.number, np.bool_)):
            self.key += (kind, value.tobytes())
        elif isinstance(value, enum.Enum):
            self.key += (kind, value.name)
            self.value(value.value, depth + 1)
        else:
            self.call(value, depth, (), {})

    def call(self, value: Any, depth: int, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        kind = type(value)
        owner = getattr(value, "__self__", None) if kind in (MethodType, BuiltinFunctionType) else None
        if kind is FunctionType:
            self.function(value, depth, args, keywords)
        elif kind is functools.partial:
            self.call(value.func, depth + 1, value.args + args, value.keywords | keywords)
        elif isinstance(owner, type) and issubclass(owner, torch.autograd.Function) and value.__name__ == "apply":
            self.value((owner.forward, owner.setup_context, owner.backward, owner.vjp, args, keywords), depth + 1)
        elif kind is MethodType:
            self.call(value.__func__, depth + 1, (owner, *args), keywords)
        elif type(owner) in (tuple, list, dict) and value.__name__ in _READING_METHODS:
            self.value((value.__name__, owner, args, keywords), depth + 1)
        elif isinstance(value, torch.nn.Module) and kind.__call__ is torch.nn.Module.__call__ and not _is_hooked(value):
            self.call(value.forward, depth + 1, args, keywords)
        else:
            raise _Opaque


def _is_hooked(module: torch.nn.Module) -> bool:
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    return any(hooks) or bool(torch.nn.modules.module._has_any_global_hook())  # type: ignore[no-untyped-call]


def describe(function: Any, key: list[Any]) -> tuple[Hashable | None, list[torch.Tensor]]:
    """The key, with all that the function captures added, or None if it is opaque; and the captured tensors in order.

    Of a tensor the key holds only the type, and of its shape only the rank.
    """
    description = _Description(key)
    try:
        if type(function) is FunctionType:
            description.function(function, 0)
        elif isinstance(function, (functools.partial, MethodType, torch.nn.Module)):
            description.call(function, 0, (), {})
        else:
            description.call(type(function).__call__, 0, (function,), {})
    except (_Opaque, AttributeError, KeyError, ValueError):  # a name that is unbound may be one that is never reached
        return None, []
    return tuple(key), description.tensors
