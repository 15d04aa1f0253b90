"""One layer's mask and score: what the model asks for, with the operator's text inside."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

from maskl import _compose
from maskl._attention import Attention, attention_of
from maskl._text import substitute
from maskl.vllm._batch import Causality
from maskl.vllm._config import Custom

_TOKEN = "q_start + q - q_offset"
_DIRECTIONS = {"causal": "causal", "bidirectional": "true", "by request": "(maskl_is_causal[b] == 0 || causal)"}


@dataclass(frozen=True)
class Program:
    window: int | None = None
    window_after_prompt: int | None = None
    has_images: bool = False
    images_keep_to_window: bool = False
    has_top_keys: bool = False
    cap: float | None = None
    alibi: str | None = None
    custom: Custom | None = None
    # What the operator's text means by h, num_heads and num_kv_heads, where the call's own differ.
    heads: tuple[tuple[str, str], ...] = ()

    def attention(self, causality: Causality) -> Attention:
        return attention_of(self._mask(causality), self._score())

    @property
    def mask_kind(self) -> Hashable:
        return replace(self, cap=None, alibi=None)

    def _own(self, text: str | None) -> str | None:
        if text is None or self.custom is None:
            return None
        by_request = "".join(f"let {name} = maskl_request_{name}[b]; " for name in self.custom.by_request)
        return by_request + substitute(text, dict(self.heads), [*self.custom.tables, *self.custom.by_request])

    def _mask(self, causality: Causality) -> str:
        own = self._own(self.custom.mask if self.custom else None)
        terms = [_DIRECTIONS[causality] if own is None else "true"]
        if self.window_after_prompt is not None:
            terms.append(f"(kv < maskl_prompt[b] || q - kv < {self.window_after_prompt})")
        elif self.window is not None:
            terms.append(f"{'q - kv' if terms == ['causal'] else 'abs(q - kv)'} < {self.window}")
        if self.has_top_keys:
            terms.append(f"kv in maskl_top[{_TOKEN}]")
        text = " && ".join(terms) if own is None else _compose.both(" && ".join(terms), own)
        if not self.has_images or causality != "causal":
            return text
        image = f"maskl_images[{_TOKEN}, 0] <= kv <= maskl_images[{_TOKEN}, 1]"
        if self.images_keep_to_window and self.window is not None:
            image += f" && q - kv < {self.window}"
        definitions, kept = _compose.split(text)
        return f"let maskl_in_image = {image}; {definitions}{kept} || maskl_in_image"

    def _score(self) -> str | None:
        own = self._own(self.custom.score if self.custom else None)
        finish = f"softcap(s, {self.cap!r})" if self.cap else "s"
        if self.alibi is not None:
            finish += f" - maskl_slopes[h] * {self.alibi}"
        return own if finish == "s" else _compose.then(own or "score", finish)
