"""The mask that a model makes once a forward pass: a rule for MaskL, and a tensor for a model that computes on it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from transformers import masking_utils

from maskl import _compose
from maskl._trace import trace_mask
from maskl.hf._plans import Mask, SharedPlans


class Pattern:
    def __init__(
        self,
        function: Callable[..., Any],
        padding: torch.Tensor | None,
        shape: tuple[int, int, int, int],
        offsets: tuple[Any, Any],
        device: torch.device,
        use_vmap: bool,
    ) -> None:
        self.shape = shape
        # Copies: a static cache advances its offset in place before the first layer attends.
        self.q_offset, self.kv_offset = [each.clone() if isinstance(each, torch.Tensor) else each for each in offsets]
        self.is_real = None
        if padding is not None:
            self.is_real = masking_utils.prepare_padding_mask(padding, shape[3], self.kv_offset).clone()
        self.is_bidirectional = function is masking_utils.bidirectional_mask_function
        self.plans = SharedPlans(device)
        self._function, self._device, self._use_vmap = function, device, use_vmap
        self._dense: torch.Tensor | None = None
        self._is_plain = self.is_bidirectional or function is masking_utils.causal_mask_function
        self._rule: tuple[str, dict[str, Any]] = ("true" if self.is_bidirectional else "causal", {})
        if not self._is_plain:
            self._rule = tuple(trace_mask(function, device))  # type: ignore[assignment]

    def fits(self, query: torch.Tensor, key: torch.Tensor) -> bool:
        """Whether the rule is this call's mask. If it keeps every pair, transformers does not mind its shape."""
        if self._dense is not None and (torch.compiler.is_compiling() or self._dense._version):
            return False  # the model may have written to the tensor
        if self.is_bidirectional:  # its rows are all alike, so any number of queries may use it
            return self.is_real is None or (self.shape[0], self.shape[3]) == (query.shape[0], key.shape[2])
        return (self.shape[0], self.shape[2], self.shape[3]) == (query.shape[0], query.shape[2], key.shape[2])

    def mask(self) -> Mask:
        text, params = self._rule
        mask = Mask(text, dict(params), {"q_offset": self.q_offset, "kv_offset": self.kv_offset})
        if self.is_real is not None:
            mask.text += " && maskl_is_real[b, kv]"
            mask.params["maskl_is_real"] = self.is_real
        return mask

    def from_first_token(self, own_names: tuple[str, ...], keeps_causality: bool) -> Mask:
        """The mask for a user's text, in which position 0 is a row's first token that is not padding."""
        skipped = None if self.is_real is None else (self.is_real.cumsum(-1) == 0).sum(-1)

        def shifted(b: Any, h: Any, q: Any, kv: Any) -> Any:
            if skipped is not None:
                q, kv = q + skipped[b], kv + skipped[b]
            kept = self._function(b, h, q, kv)
            # A rule and its mirror image together keep to windows, chunks and documents, but not to the past.
            return kept if keeps_causality else kept | ((kv > q) & self._function(b, h, kv, q))

        text = self._rule[0] if keeps_causality else "true"
        params: dict[str, Any] = {}
        if not self._is_plain:
            text, params = trace_mask(shifted, self._device)
            _compose.check_names(own_names, params)
        mask = Mask(text, params, {"q_offset": self.q_offset, "kv_offset": self.kv_offset})
        if not self.is_bidirectional:
            mask.text += " && kv < q_offset + q_len"  # a static cache's later slots are empty
        if skipped is not None:
            mask.text += " && q >= 0 && kv >= 0 && maskl_is_real[b, kv + maskl_skipped[b]]"
            mask.params.update(maskl_is_real=self.is_real, maskl_skipped=skipped)
            mask.layout = {name: (offset - skipped).int() for name, offset in mask.layout.items()}
        return mask

    def dense(self, dtype: torch.dtype) -> torch.Tensor:
        """What eager attention would have been given."""
        if self._dense is None:
            if torch.compiler.is_compiling():
                self._dense = self._evaluate(dtype)
            else:
                with torch.inference_mode(False):  # so that it counts writes
                    self._dense = self._evaluate(dtype)
        return self._dense

    def _evaluate(self, dtype: torch.dtype) -> torch.Tensor:
        batch, _, q_length, kv_length = self.shape
        dense: torch.Tensor = masking_utils.eager_mask(
            batch,
            q_length,
            kv_length,
            self.q_offset,
            self.kv_offset,
            self._function,
            self.is_real,
            dtype=dtype,
            use_vmap=self._use_vmap,
            device=self._device,
        )
        return dense


# fmt: off
_METADATA = frozenset({
    "__hash__", "__len__", "__set__", "_is_view", "data_ptr", "dim", "element_size", "get_device", "is_complex",
    "is_conj", "is_contiguous", "is_floating_point", "is_inference", "is_neg", "ndimension", "nelement", "numel",
    "size", "storage_offset", "stride", "untyped_storage",
})
# fmt: on
_VIEWS = ("H", "T", "data", "mH", "mT", "real")


class LazyMask(torch.Tensor):
    """An additive mask of [batch, 1, queries, keys] whose values are computed only if something asks for them.

    Its own memory is one NaN, so code that reads it behind torch's back cannot pass for right.
    """

    pattern: Pattern

    @staticmethod
    def of(pattern: Pattern, dtype: torch.dtype, device: torch.device) -> LazyMask:
        mask = torch.full((), torch.nan, dtype=dtype, device=device).expand(pattern.shape).as_subclass(LazyMask)
        mask.pattern = pattern
        return mask

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if name in _METADATA or (name == "__get__" and function.__self__.__name__ not in _VIEWS):
                return function(*args, **kwargs)
            if name in ("to", "detach", "contiguous") and args and isinstance(mask := args[0], LazyMask):
                like = function(mask.new_empty(0), *args[1:], **kwargs)
                if like.dtype == mask.dtype:
                    return LazyMask.of(mask.pattern, like.dtype, like.device)
        return function(*with_values(args), **{key: with_values(value) for key, value in kwargs.items()})


def with_values(value: Any) -> Any:
    if isinstance(value, LazyMask):
        return value.pattern.dense(value.dtype).to(value.device)
    if type(value) in (tuple, list):
        return type(value)([with_values(each) for each in value])
    return value


def create_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: Any = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    use_vmap: bool = False,
    **_hints: Any,
) -> LazyMask:
    place, shape = torch.device(device), (batch_size, 1, q_length, kv_length)
    pattern = Pattern(mask_function, attention_mask, shape, (q_offset, kv_offset), place, use_vmap)
    return LazyMask.of(pattern, dtype if dtype.is_floating_point else torch.float32, place)
