"""Built-in names in a text. Nothing can be defined under one, so it means the same wherever it stands."""

import re
from collections.abc import Mapping

_COMMENT = re.compile(r"#[^\n]*")
_WORD = re.compile(r"\w+", re.ASCII)


def names_in(text: str) -> set[str]:
    return set(_WORD.findall(_COMMENT.sub("", text)))


def substituted(text: str, meanings: Mapping[str, str]) -> str:
    """With an expression in place of each of those names. A text without any comes back as it is."""
    if names_in(text).isdisjoint(meanings):
        return text
    return _WORD.sub(lambda word: f"({meanings[word[0]]})" if word[0] in meanings else word[0], _COMMENT.sub("", text))
