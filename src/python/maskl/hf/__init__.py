"""MaskL for transformers: after `maskl.hf.register()`, models take `attn_implementation="maskl"`."""

from transformers import AttentionInterface, AttentionMaskInterface

from maskl.hf import _attend, _models, _paged, _pattern
from maskl.hf._custom import set_attention

__all__ = ["register", "set_attention"]


def register() -> None:
    """Registers the name for attention, and for masks too: without that, padding would be lost."""
    AttentionInterface.register("maskl", _attend.attend)
    AttentionMaskInterface.register("maskl", _pattern.create_mask)
    AttentionInterface.register("paged|maskl", _paged.attend)
    _models.watch_for_models_with_their_own_attention()
