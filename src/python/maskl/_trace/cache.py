"""Traces a function, unless one that captures the same was traced before."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from maskl._trace.captures import describe
from maskl._trace.session import Session, has_dispatch_modes
from maskl._trace.steps import Recipe, Steps
from maskl._trace.text import Traced

_MOST_RECIPES = 512
_recipes: dict[Hashable, Recipe] = {}


def recall(function: Callable[..., Any], is_score: bool, device: torch.device) -> Traced:
    grad_mode, inference_mode = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    state: list[Any] = [is_score, device, grad_mode, inference_mode, torch.get_default_dtype()]
    if torch._C._len_torch_function_stack():
        state.append(torch.get_default_device())
    key, tensors = describe(function, state)
    recipe = _recipes.get(key)
    if recipe is not None and (traced := recipe.bind(tensors)) is not None:
        return traced

    steps = Steps(tensors)
    traced = Session(is_score, device, steps).trace(function)
    is_recorded = has_dispatch_modes() or torch._C._are_functorch_transforms_active() or torch.compiler.is_compiling()
    if key is not None and not is_recorded and (recipe := steps.recipe(traced)) is not None:
        if len(_recipes) >= _MOST_RECIPES:
            _recipes.clear()
        _recipes[key] = recipe
    return traced
