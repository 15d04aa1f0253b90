"""Models that accept any attn_implementation, but cannot call the function that it names."""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel

NAMES = ("maskl", "paged|maskl")


def _has_its_own_attention(model_class: type) -> bool:
    modules = [each.__module__ for each in model_class.__mro__ if each.__module__.startswith("transformers.models.")]
    if not modules:
        return False
    names = vars(sys.modules[modules[0]])
    # Such a table picks the layer's class by the implementation's name, and has no entry for ours.
    if any(name.endswith("_CLASSES") and isinstance(table, dict) and "eager" in table for name, table in names.items()):
        return True
    return "ALL_ATTENTION_FUNCTIONS" not in names and any(
        "Attention" in name and isinstance(each, type) and issubclass(each, torch.nn.Module)
        for name, each in names.items()
    )


@functools.cache
def watch_for_models_with_their_own_attention() -> None:
    """Gives them transformers' default, and says so. transformers has no hook for this, so its method is wrapped."""
    choose: Callable[..., str] = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(choose)
    def choose_or_say_why_not(model: Any, requested_attention: str | None, *args: Any, **kwargs: Any) -> str:
        if requested_attention not in NAMES or not _has_its_own_attention(type(model)):
            return choose(model, requested_attention, *args, **kwargs)
        chosen = choose(model, None, *args, **kwargs)
        message = (
            f"MaskL cannot run {type(model).__name__}, which has attention code of its own in place of "
            f'transformers\' AttentionInterface; it uses attn_implementation="{chosen}"'
        )
        warnings.warn(message, stacklevel=2)
        return chosen

    PreTrainedModel.get_correct_attn_implementation = choose_or_say_why_not
