"""Makes a mask and a score read their positions from tables, so that one launch serves tokens from anywhere.

No definition or parameter can take a built-in name, so such a word means the same wherever it stands, and replacing
whole words is exact. The text is checked as its author wrote it beforehand, and nothing but names of ours goes into it.
"""

import re
from collections.abc import Collection
from functools import cache, lru_cache
from importlib import resources
from itertools import count
from typing import NamedTuple

_COMMENT = re.compile(r"#[^\n]*")
_WORD = re.compile(r"\w+", re.ASCII)

# Changes no position, but tells the compiler that their differences fit 32 bits.
_POSITION_BITS = (1 << 30) - 1


class Relocated(NamedTuple):
    mask: str
    score: str | None
    q_positions: str
    """The name to bind to the position of each row. The next two name those of the columns, and the whole length."""
    kv_positions: str
    length: str


def words_of(text: str | None) -> set[str]:
    return set(_WORD.findall(_COMMENT.sub("", text or "")))


@lru_cache(maxsize=256)
def relocate(mask: str | None, mask_names: frozenset[str], score: str | None, score_names: frozenset[str]) -> Relocated:
    """The names are those that are bound for each text, which can hide the prelude's."""
    texts = f"{mask} {score} {_prelude()}"
    ours = next(prefix for number in count() if (prefix := f"shard{number}_") not in texts)
    return Relocated(
        _rewritten(mask or "true", mask_names, ours),
        _rewritten(score, score_names, ours) if score else None,
        f"{ours}q_positions",
        f"{ours}kv_positions",
        f"{ours}length",
    )


def _rewritten(text: str, bound: Collection[str], ours: str) -> str:
    lines = []
    renamed: dict[str, str] = {}
    for side in ("q", "kv"):
        lines.append(f"let {ours}{side} = {ours}{side}_positions[{side}] & {_POSITION_BITS};")
        lines.append(f"let {ours}{side}_len = {ours}length;")
        renamed |= {side: ours + side, f"{side}_idx": ours + side, f"{side}_len": f"{ours}{side}_len"}

    # The prelude reads positions too, so a copy hides it. A `let` would also hide a parameter of the same name.
    values = re.findall(r"\blet (\w+)", _prelude())
    lines.append(_replaced(_prelude(), renamed | {name: ours + name for name in values if name in bound}))
    lines.append(_replaced(text, renamed))
    return "\n".join(lines)


def _replaced(text: str, renamed: dict[str, str]) -> str:
    return _WORD.sub(lambda word: renamed.get(word[0], word[0]), _COMMENT.sub("", text))


@cache
def _prelude() -> str:
    return _COMMENT.sub("", resources.files("maskl").joinpath("prelude.maskl").read_text("utf-8"))
