"""Turns a FlexAttention mask_mod or score_mod into MaskL text, by calling it on stand-ins for its arguments.

session.py runs the function, and operators.py is the allow-list that each of its operations must pass, with rules in
pointwise.py, shapes.py and reductions.py. They build values.py's arrays of terms.py's expressions, which text.py writes
out. cache.py spares most calls all that, and dynamo.py does it inside torch.compile.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback

from maskl._error import Error
from maskl._trace.cache import recall
from maskl._trace.terms import cannot_trace
from maskl._trace.text import Traced

__all__ = ["Traced", "default_device", "trace", "trace_mask", "trace_score"]


@functools.cache
def _recall_uncompiled() -> Callable[..., Traced]:
    hidden: Callable[..., Traced] = torch.compiler.disable(recall)  # type: ignore[no-untyped-call]
    return hidden


def _trace(function: Callable[..., Any], is_score: bool, device: torch.device) -> Traced:
    """torch.compile reads a function whole or not at all.

    It cannot resume inside a try block, so after a graph break it leaves this frame to Python, which hides the rest.
    """
    try:
        if torch.compiler.is_dynamo_compiling():
            import maskl._trace.dynamo as dynamo

            return dynamo.trace(function, is_score, device)
        return (recall if get_eval_frame_callback() is None else _recall_uncompiled())(function, is_score, device)
    except TypeError as problem:
        raise cannot_trace(f"this function: {problem}") from problem


def trace_mask(mask_mod: Callable[..., Any], device: torch.device) -> Traced:
    return _trace(mask_mod, False, device)


def trace_score(score_mod: Callable[..., Any], device: torch.device) -> Traced:
    """For a call in the present grad mode."""
    return _trace(score_mod, True, device)


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def trace(function: Callable[..., Any], device: torch.device | str | None = None) -> Traced:
    """The text and parameters of a `mask_mod(b, h, q, kv)` or a `score_mod(score, b, h, q, kv)`.

    Captured tensors and numbers become parameters, so a closure over other values gives the same text. `device` is
    what the function sees as its arguments' device: by default the GPU, if there is one.
    """
    called = function.forward if isinstance(function, torch.nn.Module) else function
    parameters = inspect.signature(called).parameters.values()
    count = len([each for each in parameters if each.default is each.empty and each.kind != each.VAR_KEYWORD])
    if count not in (4, 5):
        raise Error(f"a mask_mod takes 4 arguments and a score_mod takes 5, but this function takes {count}")
    seen = default_device() if device is None else torch.device(device)
    if count == 4:
        return trace_mask(function, seen)
    with torch.inference_mode(False), torch.enable_grad():  # the text may serve training later
        return trace_score(function, seen)
