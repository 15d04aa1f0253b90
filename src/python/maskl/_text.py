"""What the compiler can tell about a text, and do to it, without running it."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from maskl import _native


class MaskProperties(NamedTuple):
    """What a serving engine needs to know about a mask. Each answer errs on the safe side."""

    looks_ahead: bool
    """A query may keep a key at a later position, which makes chunked prefill and prefix caching wrong."""
    varies_by_sequence: bool
    """The mask or the score reads b, q_start or kv_start, so two requests with one prefix may differ."""
    reads_lengths: bool
    """It reads a length or an offset, so a result may depend on how its prompt was chunked."""
    window: int | None
    """No query keeps a key with q - kv >= window, unless kv < sink_keys. None if no such bound was proved."""
    sink_keys: int
    """How many first keys the window does not bound."""


def substitute(text: str, meanings: Mapping[str, str], bound: Iterable[str] = ()) -> str:
    """A mask or a score in which built-in variables stand for expressions, as in {"h": "h + first_head"}.

    That includes their uses in the prelude. Only the expressions that the text needs are in the result, so a text that
    needs none comes back as it is. `bound` lists the names that calls will bind, which can hide the prelude's values.
    """
    return _native.substituted(text, dict(meanings), list(bound))
