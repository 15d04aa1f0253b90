"""Each row's largest score. Kernels keep only a lagging maximum, so it is the log-sum-exp of a far sharper softmax."""

from collections.abc import Mapping
from typing import Any

# The result is too large by at most log(keys) / _SHARPNESS. A power of two rounds nothing.
_SHARPNESS = 2.0**24
_AFTER_THE_SCORES = ("sinks", "dropout", "seed")


def sharpened(score: str | None) -> str:
    code = "\n".join([line.partition("#")[0] for line in (score or "score").split("\n")])
    *definitions, result = [part for part in code.split(";") if part.strip()] or ["score"]
    return ";".join([*definitions, f"float({result}) * {_SHARPNESS}"])


def options_of(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _AFTER_THE_SCORES}


def from_lse(lse: Any) -> Any:
    return lse / _SHARPNESS
