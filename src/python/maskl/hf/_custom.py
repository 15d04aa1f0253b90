"""A mask and a score of the user's own, attached to a model's attention layers."""

import inspect
from typing import Any, NamedTuple

import torch

from maskl import _compose
from maskl._attention import Attention
from maskl._error import Error
from maskl._types import Params
from maskl.hf._models import NAMES


class Custom(NamedTuple):
    mask: str | None
    score: str | None
    params: dict[str, Any]
    suits_chunks: bool  # whether its result is the same however a prompt is cut up and batched


def set_attention(
    module: torch.nn.Module, mask: str | None = None, score: str | None = None, *, params: Params | None = None
) -> None:
    """Gives a mask and a score to every attention layer in `module`, in place of any that they had been given.

    The mask takes the place of causality. Padding, packed documents and the layer's window or chunks still apply. The
    score comes before the layer's soft cap and bias. Positions count from each row's first token that is not padding.
    """
    attention, values = Attention(mask, score), dict(params or {})
    _compose.check_names(attention.parameters)
    if set(attention.parameters) != set(values):
        raise Error(f"the text needs the params {sorted(attention.parameters)}, but got {sorted(values)}", "binding")
    proved = attention.properties(values)
    suits_chunks = not ((mask and proved.looks_ahead) or proved.varies_by_sequence or proved.reads_lengths)
    custom = Custom(mask or None, score or None, values, suits_chunks)

    layers = [each for each in module.modules() if _calls_the_interface(each)]
    if not layers:
        raise Error(f"{type(module).__name__} has no layer that calls transformers' AttentionInterface", "unsupported")
    for layer in layers:
        if mask or score:
            _require_maskl(layer)
    for layer in layers:
        if "_maskl_custom" not in vars(layer):
            layer.register_forward_pre_hook(_check_before_forward)
        vars(layer)["_maskl_custom"] = custom if mask or score else None


def custom_of(layer: torch.nn.Module) -> Custom | None:
    custom: Custom | None = layer.__dict__.get("_maskl_custom")
    return custom


def _calls_the_interface(module: torch.nn.Module) -> bool:
    forwards = [inspect.unwrap(vars(each)["forward"]) for each in type(module).__mro__ if "forward" in vars(each)]
    return any("ALL_ATTENTION_FUNCTIONS" in each.__code__.co_names for each in forwards if hasattr(each, "__code__"))


def _require_maskl(layer: Any) -> None:
    if (name := layer.config._attn_implementation) not in NAMES:
        raise Error(
            f'{type(layer).__name__} runs attn_implementation="{name}", which would ignore the mask and the score of '
            'maskl.hf.set_attention; choose "maskl"'
        )


def _check_before_forward(layer: torch.nn.Module, _arguments: Any) -> None:
    """The implementation can change later."""
    if custom_of(layer) is not None:
        _require_maskl(layer)
