"""MaskL for transformers: after `maskl.hf.register()`, models take `attn_implementation="maskl"`."""

from transformers import AttentionInterface, AttentionMaskInterface

from maskl.hf import _attend, _models, _paged, _pattern
from maskl.hf._custom import set_attention

__all__ = ["register", "set_attention"]


def register() -> None:
    """Lets models take `attn_implementation="maskl"`, also for `generate_batch`. Call it before making a model."""
    AttentionInterface.register("maskl", _attend.attend)
    AttentionMaskInterface.register("maskl", _pattern.create_mask)  # without it, padding would be lost
    AttentionInterface.register("paged|maskl", _paged.update_and_attend)
    _paged.keep_maskl_in_generate_batch()
    _models.watch_for_models_with_their_own_attention()
