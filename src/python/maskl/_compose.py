"""Puts a user's mask or score inside an adapter's own text."""

from collections.abc import Iterable

from maskl._error import Error

# What the adapters name starts with this, so that it neither hides a user's name nor is hidden by one.
PREFIX = "maskl_"


def split(program: str) -> tuple[str, str]:
    """The definitions, and the expression in brackets."""
    # torch.compile reads this, and cannot follow a regular expression.
    code = "\n".join([line.partition("#")[0] for line in program.split("\n")])
    definitions, end, expression = code.rstrip().removesuffix(";").rpartition(";")
    return definitions + end, f"({expression.strip()})"


def both(ours: str, theirs: str) -> str:
    """A mask that keeps what both keep. Ours comes first, where their definitions cannot change its meaning."""
    (our_definitions, our_mask), (their_definitions, their_mask) = split(ours), split(theirs)
    return f"{our_definitions}let {PREFIX}kept = {our_mask}; {their_definitions}{PREFIX}kept && {their_mask}"


def then(theirs: str, ours: str) -> str:
    """A score that applies theirs, and then ours, which is an expression of `s`."""
    definitions, score = split(theirs)
    return f"def {PREFIX}finish(s) = {ours}; {definitions}{PREFIX}finish({score})"


def check_names(names: Iterable[str], taken: Iterable[str] = ()) -> None:
    for name in names:
        if name.startswith(PREFIX) or name in taken:
            raise Error(f"the name {name} is in use by MaskL here; give that parameter another", "binding")
