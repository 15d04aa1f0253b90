"""What transformers does not say of a model: whether it can call MaskL, and whether its flags can be trusted."""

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
def _runs_eager_attention_alone(source: str) -> bool:
    classes: list[Any] = [each for each in vars(sys.modules[source]).values() if isinstance(each, type)]
    models: list[Any] = [each for each in classes if issubclass(each, PreTrainedModel) and each.__module__ == source]
    return not any(each._supports_sdpa or each._supports_flash_attn for each in models)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def has_reliable_flags(source: str) -> bool:
    """Of the layers in a Python module. Eager attention never reads `is_causal`, so some models have it wrong."""
    return not (source.startswith("transformers.models.") and _runs_eager_attention_alone(source))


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
