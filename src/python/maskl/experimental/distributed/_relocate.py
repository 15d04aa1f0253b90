"""Makes a mask and a score read their positions from tables, so that one launch serves tokens from anywhere."""

from functools import lru_cache
from itertools import count
from typing import NamedTuple

from maskl._text import substitute

# Changes no position, but tells the compiler that their differences fit 32 bits.
_POSITION_BITS = (1 << 30) - 1


class Relocated(NamedTuple):
    mask: str
    score: str | None
    q_positions: str
    """The name to bind to the position of each row. The next two name those of the columns, and the whole length."""
    kv_positions: str
    length: str


@lru_cache(maxsize=256)
def relocate(mask: str | None, mask_names: frozenset[str], score: str | None, score_names: frozenset[str]) -> Relocated:
    """The names are those that are bound for each text, which can hide the prelude's."""
    ours = next(prefix for number in count() if (prefix := f"shard{number}_") not in f"{mask} {score}")
    q_positions, kv_positions, length = f"{ours}q_positions", f"{ours}kv_positions", f"{ours}length"
    meanings = {
        "q": f"{q_positions}[q] & {_POSITION_BITS}",
        "kv": f"{kv_positions}[kv] & {_POSITION_BITS}",
        "q_len": length,
        "kv_len": length,
    }
    # The mask names all three, so that a call binds them whether or not they are read.
    named = f"let {ours}named = {q_positions}[0] + {kv_positions}[0] + {length};\n"
    return Relocated(
        named + substitute(mask or "true", meanings, mask_names),
        substitute(score, meanings, score_names) if score else None,
        q_positions,
        kv_positions,
        length,
    )
