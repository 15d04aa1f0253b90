"""What MaskL raises."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, get_args

# In the order of maskl::ErrorCode, which starts at 1.
Code = Literal[
    "syntax",
    "type",
    "limit",
    "binding",
    "argument",
    "bad_read",
    "unsupported",
    "unavailable",
    "compiler",
    "device",
    "out_of_memory",
    "internal",
]


class Span(NamedTuple):
    """Where an error lies in the mask or the score, in bytes of UTF-8. The end is exclusive."""

    in_score: bool
    begin: int
    end: int


class Error(RuntimeError):
    """Every failure of MaskL. For an error in the text, the message holds the line with the span underlined.

    `code` names the kind, such as "syntax" or "unsupported", and `span` is a `Span` or None.
    """

    __module__ = "maskl"

    def __init__(self, message: str, code: Code = "argument", span: Span | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.span = span


def from_native(message: str, code: int, span: tuple[bool, int, int] | None) -> Error:
    return Error(message, get_args(Code)[code - 1], Span(*span) if span else None)


def unsupported(what: str) -> Error:
    return Error(f"MaskL does not support {what}", "unsupported")


def as_mapping(name: str, given: Any) -> Mapping[str, Any]:
    """An argument that must be a dict, or None for an empty one."""
    if given is not None and not isinstance(given, dict) and not hasattr(given, "keys"):
        raise Error(f"{name} must be a dict, not {type(given).__name__}")
    return {} if given is None else given
