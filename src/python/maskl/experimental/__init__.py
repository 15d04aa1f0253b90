"""Ways to look inside, and the module `distributed`, which needs torch. These names may change in any release."""

import importlib
from typing import TYPE_CHECKING, NamedTuple

from maskl import _native
from maskl._attention import Attention
from maskl._text import substitute

__all__ = ["Counters", "counters", "simplified", "substitute"]


class Counters(NamedTuple):
    """What `counters` gives."""

    compilations: int
    disk_hits: int


def counters() -> Counters:
    """How often this process has compiled a kernel, and how often it found one in the disk cache."""
    return Counters(*_native.counters())


def simplified(attention: Attention) -> tuple[str, str]:
    """The mask and the score after simplification, as MaskL text."""
    return attention._program.native.simplified()


if TYPE_CHECKING:
    from maskl.experimental import distributed as distributed
else:

    def __getattr__(name: str) -> object:
        if name == "distributed":
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
