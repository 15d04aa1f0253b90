"""A checked mask and score, which every Attention with the same text shares."""

import os
import re
import sys
import warnings
from collections.abc import Mapping
from functools import lru_cache
from types import FrameType
from typing import Any

from maskl import _native
from maskl._error import Error, OffsetWarning

_SUBSCRIPT = re.compile(r"\[[^][]*\]")


class Program:
    def __init__(self, native: _native.Attention) -> None:
        self.native = native
        parameters = native.parameters()
        self.names = tuple(name for name, _, _ in parameters)
        self.mask_names = frozenset(name for name, in_mask, _ in parameters if in_mask)
        self.score_names = frozenset(name for name, _, in_score in parameters if in_score)
        self._offset_checked = False

    def check_offset(self, q: Any, k: Any, options: Mapping[str, Any]) -> None:
        """Warns, once, if a call that succeeded looks like decoding, but left its queries at position 0."""
        if self._offset_checked or options.get("q_offset") is not None:
            return
        if options.get("page_table") is None and _tokens(q) >= _tokens(k):
            return
        self._offset_checked = True
        if _compares_positions(self.native.simplified()[0]):
            message = (
                "there are fewer queries than keys and no q_offset, so the first query is at position 0; pass "
                'q_offset="end" to line up the last query with the last key, or q_offset=0 if this is meant'
            )
            warnings.warn(message, OffsetWarning, stacklevel=_levels_to_user())


def _tokens(tensor: Any) -> int:
    return int(tensor.shape[0] * (tensor.shape[2] if tensor.ndim == 4 else 1))


def _compares_positions(mask: str) -> bool:
    """Whether q is used as more than an index, as it is not in most masks for cross-attention."""
    removed = 1
    while removed:
        mask, removed = _SUBSCRIPT.subn("", mask)
    return re.search(r"\bq\b", mask) is not None


def _levels_to_user() -> int:
    package = os.path.dirname(__file__)
    frame: FrameType | None = sys._getframe(1)
    levels = 1
    while frame is not None and os.path.dirname(frame.f_code.co_filename) == package:
        frame, levels = frame.f_back, levels + 1
    return levels


def load(mask: object, score: object, constants: Mapping[str, Any]) -> Program:
    for name, text in (("mask", mask), ("score", score)):
        if not isinstance(text, str | None):
            advice = "; maskl.trace turns a function into text" if callable(text) else ""
            raise Error(f"{name} must be a str or None, not {type(text).__name__}{advice}")
    for name, value in constants.items():
        if not isinstance(value, int | float):
            raise Error(f"the constant {name} must be a Python number, not {type(value).__name__}")
    # 1, 1.0 and True are equal as keys, but their reprs differ.
    return _cached(mask or "", score or "", tuple((name, value, repr(value)) for name, value in constants.items()))


@lru_cache(maxsize=1024)
def _cached(mask: str, score: str, constants: tuple[tuple[str, float, str], ...]) -> Program:
    # A lone surrogate has no UTF-8. Its escape is a syntax error, outside comments.
    mask, score = [text.encode(errors="backslashreplace").decode() for text in (mask, score)]
    return Program(_native.compile(mask, score, {name: value for name, value, _ in constants}))
