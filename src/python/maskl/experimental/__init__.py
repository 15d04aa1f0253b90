"""Ways to look inside. These names may change in any release."""

from typing import NamedTuple

from maskl import _native
from maskl._attention import Attention

__all__ = ["Counters", "counters", "simplified"]


class Counters(NamedTuple):
    compilations: int
    disk_hits: int


def counters() -> Counters:
    """How often this process has compiled a kernel, and how often it found one in the disk cache."""
    return Counters(*_native.counters())


def simplified(attention: Attention) -> tuple[str, str]:
    """The mask and the score after simplification, as MaskL text."""
    return attention._program.native.simplified()
