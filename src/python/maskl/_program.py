"""A checked mask and score, which every Attention with the same text shares."""

import copy
import hashlib
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from maskl import _faults, _native
from maskl._error import Error


class Source(NamedTuple):
    """What names a program, in plain values that a recorded graph can hold."""

    mask: str | None
    score: str | None
    constants: Mapping[str, Any]
    bundle: str = ""
    """The digest of the bundle that holds its kernels, if there is one."""
    allow_compiling: bool = True


class Program:
    def __init__(self, native: _native.Attention, bundle: bytes | None = None) -> None:
        self.native = native
        self.bundle = bundle
        self.status = _faults.UNHELD
        self._shared: Program | None = None
        parameters = native.parameters()
        self.names = tuple(name for name, _, _ in parameters)
        self.mask_names = frozenset(name for name, in_mask, _ in parameters if in_mask)
        self.score_names = frozenset(name for name, _, in_score in parameters if in_score)

    def held(self) -> "Program":
        """The same program for one holder, whose own calls raise its faults."""
        twin = copy.copy(self)
        twin.status, twin._shared = _native.Status(True), self
        return twin


_bundled: WeakValueDictionary[tuple[str, bool], Program] = WeakValueDictionary()


def open_bundle(bundle: bytes, allow_compiling: bool) -> tuple[Source, Program]:
    """`load` finds the program by its source for as long as the caller keeps it."""
    native, mask, score, constants = _native.load_bundle(bundle, allow_compiling)
    source = Source(mask or None, score or None, constants, hashlib.sha256(bundle).hexdigest(), allow_compiling)
    return source, _bundled.setdefault((source.bundle, allow_compiling), Program(native, bundle))


def load(source: Source) -> Program:
    mask, score, constants, bundle, allow_compiling = source
    if bundle and (program := _bundled.get((bundle, allow_compiling))) is not None:
        return program
    if not allow_compiling:
        raise Error("this call may run only the kernels of its bundle; keep what maskl.load_bundle gives for it alive")
    for name, text in (("mask", mask), ("score", score)):
        if not isinstance(text, str | None):
            advice = "; maskl.trace turns a function into text" if callable(text) else ""
            raise Error(f"{name} must be a str or None, not {type(text).__name__}{advice}")
    for name, value in constants.items():
        if not isinstance(value, int | float):
            raise Error(f"the constant {name} must be a Python number, not {type(value).__name__}")
    # 1, 1.0 and True are equal as keys, but their reprs differ.
    return _cached(mask or "", score or "", tuple([(name, value, repr(value)) for name, value in constants.items()]))


@lru_cache(maxsize=1024)
def _cached(mask: str, score: str, constants: tuple[tuple[str, float, str], ...]) -> Program:
    # A lone surrogate has no UTF-8. Its escape is a syntax error, outside comments.
    mask, score = [text.encode(errors="backslashreplace").decode() for text in (mask, score)]
    return Program(_native.compile(mask, score, {name: value for name, value, _ in constants}))
