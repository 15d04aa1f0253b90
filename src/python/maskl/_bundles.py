"""Bundles: an attention with its GPU kernels, for machines without NVRTC."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from maskl._attention import Attention
from maskl._error import Error


def export_bundle(
    attention: Attention, calls: Iterable[Mapping[str, Any]], *, archs: str | Iterable[str] = ()
) -> bytes:
    """A bundle with the GPU kernels for each call: a dict of `Attention.prepare`'s arguments, q, k and v among them.

    Only types, head dims and what requires grad matter, so small host tensors do. It needs NVRTC, but no GPU.
    `archs` names the GPUs, such as "sm_80"; by default it is "sm_90a", which is Hopper.
    """
    signatures = []
    for call in calls:
        if not isinstance(call, Mapping) or not {"q", "k", "v"} <= call.keys():
            raise Error('calls must be a list of dicts such as {"q": q, "k": k, "v": v, "params": params}')
        signatures.append(attention._signature(**call))
    names = [archs] if isinstance(archs, str) else [str(arch) for arch in archs]
    return attention._program.native.export_bundle(signatures, names)


def load_bundle(bundle: str | os.PathLike[str] | bytes, *, allow_compiling: bool = True) -> Attention:
    """The attention in a bundle, from its path or its bytes. Its kernels run without NVRTC.

    Without `allow_compiling`, a call that needs code which the bundle lacks is an error. A bundle holds machine code,
    so load only those that you trust.
    """
    if not isinstance(bundle, bytes | bytearray | memoryview):
        with open(os.fspath(bundle), "rb") as file:
            bundle = file.read()
    return Attention._from_bundle(bytes(bundle), allow_compiling)
