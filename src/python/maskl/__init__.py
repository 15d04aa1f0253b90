"""MaskL compiles an attention mask, written as a string, into an attention kernel::

    out = maskl.attention(q, k, v, mask="q >= kv && doc[q] == doc[kv]", params={"doc": doc})

    attention = maskl.compile(mask="causal", score="softcap(score, 50)")
    plan = attention.plan(q, k, v)          # plan once a step...
    out = attention(q, k, v, plan=plan)     # ...and run it for every layer

Tensors are torch tensors or NumPy arrays, [batch, heads, length, dim] with any strides. `trace` and the drop-ins need
torch, which is imported only when they are used.
"""

import importlib as _importlib
import sys as _sys
from typing import TYPE_CHECKING as _TYPE_CHECKING

from maskl import _libraries, _native, _nvrtc, experimental
from maskl._attention import Attention, attention, compile
from maskl._block_mask import BlockMask
from maskl._bundles import export_bundle, load_bundle
from maskl._capacity import Capacity
from maskl._error import Error, Span
from maskl._faults import check
from maskl._merge import merge
from maskl._plan import Plan
from maskl._text import MaskProperties
from maskl._types import Options

__all__ = [
    "Attention",
    "BlockMask",
    "Capacity",
    "Error",
    "MaskProperties",
    "Options",
    "Plan",
    "Span",
    "attention",
    "check",
    "compile",
    "experimental",
    "export_bundle",
    "load_bundle",
    "merge",
]
__version__ = _native.version()

for _directory in _nvrtc.directories():
    _native.add_nvrtc_directory(_directory)

if _sys.modules.get("torch") is not None:
    _importlib.import_module("maskl._op")  # so that a program saved by torch.export can be loaded

if _TYPE_CHECKING:
    from maskl import flash as flash
    from maskl import flash3 as flash3
    from maskl import flex as flex
    from maskl import hf as hf
    from maskl._route_sdpa import route_sdpa as route_sdpa
    from maskl._sdpa import scaled_dot_product_attention as scaled_dot_product_attention
    from maskl._trace import Traced as Traced
    from maskl._trace import trace as trace
else:

    def __getattr__(name: str) -> object:
        if name in ("flash", "flash3", "flex", "hf"):
            return _importlib.import_module(f"maskl.{name}")
        if name in ("Traced", "trace"):
            import maskl._trace as tracing

            return getattr(tracing, name)
        if name in ("route_sdpa", "scaled_dot_product_attention"):
            import maskl._route_sdpa as sdpa

            if not _libraries.is_compiling():
                globals()[name] = getattr(sdpa, name)  # spares each call this lookup
            return getattr(sdpa, name)
        raise AttributeError(f"module 'maskl' has no attribute {name!r}")
